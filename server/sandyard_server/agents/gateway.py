"""The HTTP way to an agent: its authenticated A2A URL, and the route by which its peers reach it.

aiohttp is slow to import, so this module is loaded when the first request comes.
"""

import contextlib
import hmac
from collections.abc import AsyncIterator, Callable
from urllib.parse import unquote

from aiohttp import web

from sandyard.errors import (
    AgentError,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    SandyardError,
    Unavailable,
)
from sandyard.v1.agent_message_pb2 import AgentMessage
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard_server.agents.a2a import decode, encode, json_values
from sandyard_server.agents.a2a.card import CARD_PATHS, MAX_CARD, Card, relocate, with_bearer_scheme
from sandyard_server.agents.a2a.client import MAX_REPLY, read_reply
from sandyard_server.agents.a2a.event_stream import EventParser
from sandyard_server.agents.a2a.http import read
from sandyard_server.agents.a2a.json_values import Json, lenient
from sandyard_server.agents.addresses import Addresses
from sandyard_server.agents.extensions.operations import check_reachable
from sandyard_server.agents.instance import Instance
from sandyard_server.agents.run import Run
from sandyard_server.agents.supervisor import Supervisor
from sandyard_server.agents.wiring import Wiring, card_for_peers
from sandyard_server.network.forward import forward

_MAX_CALL = 64 << 20
_ONE_WRITE = 64 << 10
_EXTENDED_CARD_PATHS = ("/v1/card", "/extendedAgentCard", "/agent/authenticatedExtendedCard")
_EXTENDED_CARD_METHODS = ("agent/getAuthenticatedExtendedCard", "GetExtendedAgentCard")
_HOP_HEADERS = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
_NOT_SENT_IN = _HOP_HEADERS | {
    "host",
    "expect",
    "accept-encoding",
    "proxy-authorization",
    "origin",
    "referer",
}
_SENT_OUT = (
    "Content-Type",
    "Cache-Control",
    "Retry-After",
    "A2A-Extensions",
    "X-A2A-Extensions",
    "A2A-Version",
)
#: Whatever an agent serves, a browser must not run it in the ingress's origin.
_INERT = {
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


class Gateway:
    def __init__(self, supervisor: Supervisor, addresses: Addresses, wiring: Wiring) -> None:
        self._supervisor = supervisor
        self._addresses = addresses
        self._wiring = wiring

    async def serve_caller(self, request: web.BaseRequest) -> web.StreamResponse:
        """Serves `/agents/ID.TOKEN/...`, and `/agents/ID/...` with the token in a header."""
        (_, reference), target = _split(request, 2)
        instance_id, in_url, token = reference.partition(".")
        if not in_url:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            token = token.strip() if scheme.lower() == "bearer" else ""
        instance = self._supervisor.instances.by_id(instance_id)
        if not (instance and token.isascii() and hmac.compare_digest(token, self._addresses.token(instance))):
            refusal = "sandyard: the token is missing or wrong, or there is no such agent\n"
            return web.Response(status=401, text=refusal, headers={"WWW-Authenticate": "Bearer"})
        check_reachable(target)
        urls = await self._addresses.describe(instance)

        def outside(card: Json) -> Json:
            return relocate(card, urls.url) if in_url else with_bearer_scheme(relocate(card, urls.bearer_url))

        path = target.partition("?")[0]
        async with _as_bad_gateway(), self._supervisor.use(instance) as run:
            if request.method in ("GET", "HEAD") and path in CARD_PATHS:
                return _json(outside((await run.http.card()).document))
            if request.method == "GET" and path.endswith(_EXTENDED_CARD_PATHS):
                return await _relay_card(request, run, target, None, token, outside)
            if request.method == "POST" and _is_rpc(run.card, path):
                body = await _read_call(request)
                if b"Extended" in body and _method(body) in _EXTENDED_CARD_METHODS:
                    return await _relay_card(request, run, run.card.rpc_path, body, token, outside)
                return await _relay_call(request, instance, run, body, token)
            streams = await run.live.connection.dial(run.port)
            inert = [(name.encode(), value.encode()) for name, value in _INERT.items()]
            return await forward(
                request, streams, target=target, port=run.port, hide=token, adjust=lambda sent: sent + inert
            )

    async def serve_peer(self, sandbox: Sandbox, request: web.BaseRequest) -> web.StreamResponse:
        """Serves `/CALLER/PEER/...` to the caller's own sandbox: only the peer's card and A2A calls."""
        (caller_id, name), target = _split(request, 2)
        caller = self._supervisor.instances.by_id(caller_id)
        peers = caller.configuration.peers.peers if caller and caller.info.sandbox_id == sandbox.id else ()
        peer = next(
            (self._supervisor.instances.by_id(each.instance) for each in peers if each.name == name), None
        )
        if caller is None or peer is None:
            raise NotFound("this agent has no such peer")
        path = target.partition("?")[0]
        async with _as_bad_gateway(), self._supervisor.use(peer) as run:
            if request.method == "GET" and path in CARD_PATHS:
                return _json(relocate(card_for_peers(run.card), self._wiring.peer_base(caller, name)))
            if request.method != "POST" or not _is_rpc(run.card, path):
                raise PermissionDenied("a peer offers only its card and its A2A calls")
            body = await _read_call(request)
            if run.card.protocol == "1.0" and "A2A-Version" not in request.headers:
                return _json(await _translate(peer, run, body))
            return await _relay_call(request, peer, run, body, "")


def _split(request: web.BaseRequest, count: int) -> tuple[list[str], str]:
    """The first parts of the path, and the rest with its query."""
    parts = [*request.rel_url.raw_path.removeprefix("/").split("/", count), *[""] * count]
    query = request.rel_url.raw_query_string
    return parts[:count], f"/{parts[count]}" + (f"?{query}" if query else "")


def _is_rpc(card: Card, path: str) -> bool:
    return unquote(path).rstrip("/") == unquote(card.rpc_path.partition("?")[0]).rstrip("/")


def _json(value: Json) -> web.Response:
    return web.Response(body=json_values.encode(value), content_type="application/json")


def _parse_call(body: bytes) -> Json:
    with contextlib.suppress(ValueError):
        if isinstance(call := json_values.parse(body), dict):
            return call
    return {}


def _method(body: bytes) -> str:
    return lenient(_parse_call(body), "method", str)


@contextlib.asynccontextmanager
async def _as_bad_gateway() -> AsyncIterator[None]:
    try:
        yield
    except AgentError as error:
        # The agent's output may follow, which the holder of a URL has no right to.
        raise Unavailable(error.message.partition(". Its last output")[0]) from error


async def _read_call(request: web.BaseRequest) -> bytes:
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    async for piece in request.content.iter_any():
        body += piece
        if len(body) > _MAX_CALL:
            raise InvalidArgument(f"an A2A call may hold {_MAX_CALL:,} bytes")
    return bytes(body)


def _headers_in(request: web.BaseRequest, token: str) -> dict[str, str]:
    return {
        name: value
        for name, value in request.headers.items()
        if name.lower() not in _NOT_SENT_IN and not (token and token in value) and value.isascii()
    }


async def _relay_call(
    request: web.BaseRequest, instance: Instance, run: Run, body: bytes, token: str
) -> web.StreamResponse:
    """Passes a call over a connection that is kept open, and its answer back as it comes."""
    query = request.rel_url.raw_query_string
    target = f"{run.card.rpc_path.partition('?')[0]}?{query}" if query else run.card.rpc_path
    async with run.http.request("POST", target, body, _headers_in(request, token)) as answer:
        headers = _INERT | {name: answer.headers[name] for name in _SENT_OUT if name in answer.headers}
        streamed = answer.headers.get("Content-Type", "").startswith("text/event-stream")
        observer = _TaskObserver(instance, streamed=streamed)
        if not streamed and 0 < (answer.content_length or 0) <= _ONE_WRITE:
            observer.feed(whole := await answer.read())
            observer.finish()
            return web.Response(status=answer.status, body=whole, headers=headers)
        response = web.StreamResponse(status=answer.status, headers=headers | {"X-Accel-Buffering": "no"})
        await response.prepare(request)
        async for piece in answer.content.iter_any():
            observer.feed(piece)
            await response.write(piece)
        observer.finish()
    await response.write_eof()
    return response


async def _relay_card(
    request: web.BaseRequest,
    run: Run,
    target: str,
    body: bytes | None,
    token: str,
    outside: Callable[[Json], Json],
) -> web.Response:
    """An extended card holds the inside address too."""
    async with run.http.request(request.method, target, body, _headers_in(request, token)) as answer:
        data = await read(answer, MAX_CARD, "card")
    reply = _parse_call(data)
    if answer.status != 200 or not reply or "error" in reply:
        return web.Response(status=answer.status, body=data, headers=_INERT, content_type=answer.content_type)
    return _json(
        outside(reply) if body is None else reply | {"result": outside(lenient(reply, "result", dict))}
    )


class _TaskObserver:
    """Notes the tasks that pass, where that decides whether the instance is idle."""

    def __init__(self, instance: Instance, *, streamed: bool) -> None:
        self._instance = instance
        self._watching = instance.info.HasField("idle_timeout")
        self._parser = EventParser(MAX_REPLY) if streamed else None
        self._body = bytearray()

    def feed(self, piece: bytes) -> None:
        if not self._watching:
            return
        if self._parser is None:
            self._body += piece
            self._watching = len(self._body) <= MAX_REPLY
            return
        try:
            for data in self._parser.feed(piece):
                self._instance.saw(read_reply(data))
        except SandyardError:
            self._watching = False

    def finish(self) -> None:
        if self._watching and self._body:
            with contextlib.suppress(SandyardError):
                self._instance.saw(read_reply(bytes(self._body)))


async def _translate(peer: Instance, run: Run, body: bytes) -> Json:
    """Answers an A2A 0.3 call, the only kind that AgentEnv's peer tools make, for a peer that speaks 1.0."""
    call = _parse_call(body)
    reply, params = {"jsonrpc": "2.0", "id": call.get("id")}, lenient(call, "params", dict)
    try:
        match call.get("method"):
            case "message/send":
                decode.message(message := AgentMessage(), params.get("message"))
                wait = lenient(params, "configuration", dict).get("blocking") is not False
                peer.saw(event := await run.client.send(message, wait=wait))
                if event.HasField("message"):
                    return reply | {"result": encode.message(event.message, "0.3")}
                task = event.task
            case "tasks/get":
                task = await run.client.get(json_values.text(params, "id"))
            case "tasks/cancel":
                task = await run.client.cancel(json_values.text(params, "id"))
            case _:
                return reply | {"error": {"code": -32601, "message": "this peer takes send, get and cancel"}}
        return reply | {"result": encode.old_task(task)}
    except SandyardError as error:
        return reply | {
            "error": {"code": int(error.details.get("rpc_code", -32603)), "message": error.message}
        }
