"""`run` and `exec` behave as the command itself would."""

import json
import os
import random
import signal
import subprocess
import termios

import pytest

from harness import wait_until


def test_output_and_the_exit_code_pass_unchanged(server, box):
    script = r"printf 'a\377\000z'; echo $A $PWD >&2; exit 3"
    done = server.cli("exec", box.id, "-e", "A=b", "--cwd", "/tmp", "-c", script)
    assert (done.stdout, done.stderr, done.returncode) == (b"a\xff\0z", b"b /tmp\n", 3)


def test_flags_after_the_program_are_the_programs(cli, box):
    assert cli("exec", "-w", "/", box.id, "echo", "-n", "--help", "--", "x") == "--help -- x"


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        (["--timeout", "100ms", "sleep", "60"], 124, "timed out"),
        (["nope-17"], 127, "nope-17"),
        (["-d", "nope-17"], 127, "nope-17"),
        (["--cwd", "/nowhere", "true"], 125, "/nowhere"),
        (["-c", "kill -SEGV $$"], 139, "signal 11"),
        (["--no-such-flag", "true"], 125, "--no-such-flag"),
    ],
)
def test_exit_codes(cli, box, words, code, says):
    assert cli("exec", box.id, *words, code=code, says=says) == ""


def test_a_pipe_flows_through(server, box):
    data = random.Random(5).randbytes(8 << 20)
    assert server.cli("exec", box.id, "--", "cat", input=data).stdout == data


def test_input_that_stays_open_does_not_hold_the_program(launch, box):
    process = launch("exec", box.id, "--", "head", "-c", "3", stdin=subprocess.PIPE)
    os.write(process.stdin.fileno(), b"abcdef")
    assert (process.wait(60), process.stdout.read(), process.stderr.read()) == (0, b"abc", b"")


def test_a_reader_that_leaves_ends_the_command_quietly(launch, box):
    process = launch("exec", box.id, "--", "yes")
    assert process.stdout.read(2) == b"y\n"
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (141, b"")
    wait_until(lambda: not box.processes(running_only=True), 30, "the command to end")


def test_closed_descriptors_are_harmless(launch, box):
    process = launch(
        "exec", box.id, "-c", "cat; echo lost; exit 4", prefix=["sh", "-c", '"$@" <&- >&-', "sh"]
    )
    assert (process.wait(60), process.stderr.read()) == (4, b"")


def test_ctrl_c_reaches_the_command(on_terminal, box):
    script = "trap 'echo caught; exit 9' INT; echo ready; while :; do sleep 0.05; done"
    process = on_terminal("exec", box.id, "-c", script)
    on_terminal.terminal.expect("ready")
    on_terminal.terminal.type("\x03")
    on_terminal.terminal.expect("caught")
    assert process.wait(60) == 9


def test_ctrl_c_twice_ends_a_command_that_ignores_it(launch, box):
    process = launch("exec", box.id, "-c", "trap '' INT; echo ready; sleep 600")
    process.stdout.readline()

    def insisted():
        process.send_signal(signal.SIGINT)
        try:
            return process.wait(0.7)
        except subprocess.TimeoutExpired:
            return None

    assert wait_until(insisted, 60, "the program to leave") in (130, -signal.SIGINT)
    wait_until(lambda: not box.processes(running_only=True), 30, "the command to end")


def test_an_interactive_terminal(on_terminal, box):
    terminal = on_terminal.terminal
    before = termios.tcgetattr(terminal.device)
    process = on_terminal("exec", "-it", "-e", "PS1=prompt>", box.id, "--", "sh")
    terminal.expect("prompt>")
    terminal.type("stty size; echo $TERM\r")
    terminal.expect("30 100\r\nxterm")
    terminal.resize(41, 77)
    terminal.type("until [ \"$(stty size)\" = '41 77' ]; do sleep 0.05; done; echo re''sized; sleep 600\r")
    terminal.expect("resized")
    wait_until(
        lambda: box.exec("grep -qax 600 -z /proc/[0-9]*/cmdline --exclude=/proc/$$/cmdline").ok, 30, "sleep"
    )
    terminal.type("\x03")
    terminal.expect("prompt>")
    terminal.type("exit 6\r")
    assert process.wait(60) == 6
    assert termios.tcgetattr(terminal.device) == before


def test_background_commands(cli, box):
    started = cli("exec", "-d", box.id, "-c", "echo begun; sleep 600").strip()
    assert [found["id"] for found in json.loads(cli("ps", box.id, "--json"))] == [started]
    next(box.attach(started))
    cli("kill", box.id, started, "-s", "term")
    assert cli("attach", box.id, started, code=143) == "begun\n"


def test_run_deletes_its_sandbox_even_when_terminated(launch, yard):
    process = launch("run", "--label", "cli=terminated", "-c", "echo ready; sleep 600")
    process.stdout.readline()
    assert yard.count({"cli": "terminated"}) == 1
    process.terminate()
    assert process.wait(60) == 143
    assert yard.count({"cli": "terminated"}) == 0


def test_with_no_server_run_and_doctor_embed_one(cli, tmp_path):
    state, shared = ("--state-dir", tmp_path / "state"), tmp_path / "shared"
    shared.mkdir()
    (shared / "answer.py").write_text("print(6 * 7)")
    assert cli(*state, "run", "--mount", "./shared:/in", "python3", "/in/answer.py", cwd=tmp_path) == "42\n"
    assert "local: ready" in cli("doctor", *state)
    cli("ls", *state, code=1, says="sandyard serve")
    cli("run", "--address", f"unix://{shared}/x", "true", code=125, says="sandyard serve")
