"""The server's own services behind reserved host names: a gateway that adds a key, or a handler."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes, urlsplit

from sandyard.errors import InvalidArgument, PermissionDenied
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard_server import hostnames
from sandyard_server.network.dialer import Dialer
from sandyard_server.network.http1 import with_header
from sandyard_server.network.routes import Routed, Service
from sandyard_server.network.streams import CHUNK, SocketStream, Stream
from sandyard_server.secrets import Credential, SecretValue

if TYPE_CHECKING:
    from aiohttp import web

SandboxHandler = Callable[[Sandbox, "web.BaseRequest"], Awaitable["web.StreamResponse"]]


class Gateway(Service):
    """Leads to a URL that the operator named, so the rules on private addresses do not apply."""

    def __init__(self, dialer: Dialer, name: str, url: str, key: bytes) -> None:
        self._dialer = dialer
        try:
            parts = urlsplit(url.strip())
            if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query:
                raise ValueError("must be http://HOST[:PORT][/PATH] or the same with https")
            host, port = hostnames.split_authority(parts.netloc)
            self._host = hostnames.canonical_host(host)
        except ValueError as error:
            raise InvalidArgument(f"the URL of the gateway `{name}` {error}") from None
        self._tls = parts.scheme == "https"
        self._port = port or (443 if self._tls else 80)
        self._authority = hostnames.join_authority(self._host, port).encode()
        self._prefix = parts.path.rstrip("/").encode()
        self.credentials = [Credential.of("", SecretValue(name, key))]
        if key and self.credentials[0].header_value is None:
            raise InvalidArgument(f"the key of the gateway `{name}` holds a line break or control byte")

    async def connect(self, sandbox_id: str) -> Stream:
        stream = await self._dialer.connect(self._host, self._port, trusted=True)
        return await self._dialer.secure(stream, self._host) if self._tls else stream

    def rewrite(self, routed: Routed) -> Routed:
        path = unquote_to_bytes(routed.target.partition(b"?")[0]).replace(b"\\", b"/")
        if self._prefix and (b".." in path.split(b"/") or not path.startswith(b"/")):
            raise PermissionDenied(f"a path under {routed.destination.host} must not hold '..'")
        headers = with_header(routed.headers, b"Host", self._authority)
        return replace(routed, target=self._prefix + routed.target, headers=headers)


class Handler(Service):
    """Runs an aiohttp handler, which learns for certain which sandbox calls it."""

    def __init__(self, handler: SandboxHandler, find: Callable[[str], Sandbox]) -> None:
        self._handler = handler
        self._find = find

    async def connect(self, sandbox_id: str) -> Stream:
        from sandyard_server.network.serving import WebServer

        async def handle(request: "web.BaseRequest") -> "web.StreamResponse":
            return await self._handler(self._find(sandbox_id), request)

        near, far = socket.socketpair()
        try:
            await asyncio.get_running_loop().connect_accepted_socket(WebServer(handle, 1), far)
            return SocketStream(await asyncio.open_connection(sock=near, limit=CHUNK))
        except BaseException:
            near.close()
            raise
