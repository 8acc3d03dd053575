"""Sandboxes made from OCI images."""

import secrets
import threading
import time

import pytest

import sandyard
from sandyard.v1 import sandbox_pb2
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_conformance import FULL_SIZE, images, wait_until
from sandyard_conformance.probes import plain_stub, shell
from sandyard_conformance.registry import MockRegistry

pytestmark = pytest.mark.needs("images")


@pytest.fixture
def available(target, server):
    def add(image):
        target.add_image(server, image.archive, image.tag)
        return image.tag

    return add


@pytest.fixture
def registry():
    with MockRegistry() as mock:
        yield mock


@pytest.fixture
def start_pulling_server(target, new_server, registry):
    return lambda: new_server(target.reach_registry(registry.port))


def never_seen_before():
    """Its top layer has to be fetched, whatever the provider has kept."""
    return images.derive(images.busybox(), "unused:1", images.file("mark", secrets.token_hex(8)))


@pytest.mark.needs("multiple_users")
def test_the_images_settings_hold_unless_the_caller_overrides_them(available, create, capabilities):
    image = images.derive(
        images.busybox(),
        "sandyard.test/kit:1",
        *map(images.folder, ["opt", "opt/kit", "opt/kit/bin"]),
        images.file("opt/kit/bin/tool", '#!/bin/sh\necho "$A $(id -u) $(pwd)"\n', mode=0o755),
        images.file("etc/profile", "PATH=/bin\n"),
        Env=["PATH=/opt/kit/bin:/usr/bin:/bin", "A=img"],
        WorkingDir="/srv/job",
        User="1234",
    )
    plain, overridden = create(image=available(image)), create(image=image.tag, env={"A": "create"})
    boxes = [(plain, "img"), (overridden, "create")]
    if "filesystem_snapshots" in capabilities:
        saved = plain.snapshot(scope="filesystem")
        boxes.append((create(image=None, snapshot=saved.id), "img"))
    for box, value in boxes:
        assert shell(box, ["tool"]) == shell(box, "tool") == f"{value} 1234 /srv/job\n"
        assert shell(box, ["tool"], env={"A": "exec"}) == "exec 1234 /srv/job\n"


@pytest.mark.needs("streaming")
def test_the_entrypoint_runs_with_the_images_arguments_or_the_callers(available, create):
    tag = available(
        images.derive(images.static(), "sandyard.test/entry:1", Entrypoint=["/hello"], Cmd=["image"])
    )
    for options, expected in (({}, b"hello image\n"), ({"main": ["caller"]}, b"hello caller\n")):
        box = create(image=tag, use_entrypoint=True, **options)
        assert b"".join(entry.output.data for entry in box.logs(follow=True)) == expected


@pytest.mark.parametrize(
    ("name", "argv"), [("busybox", ["echo", "hello", "you"]), ("static", ["/hello", "you"])]
)
def test_a_bare_image_runs_commands_and_moves_files(available, create, name, argv):
    box = create(image=available(getattr(images, name)()))
    assert shell(box, argv) == "hello you\n"
    box.write_file("deep/a.bin", b"\x00\xff")
    assert [entry.name for entry in box.list_dir("deep")] == ["a.bin"]
    assert box.read_file("deep/a.bin") == b"\x00\xff"


def test_a_script_on_an_image_with_no_shell_says_so(available, create):
    result = create(image=available(images.static())).exec("echo hi")
    assert result.exit_code == 127 and "no shell" in result.message


def test_failed_and_cancelled_creates_leave_nothing_and_a_good_one_starts(
    target, start_pulling_server, registry, create
):
    server = start_pulling_server()
    yard = server.client()
    missing = f"{registry.address}/team/tool:missing"
    failures, cancellations = (50, 10) if FULL_SIZE else (4, 2)
    for _ in range(failures):
        with pytest.raises(sandyard.ImageError, match=missing):
            create(on=yard, image=missing)

    image, released = never_seen_before(), threading.Event()
    reference, top = registry.add(image, "team/tool:1"), registry.digest(image.layers[-1])
    registry.intercept = lambda request: top in request.path and released.wait(120) and None
    request = CreateSandboxRequest(spec={"provider": target.provider, "image": reference})
    with plain_stub(server) as stub:
        calls = [stub.CreateSandbox.future(request) for _ in range(cancellations)]
        wait_until(
            lambda: yard.count() == cancellations and any(top in each.path for each in registry.requests)
        )
        for call in calls:
            call.cancel()
    for box in yard.list():
        box.delete()
    released.set()

    records = yard.list(states=["deleted"])
    reasons = [record.info.ending.reason for record in records]
    assert (len(records), yard.count()) == (failures + cancellations, 0)
    assert reasons.count(sandbox_pb2.END_REASON_IMAGE_PULL_FAILED) == failures
    wait_until(lambda: not any(target.leftovers(server, record.id) for record in records))
    assert len(shell(create(on=yard, image=reference), "cat /mark")) == 16


def test_a_slow_pull_does_not_use_up_the_lifetime(start_pulling_server, registry, create):
    lifetime, delay = (5, 8) if FULL_SIZE else (2, 2.5)
    image = never_seen_before()
    reference, top = registry.add(image, "team/slow:1"), registry.digest(image.layers[-1])
    registry.intercept = lambda request: top in request.path and time.sleep(delay)
    info = (box := create(on=start_pulling_server().client(), image=reference, ttl=lifetime)).info

    def since(moment, later):
        return (later.ToMilliseconds() - moment.ToMilliseconds()) / 1000

    assert since(info.create_time, info.start_time) >= delay
    assert since(info.start_time, info.expire_time) == pytest.approx(lifetime, abs=0.1)
    ending = box.wait()
    assert ending.reason == sandbox_pb2.END_REASON_EXPIRED
    assert since(info.start_time, ending.time) >= lifetime - 0.1
