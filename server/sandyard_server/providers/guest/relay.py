"""Reaches a guest through the stdio of one `sandyard-guest relay`, which carries every connection.

Each connection is a socket pair here. We keep one end and copy it to and from the relay, so the rest of
the client cannot tell it from a direct one.
"""

import asyncio
import contextlib
import itertools
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

import structlog

from sandyard.errors import GuestError
from sandyard_server.providers.guest.client import GuestConnection
from sandyard_server.providers.guest.wire import CHUNK, U32, Fields, nonsense
from sandyard_server.tasks import Tasks, wait_for_result

log = structlog.get_logger()

_HEAD = struct.Struct("<IBI")
_OPEN, _DATA, _END, _CLOSE, _CREDIT, _READY = range(1, 7)
#: How many bytes each direction of a connection may have under way.
_WINDOW = 1 << 20
_MAX_UNSENT = 256 << 20


class ByteStream(Protocol):
    """The stdio of a running relay."""

    async def read(self) -> bytes:
        """The next bytes of its stdout. Empty means the end."""

    async def write(self, data: bytes) -> None: ...

    async def close(self) -> None: ...


class _Lane(asyncio.Protocol):
    """Our end of one connection's socket pair."""

    def __init__(self, session: "_Session", number: int) -> None:
        self._session = session
        self._number = number
        self._credit = _WINDOW
        self._owed = 0
        self._held = b""
        self._full = self._ended = self._told_end = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._session.lanes[self._number] = self
        self._session.send(_OPEN, self._number)

    def data_received(self, data: bytes) -> None:
        self._held += data
        self._forward()

    def eof_received(self) -> bool:
        self._ended = True
        self._forward()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        if self._session.forget(self._number):
            self._session.send(_CLOSE, self._number)

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self._give_credit()

    def receive(self, kind: int, payload: bytes) -> None:
        if self.transport.is_closing():
            return
        if kind == _DATA and not self._told_end and self._owed + len(payload) <= _WINDOW:
            self._owed += len(payload)
            self.transport.write(payload)
            self._give_credit()
        elif kind == _END:
            self._told_end = True
            with contextlib.suppress(OSError):
                self.transport.write_eof()
        elif kind == _CREDIT:
            self._credit = min(self._credit + Fields(payload).number(U32), _WINDOW)
            self._forward()
        elif kind == _CLOSE:
            self._session.forget(self._number)
            self.transport.close()
        else:
            raise nonsense("a relay frame out of turn")

    def _give_credit(self) -> None:
        if not self._full and self._owed >= _WINDOW // 4:
            self._session.send(_CREDIT, self._number, U32.pack(self._owed))
            self._owed = 0

    def _forward(self) -> None:
        while size := min(len(self._held), self._credit, CHUNK):
            self._session.send(_DATA, self._number, self._held[:size])
            self._held = self._held[size:]
            self._credit -= size
        if self._ended:
            if not self._held:
                self._session.send(_END, self._number)
        elif self._held:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()


class _Session:
    """One run of the relay."""

    def __init__(self, idle: float, patience: float) -> None:
        self.lanes: dict[int, _Lane] = {}
        self.over = False
        self._idle = idle
        self._patience = patience
        self._numbers = itertools.count(1)
        self._unsent = bytearray()
        self._wake = asyncio.Event()
        self._ready = asyncio.Event()
        self._heard_at = self._used_at = asyncio.get_running_loop().time()
        self._failure = "it ended"

    async def run(self, open_relay: Callable[[], Awaitable[ByteStream]]) -> None:
        stream = None
        tasks = Tasks()
        try:
            async with asyncio.timeout(self._patience):
                stream = await open_relay()
            jobs = [tasks.spawn(self._guard(job, stream), "guest relay") for job in (self._read, self._write)]
            await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        except OSError as error:
            raise GuestError(f"cannot start the relay to the guest: {str(error) or 'timed out'}") from error
        finally:
            self.over = True
            self._ready.set()
            for lane in list(self.lanes.values()):
                lane.transport.abort()
            await tasks.close()
            if stream is not None:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(stream.close(), self._patience)

    async def dial(self, running: asyncio.Task[None]) -> socket.socket:
        await self._ready.wait()
        if self.over:
            await wait_for_result(running)
            raise GuestError(f"the relay to the sandbox's guest is down: {self._failure}")
        loop = asyncio.get_running_loop()
        self._used_at = loop.time()
        ours, theirs = socket.socketpair()
        try:
            lane = _Lane(self, next(self._numbers) & 0xFFFFFFFF)
            await loop.create_unix_connection(lambda: lane, sock=ours)
        except BaseException:
            ours.close()
            theirs.close()
            raise
        if self.over:
            lane.transport.abort()
        return theirs

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self._unsent += _HEAD.pack(len(payload) + U32.size, kind, number)
        self._unsent += payload
        self._wake.set()
        if len(self._unsent) > _MAX_UNSENT:
            # Only a relay that gives credit for bytes that it has not read can get here.
            for lane in list(self.lanes.values()):
                lane.transport.abort()

    def forget(self, number: int) -> bool:
        self._used_at = asyncio.get_running_loop().time()
        return self.lanes.pop(number, None) is not None

    async def _guard(self, job: Callable[[ByteStream], Awaitable[None]], stream: ByteStream) -> None:
        try:
            await job(stream)
        except Exception as error:
            # The stream is a provider's, and fails in its library's own ways.
            self._failure = str(error) or "it stopped answering"
            log.debug("relay failed", error=self._failure)

    async def _read(self, stream: ByteStream) -> None:
        buffer = bytearray()
        while data := await stream.read():
            self._heard_at = asyncio.get_running_loop().time()
            buffer += data
            while len(buffer) >= _HEAD.size:
                size, kind, number = _HEAD.unpack_from(buffer)
                if not U32.size <= size <= U32.size + CHUNK:
                    raise nonsense(f"{bytes(buffer[:200])!r} in place of a relay frame")
                end = _HEAD.size - U32.size + size
                if len(buffer) < end:
                    break
                payload = bytes(memoryview(buffer)[_HEAD.size : end])
                del buffer[:end]
                if kind == _READY:
                    self._ready.set()
                elif lane := self.lanes.get(number):
                    lane.receive(kind, payload)
            await asyncio.sleep(0)

    async def _write(self, stream: ByteStream) -> None:
        """Also ends a session that is idle, and one whose relay no longer answers."""
        loop = asyncio.get_running_loop()
        asked_at = None
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(self._idle, self._patience) / 2):
                    await self._wake.wait()
            self._wake.clear()
            now = loop.time()
            if not self.lanes and self._ready.is_set() and now - self._used_at > self._idle:
                return
            if asked_at is None or self._heard_at >= asked_at:
                asked_at = None
                if now - self._heard_at > self._patience / 4:
                    asked_at = now
                    self._unsent += _HEAD.pack(U32.size, _READY, 0)
            elif now - asked_at > self._patience:
                raise TimeoutError
            if self._unsent:
                data, self._unsent = bytes(self._unsent), bytearray()
                async with asyncio.timeout(self._patience):
                    await stream.write(data)


class RelayConnection(GuestConnection):
    """Starts a relay when a call needs one, and ends it after `idle` seconds with no call."""

    def __init__(
        self,
        open_relay: Callable[[], Awaitable[ByteStream]],
        token: bytes,
        *,
        patience: float = 60.0,
        idle: float = 60.0,
    ) -> None:
        super().__init__(self._dial_through_relay, token, patience=patience)
        self._open_relay = open_relay
        self._times = idle, patience
        self._tasks = Tasks()
        self._current: tuple[_Session, asyncio.Task[None]] | None = None

    async def _dial_through_relay(self) -> socket.socket:
        if self._current is None or self._current[0].over:
            session = _Session(*self._times)
            self._current = session, self._tasks.spawn(session.run(self._open_relay), "guest relay")
        session, running = self._current
        return await session.dial(running)

    async def close(self) -> None:
        await super().close()
        await self._tasks.close()
