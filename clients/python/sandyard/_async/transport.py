"""Calls to one server, with its token, retries and typed errors."""

from __future__ import annotations

import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from sandyard._async import primitives
from sandyard._async.primitives import Channel, Replies, StreamMethod, UnaryMethod
from sandyard._endpoint import Endpoint
from sandyard._grpc import grpc
from sandyard._retry import Allowance, Patience
from sandyard.errors import FailedPrecondition, SandyardError
from sandyard.v1 import sandbox_service_pb2_grpc

if TYPE_CHECKING:
    from sandyard.v1.sandbox_service_pb2_grpc import SandboxServiceAsyncStub


class _PageRequest(Protocol):
    page_token: str


class _Page(Protocol):
    next_page_token: str


Request = TypeVar("Request")
Reply = TypeVar("Reply")
PageRequest = TypeVar("PageRequest", bound=_PageRequest)
Page = TypeVar("Page", bound=_Page)

_CONNECT_SECONDS = 3.0
_CLEAN_UP_SECONDS = 10.0


class AsyncTransport:
    """The way to any RPC: `call(stub(SomeServiceStub).Method, request)`."""

    def __init__(self, endpoint: Endpoint, connect_timeout: float | None, reconnect_timeout: float) -> None:
        self.endpoint = endpoint
        #: Calls that are made directly on `channel` or on a stub must pass this.
        self.metadata = endpoint.metadata
        self._patience = Patience(
            _CONNECT_SECONDS if connect_timeout is None else connect_timeout, reconnect_timeout
        )
        # A server that is absent from the first call on is more likely a mistake than a restart.
        self._next_patience = Patience(connect_timeout or 0, reconnect_timeout)
        self._channels: dict[bool, Channel] = {}
        self._stubs: dict[tuple[object, bool], Any] = {}
        self._opening = threading.Lock()
        self._closed = False

    @property
    def channel(self) -> Channel:
        return self._channel(urgent=False)

    @property
    def sandboxes(self) -> SandboxServiceAsyncStub:
        stub: SandboxServiceAsyncStub = self.stub(sandbox_service_pb2_grpc.SandboxServiceStub)
        return stub

    @property
    def urgent(self) -> SandboxServiceAsyncStub:
        """The same on a connection of its own, so that a kill or delete never queues behind streams."""
        stub: SandboxServiceAsyncStub = self.stub(sandbox_service_pb2_grpc.SandboxServiceStub, urgent=True)
        return stub

    def stub(self, kind: Callable[[Any], object], *, urgent: bool = False) -> Any:
        """A generated stub, made once."""
        if (kind, urgent) not in self._stubs:
            self._stubs[kind, urgent] = kind(self._channel(urgent))
        return self._stubs[kind, urgent]

    def allowance(self, *, repeatable: bool = True) -> Allowance:
        patience, self._next_patience = self._next_patience, self._patience
        return Allowance(self.endpoint, patience, repeatable=repeatable)

    async def call(
        self,
        method: UnaryMethod[Request, Reply],
        request: Request,
        *,
        repeatable: bool = True,
        timeout: float | None = None,
        allowance: Allowance | None = None,
    ) -> Reply:
        """Makes a unary call. One that is not `repeatable` is retried only if it never left."""
        allowance = allowance or self.allowance(repeatable=repeatable)
        while True:
            try:
                return await method(request, metadata=self.metadata, timeout=timeout)
            except grpc.RpcError as failure:
                await self.recover(allowance, failure)

    async def clean_up(self, method: UnaryMethod[Request, Any], request: Request) -> bool:
        """Makes a call on the way out of a failure: briefly, despite cancellation, and hiding no error."""
        done = False

        async def attempt() -> None:
            nonlocal done
            allowance = Allowance(self.endpoint, Patience(1, 1))
            with suppress(SandyardError):
                await self.call(method, request, timeout=_CLEAN_UP_SECONDS, allowance=allowance)
                done = True

        await primitives.shielded(attempt)
        return done

    async def pages(
        self, method: UnaryMethod[PageRequest, Page], request: PageRequest
    ) -> AsyncGenerator[Page, None]:
        while True:
            page = await self.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def stream(
        self, method: StreamMethod[Request, Reply], request: Request, *, resumable: bool = True
    ) -> AsyncGenerator[Reply, None]:
        """Yields replies. After a drop it sends `request` again, so keep its offset up to date."""
        allowance = self.allowance(repeatable=resumable)
        while True:
            replies = self.open(method, request)
            try:
                while (reply := await replies.read()) is not None:
                    allowance.answered()
                    allowance.progress()
                    yield reply
                return
            except grpc.RpcError as failure:
                await self.recover(allowance, failure)
            finally:
                replies.cancel()

    def open(self, method: StreamMethod[Request, Reply], request: Request) -> Replies[Reply]:
        """Starts one attempt at a stream."""
        return Replies(method(request, metadata=self.metadata))

    async def recover(self, allowance: Allowance, failure: grpc.RpcError) -> None:
        """Waits until the next attempt is due, or raises the typed error."""
        self._check_open()
        await primitives.sleep(allowance.pause_after(failure))
        self._check_open()

    async def close(self) -> None:
        with self._opening:
            self._closed = True
        self._stubs.clear()
        while self._channels:
            await self._channels.popitem()[1].close()

    def _check_open(self) -> None:
        if self._closed:
            raise FailedPrecondition("this client has been closed") from None

    def _channel(self, urgent: bool) -> Channel:
        with self._opening:
            self._check_open()
            if urgent not in self._channels:
                self._channels[urgent] = primitives.open_channel(self.endpoint)
            return self._channels[urgent]
