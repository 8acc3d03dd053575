import asyncio
import random
import signal

import pytest

from guest.rig import TOKEN, collect, eventually, read_until
from harness import require_root
from sandyard.errors import AlreadyExists, FailedPrecondition, GuestError, NotFound, OutOfRange
from sandyard.v1.process_pb2 import Input, ProcessResult, TerminalSize
from sandyard_server.providers.connection import Reading
from sandyard_server.providers.guest import GuestConnection

Cause = ProcessResult.FailedToStart.Cause


async def test_streams_stay_apart_and_unchanged(guest):
    ran = await guest.run(r"cat; printf 'a\377\000z'; printf '\n\nwarn' >&2; exit 3")
    assert (ran.stdout, ran.stderr, ran.code) == (b"a\xff\0z", b"\n\nwarn", 3)
    assert (ran.result.stdout_size, ran.result.stderr_size) == (4, 6)


async def test_a_command_inherits_nothing(guest, work):
    assert await guest.output(["env"], env={"A": "x=y", "HOME": "/h"}) in ("A=x=y\nHOME=/h", "HOME=/h\nA=x=y")
    assert await guest.output(["ls", "/proc/self/fd"]) == "0\n1\n2\n3"
    masks = await guest.output(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])
    assert masks.split()[1::2] == ["0" * 16] * 2
    assert (
        await guest.output("pwd; umask; cat /proc/self/oom_score_adj", cwd=str(work)) == f"{work}\n0022\n1000"
    )


async def test_a_failed_start_names_its_cause(guest, work):
    (work / "plain").write_text("echo no")
    (work / "orphan").write_text("#!/no/such/interpreter\n")
    (work / "orphan").chmod(0o755)
    for argv, options, cause, named in [
        (["nope-17"], {}, Cause.CAUSE_NOT_FOUND, "nope-17"),
        ([""], {}, Cause.CAUSE_NOT_FOUND, "not found"),
        (["plain"], {"env": {"PATH": str(work)}}, Cause.CAUSE_NOT_EXECUTABLE, "plain"),
        ([f"{work}/orphan"], {}, Cause.CAUSE_NOT_FOUND, "interpreter"),
        (["true"], {"cwd": "/no/where"}, Cause.CAUSE_BAD_CWD, "/no/where"),
        (["true"], {"user": "no-one"}, Cause.CAUSE_BAD_USER, "no-one"),
        (["true"], {"user": "0:no-group"}, Cause.CAUSE_BAD_USER, "no-group"),
    ]:
        failure = (await guest.run(argv, **options)).result.failed_to_start
        assert (failure.cause, named in failure.message) == (cause, True), failure


async def test_a_missing_shell_is_called_that(guest):
    await guest.output("mount -t tmpfs none $(realpath /bin)")
    assert "no shell" in (await guest.run("true")).result.failed_to_start.message


async def test_a_script_with_no_first_line_runs_in_the_shell(guest, work):
    (work / "script").write_text("echo $1")
    (work / "script").chmod(0o755)
    assert await guest.output(["./script", "hi"], cwd=str(work)) == "hi"


async def test_users_come_from_the_sandboxs_own_files(launch, work):
    require_root()
    (work / "home").mkdir(mode=0o777)
    (work / "home").chmod(0o777)
    (work / "passwd").write_text(f"junk\n\nann:x:70:71::{work}/home:/bin/sh\r\nbob:x:72:72::/none:")
    (work / "group").write_text("staff:x:80:bob,ann\nother:x:81:annie\n")
    guest = launch(setup=f"mount --bind {work}/passwd /etc/passwd; mount --bind {work}/group /etc/group")
    script = "echo $(id -u) $(id -G) $HOME >/dev/stdout"
    assert await guest.output(script, user="ann") == f"70 71 80 {work}/home"
    assert await guest.output(script, user="70:other") == f"70 81 {work}/home"
    assert await guest.output(script, user="bob") == "72 72 80 /tmp"
    assert await guest.output(script, user="4321") == "4321 0 /tmp"


async def test_death_by_signal_is_not_an_exit(guest):
    assert (await guest.run("kill -SEGV $$")).result.signalled.signal == signal.SIGSEGV


async def test_an_id_runs_once(guest, work):
    script = f"echo x >>{work}/once; echo out"
    runs = await asyncio.gather(*(guest.run(script, process_id="one") for _ in range(5)))
    assert [ran.stdout for ran in runs] == [b"out\n"] * 5
    with pytest.raises(AlreadyExists):
        await guest.run("true", process_id="one")
    with pytest.raises(NotFound):
        await collect(guest.exec(script, Reading(stdout_offset=2), process_id="forgotten"))
    assert (work / "once").read_text() == "x\n"


async def test_the_last_1024_ended_commands_are_remembered(guest):
    running = await guest.spawn(["sleep", "300"])
    for batch in range(0, 1040, 8):
        await asyncio.gather(*(guest.run([""], process_id=f"n{batch + i}") for i in range(8)))

    async def settled():
        return len(await guest.connection.list_processes()) == 1025

    await eventually(settled)
    listed = await guest.connection.list_processes()
    assert (listed[0].id, listed[0].command_line, listed[0].HasField("result")) == (
        running,
        "sleep 300",
        False,
    )
    assert {"n0", "n32", "n1039"} & {process.id for process in listed} == {"n32", "n1039"}


async def test_a_background_child_lives_on_and_can_still_be_killed(guest, work):
    script = "(until [ -e go ]; do sleep 0.02; done; seq 100000; touch alive; exec sleep 300) & echo up"
    assert await guest.output(script, process_id="bg", cwd=str(work)) == "up"
    (work / "go").touch()

    async def alive():
        return (work / "alive").exists()

    await eventually(alive)
    await guest.connection.signal("bg", signal.SIGKILL)
    assert await guest.count("sleep") == 0
    again = await collect(guest.connection.attach("bg", Reading()))
    assert (again.stdout, again.code) == (b"up\n", 0)


async def test_a_kill_reaches_every_descendant_and_no_one_else(guest):
    await guest.spawn(["sleep", "300"])
    events = guest.exec(
        "(setsid sh -c 'sleep 300 & echo up; wait' &); trap '' TERM; sleep 300", process_id="x"
    )
    await read_until(events, b"up")
    for _ in range(2):
        await guest.connection.signal("x", 0)
        assert await guest.count("sleep") == 1
    result = (await collect(events)).result
    assert (result.signalled.signal, result.timed_out) == (9, False)


async def test_a_timeout_outruns_a_command_that_keeps_forking(guest):
    ran = await guest.run(
        "echo begun; for i in $(seq 300); do setsid sleep 300 & done; wait", timeout={"seconds": 1}
    )
    assert (ran.stdout, ran.result.timed_out, ran.result.out_of_memory) == (b"begun\n", True, False)
    assert await guest.count("sleep") == 0


async def test_other_signals_can_be_caught(guest):
    events = guest.exec("trap 'exit 7' INT; echo up; while :; do sleep 0.1; done", process_id="x")
    await read_until(events, b"up")
    await guest.connection.signal("x", signal.SIGINT)
    assert (await collect(events)).code == 7
    await guest.connection.signal("x", signal.SIGINT)
    with pytest.raises(NotFound):
        await guest.connection.signal("y", signal.SIGINT)


async def test_a_killed_supervisor_loses_the_outcome_and_a_stopped_one_does_not(guest):
    assert (await guest.run("kill -STOP $PPID; exit 4")).code == 4
    assert "supervisor" in (await guest.run("kill -KILL $PPID; exec sleep 300")).result.lost.message


async def test_a_supervisor_that_is_used_again_carries_nothing_over(guest):
    first = await guest.output("echo $PPID", process_id="first", env={"A": "1"}, cwd="/tmp", terminal={})
    events = guest.exec("echo $PPID $A $PWD; read x; ls /proc/self/fd", process_id="x", keep_stdin_open=True)
    assert await read_until(events, b"\n") == f"{first} /\n".encode()
    await guest.connection.signal("first", signal.SIGKILL)
    await guest.connection.write_stdin("x", Input(close=True))
    assert (await collect(events)).stdout == b"0\n1\n2\n3\n"
    assert await guest.output("echo ${#A}", env={"A": "x" * 100_000}) == "100000"


async def test_stdin_repeats_are_skipped(guest):
    events = guest.exec(["cat"], process_id="cat", stdin=b"ab", keep_stdin_open=True)
    assert (await anext(events)).started.stdin_offset == 2
    write = guest.connection.write_stdin
    assert await write("cat", Input(offset=1, data=b"bcd")) == 4
    assert await write("cat", Input(offset=0, data=b"ab")) == 4
    with pytest.raises(OutOfRange):
        await write("cat", Input(offset=5, data=b"?"))
    assert await write("cat", Input(data=b"e", close=True)) == 5
    assert (await collect(events)).stdout == b"abcde"
    assert await write("cat", Input(offset=5, data=b"dropped")) == 12


async def test_much_stdin_flows_while_output_is_read(guest):
    data = random.Random(1).randbytes(12 << 20)
    events = guest.exec(["cat"], process_id="cat", stdin=data[: 3 << 20], keep_stdin_open=True)
    await anext(events)
    reading = asyncio.create_task(collect(events))
    for at in range(3 << 20, len(data), 3 << 20):
        await guest.connection.write_stdin("cat", Input(offset=at, data=data[at : at + (3 << 20)]))
    await guest.connection.write_stdin("cat", Input(close=True))
    assert (await reading).stdout == data


async def test_a_writer_waits_for_a_command_that_does_not_read(guest):
    await guest.spawn(["sleep", "300"], process_id="deaf", stdin=bytes(1 << 20), keep_stdin_open=True)
    writing = asyncio.create_task(guest.connection.write_stdin("deaf", Input(data=b"more")))
    assert not (await asyncio.wait([writing], timeout=0.2))[0]
    await guest.connection.signal("deaf", 0)
    assert await writing == (1 << 20) + 4


async def test_a_terminal_has_a_size_keys_and_an_end(guest):
    script = "echo $TERM >&2; stty size; read x; stty size; cat; echo bye"
    events = guest.exec(script, process_id="tty", terminal={"rows": 30}, keep_stdin_open=True)
    assert await read_until(events, b"80\r\n") == b"xterm-256color\r\n30 80\r\n"
    await guest.connection.resize("tty", TerminalSize(rows=5, columns=6))
    await guest.connection.write_stdin("tty", Input(data=b"\npartial", close=True))
    rest = (await collect(events)).stdout
    assert b"5 6\r\n" in rest
    assert rest.endswith(b"partialbye\r\n")

    events = guest.exec("echo up; exec sleep 300", process_id="key", terminal={}, keep_stdin_open=True)
    await read_until(events, b"up")
    await guest.connection.write_stdin("key", Input(data=b"\x03"))
    assert (await collect(events)).result.signalled.signal == signal.SIGINT
    with pytest.raises(FailedPrecondition):
        await guest.connection.resize(await guest.spawn(["true"]), TerminalSize())


async def test_a_terminal_loses_no_output_at_the_exit(guest):
    assert (await guest.output(["seq", "30000"], terminal={})).split() == [str(n + 1) for n in range(30000)]


async def test_a_terminal_stays_while_the_command_does_not_use_it(guest):
    assert (
        await guest.output("exec </dev/null >/dev/null 2>&1; sleep 0.1; echo hi >/dev/tty", terminal={})
        == "hi"
    )


async def test_heartbeats_keep_a_quiet_stream_open_until_it_is_closed(guest):
    await guest.spawn(["sleep", "300"], process_id="quiet")
    connection = GuestConnection(guest.dial, TOKEN, patience=1)
    reading = asyncio.create_task(collect(connection.attach("quiet", Reading())))
    assert not (await asyncio.wait([reading], timeout=1.4))[0]
    await connection.close()
    with pytest.raises(GuestError):
        await reading
