"""Byte streams, plain or under TLS, and joining two of them. A broken one raises OSError."""

import asyncio
import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sandyard_server.providers.connection import Streams

CHUNK = 256 * 1024
#: A connection that one side has ended is dropped after this long with nothing from the other.
_HALF_OPEN_SECONDS = 600


class Stream(ABC):
    _unread = b""

    async def read(self) -> bytes:
        """Returns what has arrived, and nothing at the end. Cancelling it loses no bytes."""
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        return await self._receive()

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def linger(self) -> None:
        """Ends a refusal. Closing with input unread would reset the connection, and could lose the reply."""
        with suppress(OSError):
            async with asyncio.timeout(1):
                await self.end()
                while await self.read():
                    pass

    @abstractmethod
    async def _receive(self) -> bytes: ...

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Returns when the kernel has all of it, so a close loses nothing."""

    @abstractmethod
    async def end(self) -> None:
        """Says that no more will be written."""

    @abstractmethod
    def close(self) -> None: ...


class SocketStream(Stream):
    def __init__(self, streams: Streams) -> None:
        self._reader, self._writer = streams
        self._ended = False
        if not self._writer.is_closing():
            self._writer.transport.set_write_buffer_limits(0)

    async def _receive(self) -> bytes:
        return await self._reader.read(CHUNK)

    async def write(self, data: bytes) -> None:
        # uvloop would raise RuntimeError.
        if self._ended or self._writer.is_closing():
            raise ConnectionResetError("the connection is closed")
        self._writer.write(data)
        await self._writer.drain()

    async def end(self) -> None:
        if not self._writer.is_closing() and self._writer.can_write_eof():
            self._ended = True
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.transport.abort()


class TlsStream(Stream):
    """TLS over any stream. asyncio's own cannot start on bytes that have been read already."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)

    @classmethod
    async def start(cls, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> "TlsStream":
        """Acts as the client of `server_name`, or without one as the server. A failure closes `inner`."""
        stream = cls(inner, context, server_name)
        try:
            await stream._shake_hands()
        except BaseException:
            inner.close()
            raise
        return stream

    async def _shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()
            else:
                return await self._flush()

    async def _receive(self) -> bytes:
        while True:
            pieces = []
            try:
                while piece := self._tls.read(16384):
                    pieces.append(piece)
            except ssl.SSLWantReadError:
                if not pieces:
                    await self._fill()
                    continue
            except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
                # Many servers close with no TLS goodbye. HTTP's own framing shows a cut message.
                pass
            return b"".join(pieces)

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    async def end(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()

    async def _fill(self) -> None:
        if data := await self._inner.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._inner.write(self._outgoing.read())


async def splice(
    client: Stream, server: Stream, inspect: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Copies both ways until both have ended. Nothing of the client's moves before `inspect` has returned."""
    moved = 0

    async def pump(source: Stream, target: Stream, first: Callable[[], Awaitable[None]] | None) -> None:
        nonlocal moved
        if first:
            await first()
        while data := await source.read():
            moved += 1
            await target.write(data)
        await target.end()

    pumps = [
        asyncio.create_task(pump(client, server, inspect)),
        asyncio.create_task(pump(server, client, None)),
    ]
    try:
        done, running = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        seen = -1
        while running and seen != moved and not any(task.exception() for task in done):
            seen = moved
            await asyncio.wait(running, timeout=_HALF_OPEN_SECONDS)
            running = {task for task in running if not task.done()}
        for task in done:
            task.result()
    finally:
        await stop(*pumps)


async def stop(*tasks: asyncio.Task[None] | asyncio.Task[bytes]) -> None:
    """Cancels tasks whose outcome no longer matters, and waits for them."""
    running = [task for task in tasks if task.cancel()]
    for task in tasks:
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    if running:
        await asyncio.wait(running)
