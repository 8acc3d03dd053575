"""One side of an HTTP/1.1 connection, and the headers that a proxy must not pass on."""

import asyncio
from collections.abc import Iterable
from http import HTTPStatus

import h11

from sandyard_server.network.streams import Stream

MAX_HEAD = 64 * 1024
Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset({b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"}) | frozenset(
    {b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"}
)
#: `Connection: content-length` must not change where a message ends.
_ESSENTIAL = frozenset({b"host", b"content-length", b"transfer-encoding"})


class Peer:
    """h11's errors quote the bytes at fault, which may hold a secret. Never show their text."""

    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)
        self._events = 0

    async def receive(self) -> h11.Event:
        self._events += 1
        if self._events % 32 == 0:
            # One read can hold thousands of tiny chunks, and others must get their turn.
            await asyncio.sleep(0)
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.stream.read())
        if not isinstance(event, h11.Event):
            raise h11.RemoteProtocolError("bytes came out of turn")
        if isinstance(event, h11.Request) and _head_size(event) > MAX_HEAD:
            raise h11.RemoteProtocolError("the head is too large", error_status_hint=431)
        return event

    async def send(self, event: h11.Event) -> None:
        if pieces := self.state.send_with_data_passthrough(event):
            data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
            if data:
                await self.stream.write(data)

    def reusable(self) -> bool:
        """Begins the next exchange, if the last one ended cleanly."""
        if self.state.our_state is not h11.DONE or self.state.their_state is not h11.DONE:
            return False
        self.state.start_next_cycle()
        return True

    def detach(self) -> Stream:
        """Hands the connection over to another protocol."""
        self.stream.unread(self.state.trailing_data[0])
        return self.stream

    async def refuse(self, status: int, message: str) -> None:
        """Answers with an error, unless an answer has begun."""
        if self.state.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            await self.stream.write(refusal(status, message))
            await self.stream.linger()


def refusal(status: int, message: str) -> bytes:
    """The message is in the status line too, since clients show no body of a failed CONNECT."""
    text = "".join(letter if " " <= letter <= "~" else "?" for letter in f"sandyard: {message}")
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase} ({text})\r\nContent-Type: text/plain\r\n"
        f"Content-Length: {len(text) + 1}\r\nConnection: close\r\n\r\n{text}\n"
    ).encode()


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Keeps an upgrade to WebSocket. Any other could carry requests that the proxy does not see."""
    items = list(headers)
    named = {token.strip() for value in values(items, b"connection") for token in value.lower().split(b",")}
    dropped = _HOP_BY_HOP | (named - _ESSENTIAL)
    kept = [(name, value) for name, value in items if name.lower() not in dropped]
    if [value.lower() for value in values(items, b"upgrade")] == [b"websocket"]:
        kept += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return kept


def values(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    return [value for key, value in headers if key.lower() == name]


def with_header(headers: Headers, name: bytes, value: bytes) -> Headers:
    return [(name, value), *(item for item in headers if item[0].lower() != name.lower())]


def _head_size(request: h11.Request) -> int:
    return len(request.target) + sum(len(name) + len(value) + 4 for name, value in request.headers)
