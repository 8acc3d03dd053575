"""All that differs between the two clients, in its asyncio form. Its twin has the same names."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

from sandyard._endpoint import Endpoint
from sandyard._grpc import grpc
from sandyard._sources import Readable, blocking_pieces, split

T = TypeVar("T")
Request = TypeVar("Request")
Reply = TypeVar("Reply")
P = ParamSpec("P")

Channel: TypeAlias = grpc.aio.Channel
UnaryMethod: TypeAlias = "grpc.aio.UnaryUnaryMultiCallable[Request, Reply]"
StreamMethod: TypeAlias = "grpc.aio.UnaryStreamMultiCallable[Request, Reply]"
DuplexMethod: TypeAlias = "grpc.aio.StreamStreamMultiCallable[Request, Reply]"
#: Content to send: all of it, a binary file, or its pieces.
Source: TypeAlias = bytes | bytearray | memoryview | str | Readable | Iterable[bytes] | AsyncIterable[bytes]

Lock = asyncio.Lock
sleep = asyncio.sleep


def open_channel(endpoint: Endpoint) -> Channel:
    if endpoint.credentials:
        return grpc.aio.secure_channel(endpoint.target, endpoint.credentials, endpoint.options)
    return grpc.aio.insecure_channel(endpoint.target, endpoint.options)


class Replies(Generic[Reply]):
    """The receiving side of a streaming call."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._loop = asyncio.get_running_loop()

    def __del__(self) -> None:
        # gRPC keeps an unfinished call alive, and a command would wait for a reader that is gone.
        if not self._call.done():
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._call.cancel)

    async def read(self) -> Reply | None:
        """Returns None once the call has ended well."""
        try:
            reply = await self._call.read()
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            # It is the call that was cancelled, and not its reader.
            nothing = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(grpc.StatusCode.CANCELLED, nothing, nothing) from None
        return None if reply is grpc.aio.EOF else reply  # type: ignore[no-any-return, unused-ignore]

    def cancel(self) -> None:
        self._call.cancel()


class Duplex(Replies[Reply], Generic[Request, Reply]):
    """A call that streams both ways. Only `read` reports its failure."""

    def __init__(self, method: DuplexMethod[Request, Reply], endpoint: Endpoint) -> None:
        super().__init__(method(metadata=endpoint.metadata))

    async def send(self, request: Request) -> bool:
        """Waits for room. Returns False if the call has ended."""
        try:
            await self._call.write(request)
        except (grpc.RpcError, asyncio.InvalidStateError):
            return False
        return True

    async def end(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            await self._call.done_writing()


class Background:
    """Work that goes on beside the caller's. It must not raise."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._task = asyncio.create_task(work())

    def cancel(self) -> None:
        """Interrupts the work where that is possible."""
        self._task.cancel()

    async def join(self) -> None:
        await asyncio.wait([self._task])


def call_later(seconds: float, function: Callable[[], None]) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(seconds, function)


async def shielded(work: Callable[[], Awaitable[None]]) -> None:
    """Finishes a clean-up even if the caller is cancelled again."""
    await asyncio.shield(work())


async def run_blocking(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.to_thread(function, *args, **kwargs)


async def accept(listener: socket.socket) -> socket.socket:
    listener.setblocking(False)
    return (await asyncio.get_running_loop().sock_accept(listener))[0]


async def receive(connection: socket.socket, size: int) -> bytes:
    return await asyncio.get_running_loop().sock_recv(connection, size)


async def send_all(connection: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, data)


async def pieces(source: Source) -> AsyncGenerator[bytes, None]:
    """The content in pieces that fit a message. Only their reader waits for a slow source."""
    if isinstance(source, AsyncIterable):
        # An asyncio.StreamReader would iterate by lines, and give up on a long one.
        if isinstance(source, asyncio.StreamReader):
            while data := await source.read(1 << 18):
                yield data
        else:
            async for data in source:
                for piece in split(data):
                    yield piece
    elif isinstance(source, bytes | bytearray | memoryview | str):
        for piece in split(source):
            yield piece
    else:
        remaining = blocking_pieces(source)
        while piece := await _in_daemon_thread(lambda: next(remaining, b"")):
            yield piece


async def _in_daemon_thread(function: Callable[[], T]) -> T:
    # A read from a pipe may never return, and a thread of the loop's pool would then stop it from closing.
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def report(settle: Callable[[Any], None], value: object) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(lambda: None if future.done() else settle(value))

    def run() -> None:
        try:
            report(future.set_result, function())
        except Exception as error:
            report(future.set_exception, error)

    threading.Thread(target=run, name="sandyard", daemon=True).start()
    return await future
