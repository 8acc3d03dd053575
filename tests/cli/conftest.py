"""Runs the real `sandyard` program."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios

import pytest

SANDYARD = [sys.executable, "-m", "sandyard"]


@pytest.fixture
def cli(server):
    """Returns stdout, having checked the exit code and that no traceback was shown."""

    def run(*words, code=0, says="", **options):
        done = server.cli(*words, **options)
        stderr = done.stderr.decode(errors="replace")
        assert done.returncode == code, stderr
        assert says in stderr and "Traceback" not in stderr and "internal error" not in stderr
        return done.stdout.decode(errors="surrogateescape")

    return run


@pytest.fixture
def launch(server):
    """Starts the program without waiting for it."""
    with contextlib.ExitStack() as stack:

        def start(*words, prefix=(), **options):
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            options = {"env": server.env, **streams, **options}
            process = stack.enter_context(subprocess.Popen([*prefix, *SANDYARD, *map(str, words)], **options))
            stack.callback(process.kill)
            return process

        yield start


class Terminal:
    def __init__(self):
        self.keyboard, self.device = pty.openpty()
        self.unread = b""
        self.resize(30, 100)

    def resize(self, rows, columns):
        fcntl.ioctl(self.keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def expect(self, text):
        """Returns what was shown before `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.keyboard], [], [], 60)[0], f"no {text!r} in {self.unread!r}"
            self.unread += os.read(self.keyboard, 1 << 16)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()


@pytest.fixture
def on_terminal(launch, server):
    """Starts the program with a new controlling terminal."""
    terminal = Terminal()

    def start(*words):
        take = (
            f"import fcntl, os, sys; fcntl.ioctl(0, {termios.TIOCSCTTY}); os.execv(sys.argv[1], sys.argv[1:])"
        )
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
        env = {**server.env, "TERM": "xterm"}
        return launch(*words, prefix=[sys.executable, "-c", take], start_new_session=True, env=env, **streams)

    start.terminal = terminal
    yield start
    os.close(terminal.keyboard)
    os.close(terminal.device)
