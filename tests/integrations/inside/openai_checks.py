import io
import json
import os
import sys
from pathlib import Path

import httpx
import pytest
from agents.sandbox import Manifest, SandboxAgent, SandboxPathGrant, SandboxRunConfig, errors
from agents.sandbox.entries import Dir, File, InContainerMountStrategy, RcloneMountPattern, S3Mount
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec, NoopSnapshotSpec
from agents.sandbox.types import User
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from agents import RunConfig, Runner
from sandyard import AsyncClient, Unavailable, Unsupported
from sandyard.integrations.openai_agents import SandboxSettings, SandyardClient, SandyardOptions

pytestmark = pytest.mark.anyio
OPTIONS = SandyardOptions(settings=SandboxSettings(image=os.environ["IMAGE"]), exposed_ports=(8000,))
PATCH = """*** Begin Patch
*** Update File: app/sum.py
@@
-print(2 - 3)
+print(2 + 3)
*** End Patch"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client():
    yield (client := SandyardClient())
    await client.close()
    async with AsyncClient() as yard:
        assert await yard.list({"framework": "openai-agents"}) == []


@pytest.fixture
async def session(client):
    manifest = Manifest(users=[User(name="ada")], environment=Environment(value={"GREETING": "hi"}))
    session = await client.create(manifest=manifest, options=OPTIONS)
    async with session:
        yield session
    await client.delete(session)


async def test_an_agent_edits_and_runs_code(client):
    model = ScriptedModel(
        [
            [ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="c1", input=PATCH)],
            [function_call("exec_command", {"cmd": "echo sum=$(python3 app/sum.py)"}, call_id="c2")],
            [assistant_message("done")],
        ]
    )
    manifest = Manifest(entries={"app": Dir(children={"sum.py": File(content=b"print(2 - 3)\n")})})
    sandbox = SandboxRunConfig(client=client, snapshot=NoopSnapshotSpec())
    result = await Runner.run(
        SandboxAgent(name="coder", model=model, default_manifest=manifest),
        "Fix it.",
        run_config=RunConfig(sandbox=sandbox, tracing_disabled=True),
    )
    model.assert_complete()
    outputs = [str(item.output) for item in result.new_items if item.type == "tool_call_output_item"]
    assert "sum=5" in outputs[-1]
    assert "exited with code 0" in outputs[-1]


async def test_commands_and_files_follow_the_manifest(session):
    assert (await session.exec("echo $GREETING $PWD $(id -un)", user="ada")).stdout == b"hi /workspace ada\n"
    await session.write(Path("a/b.bin"), io.BytesIO(b"\xff\0"))
    assert (await session.read(Path("a/b.bin"))).read() == b"\xff\0"
    assert await session.read_bounded(Path("a/b.bin"), max_bytes=1) == b"\xff"
    await session.exec("chmod 600 a/b.bin; ln -s /etc out")
    with pytest.raises(errors.WorkspaceArchiveReadError):
        await session.read(Path("a/b.bin"), user="ada")
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("absent"))
    with pytest.raises(errors.InvalidManifestPathError):
        await session.read(Path("out/passwd"))
    with pytest.raises(errors.ExecTimeoutError):
        await session.exec("sleep 100", timeout=0.2)


async def read_until(session, update, text):
    seen = update.output
    for _ in range(200):
        if text in seen or update.process_id is None:
            break
        update = await session.pty_write_stdin(session_id=update.process_id, chars="\n")
        seen += update.output
    assert text in seen
    return update


async def test_a_terminal_takes_input_and_a_port_is_reachable(session):
    update = await session.pty_exec_start(
        "read x; test -t 0 && echo got $x; exit 3", tty=True, yield_time_s=0
    )
    number = update.process_id
    update = await session.pty_write_stdin(session_id=number, chars="é\n", yield_time_s=30)
    assert "got é" in update.output.decode()
    assert (update.exit_code, update.process_id) == (3, None)
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=number, chars="more")

    flood = await session.pty_exec_start("seq 1000000", yield_time_s=30)
    assert b"characters are left out" in flood.output
    assert flood.output.endswith(b"\n1000000\n")

    await session.write(Path("page"), io.BytesIO(b"served"))
    serving = await session.pty_exec_start("python3 -m http.server -b 127.0.0.1", tty=True, yield_time_s=0)
    await read_until(session, serving, b"Serving")
    async with httpx.AsyncClient() as web:
        assert (
            await web.get((await session.resolve_exposed_port(8000)).url_for("http") + "page")
        ).text == "served"
    with pytest.raises(errors.ExposedPortUnavailableError):
        await session.resolve_exposed_port(8001)
    await session.pty_terminate_all()
    assert (
        await session.exec("for i in $(seq 300); do pidof python3 || exit 0; sleep .1; done; exit 1")
    ).ok()


@pytest.mark.parametrize("deleted", [False, True])
async def test_a_session_resumes_in_its_sandbox_or_from_its_snapshot(client, tmp_path, deleted):
    manifest = Manifest(entries={"brief": File(content=b"fresh", ephemeral=True)})
    first = await client.create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path), options=OPTIONS
    )
    async with first:
        await first.exec("mkdir d; echo work >d/kept; ln -s d/kept link; echo changed >brief; touch /outside")
    (saved,) = tmp_path.glob("*.tar")
    assert b"changed" not in saved.read_bytes()
    state = json.dumps(client.serialize_session_state(first.state))
    if deleted:
        await client.delete(first)
    second = await client.resume(client.deserialize_session_state(json.loads(state)))
    async with second:
        assert (await second.exec("cat link brief")).stdout == b"work\nfresh"
        assert (await second.exec("test -e /outside")).ok() != deleted
    assert (second.state.sandbox_id != first.state.sandbox_id) == deleted
    await client.delete(second)


async def test_a_host_path_grant_is_a_read_only_mount(client):
    grant = SandboxPathGrant(path="/mnt/granted", host_path=sys.prefix, read_only=True)
    session = await client.create(manifest=Manifest(extra_path_grants=(grant,)))
    async with session:
        assert b"home" in (await session.read(Path("/mnt/granted/pyvenv.cfg"))).read()
        assert (await session.exec("grep ' /mnt/granted [^ ]* ro,' /proc/mounts")).ok()
    await client.delete(session)


async def test_a_mount_entry_is_refused(client):
    bucket = S3Mount(bucket="b", mount_strategy=InContainerMountStrategy(pattern=RcloneMountPattern()))
    with pytest.raises(Unsupported, match="data"):
        await client.create(manifest=Manifest(entries={"data": bucket}))


async def test_an_absent_server_is_named(tmp_path):
    with pytest.raises(Unavailable, match="sandyard serve"):
        await SandyardClient(f"unix://{tmp_path}/none").create()
