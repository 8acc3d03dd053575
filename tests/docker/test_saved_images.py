"""Snapshots and builds, through the provider's own interface, with an eye on what the daemon holds."""

import itertools
import secrets
from contextlib import aclosing

import pytest

from harness import images
from sandyard.errors import DataLoss, ImageError, InvalidArgument, Unsupported
from sandyard.v1.process_pb2 import Command
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxSpec
from sandyard_server.caller import Caller, Role
from sandyard_server.providers import Bind, Launch, ProviderContext
from sandyard_server.providers.connection import Reading, Start
from sandyard_server.providers.docker import DockerProvider
from sandyard_server.tasks import Tasks

pytestmark = pytest.mark.targets("docker")


class Bench:
    def __init__(self, provider):
        self.provider = provider
        self.connections = {}
        self._numbers = itertools.count()

    async def create(self, snapshot_id="", binds=(), **spec):
        sandbox = Sandbox(id=f"sb-{next(self._numbers)}", spec=SandboxSpec(**spec), generation=1)
        self.connections[sandbox.id] = None
        launch = Launch(sandbox, b"token", print, list(binds), snapshot_id=snapshot_id)
        sandbox.image_config.CopyFrom((await self.provider.create(launch)).image_config)
        self.connections[sandbox.id] = await self.provider.connect(sandbox, launch.token)
        return sandbox

    async def run(self, sandbox, script):
        command = Command(argv=["/bin/sh", "-ec", script], cwd="/", env={"PATH": "/bin"})
        start = Start(secrets.token_hex(8), command, bytes(16))
        async with aclosing(self.connections[sandbox.id].exec(start, Reading())) as stream:
            events = [event async for event in stream]
        output = b"".join(event.output.data for event in events).decode()
        assert events[-1].result.HasField("exited") and events[-1].result.exited.code == 0, output
        return output

    async def delete_all(self):
        while self.connections:
            sandbox_id, connection = self.connections.popitem()
            if connection:
                await connection.close()
            await self.provider.delete(sandbox_id)


@pytest.fixture
async def bench(request, target, tmp_path):
    target.daemon.load(images.busybox().archive)
    options = {
        "host": target.daemon.url,
        "default_image": images.busybox().tag,
        **getattr(request, "param", {}),
    }
    tasks = Tasks()
    context = ProviderContext("docker", secrets.token_hex(6), tmp_path, options, None, tasks, print)
    before = {image["Id"] for image in target.daemon.images()}
    bench = Bench(DockerProvider(context))
    yield bench
    await bench.delete_all()
    await bench.provider.close()
    await tasks.close()
    added = [image for image in target.daemon.images() if image["Id"] not in before]
    assert not [image for image in added if "sandyard.test/" not in str(image["RepoTags"])]


async def folder(**files):
    yield images.tar(*(images.file(name, content) for name, content in files.items()))


async def test_deleting_a_snapshot_spares_what_was_made_from_it(target, bench):
    image = images.derive(
        images.busybox(), "sandyard.test/settings:1", User="7", Entrypoint=["x"], Env=["A=1"]
    )
    target.daemon.load(image.archive)
    first = await bench.create(image=image.tag)
    await bench.run(first, "echo 1 >/workspace/one; rm /bin/vi")
    await bench.provider.snapshot(first, "sn-1", [])
    second = await bench.create("sn-1")
    await bench.provider.stop(second)
    await bench.provider.delete_snapshot("sn-1")
    await bench.provider.delete_snapshot("sn-1")
    with pytest.raises(DataLoss, match="sn-1"):
        await bench.create("sn-1")
    await bench.provider.start(Launch(second, b"token", print))
    await bench.run(second, "echo 2 >/etc/two")
    await bench.provider.snapshot(second, "sn-2", [])
    third = await bench.create("sn-2")
    await bench.provider.delete_snapshot("sn-2")
    assert await bench.run(third, "test ! -e /bin/vi; cat /workspace/one /etc/two") == "1\n2\n"
    assert third.image_config == first.image_config


async def test_what_is_excluded_is_in_no_layer(target, bench):
    secret = secrets.token_hex(16)
    box = await bench.create()
    await bench.run(
        box,
        f"mkdir -p /real/keys; ln -s real /link; echo {secret} >/real/keys/a; ln /real/keys/a /real/z;"
        f"echo kept >/real/{'long' * 40}; chown 5:6 /real/long*; rm /bin/vi",
    )
    skipped = await bench.provider.snapshot(box, "sn-1", ["/link/keys", "/absent/path"])
    assert skipped == ["/real/z: a hard link to a file that is left out"]
    (name,) = [
        tag for each in target.daemon.images() for tag in each["RepoTags"] or [] if tag.endswith(":sn-1")
    ]
    assert secret.encode() not in target.daemon.api.get(f"/images/{name}/get").raise_for_status().content
    with pytest.raises(ImageError, match="is a snapshot"):
        await bench.create(image=name)
    copy = await bench.create("sn-1")
    await bench.provider.delete_snapshot("sn-1")
    assert await bench.run(copy, "test ! -e /bin/vi; cat /real/*; stat -c %u:%g /real/*") == "kept\n5:6\n"
    assert await bench.run(box, "cat /link/keys/a") == f"{secret}\n"


async def test_a_read_only_sandbox_saves_its_writable_folders_but_no_mount(bench, tmp_path):
    (host := tmp_path / "host").mkdir()
    (host / "theirs").touch()
    first = await bench.create(read_only_root=True, binds=[Bind(host, "/workspace/mounted", True)])
    await bench.run(first, "cd /workspace; ls mounted/theirs; touch gone a /tmp/t; ln a b")
    await bench.provider.snapshot(first, "sn-1", [])
    second = await bench.create("sn-1", read_only_root=True)
    await bench.run(second, "rm /workspace/gone")
    await bench.provider.snapshot(second, "sn-2", [])
    third = await bench.create("sn-2")
    for name in ("sn-1", "sn-2"):
        await bench.provider.delete_snapshot(name)
    listing = await bench.run(third, "find /workspace /tmp -type f | sort | xargs stat -c '%n %h'")
    assert listing == "/tmp/t 1\n/workspace/a 2\n/workspace/b 2\n"


async def test_a_dockerfile_is_built_without_a_network(bench):
    dockerfile = f"FROM {images.busybox().tag}\nCOPY note /note\nRUN ls /sys/class/net >/nets\n"
    lines = []
    image = await bench.provider.build(folder(Dockerfile=dockerfile, note="hi\n"), lines.append)
    assert any("COPY note" in line for line in lines)
    box = await bench.create(image=image)
    await bench.provider.delete_build(image)
    assert await bench.run(box, "cat /note /nets") == "hi\nlo\n"


async def test_a_failed_build_says_why_and_leaves_no_container(target, bench):
    before = len(target.daemon.containers())
    with pytest.raises(ImageError, match=r"non-zero code: 3.*no network"):
        await bench.provider.build(
            folder(Dockerfile=f"FROM {images.busybox().tag}\nRUN touch /a\nRUN exit 3\n"), print
        )
    with pytest.raises(InvalidArgument, match="no Dockerfile"):
        await bench.provider.build(folder(README="hi"), print)
    assert len(target.daemon.containers()) == before


@pytest.mark.parametrize(
    ("bench", "allowed"),
    [({}, [Role.ADMIN]), ({"builders": "everyone"}, [Role.NORMAL, Role.ADMIN]), ({"builds": "off"}, [])],
    indirect=["bench"],
)
async def test_the_operator_says_who_may_build(bench, allowed):
    callers = [Caller("team", role, "ann") for role in (Role.NORMAL, Role.ADMIN)]
    assert [caller.role for caller in callers if not bench.provider.build_refusal(caller)] == allowed


async def test_a_host_folder_cannot_stand_in_for_the_engines(bench, tmp_path):
    with pytest.raises(InvalidArgument, match="nothing can be mounted at /run/sandyard-engine"):
        await bench.create(binds=[Bind(tmp_path, "/run/sandyard-engine", False)])


@pytest.mark.parametrize("bench", [{"runtime": "runsc"}], indirect=True)
async def test_a_build_is_refused_where_the_operator_wants_more_isolation(bench):
    with pytest.raises(Unsupported, match="outside runsc"):
        await bench.provider.build(folder(Dockerfile=f"FROM {images.busybox().tag}\n"), print)
