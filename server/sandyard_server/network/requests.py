"""Serves the HTTP requests of one connection from a sandbox, checking each by itself."""

import asyncio
from collections.abc import Callable

import h11

from sandyard.errors import InvalidArgument, Unavailable
from sandyard_server.network.credentials import substitute
from sandyard_server.network.exchange import NoResponse, exchange
from sandyard_server.network.http1 import Headers, Peer, end_to_end, values
from sandyard_server.network.policy import Destination, Protocol
from sandyard_server.network.routes import Routed, Routes
from sandyard_server.network.sessions import Session
from sandyard_server.network.streams import Stream, stop

Router = Callable[[h11.Request, Headers], Routed]


async def next_request(client: Peer, seconds: float) -> h11.Request | None:
    """None if the client has ended, or has been idle for too long."""
    try:
        async with asyncio.timeout(seconds):
            request = await client.receive()
    except TimeoutError:
        if client.state.trailing_data[0]:
            await client.refuse(408, f"the request's head took more than {seconds:g} seconds")
        return None
    except h11.RemoteProtocolError as error:
        too_large = error.error_status_hint == 431
        await client.refuse(
            error.error_status_hint,
            "the request's head is larger than 64 KiB" if too_large else "the request is not valid HTTP/1.1",
        )
        return None
    return request if isinstance(request, h11.Request) else None


class Requests:
    """Keeps one connection to a server, for as long as the requests go to the same one."""

    def __init__(self, routes: Routes, session: Session, client: Peer, router: Router) -> None:
        self._routes = routes
        self._session = session
        self._client = client
        self._router = router
        self._server: Peer | None = None
        self._through_proxy = False

    async def serve(self, request: h11.Request | None = None, connected: Stream | None = None) -> None:
        """`connected` leads to the session's destination already."""
        if connected is not None:
            self._server = Peer(connected, h11.CLIENT)
        request = request or await self._wait_for_request()
        first = True
        while request is not None:
            reused = self._server is not None and not first
            try:
                await self._forward(request)
            except NoResponse:
                if reused:
                    # The server closed an idle connection just then. Clients retry if we do the same.
                    return
                raise Unavailable(f"{self._session.destination} gave no valid HTTP response") from None
            if not self._client.reusable():
                await self._client.stream.linger()
                return
            if self._server and not self._server.reusable():
                self._drop_server()
            request, first = await self._wait_for_request(), False

    async def _wait_for_request(self) -> h11.Request | None:
        seconds = self._routes.dialer.settings.header_timeout
        if self._server is None:
            return await next_request(self._client, seconds)
        hang_up = asyncio.create_task(self._server.stream.read())
        try:
            request = await next_request(self._client, seconds)
            if hang_up.done() or self._server.state.trailing_data[0]:
                self._drop_server()
            return request
        finally:
            await stop(hang_up)

    async def _forward(self, request: h11.Request) -> None:
        headers = end_to_end(request.headers.raw_items())
        if values(headers, b"transfer-encoding") and values(headers, b"content-length"):
            raise InvalidArgument("the request has both Content-Length and Transfer-Encoding")
        routed = self._router(request, headers)
        destination = routed.destination
        self._routes.check(destination)
        if destination != self._session.destination:
            self._drop_server()
        self._session.destination = destination
        if service := self._routes.service(destination):
            routed = service.rewrite(routed)
        server = self._server or await self._connect(destination)
        target = routed.target
        headers, hidden = substitute(routed.headers, self._routes.credentials(destination))
        if self._through_proxy:
            target = f"http://{destination}".encode() + target.removeprefix(b"*")
            headers += self._routes.dialer.proxy_headers
            hidden += self._routes.dialer.proxy_login
        outgoing = h11.Request(method=request.method, target=target, headers=headers)
        await exchange(self._client, server, outgoing, hidden)

    async def _connect(self, destination: Destination) -> Peer:
        dialer, tls = self._routes.dialer, destination.protocol is Protocol.TLS
        # Company proxies often refuse CONNECT to port 80.
        self._through_proxy = (
            not tls and dialer.proxy_takes_name(destination.host) and not self._routes.service(destination)
        )
        stream = await (
            dialer.connect_to_proxy() if self._through_proxy else self._routes.connect(destination)
        )
        self._session.streams[1:] = [stream]
        dialer.tally["allowed"] += 1
        self._server = Peer(await dialer.secure(stream, destination.host) if tls else stream, h11.CLIENT)
        return self._server

    def _drop_server(self) -> None:
        if self._server is not None:
            self._server.stream.close()
        self._server = None
