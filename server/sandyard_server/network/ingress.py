"""The HTTP server through which callers reach sandboxes. It starts when it is first needed."""

import asyncio
import ssl
from base64 import b32encode
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import structlog

from sandyard.errors import FailedPrecondition, NotFound
from sandyard_server import hostnames
from sandyard_server.network.settings import IngressSettings
from sandyard_server.secrets import Vault
from sandyard_server.store import Store

if TYPE_CHECKING:
    from aiohttp import web

log = structlog.get_logger()

WebHandler = Callable[["web.BaseRequest"], Awaitable["web.StreamResponse"]]


class Ingress:
    def __init__(self, settings: IngressSettings, store: Store, vault: Vault) -> None:
        self.settings = settings
        #: Takes the requests under no mounted prefix.
        self.fallback: WebHandler | None = None
        self._store = store
        self._vault = vault
        self._routes: dict[str, WebHandler] = {}
        self._starting = asyncio.Lock()
        self._running: tuple[asyncio.Server, web.Server] | None = None
        self._url = ""

    def mount(self, prefix: str, handler: WebHandler) -> None:
        """Gives `handler` every request whose path's first part is `prefix`. It must authenticate them."""
        self._routes[prefix] = handler

    def token(self, subject: str) -> str:
        """Unguessable, stored nowhere, and the same for as long as the server keeps its key."""
        return b32encode(self._vault.derive(f"ingress token {subject}")[:20]).decode().lower()

    async def start(self) -> str:
        """Returns the public URL, with no final slash. A repeat does nothing more."""
        async with self._starting:
            if not self._url:
                port = await self._listen()
                scheme = "https" if self.settings.tls_certificate else "http"
                own = f"{scheme}://{hostnames.join_authority(self.settings.host, port)}"
                self._url = self.settings.public_url or own
                log.info("ingress listening", url=own)
        return self._url

    async def close(self) -> None:
        if self._running:
            listener, server = self._running
            listener.close()
            for connection in server.connections:
                connection.force_close()
            await server.shutdown(0.1)

    async def _listen(self) -> int:
        host = self.settings.host
        server, context = await asyncio.to_thread(self._load_server), await asyncio.to_thread(self._load_tls)
        protocol = server(self._dispatch, self.settings.max_idle_connections)
        query = "SELECT port FROM ingress_ports WHERE host = ?"
        kept = await self._store.read(lambda db: db.execute(query, [host]).fetchone())
        ports = [self.settings.port] if self.settings.port or not kept else [kept[0], 0]
        for port in ports:
            try:
                listener = await asyncio.get_running_loop().create_server(
                    protocol, host, port, ssl=context, backlog=1024
                )
                break
            except OSError as error:
                problem = f"the ingress cannot listen on {host}:{port}: {error.strerror}"
                if port == ports[-1]:
                    raise FailedPrecondition(problem) from error
                log.warning(f"{problem}; it moves to a free port, so earlier URLs no longer work")
        self._running = listener, protocol
        chosen: int = listener.sockets[0].getsockname()[1]
        if not port:
            change = "INSERT OR REPLACE INTO ingress_ports VALUES (?, ?)"
            await self._store.write(lambda db: db.execute(change, [host, chosen]).rowcount)
        return chosen

    @staticmethod
    def _load_server() -> "Callable[[WebHandler, int], web.Server]":
        """Importing aiohttp takes long enough to stall other calls."""
        from sandyard_server.network.serving import WebServer

        return WebServer

    def _load_tls(self) -> ssl.SSLContext | None:
        if self.settings.tls_certificate is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.settings.tls_certificate, self.settings.tls_key, password="")
        except OSError as error:
            raise FailedPrecondition(f"cannot load ingress.tls_certificate and tls_key: {error}") from error
        return context

    async def _dispatch(self, request: "web.BaseRequest") -> "web.StreamResponse":
        prefix = request.rel_url.raw_path.removeprefix("/").partition("/")[0]
        if handler := self._routes.get(prefix, self.fallback):
            return await handler(request)
        raise NotFound("nothing is served at this URL")
