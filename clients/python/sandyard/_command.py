"""What callers say about a command."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from sandyard._fields import Seconds, build, duration
from sandyard.errors import InvalidArgument
from sandyard.v1.process_pb2 import Command, TerminalSize

#: A string runs under `sh -c`. A sequence is the program and its arguments, and meets no shell.
CommandLine = str | Sequence[str | os.PathLike[str]] | Command

_LINUX_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP "
    "TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)


class CommandOptions(TypedDict, total=False):
    #: After this long the server kills the command and every descendant.
    timeout: Seconds | None
    env: Mapping[str, str] | None
    cwd: str | os.PathLike[str] | None
    #: `user` or `user:group`, as names or numbers.
    user: str | int | None
    #: True, or `(rows, columns)`, runs it on a terminal. All its output is then stdout.
    terminal: bool | tuple[int, int] | None


def check_keywords(given: Mapping[str, object], known: Mapping[str, object]) -> None:
    for name in given.keys() - known.keys():
        raise TypeError(f"unexpected keyword argument {name!r}; expected one of {', '.join(known)}")


def user_text(user: str | int | None) -> str | None:
    return str(user) if isinstance(user, int) else user


def path_text(path: str | os.PathLike[str] | None) -> str | None:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def make_command(line: CommandLine, options: CommandOptions) -> Command:
    check_keywords(options, CommandOptions.__annotations__)
    if not isinstance(line, str | Sequence | Command) or isinstance(line, bytes):
        raise InvalidArgument.at("command", "must be a string or a list of strings")
    terminal = options.get("terminal")
    command = build(
        Command,
        shell=line if isinstance(line, str) else None,
        argv=None if isinstance(line, str | Command) else [path_text(word) for word in line],
        env=options.get("env"),
        cwd=path_text(options.get("cwd")),
        user=user_text(options.get("user")),
        timeout=duration(options.get("timeout"), "timeout"),
        terminal=terminal_size(*((24, 80) if terminal is True else terminal)) if terminal else None,
    )
    if isinstance(line, Command):
        return Command.FromString(line.SerializeToString() + command.SerializeToString())
    return command


def terminal_size(rows: int, columns: int) -> TerminalSize:
    return build(TerminalSize, rows=rows, columns=columns)


def signal_number(signal: int | str) -> int:
    """The sandbox's number for a signal, which is not always the caller's: macOS counts differently."""
    name = getattr(signal, "name", signal)
    names = _LINUX_SIGNALS.split()
    if isinstance(name, str) and (short := name.upper().removeprefix("SIG")) in names:
        return names.index(short) + 1
    # The protocol takes zero for SIGKILL, while kill(2) takes it for a harmless probe.
    if str(signal).isdecimal() and 1 <= int(signal) <= 64:
        return int(signal)
    raise InvalidArgument.at("signal", f"{signal!r} is not a name such as TERM, or a number from 1 to 64")
