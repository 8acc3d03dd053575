"""Starting commands, and how they end."""

import json
import time

import pytest

import sandyard
from sandyard.v1.process_pb2 import Command, ProcessResult
from sandyard.v1.sandbox_service_pb2 import ExecRequest
from sandyard_conformance import wait_until
from sandyard_conformance.probes import count_processes, exists, plain_stub, shell, stdout_of, unique_sleep

Cause = ProcessResult.FailedToStart


def test_arguments_are_never_read_as_shell_text(box):
    awkward = ["a b", "$HOME", "`id`", "'", '"', "*", "", "x\ny", "; exit 9", "報告"]
    assert shell(box, ["printf", "[%s]", *awkward]) == "".join(f"[{word}]" for word in awkward)


def test_stdout_and_stderr_stay_apart_and_a_failure_is_a_result(box):
    result = box.exec('echo "[1]"; echo warn >&2; exit 3')
    assert (json.loads(result.stdout), result.stderr, result.exit_code) == ([1], b"warn\n", 3)
    assert not (result.timed_out or result.out_of_memory)


def test_a_commands_variables_beat_the_sandboxes(create):
    box = create(env={"A": "sandbox", "B": "kept $x 'y'"})
    assert (
        shell(box, 'echo "$A,$B,$C"', env={"A": "command", "C": "two\nlines"})
        == "command,kept $x 'y',two\nlines\n"
    )


def test_the_folder_is_made_at_create_and_a_relative_one_starts_there(create):
    box = create(cwd="/tmp/made/here")
    assert shell(box, "mkdir -p below; pwd") == "/tmp/made/here\n"
    assert shell(box, ["pwd"], cwd="below") == "/tmp/made/here/below\n"


def test_a_here_document_may_end_without_a_newline(box):
    assert shell(box, "cat <<END\ninside\nEND") == "inside\n"


def test_stdin_is_closed_when_the_caller_gives_none(box):
    assert shell(box, "cat; echo after") == "after\n"


@pytest.mark.needs("streaming")
def test_a_child_that_lives_on_neither_delays_the_result_nor_dies(box):
    child = (
        "while [ ! -e go ]; do sleep 0.1; done; head -c 300000 /dev/zero; echo late; touch alive; sleep 300"
    )
    assert shell(box, f"({child}) & echo up") == "up\n"
    shell(box, "touch go")
    wait_until(lambda: exists(box, "alive"))


@pytest.mark.needs("process_timeout")
def test_a_timeout_ends_every_descendant_and_keeps_the_output(box):
    ticker = "while :; do echo x >>tick; sleep 0.05; done"
    result = box.exec(
        f'trap "" TERM; echo begun; setsid sh -c "{ticker}" & (sh -c "{ticker}" &); wait', timeout=2
    )
    assert result.timed_out and result.stdout == b"begun\n" and result.exit_code != 0
    before, after = shell(box, "wc -c <tick; sleep 0.5; wc -c <tick").split()
    assert int(after) == int(before) > 0


@pytest.mark.needs("signals")
def test_a_kill_ends_one_commands_tree_and_may_be_repeated(box):
    doomed, spared = unique_sleep(), unique_sleep()
    first, _ = (box.spawn(f"setsid {sleep} & {sleep}") for sleep in (doomed, spared))
    wait_until(lambda: count_processes(box, doomed) == count_processes(box, spared) == 2)
    first.kill()
    first.kill()
    assert first.wait().signal == 9
    wait_until(lambda: count_processes(box, doomed) == 0)
    assert count_processes(box, spared) == 2


@pytest.mark.needs("signals")
def test_a_kill_reaches_what_an_ended_command_left_behind(box):
    sleep = unique_sleep()
    process = box.spawn(f"setsid {sleep} >/dev/null 2>&1 &")
    assert process.wait().exit_code == 0
    wait_until(lambda: count_processes(box, sleep) == 1)
    process.kill()
    wait_until(lambda: count_processes(box, sleep) == 0)


@pytest.mark.needs("signals")
def test_a_signal_can_be_handled(box):
    process = box.spawn("trap 'echo caught; exit 7' INT; echo ready; while :; do sleep 0.1; done")
    next(process)
    process.signal("INT")
    result = process.wait()
    assert (result.stdout, result.exit_code) == (b"caught\n", 7)


def test_a_command_that_cannot_start_says_why(box):
    shell(box, "echo 'echo hi' >script.sh; chmod 644 script.sh")
    for result, cause, code, named in (
        (box.exec(["nope-17"]), Cause.CAUSE_NOT_FOUND, 127, "nope-17"),
        (box.exec(["./script.sh"]), Cause.CAUSE_NOT_EXECUTABLE, 126, "script.sh"),
        (box.exec(["true"], cwd="/no/such"), Cause.CAUSE_BAD_CWD, None, "/no/such"),
    ):
        assert result.info.failed_to_start.cause == cause
        assert named in result.info.failed_to_start.message
        assert result.exit_code != 0 and code in (None, result.exit_code)


@pytest.mark.needs("signals")
def test_death_by_a_signal_differs_from_the_same_exit_code(box):
    killed, exited = box.exec("kill -SEGV $$"), box.exec("exit 139")
    assert (killed.info.WhichOneof("outcome"), killed.signal, killed.exit_code) == ("signalled", 11, 139)
    assert (exited.info.WhichOneof("outcome"), exited.exit_code) == ("exited", 139)


@pytest.mark.needs("streaming")
def test_a_command_whose_supervisor_is_killed_is_lost_not_successful(box):
    result = box.exec("kill -9 $PPID; sleep 1")
    assert result.info.WhichOneof("outcome") == "lost" and result.exit_code is None
    assert shell(box, "echo ok") == "ok\n"


@pytest.mark.needs("streaming", "no_network")
def test_common_ports_are_free_and_freeing_them_harms_nothing(box):
    serve = "import socket,sys,time; s=socket.create_server(('',int(sys.argv[1])))\n"
    serve += "print('up',flush=True); time.sleep(300)"
    servers = [box.spawn(["python3", "-c", serve, port]) for port in ("8000", "8080")]
    for server in servers:
        assert next(server).data.startswith(b"up")
        shell(box, f"kill {server.pid}")
        assert server.wait().signal == 15
    names = shell(box, "cat /proc/[0-9]*/comm 2>/dev/null; true").split()
    assert not [name for name in names if name.startswith(("python", "node"))]
    assert shell(box, "echo ok") == "ok\n"


def test_a_repeated_process_id_never_runs_twice(server, box):
    request = ExecRequest(sandbox=box.id, process_id="once", command=Command(shell="echo x >>once; echo ran"))
    with plain_stub(server) as stub:
        assert [stdout_of(stub.Exec(request)) for _ in range(3)] == [b"ran\n"] * 3
    assert shell(box, "cat once") == "x\n"
    with pytest.raises(sandyard.AlreadyExists):
        box.exec("echo other", process_id="once")


@pytest.mark.needs("streaming")
def test_background_commands_are_listed_with_their_results(server, box):
    with plain_stub(server) as stub:
        for name, script in (("waits", "sleep 300"), ("ends", "exit 4")):
            request = ExecRequest(
                sandbox=box.id, process_id=name, command=Command(shell=script), background=True
            )
            assert [reply.event.started.id for reply in stub.Exec(request)] == [name]
    assert box.attach("ends").wait().exit_code == 4
    waits, ends = box.processes()
    assert (waits.id, waits.HasField("result"), ends.id, ends.result.exited.code) == (
        "waits",
        False,
        "ends",
        4,
    )
    assert "sleep 300" in waits.command_line
    with pytest.raises(sandyard.NotFound):
        box.attach("unknown").wait()


@pytest.mark.needs("pty")
def test_a_terminal_has_a_size_that_can_change(box):
    process = box.spawn(
        "stty size; read line; stty size; echo got $line", terminal=(30, 100), keep_stdin_open=True
    )
    seen = b""
    while b"30 100" not in seen:
        seen += next(process).data
    process.resize(50, 132)
    process.write(b"typed\n")
    result = process.wait()
    assert b"50 132\r\ngot typed" in result.stdout and result.exit_code == 0


@pytest.mark.needs("multiple_users")
def test_a_command_runs_as_the_user_that_it_names(create):
    box = create(user="1234:5678")
    assert shell(box, "id -u; id -g; touch mine").split() == ["1234", "5678"]
    assert shell(box, "id -u", user="root") == "0\n"
    assert box.exec("touch /etc/not-mine").exit_code != 0
    assert box.exec(["true"], user="nobody-here").info.failed_to_start.cause == Cause.CAUSE_BAD_USER


@pytest.mark.needs("multiple_users", "read_only_root")
def test_an_unknown_user_can_work_on_a_read_only_root(create):
    box = create(user="4321", read_only_root=True)
    shell(box, 'touch ./a "$HOME/b" /tmp/c')
    assert b"Read-only" in box.exec("touch /etc/d", user="root").stderr


@pytest.mark.needs("memory_limit", "out_of_memory_report")
def test_running_out_of_memory_is_named_and_the_sandbox_lives_on(create):
    box = create(memory_mib=128)
    shell(box, "echo kept >/tmp/mark")
    assert box.exec(["python3", "-c", 'b = b"x" * (600 << 20)']).out_of_memory
    assert shell(box, "cat /tmp/mark") == "kept\n"
    assert not box.exec("kill -9 $$").out_of_memory


@pytest.mark.needs("process_limit")
def test_the_process_limit_holds_and_a_kill_still_works(create):
    box = create(processes=40)
    fill = (
        "import os,time\nn=0\ntry:\n  while n<200:\n    os.fork() or time.sleep(300) or os._exit(0); n+=1\n"
        "except OSError: pass\nprint(n,flush=True); time.sleep(300)"
    )
    process = box.spawn(["python3", "-c", fill])
    assert 0 < int(next(process).data) < 40
    process.kill()
    assert process.wait().signal == 9
    wait_until(lambda: box.exec("echo ok").stdout == b"ok\n")


@pytest.mark.needs("stats")
def test_stats_show_work_and_memory(box):
    busy = "import time\nb=b'x'*(48<<20)\nwhile time.process_time()<0.3: pass\n"
    busy += "print(flush=True); time.sleep(300)"
    next(box.spawn(["python3", "-c", busy]))
    stats = wait_until(lambda: (now := box.stats()).memory_bytes > 48 << 20 and now, 120)
    assert stats.cpu_time.ToNanoseconds() > 0.2e9
    assert abs(stats.time.seconds - time.time()) < 60
