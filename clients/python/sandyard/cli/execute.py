"""`sandyard run`, `exec` and `attach`."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sandyard.cli import terminal, values
from sandyard.cli.connection import connect
from sandyard.cli.options import Cwd, Env, SandboxArgument, SandboxFlags, User, with_sandbox_flags
from sandyard.cli.session import interrupt_on_termination, throw_away
from sandyard.errors import DeadlineExceeded, InvalidArgument
from sandyard.v1.provider_pb2 import CAPABILITY_STDIN

if TYPE_CHECKING:
    from sandyard import CommandOptions, Sandbox

app = typer.Typer()

Words = Annotated[list[str], Argument(metavar="-- COMMAND...", help="A program and its arguments.")]
Interactive = Annotated[
    bool, Option("--interactive", "-i", help="Pass on a terminal's input. A pipe's or file's always is.")
]
NoStdin = Annotated[bool, Option("--no-stdin", "-n", help="Give the command no input.")]
Tty = Annotated[bool, Option("--tty", "-t", help="Run the command on a terminal.")]
Shell = Annotated[bool, Option("--shell", "-c", help="COMMAND is one script for `sh -c`.")]
Timeout = Annotated[str | None, Option(metavar="TIME", help="Kill it after this long, and exit with 124.")]


@app.command()
@with_sandbox_flags
def run(
    flags: SandboxFlags,
    command: Words,
    interactive: Interactive = False,
    no_stdin: NoStdin = False,
    tty: Tty = False,
    shell: Shell = False,
    timeout: Timeout = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="The config of an embedded server.")] = None,
) -> None:
    """Run a command in a throw-away sandbox. With no server running, an embedded one serves it."""
    line, options = _command(command, shell, tty, timeout)
    interrupt_on_termination()
    with throw_away(flags, config) as (_, box):
        code = _converse(box, line, options, _takes_stdin(interactive, no_stdin))
    raise typer.Exit(code)


@app.command("exec")
def exec_(
    sandbox: SandboxArgument,
    command: Words,
    interactive: Interactive = False,
    no_stdin: NoStdin = False,
    tty: Tty = False,
    shell: Shell = False,
    timeout: Timeout = None,
    detach: Annotated[
        bool, Option("--detach", "-d", help="Print the command's id and leave it running.")
    ] = False,
    env: Env = None,
    cwd: Cwd = None,
    user: User = None,
) -> None:
    """Run a command in a sandbox, and exit with its code."""
    line, options = _command(command, shell, tty, timeout)
    options["env"] = {**(options.get("env") or {}), **values.variables(env)}
    options["cwd"], options["user"] = cwd, user
    with connect() as yard:
        box = yard.get(sandbox)
        if not detach:
            raise typer.Exit(_converse(box, line, options, _takes_stdin(interactive, no_stdin)))
        process = box.spawn(line, keep_stdin_open=interactive, **options)
        with suppress(DeadlineExceeded):
            if process.pid is None and (result := process.wait(0)).outcome == "failed_to_start":
                raise typer.Exit(terminal.exit_code(result))
        print(process.id)


@app.command()
def attach(
    sandbox: SandboxArgument,
    process: Annotated[str, Argument(metavar="PROCESS", help="An id from `exec -d` or `ps`.")] = "main",
) -> None:
    """Print a command's output from its start, and exit with its code. Ctrl-C leaves it running."""
    with connect() as yard, yard.get(sandbox).attach(process) as attached:
        for chunk in attached:
            terminal.print_chunk(chunk)
        raise typer.Exit(terminal.exit_code(attached.wait()))


def _command(
    words: list[str], shell: bool, tty: bool, timeout: str | None
) -> "tuple[str | list[str], CommandOptions]":
    if shell and len(words) != 1:
        raise InvalidArgument.at("--shell", "takes the script as one argument; put it in quotes")
    options: CommandOptions = {"timeout": values.duration(timeout, "--timeout")}
    if tty:
        options["terminal"] = terminal.window_size()
        options["env"] = {"TERM": os.environ.get("TERM", "xterm")}
    return words[0] if shell else words, options


def _takes_stdin(interactive: bool, no_stdin: bool) -> bool:
    return not no_stdin and (interactive or terminal.stdin_is_redirected())


def _converse(box: "Sandbox", line: str | list[str], options: "CommandOptions", takes_stdin: bool) -> int:
    on_terminal = "terminal" in options
    stdin: bytes | Iterator[bytes] | None = None
    if takes_stdin and CAPABILITY_STDIN in box.info.enforced.capabilities:
        terminal.widen_stdin()
        stdin = terminal.read_stdin()
    elif takes_stdin:
        # Such a provider takes input only with the request, which has a limit that the server will name.
        stdin = sys.stdin.buffer.read(4 << 20)
    with (
        terminal.raw_terminal(on_terminal and takes_stdin),
        box.spawn(line, stdin=stdin, **options) as process,
        terminal.passing_signals(process, terminal=on_terminal),
    ):
        for chunk in process:
            terminal.print_chunk(chunk)
        result = process.wait()
    return terminal.exit_code(result)
