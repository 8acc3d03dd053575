"""How the guest starts and ends, and whom it serves."""

import asyncio
import os
import random
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from guest.rig import NAMESPACES, TOKEN, eventually, read_until
from harness import require, require_root
from sandyard.errors import GuestError, ResourceExhausted, SandyardError, Unsupported
from sandyard.v1.process_pb2 import ProcessResult
from sandyard_server.providers.guest import DEADLINE_EXIT_CODE, GuestConnection, token_hash, unix_dialer
from sandyard_server.providers.guest.channel import Channel, Channels
from sandyard_server.providers.guest.wire import HEADER, U32, Ask, Frame, blob, frame, text


async def test_only_the_token_is_served(guest):
    for token in (b"", TOKEN[:-1], token_hash(TOKEN).encode(), bytes(400)):
        with pytest.raises(GuestError, match="token"):
            await GuestConnection(guest.dial, token).ping()


@pytest.mark.parametrize("size", [1, 55, 56, 64, 255])
async def test_a_token_of_any_size_is_hashed_right(launch, size):
    token = random.Random(size).randbytes(size)
    await GuestConnection(launch("--token-hash", token_hash(token)).dial, token).ping()


async def test_another_version_and_an_unknown_request_are_unsupported(guest):
    with Channel(await guest.dial(), 30, set()) as channel:
        await channel.send(frame(Ask.HELLO, U32.pack(2) + U32.pack(1000) + blob(TOKEN)))
        with pytest.raises(Unsupported, match="protocol 1"):
            await channel.receive()
    with pytest.raises(Unsupported):
        await Channels(guest.dial, TOKEN, 30).call(127)


async def test_strangers_are_bounded_and_shut_nobody_out(guest):
    loop = asyncio.get_running_loop()
    strangers = [await guest.dial() for _ in range(300)]
    await guest.connection.ping()
    assert await loop.sock_recv(strangers[0], 1) == b""
    strangers[-1].send(HEADER.pack(513, Ask.HELLO))
    assert await loop.sock_recv(strangers[-1], 1) == b""
    for stranger in strangers:
        stranger.close()


async def test_malformed_requests_get_errors(guest):
    await guest.run(["true"], process_id="x")
    rng, channels, refused = random.Random(6), Channels(guest.dial, TOKEN, 30), 0
    harmless = [Ask.RECALL, Ask.EXEC, Ask.ATTACH, Ask.STDIN, Ask.SIGNAL, Ask.RESIZE, Ask.ACCEPT, Ask.STAT]
    parts = [text("x"), text(""), b"\0", b"\xff" * 4, bytes(8), blob(b"no end"), text("a\0b")]
    for _ in range(600):
        try:
            with await channels.open(
                rng.choice(harmless), *rng.choices(parts, k=rng.randrange(6))
            ) as channel:
                assert (await channel.receive())[0] in (Frame.DONE, Frame.PROCESS)
        except SandyardError as error:
            assert not isinstance(error, GuestError)
            refused += 1
    assert refused > 300


async def test_the_workload_cannot_signal_or_inspect_it(launch):
    require("setpriv")
    guest = launch(wrapper=[*NAMESPACES, "setpriv", "--bounding-set=-sys_ptrace,-sys_admin,-perfmon"])
    await guest.output("for name in TERM KILL STOP INT HUP SEGV CHLD PIPE; do kill -$name 1; done")
    for path in ("/proc/1/mem", "/proc/1/environ", "/proc/1/fd/3", "/proc/$PPID/mem"):
        assert b"denied" in (await guest.run(f"exec <{path}")).stderr


async def test_values_are_remembered_up_to_a_limit(guest):
    connection = guest.connection
    for key, value in [("a", b"1"), ("b", b""), ("a", bytes(1 << 20))]:
        await connection.remember(key, value)
    with pytest.raises(ResourceExhausted):
        await connection.remember("b", bytes(1 << 20))
    assert [await connection.recall(key) for key in "abc"] == [bytes(1 << 20), b"", None]


async def test_it_ends_itself_at_the_latest_deadline(launch):
    guest = launch("--deadline", "1000")
    await guest.connection.set_deadline(0.05)
    assert await asyncio.to_thread(guest.process.wait) == DEADLINE_EXIT_CODE
    with pytest.raises(GuestError):
        await guest.connection.ping()


async def test_outside_a_namespace_it_takes_its_workload_along(launch):
    guest = launch(wrapper=[])
    pid = int(await guest.output("setsid sleep 300 & echo $!"))
    guest.process.send_signal(signal.SIGTERM)
    assert guest.process.wait() == 0
    status = Path(f"/proc/{pid}/stat")
    assert not status.exists() or ") Z " in status.read_text()


@pytest.mark.parametrize("identity", ["--map-root-user", "--map-user=1234"])
async def test_it_works_with_a_single_user(launch, work, identity):
    guest = launch(
        wrapper=["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--map-group=0", identity]
    )
    uid = await guest.output("id -u")
    assert await guest.output("id -u", user=uid) == uid
    assert (await guest.write(work / "file", b"x")).uid == int(uid)
    failure = (await guest.run("true", user="77")).result.failed_to_start
    assert failure.cause == ProcessResult.FailedToStart.CAUSE_BAD_USER


async def test_commands_join_the_cgroups_and_memory_kills_are_told_apart(launch, work):
    (work / "events").write_text("oom_kill_disable 0\noom_kill 4\n")
    with (work / "tasks").open("ab") as tasks, (work / "events").open("rb") as events:
        fds = tasks.fileno(), events.fileno()
        guest = launch("--cgroup-fd", fds[0], "--oom-fd", fds[1], fds=fds)
    assert not (await guest.run("kill -KILL $$")).result.out_of_memory
    assert (await guest.run(f"echo oom_kill 5 >{work}/events; kill -KILL $$")).result.out_of_memory
    assert await guest.read(work / "tasks") == b"000"


async def test_kills_and_timeouts_work_at_the_process_limit(launch, binary, work):
    require_root()
    program = shutil.copy(binary, work)
    limited = ["prlimit", "--nproc=3", "setpriv", "--reuid=61873", "--regid=61873", "--clear-groups"]
    guest = launch(program=program, wrapper=[*NAMESPACES, *limited])
    events = guest.exec("echo up; exec sleep 300", process_id="x")
    await read_until(events, b"up")
    failure = (await guest.run(["true"])).result.failed_to_start
    assert failure.cause == ProcessResult.FailedToStart.CAUSE_NO_RESOURCES
    await guest.connection.signal("x", 0)
    await events.aclose()
    assert (await guest.run(["true"])).code == 0


async def test_folders_are_made_for_the_user(launch, work):
    require_root()
    for name in ("had", "given"):
        (work / name).mkdir()
    folders = ["--make-dir", f"{work}/a/b/", "--make-dir", work / "had", "--own-dir", work / "given"]
    await launch("--owner", "12:13", *folders).connection.ping()
    assert {path.name: path.stat().st_uid for path in work.rglob("*")} == {
        "a": 0,
        "b": 12,
        "had": 0,
        "given": 12,
    }


async def test_an_installed_copy_serves_a_path(binary, work):
    subprocess.run([binary, "install", work], check=True)
    ours, theirs = socket.socketpair()
    serve = ["serve", "--token-hash", token_hash(TOKEN), "--listen", work / "socket"]
    command = [work / "sandyard-guest", *serve, "--ready-fd", str(theirs.fileno())]
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()]) as process:
        try:
            theirs.close()
            assert ours.recv(2) == b"\n"
            await GuestConnection(unix_dialer(work / "socket"), TOKEN).ping()
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "usage"),
        (["serve"], "--token-hash"),
        (["serve", "--token-hash", "abc"], "--token-hash"),
        (["serve", "--listen-fd", "99"], "--listen-fd"),
        (["serve", "--deadline", "-1"], "--deadline"),
        (["serve", "--spool"], "--spool"),
        (["install", "/no/where"], "/no/where"),
    ],
)
def test_a_bad_command_line_is_named(binary, arguments, named):
    done = subprocess.run([binary, *arguments], capture_output=True, text=True)
    assert (done.returncode, named in done.stderr) == (125, True)


async def test_ended_work_leaves_no_descriptor_or_process(guest, work):
    require_root()
    before = len(os.listdir(f"/proc/{guest.pid}/fd"))
    await guest.run(["cat"], stdin=b"x")
    await guest.run(["true"], terminal={})
    await guest.run(["nope"], keep_stdin_open=True)
    await guest.write(work / "file", b"x")

    async def tidy():
        # A spare supervisor stays for a while.
        children = Path(f"/proc/{guest.pid}/task/{guest.pid}/children").read_text()
        return len(children.split()) <= 1 and len(os.listdir(f"/proc/{guest.pid}/fd")) <= before + 1

    await eventually(tidy)
