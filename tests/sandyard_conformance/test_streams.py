"""Bytes in and out of commands."""

import hashlib
import queue
import random
import time

import pytest

import sandyard
from sandyard.v1.process_pb2 import Command, Input
from sandyard.v1.sandbox_service_pb2 import (
    AttachProcessRequest,
    ExecInteractiveRequest,
    ExecRequest,
    RunRequest,
    WriteStdinRequest,
)
from sandyard_conformance import FULL_SIZE, wait_until
from sandyard_conformance.probes import log_text, plain_stub, shell, stdout_of

ODD_BYTES = b"a\xff\x00\xe9z"
PRINT_ODD_BYTES = r"printf 'a\377\000\351z'"


def test_output_that_is_not_text_arrives_unchanged(box):
    result = box.exec(f"{PRINT_ODD_BYTES}; {PRINT_ODD_BYTES} >&2")
    assert result.stdout == result.stderr == ODD_BYTES


@pytest.mark.needs("streaming")
def test_the_log_keeps_bytes_too(create):
    box = create(main=f"{PRINT_ODD_BYTES}; sleep 300")
    assert wait_until(lambda: log_text(box)) == ODD_BYTES


@pytest.mark.needs("streaming")
def test_a_prompt_without_a_newline_is_seen_while_the_command_runs(box):
    process = box.spawn(r'printf "\n\n10%%\r99%%\r\n\nName? "; sleep 300')
    seen = b""
    while not seen.endswith(b"Name? "):
        seen += next(process).data
    assert seen == b"\n\n10%\r99%\r\n\nName? "


@pytest.mark.needs("streaming")
def test_a_huge_line_reaches_a_client_with_default_options(server, box):
    command = Command(shell="head -c 20000000 /dev/zero")
    with plain_stub(server) as stub:
        assert stdout_of(stub.Exec(ExecRequest(sandbox=box.id, command=command))) == bytes(20_000_000)


def test_a_one_call_reply_fits_a_default_client_and_says_that_it_is_cut(server, box):
    command = Command(shell="head -c 20000000 /dev/zero; head -c 3000000 /dev/zero >&2")
    with plain_stub(server) as stub:
        reply = stub.Run(RunRequest(sandbox=box.id, command=command, max_output_bytes=2_000_000))
    assert reply.stdout and reply.stdout_dropped and reply.stderr_dropped
    assert len(reply.stdout) + reply.stdout_dropped == 20_000_000


@pytest.mark.parametrize(("size", "dropped"), [(4095, 0), (4096, 0), (4097, 1)])
def test_only_output_past_the_cap_is_marked_cut(box, size, dropped):
    result = box.run(f"head -c {size} /dev/zero; exit 5", max_output_bytes=4096)
    assert (len(result.stdout), result.stdout_dropped, result.exit_code) == (size - dropped, dropped, 5)


def test_a_throw_away_sandbox_is_gone_after_its_command(target, yard):
    labels = {"run": str(time.time_ns())}
    result = yard.run_python("print(6 * 7)", provider=target.provider, labels=labels, **target.create_options)
    assert result.stdout == b"42\n"
    assert (yard.count(labels), yard.count(labels, states=["deleted"])) == (0, 1)


@pytest.mark.needs("stdin")
def test_the_server_ends_a_stream_whose_caller_never_closes_its_input(server, box):
    requests = queue.Queue()
    requests.put(
        ExecInteractiveRequest(start=ExecRequest(sandbox=box.id, command=Command(shell="head -c 3")))
    )
    requests.put(ExecInteractiveRequest(input=Input(data=b"abcdef")))
    with plain_stub(server) as stub:
        replies = list(stub.ExecInteractive(iter(requests.get, None), timeout=120))
        requests.put(None)
    assert stdout_of(replies) == b"abc"
    assert replies[-1].event.result.WhichOneof("outcome") == "exited"


@pytest.mark.needs("stdin")
def test_a_large_input_flows_while_the_output_is_read(server, box):
    data = random.Random(6).randbytes((96 if FULL_SIZE else 24) << 20)

    def requests():
        command = Command(shell="tee copy; echo done >&2")
        yield ExecInteractiveRequest(start=ExecRequest(sandbox=box.id, command=command))
        for offset in range(0, len(data), 1 << 20):
            yield ExecInteractiveRequest(input=Input(offset=offset, data=data[offset : offset + (1 << 20)]))
        yield ExecInteractiveRequest(input=Input(close=True))

    with plain_stub(server) as stub:
        replies = list(stub.ExecInteractive(requests()))
    digest = hashlib.sha256(data).hexdigest()
    assert hashlib.sha256(stdout_of(replies)).hexdigest() == digest == shell(box, "sha256sum <copy")[:64]
    assert replies[-1].event.result.stderr_size == len("done\n")


@pytest.mark.needs("stdin")
def test_repeated_input_is_skipped_and_a_hole_is_refused(yard, box):
    process = box.spawn(["cat"], keep_stdin_open=True)

    def write(**piece):
        request = WriteStdinRequest(sandbox=box.id, process_id=process.id, input=Input(**piece))
        return yard.rpc.call(yard.rpc.sandboxes.WriteStdin, request).stdin_offset

    assert [write(offset=0, data=b"abc"), write(offset=0, data=b"abc"), write(offset=2, data=b"cde")] == [
        3,
        3,
        5,
    ]
    with pytest.raises(sandyard.OutOfRange):
        write(offset=9, data=b"x")
    write(close=True)
    assert process.wait().stdout == b"abcde"


@pytest.mark.needs("streaming")
def test_a_reader_that_attaches_by_offset_gets_everything_once(server, box):
    script = (
        "import time\nfor n in range(1,601):\n  print(n, flush=True); time.sleep(%s)\n"
        "  if n == 300: print('x' * 65536, flush=True)\nraise SystemExit(3)"
    ) % (0.1 if FULL_SIZE else 0.002)
    lines = [str(n) for n in range(1, 601)]
    expected = "\n".join([*lines[:300], "x" * 65536, *lines[300:], ""]).encode()
    with plain_stub(server) as stub:
        call = stub.Exec(
            ExecRequest(sandbox=box.id, process_id="job", command=Command(argv=["python3", "-c", script]))
        )
        seen = b""
        while b"\n50\n" not in seen:
            seen += next(call).event.output.data
        call.cancel()
        rest = stub.AttachProcess(
            AttachProcessRequest(sandbox=box.id, process_id="job", stdout_offset=len(seen))
        )
        assert seen + stdout_of(rest) == expected
    afterwards = box.attach("job").wait()
    assert (afterwards.stdout, afterwards.exit_code) == (expected, 3)


@pytest.mark.needs("streaming")
def test_expired_output_shows_as_a_gap(server, box):
    size = 40 << 20
    with plain_stub(server) as stub:
        command = Command(shell=f"head -c {size} /dev/zero")
        list(stub.Exec(ExecRequest(sandbox=box.id, process_id="flood", command=command, background=True)))
        wait_until(lambda: box.processes()[0].HasField("result"))
        replies = list(stub.AttachProcess(AttachProcessRequest(sandbox=box.id, process_id="flood")))
    (gap,) = [reply.event.gap for reply in replies if reply.event.HasField("gap")]
    assert gap.offset == 0 and gap.size + len(stdout_of(replies)) == size


@pytest.mark.needs("streaming")
def test_a_reader_that_reads_nothing_costs_the_server_little_and_others_nothing(server, create):
    noisy, other = create(), create()
    before = server.memory_mib()
    with plain_stub(server) as stub:
        call = stub.Exec(ExecRequest(sandbox=noisy.id, command=Command(argv=["yes"])))
        next(call)
        time.sleep(30 if FULL_SIZE else 1.5)
        assert shell(other, "echo ok") == "ok\n"
        assert server.memory_mib() - before < 100
        call.cancel()


@pytest.mark.needs("streaming")
def test_a_quiet_stream_carries_heartbeats(server, box):
    with plain_stub(server) as stub:
        call = stub.Exec(ExecRequest(sandbox=box.id, command=Command(shell="sleep 300")))
        assert [next(call).event.WhichOneof("event") for _ in range(2)] == ["started", "heartbeat"]
        call.cancel()
