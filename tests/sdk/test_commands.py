"""Commands through both clients."""

import asyncio
import hashlib
import io
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandyard
from harness import FULL_SIZE, wait_until
from sandyard import AsyncClient


def test_a_result_keeps_bytes_and_streams_apart(handle):
    result = handle.exec(r"printf 'a\377\000\351z'; echo $A >&2; pwd >&2; exit 3", env={"A": "b"}, cwd="/tmp")
    assert (result.stdout, result.stderr, result.exit_code) == (b"a\xff\0\xe9z", b"b\n/tmp\n", 3)
    assert result.stdout_text == "a\ufffd\0\ufffdz"
    assert not (result.ok or result.timed_out or result.out_of_memory or result.truncated)


def test_outcomes_are_told_apart(handle):
    def summary(result):
        return result.outcome, result.exit_code, result.signal, result.timed_out

    assert summary(handle.exec(["nope-17"])) == ("failed_to_start", 127, None, False)
    assert summary(handle.exec("true", cwd="/nowhere")) == ("failed_to_start", None, None, False)
    assert summary(handle.exec("kill -SEGV $$")) == ("signalled", 139, 11, False)
    assert summary(handle.exec("sleep 60", timeout=0.1)) == ("signalled", 137, 9, True)


def test_exec_returns_everything_and_run_says_what_it_cut(handle):
    command = "head -c 20000000 /dev/zero"
    assert handle.exec(command).stdout == bytes(20_000_000)
    cut = handle.run(command)
    assert (len(cut.stdout), cut.stdout_dropped) == (1 << 20, 20_000_000 - (1 << 20))


@pytest.mark.parametrize("call", ["exec", "run"])
def test_a_cap_marks_only_what_it_cuts(handle, call):
    for size, dropped in ((4095, 0), (4096, 0), (4097, 1)):
        result = getattr(handle, call)(f"head -c {size} /dev/zero; exit 5", max_output_bytes=4096)
        assert (len(result.stdout), result.stdout_dropped, result.exit_code) == (size - dropped, dropped, 5)


def test_much_input_flows_while_output_is_read(handle):
    data = random.Random(6).randbytes((96 if FULL_SIZE else 24) << 20)
    result = handle.exec("cat; echo done >&2", stdin=io.BytesIO(data))
    assert (hashlib.sha256(result.stdout).digest(), result.stderr) == (
        hashlib.sha256(data).digest(),
        b"done\n",
    )


def test_input_that_never_ends_does_not_hold_the_call(handle):
    reader, writer = os.pipe()
    os.write(writer, b"abcdef")
    pipe = io.FileIO(reader)
    result = handle.exec("head -c 3", stdin=pipe)
    os.close(writer)
    assert (result.stdout, result.exit_code) == (b"abc", 0)
    assert handle.exec("head -c 3", stdin=bytes(8 << 20)).stdout == bytes(3)


def test_a_failing_source_never_looks_like_the_end_of_input(handle):
    def broken():
        yield b"half"
        raise OSError("the disk went")

    with pytest.raises(OSError, match="the disk went"):
        handle.exec("cat >/dev/null && touch /tmp/whole", stdin=broken())
    assert handle.exec("test -e /tmp/whole").exit_code == 1


def test_a_conversation(handle):
    process = handle.spawn("printf 'Name? '; read name; echo hi $name; cat", keep_stdin_open=True)
    assert next(process).data == b"Name? "
    process.write("Ada\n")
    with pytest.raises(sandyard.DeadlineExceeded):
        process.wait(0.2)
    process.write(b"bye")
    process.close_stdin()
    assert process.wait().stdout == process.wait().stdout == b"hi Ada\nbye"
    assert handle.attach(process.id, stdout_offset=9).wait().stdout == b"Ada\nbye"


def test_signals_and_with_blocks(handle):
    process = handle.spawn("trap 'echo caught; exit 7' USR1; echo ready; while :; do sleep 0.05; done")
    next(process)
    with handle.attach(process.id):
        pass
    process.signal(signal.SIGUSR1)
    assert (process.wait().stdout, process.wait().exit_code) == (b"caught\n", 7)
    process.kill()
    with handle.spawn("sleep 600") as sleeper:
        assert [found.id for found in handle.processes(running_only=True)] == [sleeper.id]
    assert sleeper.wait(60).signal == 9
    with pytest.raises(sandyard.InvalidArgument, match="signal"):
        sleeper.signal(0)


def test_expired_output_is_an_explicit_gap(handle, box):
    size = 100_000_000
    process = box.spawn(f"head -c {size} /dev/zero")
    assert process.wait(max_output_bytes=0).stdout_dropped == size
    late = handle.attach(process.id)
    gap = next(late)
    assert gap.missing > 0 and gap.data == b""
    result = late.wait()
    assert result.truncated and len(result.stdout) + result.stdout_dropped == size


def test_a_wait_with_a_timeout_loses_nothing(handle):
    assert handle.spawn("head -c 60000000 /dev/zero").wait(120).stdout == bytes(60_000_000)
    process = handle.spawn("echo over")
    wait_until(lambda: not process.is_running(), 60, "the command to end")
    assert process.wait(0).stdout == b"over\n"


@pytest.mark.parametrize("connect", ["async"], indirect=True)
def test_a_dropped_handle_ends_its_call(handle):
    process = handle.spawn("sleep 600")
    call = process._inner._reader._replies._call
    del process
    assert handle.processes(running_only=True)
    assert call.cancelled()


def test_python_and_shell_in_one_call(either, handle):
    assert either.run_python("print(6 * 7)").stdout == b"42\n"
    assert either.run_shell("echo $A; cat", env={"A": "1"}, stdin="2").stdout == b"1\n2"
    long_program = f"data = '{'é' * 200_000}'\nprint(len(data), input())"
    assert handle.run_python(long_program, stdin="given\n").stdout == b"200000 given\n"


async def test_cancelling_exec_kills_the_command(server, box):
    async with AsyncClient(server.address) as yard:
        handle = await yard.get(box.id)
        running = asyncio.create_task(handle.exec("sleep 600", process_id="doomed"))
        await asyncio.to_thread(wait_until, lambda: box.processes(running_only=True), 60, "the command")
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    assert box.attach("doomed").wait(60).signal == 9


async def test_the_blocking_client_works_inside_a_running_loop(box):
    assert box.exec("cat", stdin=[b"no ", b"loop"]).stdout == b"no loop"


def test_threads_share_a_client_and_children_stay_quiet(box):
    def work(number):
        child = subprocess.run(["true"], capture_output=True, close_fds=False)
        return box.exec(["cat"], stdin=str(number)).stdout_text, child.stderr

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(100))) == [(str(number), b"") for number in range(100)]
