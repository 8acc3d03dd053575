"""Relays one HTTP request and its response, holding nothing back."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import h11

from sandyard_server.network.http1 import Peer, end_to_end
from sandyard_server.network.streams import splice, stop
from sandyard_server.secrets.masking import Masker, Needle, mask

#: A client that has ended its side may be waiting for the answer, as `nc` does, or may have gone.
_HALF_CLOSED_SECONDS = 10


class NoResponse(Exception):
    """The server went away, or spoke something else, before it had answered."""


async def exchange(client: Peer, server: Peer, request: h11.Request, hidden: Sequence[Needle]) -> None:
    """`request` is the client's as it should go out; its body is still to be read."""
    try:
        await server.send(request)
    except OSError:
        raise NoResponse from None
    sending = asyncio.create_task(_relay_request(client, server))
    try:
        response = await _relay_head(client, server, hidden)
        if response.status_code == 101:
            await sending
            await splice(client.detach(), server.detach())
        else:
            await _relay_response(client, server, hidden)
    finally:
        await stop(sending)


async def _relay_request(client: Peer, server: Peer) -> None:
    try:
        while isinstance(event := await client.receive(), h11.Data):
            # A server that stops reading may still have answered, as with 413.
            with suppress(OSError):
                await server.send(event)
        with suppress(OSError):
            await server.send(h11.EndOfMessage())
        if client.state.their_state in (h11.DONE, h11.MUST_CLOSE):
            if not (early := await client.stream.read()):
                await asyncio.sleep(_HALF_CLOSED_SECONDS)
                raise ConnectionAbortedError
            client.stream.unread(early)
    except (OSError, h11.ProtocolError):
        client.stream.close()
        server.stream.close()
        raise ConnectionAbortedError from None


async def _relay_head(
    client: Peer, server: Peer, hidden: Sequence[Needle]
) -> h11.Response | h11.InformationalResponse:
    while True:
        try:
            head = await server.receive()
        except (OSError, h11.ProtocolError):
            raise NoResponse from None
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise NoResponse
        headers, reason = end_to_end(head.headers.raw_items()), head.reason
        if hidden:
            headers = [(mask(name, hidden), _mask_value(name, value, hidden)) for name, value in headers]
            reason = mask(reason, hidden)
        if head.status_code >= 200 or client.state.their_http_version != b"1.0":
            await client.send(type(head)(status_code=head.status_code, headers=headers, reason=reason))
        if head.status_code >= 200 or head.status_code == 101:
            return head


def _mask_value(name: bytes, value: bytes, hidden: Sequence[Needle]) -> bytes:
    return value if name.lower() == b"content-length" else mask(value, hidden)


async def _relay_response(client: Peer, server: Peer, hidden: Sequence[Needle]) -> None:
    masker = Masker(hidden)
    while isinstance(event := await server.receive(), h11.Data):
        # An empty chunk would end the body.
        if data := masker.feed(event.data) if hidden else event.data:
            await client.send(h11.Data(data))
    if rest := masker.flush():
        await client.send(h11.Data(rest))
    await client.send(h11.EndOfMessage())
