"""Passes an HTTP request that aiohttp has taken on to a port inside a sandbox, holding nothing back."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

import h11
from aiohttp import web

from sandyard.errors import InvalidArgument, Unavailable
from sandyard_server.network.http1 import Headers, Peer, end_to_end, values
from sandyard_server.network.streams import CHUNK, SocketStream, splice, stop
from sandyard_server.providers.connection import Streams

_REPLACED = {b"host", b"expect", b"content-length", b"transfer-encoding", b"forwarded"}
#: All sandboxes share the ingress's origin, and these would let one speak for the whole of it.
_ORIGIN_WIDE = {b"service-worker-allowed", b"strict-transport-security", b"alt-svc", b"clear-site-data"}


async def forward(
    request: web.BaseRequest,
    streams: Streams,
    *,
    target: str,
    port: int,
    hide: str = "",
    drop_headers: Collection[str] = (),
    body: bytes | None = None,
    adjust: Callable[[Headers], Headers] = lambda headers: headers,
) -> web.StreamResponse:
    """Closes `streams`. No header that holds `hide` goes in, and `adjust` may change those that come out.

    `body` replaces the request's own. An answer that breaks off cuts the client's connection.
    """
    server = Peer(SocketStream(streams), h11.CLIENT)
    sending = None
    try:
        try:
            headers = _request_headers(request, port, hide, drop_headers, body)
            head = h11.Request(method=request.method, target=_bytes(target), headers=headers)
        except h11.LocalProtocolError:
            raise InvalidArgument("the request's path or headers are not valid HTTP") from None
        try:
            await server.send(head)
            sending = asyncio.create_task(_send_body(request, server, body))
            answer = await _final_head(server)
        except (OSError, h11.ProtocolError):
            raise Unavailable(f"port {port} of the sandbox gave no valid HTTP response") from None
        headers = [
            item for item in end_to_end(answer.headers.raw_items()) if item[0].lower() not in _ORIGIN_WIDE
        ]
        if answer.status_code == 101:
            await _switch_protocols(request, server, adjust(headers))
            raise ConnectionAbortedError
        return await _relay_response(request, server, answer, adjust(headers))
    finally:
        server.stream.close()
        if sending:
            await stop(sending)


def _request_headers(
    request: web.BaseRequest, port: int, hide: str, drop: Collection[str], body: bytes | None
) -> Headers:
    dropped = _REPLACED | {name.lower().encode() for name in drop}
    # Development servers answer only to their own name.
    own = f"localhost:{port}".encode()
    headers = [(b"Host", own)]
    for name, value in end_to_end(request.raw_headers):
        if name.lower() == b"origin" and value.partition(b"://")[2] == _bytes(request.host):
            value = b"http://" + own
        if name.lower() not in dropped and not (hide and hide.encode() in value):
            headers.append((name, value))
    size = request.content_length if body is None else len(body)
    if size is not None:
        headers.append((b"Content-Length", b"%d" % size))
    elif request.body_exists and not values(headers, b"upgrade"):
        headers.append((b"Transfer-Encoding", b"chunked"))
    return headers


async def _send_body(request: web.BaseRequest, server: Peer, body: bytes | None) -> None:
    # A server that stops reading may still have answered.
    with suppress(OSError):
        try:
            if body is None and request.body_exists:
                if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                    request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                async for data in request.content.iter_any():
                    await server.send(h11.Data(data))
            elif body:
                await server.send(h11.Data(body))
            await server.send(h11.EndOfMessage())
        except (web.RequestPayloadError, h11.ProtocolError):
            server.stream.close()


async def _final_head(server: Peer) -> h11.Response | h11.InformationalResponse:
    while True:
        head = await server.receive()
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise ConnectionResetError
        if head.status_code >= 200 or head.status_code == 101:
            return head


async def _relay_response(
    request: web.BaseRequest, server: Peer, head: h11.Response | h11.InformationalResponse, headers: Headers
) -> web.StreamResponse:
    chunked = bool(values(headers, b"transfer-encoding"))
    framing = {b"transfer-encoding", b"content-length" if chunked else b""}
    response = web.StreamResponse(status=head.status_code)
    for name, value in headers:
        if name.lower() not in framing:
            response.headers.add(name.decode(), value.decode(errors="replace"))
    try:
        await response.prepare(request)
    except ValueError:
        raise Unavailable("the sandbox's response has a control byte in a header") from None
    try:
        while isinstance(event := await server.receive(), h11.Data):
            await response.write(event.data)
    except (OSError, h11.ProtocolError):
        if request.transport:
            request.transport.close()
        raise ConnectionAbortedError from None
    await response.write_eof()
    return response


async def _switch_protocols(request: web.BaseRequest, server: Peer, headers: Headers) -> None:
    """Takes the socket from aiohttp, so that frames, subprotocols and extensions pass untouched."""
    transport = request.transport
    if transport is None:
        return
    reader = asyncio.StreamReader(CHUNK)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    client = SocketStream(
        (reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop()))
    )
    try:
        lines = [b"HTTP/1.1 101 Switching Protocols", *(name + b": " + value for name, value in headers)]
        with suppress(OSError):
            await client.write(b"\r\n".join([*lines, b"", b""]))
            await splice(client, server.detach())
    finally:
        client.close()
        asyncio.get_running_loop().call_soon(request.protocol.connection_lost, None)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
