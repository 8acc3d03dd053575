"""All that differs between the two clients, in its blocking form. Its twin has the same names."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

from sandyard._endpoint import Endpoint
from sandyard._grpc import grpc
from sandyard._sources import Readable, blocking_pieces

T = TypeVar("T")
Request = TypeVar("Request")
Reply = TypeVar("Reply")
P = ParamSpec("P")

Channel: TypeAlias = grpc.Channel
UnaryMethod: TypeAlias = "grpc.UnaryUnaryMultiCallable[Request, Reply]"
StreamMethod: TypeAlias = "grpc.UnaryStreamMultiCallable[Request, Reply]"
DuplexMethod: TypeAlias = "grpc.StreamStreamMultiCallable[Request, Reply]"
#: Content to send: all of it, a binary file, or its pieces.
Source: TypeAlias = bytes | bytearray | memoryview | str | Readable | Iterable[bytes]

Lock = threading.Lock
sleep = time.sleep


def open_channel(endpoint: Endpoint) -> Channel:
    if endpoint.credentials:
        return grpc.secure_channel(endpoint.target, endpoint.credentials, endpoint.options)
    return grpc.insecure_channel(endpoint.target, endpoint.options)


class Replies(Generic[Reply]):
    """The receiving side of a streaming call."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def read(self) -> Reply | None:
        """Returns None once the call has ended well."""
        return next(self._call, None)

    def cancel(self) -> None:
        self._call.cancel()


class Duplex(Replies[Reply], Generic[Request, Reply]):
    """A call that streams both ways. Only `read` reports its failure."""

    def __init__(self, method: DuplexMethod[Request, Reply], endpoint: Endpoint) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Request] = []
        self._ended = False
        call = method(self._requests(), metadata=endpoint.metadata)
        super().__init__(call)
        if not call.add_callback(self.end):
            self.end()

    def send(self, request: Request) -> bool:
        """Waits for room. Returns False if the call has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or not self._waiting)
            if self._ended:
                return False
            self._waiting.append(request)
            self._changed.notify_all()
            return True

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _requests(self) -> Generator[Request, None, None]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or self._waiting)
                if not self._waiting:
                    return
                request = self._waiting.pop()
                self._changed.notify_all()
            yield request


class Background:
    """Work that goes on beside the caller's. It must not raise."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=work, name="sandyard", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        """Interrupts the work where that is possible. A thread has to notice by itself."""

    def join(self) -> None:
        self._thread.join()


def call_later(seconds: float, function: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), function)
    timer.daemon = True
    timer.start()
    return timer


def shielded(work: Callable[[], None]) -> None:
    """Finishes a clean-up. A second Ctrl-C is meant to end it."""
    work()


def run_blocking(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)


def accept(listener: socket.socket) -> socket.socket:
    # Not every system wakes `accept` when the listener is shut down.
    listener.settimeout(1)
    return listener.accept()[0]


def receive(connection: socket.socket, size: int) -> bytes:
    return connection.recv(size)


def send_all(connection: socket.socket, data: bytes) -> None:
    connection.sendall(data)


def pieces(source: Source) -> Generator[bytes, None, None]:
    """The content in pieces that fit a message."""
    yield from blocking_pieces(source)
