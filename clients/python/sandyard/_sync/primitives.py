"""All that differs between the two clients, in its blocking form. Its twin has the same names."""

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


class Background:
    """Work that goes on beside the caller's. It must not raise."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=work, name="sandyard", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        """Interrupts the work where that is possible. A thread has to notice by itself."""

    def join(self) -> None:
        self._thread.join()


def shielded(work: Callable[[], None]) -> None:
    """Finishes a clean-up. A second Ctrl-C is meant to end it."""
    work()


def run_blocking(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)


def pieces(source: Source) -> Generator[bytes, None, None]:
    """The content in pieces that fit a message."""
    yield from blocking_pieces(source)
