"""One call's connection to a guest.

It uses the socket directly, because a transport costs several turns of the event loop to set up and
tear down, and a copy of every byte.
"""

import asyncio
import fcntl
import socket
import termios
from typing import Self

from sandyard.errors import GuestError, InvalidArgument
from sandyard_server.providers.guest.dialers import Dialer
from sandyard_server.providers.guest.failures import decode_error
from sandyard_server.providers.guest.wire import (
    CHUNK,
    HEADER,
    MAX_REPLY,
    MAX_REQUEST,
    PROTOCOL_VERSION,
    U32,
    Ask,
    Frame,
    blob,
    frame,
    nonsense,
)

_READ_AHEAD = 64 << 10
#: A busy guest never makes us wait, so after this much work other tasks get a turn.
_TURN_BYTES = 1 << 20
_FRAME_COST = 4 << 10


class Channel:
    def __init__(self, sock: socket.socket, patience: float, registry: set["Channel"]) -> None:
        self._socket = sock
        self._patience = patience
        self._registry = registry
        self._loop = asyncio.get_running_loop()
        self._buffer = b""
        self._at = 0
        self._work = 0
        self._waiter: asyncio.Future[bool] | None = None
        self._writing = False
        #: Zero never reads past the frame that is asked for.
        self.read_ahead = _READ_AHEAD
        registry.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop_waiting()
        self._registry.discard(self)
        self._socket.close()

    def detach(self) -> socket.socket:
        self._registry.discard(self)
        return socket.socket(fileno=self._socket.detach())

    async def send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await self._wait(self._patience, writing=True)
            except OSError as error:
                # The guest may have said why it hung up.
                self.raise_if_failed()
                raise _broken(error) from error
        await self._take_turns(len(data))

    def raise_if_failed(self) -> None:
        """While we are the one sending, looks for an error without waiting."""
        try:
            self._buffer = self._buffer[self._at :] + self._socket.recv(_READ_AHEAD)
            self._at = 0
        except OSError:
            return
        while (found := self._buffered()) is not None:
            if found[0] == Frame.ERROR:
                raise decode_error(found[1])
            if found[0] != Frame.HEARTBEAT:
                raise nonsense("a reply before the request was complete")
        if len(self._buffer) - self._at > _READ_AHEAD:
            raise nonsense("a reply before the request was complete")

    def _buffered(self, only: int | None = None) -> tuple[int, bytes] | None:
        """The next frame, if it has already been read and is of the kind asked for."""
        start = self._at + HEADER.size
        if start > len(self._buffer):
            return None
        size, kind = HEADER.unpack_from(self._buffer, self._at)
        if start + size > len(self._buffer) or only not in (None, kind):
            return None
        self._at = start + size
        return kind, self._buffer[start : self._at]

    def arrived(self, kind: int) -> bytes | None:
        """The next frame's payload, if it is of this kind and takes no waiting."""
        if self._at < len(self._buffer) or self.read_ahead != HEADER.size:
            found = self._buffered(only=kind)
            return found[1] if found else None
        (unread,) = U32.unpack(fcntl.ioctl(self._socket, termios.FIONREAD, bytes(U32.size)))
        if unread < HEADER.size:
            return None
        self._buffer, self._at = self._socket.recv(HEADER.size), 0
        size, next_kind = HEADER.unpack(self._buffer)
        if next_kind != kind or not 0 < size <= min(unread - HEADER.size, CHUNK):
            return None
        self._at = HEADER.size
        return self._socket.recv(size)

    async def receive(self, *, patient: bool = True) -> tuple[int, bytes]:
        """The next frame that is neither a heartbeat nor an error. Heartbeats extend a patient wait."""
        deadline = self._loop.time() + self._patience
        while True:
            kind, payload = self._buffered() or await self._read_frame(deadline)
            await self._take_turns(len(payload))
            if kind == Frame.ERROR:
                raise decode_error(payload)
            if kind != Frame.HEARTBEAT:
                return kind, payload
            if patient:
                deadline = self._loop.time() + self._patience
            elif self._loop.time() > deadline:
                raise self._stalled()

    async def expect(self, wanted: Frame, *, patient: bool = True) -> bytes:
        kind, payload = await self.receive(patient=patient)
        if kind != wanted:
            raise nonsense(f"frame {kind} in place of {wanted.name}")
        return payload

    async def next_of(self, wanted: Frame, *, patient: bool = True) -> bytes | None:
        """The next member of a series, or None at its end."""
        kind, payload = await self.receive(patient=patient)
        if kind not in (wanted, Frame.DONE):
            raise nonsense(f"frame {kind} in place of {wanted.name}")
        return payload if kind == wanted else None

    async def _read_frame(self, deadline: float) -> tuple[int, bytes]:
        size, kind = HEADER.unpack(await self._read(HEADER.size, deadline))
        if size > MAX_REPLY:
            raise nonsense(f"a frame of {size} bytes")
        payload = await self._read(size, deadline)
        if self.read_ahead:
            # In bulk, reading headers alone lets each payload arrive as one object, with no copy.
            self.read_ahead = _READ_AHEAD if size < _READ_AHEAD else HEADER.size
        return kind, payload

    async def _read(self, size: int, deadline: float) -> bytes:
        pieces = []
        while True:
            piece = self._buffer[self._at : self._at + size]
            self._at += len(piece)
            size -= len(piece)
            if piece:
                pieces.append(piece)
            if not size:
                return b"".join(pieces)
            self._buffer, self._at = b"", 0
            try:
                self._buffer = self._socket.recv(max(size, self.read_ahead))
            except BlockingIOError:
                await self._wait(deadline - self._loop.time(), writing=False)
                continue
            except OSError as error:
                raise _broken(error) from error
            if not self._buffer:
                raise GuestError("the sandbox's guest closed the connection")

    async def _take_turns(self, size: int) -> None:
        self._work += size + _FRAME_COST
        if self._work > _TURN_BYTES:
            self._work = 0
            await asyncio.sleep(0)

    async def _wait(self, seconds: float, *, writing: bool) -> None:
        self._work = 0
        self._writing = writing
        waiter = self._waiter = self._loop.create_future()
        watch = self._loop.add_writer if writing else self._loop.add_reader
        watch(self._socket.fileno(), self._stop_waiting)
        timer = self._loop.call_later(seconds, self._stop_waiting, False)
        try:
            if not await waiter:
                raise self._stalled()
        finally:
            timer.cancel()
            self._stop_waiting()

    def _stop_waiting(self, in_time: bool = True) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            unwatch = self._loop.remove_writer if self._writing else self._loop.remove_reader
            unwatch(self._socket.fileno())
            if not waiter.done():
                waiter.set_result(in_time)

    def _stalled(self) -> GuestError:
        return GuestError(f"the sandbox's guest did not answer for {self._patience:g} seconds")


class Channels:
    """Opens the channels to one guest, and knows which are open."""

    def __init__(self, dial: Dialer, token: bytes, patience: float) -> None:
        self._dial = dial
        self._patience = patience
        heartbeat_ms = int(patience * 1000 / 4)
        self._hello = frame(Ask.HELLO, U32.pack(PROTOCOL_VERSION) + U32.pack(heartbeat_ms) + blob(token))
        self._open: set[Channel] = set()
        self.closed = False

    async def open(self, ask: Ask, *fields: bytes) -> Channel:
        size = sum(map(len, fields))
        if size > MAX_REQUEST:
            raise InvalidArgument(f"the request has {size} bytes, and a sandbox takes {MAX_REQUEST}")
        channel = Channel(await self._connect(), self._patience, self._open)
        try:
            await channel.send(b"".join((self._hello, HEADER.pack(size, ask), *fields)))
        except BaseException:
            channel.close()
            raise
        return channel

    async def call(self, ask: Ask, *fields: bytes, patient: bool = False) -> bytes:
        """Makes a request that has a single reply."""
        with await self.open(ask, *fields) as channel:
            return await channel.expect(Frame.DONE, patient=patient)

    def close(self) -> None:
        self.closed = True
        for channel in list(self._open):
            channel.close()

    async def _connect(self) -> socket.socket:
        if not self.closed:
            try:
                async with asyncio.timeout(self._patience):
                    sock = await self._dial()
            except OSError as error:
                raise GuestError(f"cannot reach the sandbox's guest: {str(error) or 'timed out'}") from error
            if not self.closed:
                sock.setblocking(False)
                return sock
            sock.close()
        raise GuestError("the connection to the sandbox has been closed")


def _broken(error: OSError) -> GuestError:
    return GuestError(f"the connection to the sandbox's guest broke: {error.strerror}")
