"""The server's end of the launcher, which is started on first use and again whenever it has died."""

import asyncio
import marshal
import os
import socket
import sys
from asyncio.subprocess import DEVNULL, Process
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandyard.errors import InvalidArgument, ProviderError, ResourceExhausted, SandyardError
from sandyard_server.providers.local.descriptors import readable
from sandyard_server.providers.local.identity import Identity
from sandyard_server.providers.local.launcher import parcels
from sandyard_server.providers.local.launcher.plan import OK, Plan, Setup

_BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from launcher.main import main; main()"
_EXHAUSTED = ("ENOSPC", "EDQUOT", "ENOMEM", "EAGAIN", "EMFILE", "ENFILE")
_LONGEST_JOB_SECONDS = 3600
# Together these stay below what the socket's buffer holds, so a send never waits.
_JOBS_AT_ONCE = {"launch": 32, "remove": 16, "save": 4, "sync": 8}


class LauncherDied(ProviderError):
    """The job ended without a reply, and may be half done."""


class LauncherClient:
    def __init__(self, state: Path, identity: Identity, guest: Path, seccomp: tuple[bytes, bytes]) -> None:
        self._state = state
        self._identity = identity
        uid_map, gid_map = identity.launcher_maps()
        owner = identity.root if identity.kind == "range" else (0, 0)
        self._setup = Setup(uid_map=uid_map, gid_map=gid_map, owner=owner, guest=str(guest), seccomp=seccomp)
        self._process: Process | None = None
        #: One for launches, and one for every other job.
        self._sockets: list[socket.socket] = []
        self._starting = asyncio.Lock()
        self._turns = {job: asyncio.Semaphore(count) for job, count in _JOBS_AT_ONCE.items()}

    async def launch(self, plan: Plan) -> None:
        """Returns once the guest is ready."""
        await self._call("launch", plan, timeout=_LONGEST_JOB_SECONDS if plan["seed"] else 120)

    async def remove(self, *paths: str, cgroups: list[str] | None = None) -> None:
        try:
            await self._call("remove", cgroups or [], list(paths))
        except LauncherDied:
            await self._call("remove", cgroups or [], list(paths))

    async def save(
        self, data: str, layer: str, seed: str, merged: list[str], exclude: list[str]
    ) -> list[str]:
        skipped: list[str] = await self._call("save", data, layer, seed, merged, exclude)
        return skipped

    async def sync(self) -> None:
        await self._call("sync")

    async def close(self) -> None:
        self._hang_up()
        if self._process is not None:
            process, self._process = self._process, None
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _call(self, job: str, *arguments: Any, timeout: float = _LONGEST_JOB_SECONDS) -> Any:
        async with self._turns[job]:
            try:
                reply = await self._send(job, arguments)
            except OSError as error:
                raise ResourceExhausted(f"the launcher cannot be reached: {error}") from error
            received = bytearray()
            try:
                async with asyncio.timeout(timeout):
                    # A guest that is ready keeps the pipe as its standard error, so no end follows.
                    while not (job == "launch" and received.startswith(OK)):
                        await readable(reply)
                        if not (piece := os.read(reply, 1 << 16)):
                            break
                        received += piece
            except TimeoutError:
                raise ProviderError(f"the launcher did not finish a {job} in {timeout:g} s") from None
            finally:
                os.close(reply)
        if not received.startswith(OK):
            raise _failure(received)
        return None if job == "launch" else marshal.loads(received[len(OK) :])

    async def _send(self, job: str, arguments: tuple[Any, ...]) -> int:
        """Returns the pipe that the reply comes from."""
        for _ in range(3):
            async with self._starting:
                if not self._sockets:
                    await self._start()
            try:
                return _post(self._sockets[job != "launch"], (job, arguments))
            except ConnectionError:
                self._hang_up()
        raise ProviderError("the launcher ends as soon as it starts; see the server's log")

    def _hang_up(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    async def _start(self) -> None:
        await self.close()
        unshare = self._identity.kind != "range"
        control, theirs = _socket_pair()
        try:
            with theirs:
                self._process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, str(Path(__file__).parent)),
                    "unshare" if unshare else "stay",
                    stdin=theirs.fileno(),
                    stdout=DEVNULL,
                    cwd=self._state,
                    env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                    start_new_session=True,
                )
            await asyncio.wait_for(readable(control.fileno()), 60)
            if (greeting := control.recv(4096)) != OK:
                raise _failure(greeting)
            if unshare:
                await self._identity.map_ids(self._process.pid)
            chores, theirs = _socket_pair()
            with theirs:
                parcels.send(control, self._setup, [theirs.fileno()])
        except BaseException:
            control.close()
            raise
        self._sockets = [control, chores]


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


def _post(control: socket.socket, request: object) -> int:
    reply, theirs = os.pipe()
    try:
        parcels.send(control, request, [theirs])
    except OSError:
        os.close(reply)
        raise
    finally:
        os.close(theirs)
    return reply


def _failure(reply: bytes | bytearray) -> SandyardError:
    if not reply:
        return LauncherDied("the launcher or the new sandbox was killed before it answered")
    whole = reply.decode(errors="replace").strip()[:2000]
    kind, _, text = whole.partition(" ")
    if kind.startswith("@"):
        return InvalidArgument.at(f"spec.{kind[1:]}", text)
    if kind in _EXHAUSTED:
        return ResourceExhausted(f"the host has run out of something: {text}", errno=kind)
    return ProviderError(text, errno=kind) if kind.isupper() else ProviderError(whole)
