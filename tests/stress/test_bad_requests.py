"""Generated requests for every RPC: none gives INTERNAL or UNKNOWN, or hangs."""

import os
import random

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from harness import FULL_SIZE, REPOSITORY, Server
from harness.protocol import METHODS, call, request_class

ROUNDS = 600 if FULL_SIZE else 30
TEXTS = [
    *(
        "",
        " ",
        "a",
        "true",
        "x.y",
        "-n",
        ".",
        "..",
        "/",
        "/tmp",
        "/workspace",
        "../..",
        "/proc/self/mem",
        "/dev/null",
    ),
    *(
        "a/b",
        "a\0b",
        "a\nb",
        "a=b",
        "a:b",
        "a,b",
        "%s%n",
        "{}",
        "'\"",
        "$(x)",
        "*",
        "報告",
        "٣",
        "\U0010ffff",
        "0",
        "-1",
    ),
    *(
        "9" * 30,
        "x" * 255,
        "x" * 256,
        "x" * 5000,
        "a/" * 2100,
        "root",
        "1234",
        "4294967294",
        "local",
        "main",
        "sb-",
    ),
    *(
        "127.0.0.1:1",
        "127.0.0.1:1/a:b",
        "http://127.0.0.1:1/",
        "https://[::1",
        "file:///",
        "*.",
        "127.0.0.0/33",
    ),
    *(
        "*** Begin Patch\n*** End Patch",
        "*** Begin Patch\n*** Update File: a\n@@\n-a\n*** End Patch",
        "@@\n+a",
    ),
]
NUMBERS = [
    0,
    0,
    1,
    1,
    2,
    8,
    64,
    80,
    0o644,
    1000,
    65535,
    65536,
    2**31 - 1,
    2**32 - 1,
    2**63 - 1,
    2**64 - 1,
    -1,
    -(2**31),
]
FLOATS = [0.0, 0.5, 1.0, -1.0, 1e308, float("nan"), float("inf")]
BYTES = [b"", b"a", b"\0", b"\xff\xfe", b"/", bytes(1024), b"\x1f\x8b\x08" + bytes(40), b"x" * 513]


def value_for(field, names, rng):
    if field.type == Field.TYPE_STRING:
        known = names.get(field.name)
        return known if known and rng.random() < 0.85 else rng.choice(TEXTS)
    if field.type == Field.TYPE_ENUM:
        return rng.choice([*field.enum_type.values_by_number, 99, -1])
    pools = {Field.TYPE_BYTES: BYTES, Field.TYPE_BOOL: [False, True], Field.TYPE_DOUBLE: FLOATS}
    return rng.choice(pools.get(field.type, NUMBERS))


def fill(message, names, rng, depth=0):
    """Sets few fields, so that a request often gets past the first checks."""
    fields = message.DESCRIPTOR.fields
    for field in fields:
        needed = field.name in names or field.name in ("command", "argv", "header", "start", "open")
        if depth > 4 or rng.random() > (0.9 if needed else min(0.6, 2 / len(fields))):
            continue
        for _ in range(rng.choice([1, 1, 2]) if field.is_repeated else 1):
            try:
                _set(message, field, names, rng, depth)
            except ValueError:
                continue  # The number does not fit the field.
    return message


def _set(message, field, names, rng, depth):
    current = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, value = rng.choice(TEXTS), field.message_type.fields_by_name["value"]
        if value.message_type:
            fill(current[key], names, rng, depth + 1)
        else:
            current[key] = value_for(value, names, rng)
    elif field.message_type:
        part = current.add() if field.is_repeated else current
        part.SetInParent()
        fill(part, names, rng, depth + 1)
    elif field.is_repeated:
        current.append(value_for(field, names, rng))
    else:
        setattr(message, field.name, value_for(field, names, rng))


class Subjects:
    """Real resources for requests to name, made again when a request has ended them."""

    def __init__(self, server):
        self.server, self.yard = server, server.client()
        self.box = self.agent = None

    def names(self, method):
        if self.box is None or self.yard.get(self.box.id).state != "running":
            self.server.delete_everything()
            self.box, self.agent = self.yard.create(), None
            self.box.spawn("cat >/dev/null", process_id="job", keep_stdin_open=True).detach()
            self.snapshot = self.box.snapshot(scope="workspace").id
        names = {"sandbox": self.box.id, "snapshot": self.snapshot}
        if (
            "process_id" in method.input_type.fields_by_name
            and "command" not in method.input_type.fields_by_name
        ):
            names["process_id"] = "job"
        if "Agent" in method.name:
            if self.agent is None or not self.yard.agents.list(agent="hello"):
                self.agent = self.yard.agents.deploy(REPOSITORY / "examples/agents/hello")
            names = {"instance": self.agent.id, "agent": "hello"}
        return names


@pytest.fixture(scope="module")
def subjects():
    # Whatever a request names, the server has nowhere to go but loopback.
    config = {
        "sandboxes": {"max_count": 40},
        "calls": {"heartbeat_seconds": 0.2},
        "network": {"resolver": "127.0.0.1:1", "connect_timeout": 1},
        "providers": {"local": {"images": {"allow_unlisted": False}}},
    }
    alone = (
        ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"] if os.geteuid() == 0 else []
    )
    with Server(config, prefix=alone) as server:
        yield Subjects(server)


@pytest.mark.parametrize("name", METHODS)
def test_no_request_gives_an_internal_error_or_hangs(subjects, name):
    method, rng = METHODS[name], random.Random(name)
    faults, sent = [], set()
    with grpc.insecure_channel(subjects.server.address) as channel:
        for _ in range(ROUNDS):
            names = subjects.names(method)
            count = rng.randrange(4) if method.client_streaming else 1
            requests = [fill(request_class(method)(), names, rng) for _ in range(count)]
            # A request with few fields has few forms.
            if (form := str(requests)) in sent:
                continue
            sent.add(form)
            code, text, _ = call(channel, method, requests, most_replies=3)
            timed_out = code == "DEADLINE_EXCEEDED" and text == "Deadline Exceeded"
            if timed_out or code in ("INTERNAL", "UNKNOWN", "UNIMPLEMENTED"):
                faults.append((code, text, form[:1500]))
    subjects.box = None if subjects.yard.count() > 20 else subjects.box
    assert not faults, subjects.server.log[-3000:]
