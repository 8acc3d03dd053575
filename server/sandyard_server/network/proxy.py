"""One sandbox's way out: it takes the connections that the guest hands over, and applies the policy."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import h11

from sandyard.errors import InvalidArgument, PermissionDenied, SandyardError, Unavailable
from sandyard_server.addresses import parse_address
from sandyard_server.network import hello
from sandyard_server.network.http1 import Peer, refusal
from sandyard_server.network.policy import Destination, Protocol
from sandyard_server.network.requests import Requests, next_request
from sandyard_server.network.routes import Routes, by_host_header, by_url, parse_destination
from sandyard_server.network.sessions import Session, Sessions
from sandyard_server.network.streams import SocketStream, Stream, TlsStream, splice
from sandyard_server.network.trust import Authority
from sandyard_server.providers.connection import Streams


class Proxy:
    def __init__(self, routes: Routes, authority: Authority, report: Callable[[str, str], None]) -> None:
        self.routes = routes
        self._authority = authority
        self._report = report
        self._settings = routes.dialer.settings
        self._sessions = Sessions()

    async def enforce(self) -> None:
        """Cuts the connections that the routes no longer allow."""

        def forbidden(session: Session) -> bool:
            return session.destination is not None and not self.routes.allows(session.destination)

        await self._sessions.cut(forbidden)

    async def close(self) -> None:
        await self._sessions.cut()

    async def serve(self, streams: Streams) -> None:
        """Serves a program that was told of the proxy."""
        await self._admit(SocketStream(streams), self._serve_proxy, speaks_http=True)

    async def serve_direct(self, host: str | None, port: int, streams: Streams) -> None:
        """Serves a program that was led here by /etc/hosts. With no `host`, its first bytes name one."""
        await self._admit(SocketStream(streams), partial(self._serve_direct, host, port), speaks_http=False)

    async def _admit(
        self, client: Stream, serve: Callable[[Session, Stream], Awaitable[None]], *, speaks_http: bool
    ) -> None:
        if len(self._sessions) >= self._settings.max_connections:
            message = (
                f"the sandbox has {self._settings.max_connections:,} connections open, which is its limit"
            )
            self._log(PermissionDenied(message))
            try:
                with suppress(OSError):
                    await client.write(refusal(503, message) if speaks_http else b"")
            finally:
                client.close()
            return
        async with self._sessions.open(client) as session:
            try:
                await serve(session, client)
            except SandyardError as error:
                self._log(error)
            except (EOFError, h11.ProtocolError):
                pass

    async def _serve_proxy(self, session: Session, stream: Stream) -> None:
        client = Peer(stream, h11.SERVER)
        request = await next_request(client, self._settings.header_timeout)
        if request is None:
            return
        async with self._answering(client):
            if request.method != b"CONNECT":
                await Requests(self.routes, session, client, by_url).serve(request)
                return
            destination = parse_destination(request.target, None, Protocol.ANY)
            server = await self._connect(session, destination)
            await stream.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await self._tunnel(session, client.detach(), server, destination)

    async def _serve_direct(self, host: str | None, port: int, session: Session, client: Stream) -> None:
        if host is None:
            async with asyncio.timeout(self._settings.header_timeout):
                tls = await hello.begins_with_tls(client)
            if not tls:
                await self._serve_http(session, client, None, port, Protocol.HTTP)
                return
            async with self._alerting(client):
                host = await self._server_name(client)
                if host is None:
                    raise PermissionDenied(f"a TLS connection to port {port} named no server")
                server = await self._connect(session, Destination(host, port, Protocol.TLS))
        else:
            server = await self._connect(session, Destination(host, port))
        await self._tunnel(session, client, server, Destination(host, port))

    async def _connect(self, session: Session, destination: Destination) -> Stream:
        self.routes.check(destination)
        session.destination = destination
        server = await self.routes.connect(destination)
        session.streams.append(server)
        self.routes.dialer.tally["allowed"] += 1
        return server

    async def _tunnel(
        self, session: Session, client: Stream, server: Stream, destination: Destination
    ) -> None:
        intercept = bool(self.routes.credentials(destination))
        if Protocol.OTHER in self.routes.protocols(destination) and not intercept:
            # The server may be the one to speak first, so its bytes must not wait for the client's.
            async def inspect() -> None:
                with suppress(EOFError):
                    await self._inspect(session, client, destination, Protocol.OTHER)

            await splice(client, server, inspect)
            return
        async with asyncio.timeout(self._settings.header_timeout):
            tls = await self._inspect(session, client, destination, Protocol.HTTP)
        if not tls:
            await self._serve_http(session, client, destination.host, destination.port, Protocol.HTTP, server)
        elif intercept:
            await self._intercept(session, client, destination, server)
        else:
            await splice(client, server)

    async def _inspect(
        self, session: Session, client: Stream, destination: Destination, otherwise: Protocol
    ) -> bool:
        """Checks what the client's first bytes speak and name, and says whether that is TLS."""
        tls = await hello.begins_with_tls(client)
        session.destination = replace(destination, protocol=Protocol.TLS if tls else otherwise)
        if not tls:
            self.routes.check(session.destination)
            return False
        async with self._alerting(client):
            self.routes.check(session.destination)
            name = await self._server_name(client)
            if name not in (None, destination.host) and parse_address(destination.host) is None:
                raise PermissionDenied(f"a TLS connection to {destination} named the server {name}")
        return True

    async def _server_name(self, client: Stream) -> str | None:
        try:
            async with asyncio.timeout(self._settings.header_timeout):
                return await hello.server_name(client)
        except ValueError as error:
            raise PermissionDenied(f"a TLS hello was refused: {error}") from None

    async def _intercept(
        self, session: Session, client: Stream, destination: Destination, server: Stream
    ) -> None:
        context = await self._authority.server_context(destination.host)
        try:
            async with asyncio.timeout(self._settings.header_timeout):
                client = await TlsStream.start(client, context, None)
        except ssl.SSLError as error:
            raise Unavailable(
                f"a program broke off TLS with {destination} ({error.reason}); to use a bound secret it must"
                " speak HTTP/1.1 and trust the certificates in $SSL_CERT_FILE"
            ) from error
        verified = None
        # After a failure the first request tries again, and its answer can then name the cause.
        with suppress(Unavailable):
            verified = await self.routes.dialer.secure(server, destination.host)
        await self._serve_http(session, client, destination.host, destination.port, Protocol.TLS, verified)

    async def _serve_http(
        self,
        session: Session,
        stream: Stream,
        host: str | None,
        port: int,
        protocol: Protocol,
        server: Stream | None = None,
    ) -> None:
        client = Peer(stream, h11.SERVER)
        router = partial(by_host_header, host=host, port=port, protocol=protocol)
        async with self._answering(client):
            await Requests(self.routes, session, client, router).serve(connected=server)

    @asynccontextmanager
    async def _answering(self, client: Peer) -> AsyncIterator[None]:
        """Logs a failure, tells the client of it in HTTP, and ends the connection."""
        try:
            yield
        except SandyardError as error:
            self._log(error)
            status = {PermissionDenied: 403, InvalidArgument: 400}.get(type(error), 502)
            await client.refuse(status, error.message)
            raise ConnectionAbortedError from None

    @asynccontextmanager
    async def _alerting(self, client: Stream) -> AsyncIterator[None]:
        """The same in TLS."""
        try:
            yield
        except PermissionDenied as error:
            self._log(error)
            await client.write(hello.ACCESS_DENIED)
            raise ConnectionAbortedError from None

    def _log(self, error: SandyardError) -> None:
        outcome = "denied" if isinstance(error, PermissionDenied | InvalidArgument) else "failed"
        self.routes.dialer.tally[outcome] += 1
        self._report(f"egress_{outcome}", error.message)
