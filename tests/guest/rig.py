"""Runs the real guest as process 1 of new namespaces, and drives it through the real client."""

import asyncio
import contextlib
import hashlib
import itertools
import os
import signal
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from sandyard.v1.process_pb2 import OUTPUT_STREAM_STDOUT, Command, ProcessResult
from sandyard_server.providers.connection import Attributes, FileAccess, Reading, Start
from sandyard_server.providers.guest import GuestConnection, token_hash, unix_dialer

TOKEN = b"the test's token"
ANYONE = FileAccess()
NAMESPACES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
if os.geteuid():
    NAMESPACES.append("--map-root-user")

_numbers = itertools.count()


def start(script, *, process_id=None, stdin=b"", keep_stdin_open=False, **command):
    argv = ["/bin/sh", "-c", script] if isinstance(script, str) else script
    command = Command(argv=argv, **{"cwd": "/", **command})
    fingerprint = hashlib.sha256(command.SerializeToString(deterministic=True)).digest()[:16]
    return Start(process_id or f"p{next(_numbers)}", command, fingerprint, stdin, keep_stdin_open)


@dataclass
class Ran:
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    gaps: list = field(default_factory=list)
    result: ProcessResult | None = None

    @property
    def code(self):
        assert self.result.WhichOneof("outcome") == "exited", self.result
        return self.result.exited.code


async def collect(events):
    ran = Ran()
    async for event in events:
        if event.HasField("output"):
            stream = ran.stdout if event.output.stream == OUTPUT_STREAM_STDOUT else ran.stderr
            stream += event.output.data
        elif event.HasField("gap"):
            ran.gaps.append(event.gap)
        elif event.HasField("result"):
            ran.result = event.result
    return ran


async def read_until(events, wanted):
    seen = b""
    while wanted not in seen:
        seen += (await anext(events)).output.data
    return seen


async def eventually(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.02)


async def pieces(*items):
    for item in items:
        if isinstance(item, Exception):
            raise item
        yield item


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Guest:
    def __init__(self, binary, folder: Path, options=(), *, setup="", wrapper=NAMESPACES, fds=()):
        folder.mkdir()
        self.binary, self.path, self.log = binary, folder / "socket", folder / "stderr"
        self.wrapped = "--fork" in wrapper
        handle = os.open(folder, os.O_PATH)
        with socket.socket(socket.AF_UNIX) as listener, self.log.open("wb") as log:
            listener.bind(f"/proc/self/fd/{handle}/socket")
            os.close(handle)
            listener.listen(1024)
            serve = ["serve", "--token-hash", token_hash(TOKEN), "--listen-fd", str(listener.fileno())]
            self.process = subprocess.Popen(
                [*wrapper, "sh", "-ec", f'{setup}\nexec "$@"', "sh", binary, *serve, *map(str, options)],
                pass_fds=[listener.fileno(), *fds],
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        self.dial = unix_dialer(self.path)
        self.connection = GuestConnection(self.dial, TOKEN)

    @property
    def pid(self):
        pid = self.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text()) if self.wrapped else pid

    async def close(self):
        await self.connection.close()
        if self.process.poll() is None:
            with contextlib.suppress(ValueError, OSError):
                os.kill(self.pid, signal.SIGTERM)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    def exec(self, script, reading=None, **options):
        return self.connection.exec(start(script, **options), reading or Reading())

    async def run(self, script, **options):
        return await collect(self.exec(script, **options))

    async def output(self, script, **options):
        ran = await self.run(script, **options)
        assert ran.code == 0, ran.stderr
        return ran.stdout.decode().strip()

    async def spawn(self, script, **options):
        async with contextlib.aclosing(self.exec(script, Reading(back_pressure=False), **options)) as events:
            return (await anext(events)).started.id

    async def ended(self, process_id):
        return any(
            p.id == process_id and p.HasField("result") for p in await self.connection.list_processes()
        )

    async def count(self, name):
        """How many processes in the namespace have this name."""
        return (await self.run("cat /proc/[0-9]*/comm")).stdout.split().count(name.encode())

    async def write(self, path, *content, access=ANYONE, attributes=None, **options):
        return await self.connection.write_file(
            access, os.fsencode(path), pieces(*content), attributes or Attributes(), **options
        )

    async def read(self, path, *span, access=ANYONE):
        parts = [part async for part in self.connection.read_file(access, os.fsencode(path), *span)]
        return b"".join(parts[1:])
