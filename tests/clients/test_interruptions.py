"""Cut connections, a killed server and cancellation."""

import hashlib
import random

from harness import wait_until
from sandyard_conformance.relay import Relay


def digest(data):
    return hashlib.sha256(data).hexdigest()


def test_work_is_resumed_and_nothing_happens_twice(project, new_server):
    server = new_server()
    box = server.client().create()
    # More than any client buffers, so that the cut falls inside the download.
    huge = random.Random(0).randbytes(1_000_003) * 40
    box.write_file("huge", huge)
    box.write_file("unmoved", "x\n")

    def interfere(action):
        if action.startswith("lose "):
            relay.swallowing = True
            yield
            wait_until(lambda: box.exists(action.removeprefix("lose ")), 60, "the request to arrive")
            relay.cut()
            return
        if action == "kill server":
            server.kill()
            yield
            server.start()
        else:
            relay.cut()
            if action == "restart sandbox":
                relay.refusing = True
                box.stop()
                box.start()
                relay.refusing = False
            yield
        if box.exists(action):
            box.write_file(f"{action}.go", "")

    with Relay(server) as relay:
        reports = project.drive(
            "recovery", box.id, interfere, address=relay.address, token=server.token("default")
        )
    whole = digest(b"first\n" + b"".join(b"%d\n" % number for number in range(1, 50_001)))
    assert reports == {
        "lost reply": [0, "input", ""],
        "lost move": "UNAVAILABLE",
        "download": digest(huge),
        "cut": ["no error", whole],
        "kill server": ["no error", whole],
        "restart sandbox": ["ABORTED", digest(b"first\n")],
    }
    assert relay.connections >= 7
    for name in ("exec", "cut", "kill server", "restart sandbox"):
        assert box.read_file(name) == b"x\n", name


def test_cancelling_kills_an_exec_but_not_a_wait(project, server, box):
    def await_start(_):
        wait_until(lambda: box.exists("started"), 60, "the command to start")
        yield

    box.write_file("kept", "old")
    assert project.drive("cancellation", box.id, await_start, address=server.address) == {
        "exec": True,
        "killed": 137,
        "wait": True,
        "went on": [0, "early\nlate", ""],
        "broken source": True,
        "closed": "FAILED_PRECONDITION",
    }
    assert box.read_file("kept") == b"old"
