"""Joins this process's input, output and signals to a command in a sandbox."""

from __future__ import annotations

import os
import select
import signal
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from sandyard.cli import SANDYARD_FAILED, TIMED_OUT
from sandyard.cli.output import note, write_all
from sandyard.errors import InvalidArgument, SandyardError

if TYPE_CHECKING:
    from sandyard import Chunk, Process, Result

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_INSIST_SECONDS = 2


def stdin_is_redirected() -> bool:
    """Whether input comes from anything but a terminal or /dev/null, and so is meant for the command."""
    found = os.fstat(0)
    is_null = stat.S_ISCHR(found.st_mode) and found.st_rdev == os.stat(os.devnull).st_rdev
    return not is_null and not os.isatty(0)


def read_stdin() -> Iterator[bytes]:
    # Not `sys.stdin`: a thread that still waits on its buffer's lock aborts the interpreter at exit.
    while True:
        try:
            data = os.read(0, 1 << 20)
        except BlockingIOError:
            select.select([0], [], [])
            continue
        if not data:
            return
        yield data


def file_or_stdin(file: str) -> str | Iterator[bytes]:
    if file == "-" and os.isatty(0):
        raise InvalidArgument("name a file, or pipe one in")
    return read_stdin() if file == "-" else file


def write_archive(pieces: Iterable[bytes]) -> None:
    if os.isatty(1):
        raise InvalidArgument("an archive is not for a terminal; name a file, or redirect the output")
    for piece in pieces:
        write_all(1, piece)


def widen_stdin() -> None:
    """Each read becomes a call, so a larger pipe makes for fewer."""
    import fcntl

    with suppress(OSError, AttributeError):
        fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 1 << 20)


def window_size() -> tuple[int, int]:
    for descriptor in (1, 0, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return rows, columns
    return 24, 80


@contextmanager
def raw_terminal(wanted: bool) -> Iterator[None]:
    """Hands every key, Ctrl-C included, to the sandbox's terminal."""
    if not wanted or not os.isatty(0):
        yield
        return
    import termios
    import tty

    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)


@contextmanager
def passing_signals(process: Process, *, terminal: bool) -> Iterator[None]:
    """Passes signals and resizes on. A second one within two seconds raises KeyboardInterrupt."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    last = float("-inf")

    def notice(number: int, _: object) -> None:
        nonlocal last
        if number != signal.SIGWINCH:
            previous, last = last, time.monotonic()
            # `timeout` and some shells signal both a process and its group; that is one request, not two.
            if 0.05 < last - previous < _INSIST_SECONDS:
                raise KeyboardInterrupt

    def pass_on() -> None:
        # Python's handlers wait until the main thread leaves gRPC; the wake-up pipe is written at once.
        with open(reader, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                try:
                    if number[0] == signal.SIGWINCH:
                        process.resize(*window_size())
                    elif number[0] in _PASSED_ON:
                        process.signal(signal.Signals(number[0]))
                except SandyardError as error:
                    if number[0] != signal.SIGWINCH:
                        note(f"cannot pass the signal on: {error.message}. Press Ctrl-C twice to leave.")

    # A signal that the caller ignores, as `nohup` does, stays ignored.
    watched = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, notice) for number in watched + [signal.SIGWINCH] * terminal}
    wakeup = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=pass_on, daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        os.close(writer)
        for number, handler in before.items():
            signal.signal(number, handler)


def print_chunk(chunk: Chunk) -> None:
    if chunk.missing:
        note(f"{chunk.missing} bytes of {chunk.stream} are missing here; they are no longer kept")
    write_all(1 if chunk.stream == "stdout" else 2, chunk.data)


def exit_code(result: Result) -> int:
    """Also says how the command ended, unless its own code tells all."""
    ordinary = result.outcome == "exited" or result.signal in (signal.SIGINT, signal.SIGPIPE)
    if result.outcome == "failed_to_start":
        note(result.message)
    elif result.timed_out or result.out_of_memory or not ordinary:
        note(f"the command {'' if result.timed_out else 'was '}{result.message}")
    if result.timed_out:
        return TIMED_OUT
    return SANDYARD_FAILED if result.exit_code is None else result.exit_code
