"""What every call goes through: authentication, roles, bounds, heartbeats and errors."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from pydantic import Field

from sandyard.errors import (
    InvalidArgument,
    PermissionDenied,
    ResourceExhausted,
    SandyardError,
    Unauthenticated,
    Unavailable,
)
from sandyard_server.access.tokens import Tokens
from sandyard_server.caller import DEFAULT_TENANT, Caller, Role
from sandyard_server.calls import Call, Observer
from sandyard_server.checks import MIB
from sandyard_server.rpc.handler import Rule
from sandyard_server.rpc.status import as_error, as_status
from sandyard_server.settings import Section

Context = grpc.aio.ServicerContext[Any, Any]

_SOCKET_OWNER = Caller(DEFAULT_TENANT, Role.ADMIN, "socket")
#: These free what the others hold, so they are served however many calls are open.
_NEVER_REFUSED = ("/DeleteSandbox", "/StopSandbox", "/SignalProcess", "/RevokeToken")


class CallSettings(Section):
    max_open_per_tenant: int = Field(4096, ge=1)
    #: What the requests of a tenant's open calls may add up to. One that waits, as input can, is held whole.
    max_open_mib_per_tenant: int = Field(1024, ge=16)
    heartbeat_seconds: float = Field(15, gt=0)
    #: How long a shutdown waits for calls that are not reply streams.
    shutdown_seconds: float = Field(10, ge=0)


class _OpenCall:
    """Lets the server end a call with an error of its choosing."""

    def __init__(self, caller: Caller, lifetime: float | None, streams_replies: bool) -> None:
        self.caller = caller
        self.streams_replies = streams_replies
        self.scope = asyncio.timeout(lifetime)
        self.error: SandyardError | None = None

    def end(self, error: SandyardError) -> None:
        if not self.scope.expired():
            self.error = error
            self.scope.reschedule(0)


class Dispatcher:
    def __init__(self, tokens: Tokens, observers: Sequence[Observer], settings: CallSettings) -> None:
        self._tokens = tokens
        self._observers = observers
        self._settings = settings
        self._open: defaultdict[str, set[_OpenCall]] = defaultdict(set)
        self._held_bytes: defaultdict[str, int] = defaultdict(int)
        tokens.on_revoked = self._on_revoked

    def end_reply_streams(self) -> None:
        """They would never finish by themselves, and clients resume them."""
        self._end(lambda call: call.streams_replies, Unavailable("the server is shutting down; try again"))

    def bind(self, method: MethodDescriptor, handler: Callable[..., Any]) -> grpc.RpcMethodHandler[Any, Any]:
        rule: Rule = vars(handler)["rule"]
        name = f"{method.containing_service.name}/{method.name}"
        request_class = message_factory.GetMessageClass(method.input_type)
        streams_requests, streams_replies = method.client_streaming, method.server_streaming

        async def invoke(call: Call, data: Any, context: Context) -> Message | None:
            if streams_requests:
                request: Any = _requests(call, request_class, context)
            else:
                request = call.request = _decode(request_class, data)
            if streams_replies:
                await self._stream(call, handler(request, call.caller), context, rule.heartbeat)
                return None
            reply: Message = await handler(request, call.caller)
            call.reply = reply
            return reply

        async def serve(data: Any, context: Context) -> Message | None:
            metadata: Any = context.invocation_metadata()
            call = Call(name, rule.role, context.peer(), dict(metadata or ()), time.time_ns())
            try:
                size = 0 if streams_requests else len(data)
                reply = await self._guard(call, size, streams_replies, lambda: invoke(call, data, context))
                call.code = "OK"
                return reply
            except grpc.aio.InternalError:
                # A read or write failed, because the caller has gone.
                return None
            except Exception as error:
                failure = as_error(error, name)
                call.code = failure.code
            finally:
                # The reply leaves first.
                for observe in self._observers:
                    asyncio.get_running_loop().call_soon(observe, call)
            return await context.abort(*as_status(failure))

        kinds = ("unary", "stream")
        make = getattr(grpc, f"{kinds[streams_requests]}_{kinds[streams_replies]}_rpc_method_handler")
        bound: grpc.RpcMethodHandler[Any, Any] = make(serve, response_serializer=_encode)
        return bound

    async def _guard(
        self, call: Call, size: int, streams_replies: bool, work: Callable[[], Any]
    ) -> Message | None:
        caller, lifetime = self._authenticate(call)
        call.caller = caller
        if caller.role < call.role:
            needed, held = call.role.name.lower(), caller.role.name.lower()
            raise PermissionDenied(f"{call.method} needs the {needed} role, and the token has {held}")
        if not call.method.endswith(_NEVER_REFUSED):
            self._check_room(caller.tenant, size)
        siblings = self._open[caller.tenant]
        opened = _OpenCall(caller, lifetime, streams_replies)
        self._held_bytes[caller.tenant] += size
        try:
            async with opened.scope:
                siblings.add(opened)
                reply: Message | None = await work()
                return reply
        except TimeoutError:
            if opened.scope.expired():
                raise opened.error or Unauthenticated("the token has expired") from None
            raise
        finally:
            siblings.discard(opened)
            self._held_bytes[caller.tenant] -= size

    def _check_room(self, tenant: str, size: int) -> None:
        most_calls, most_mib = self._settings.max_open_per_tenant, self._settings.max_open_mib_per_tenant
        if len(self._open[tenant]) >= most_calls:
            raise ResourceExhausted(f"the tenant has {most_calls:,} calls open, which is the limit")
        if self._held_bytes[tenant] + size > most_mib * MIB:
            raise ResourceExhausted(f"the tenant's open calls would hold over {most_mib:,} MiB of requests")

    def _authenticate(self, call: Call) -> tuple[Caller, float | None]:
        header = call.metadata.get("authorization")
        if header is None and call.peer.startswith("unix:"):
            return _SOCKET_OWNER, None
        scheme, _, secret = str(header or "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated(
                "a token is needed: set SANDYARD_TOKEN, or send `authorization: Bearer TOKEN`"
            )
        return self._tokens.authenticate(secret.strip())

    async def _stream(
        self, call: Call, replies: AsyncGenerator[Message, None], context: Context, heartbeat: Message | None
    ) -> None:
        writer = _Writer(context, heartbeat, self._settings.heartbeat_seconds)
        try:
            async with aclosing(replies):
                async for call.reply in replies:
                    await writer.write(call.reply)
        finally:
            await writer.close()

    def _on_revoked(self, token_id: str) -> None:
        error = Unauthenticated("the token has been revoked")
        self._end(lambda call: call.caller.identity == token_id and call.streams_replies, error)

    def _end(self, chosen: Callable[[_OpenCall], bool], error: SandyardError) -> None:
        for calls in self._open.values():
            for call in filter(chosen, calls):
                call.end(error)


class _Writer:
    """Writes replies, and heartbeats between them. gRPC allows one write at a time."""

    def __init__(self, context: Context, heartbeat: Message | None, interval: float) -> None:
        self._context = context
        self._heartbeat = heartbeat
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        self._writing = False
        self._last_write = self._loop.time()
        self._beating: asyncio.Future[None] | None = None
        self._timer = None if heartbeat is None else self._loop.call_later(interval, self._beat)

    async def write(self, reply: Message) -> None:
        self._writing = True
        if self._beating:
            await self._beating
        await self._context.write(reply)
        self._writing = False
        self._last_write = self._loop.time()

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._beating:
            await asyncio.wait([self._beating], timeout=1)
            self._beating.cancel()

    def _beat(self) -> None:
        now = self._loop.time()
        if now - self._last_write >= self._interval * 0.99:
            if not self._writing and (self._beating is None or self._beating.done()):
                self._beating = self._loop.create_task(self._context.write(self._heartbeat))
                # A failed heartbeat means that the caller has gone, which cancels the handler anyway.
                self._beating.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._last_write = now
        self._timer = self._loop.call_at(self._last_write + self._interval, self._beat)


def _encode(reply: Message | None) -> bytes:
    return b"" if reply is None else reply.SerializeToString()


def _decode(kind: type[Message], data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgument.at(
            "request", f"is not a valid {kind.DESCRIPTOR.name}; text must be UTF-8"
        ) from None


async def _requests(call: Call, kind: type[Message], context: Context) -> AsyncIterator[Message]:
    while (data := await context.read()) is not grpc.aio.EOF:
        request = _decode(kind, data)
        if call.request is None:
            call.request = request
        yield request
