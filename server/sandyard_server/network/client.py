"""An HTTP client for a port inside a sandbox."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from sandyard_server.network.streams import CHUNK, SocketStream, Stream, splice
from sandyard_server.providers.connection import Connection
from sandyard_server.tasks import Tasks


@asynccontextmanager
async def session(connection: Connection, port: int) -> AsyncIterator[aiohttp.ClientSession]:
    """Every request goes to that port, whatever its URL. It has no timeout, and raises what `dial` does."""
    tasks = Tasks()
    try:
        async with aiohttp.ClientSession(
            f"http://localhost:{port}",
            connector=_Connector(connection, port, tasks),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as http:
            yield http
    finally:
        await tasks.close()


class _Connector(aiohttp.BaseConnector):
    def __init__(self, connection: Connection, port: int, tasks: Tasks) -> None:
        # Servers close idle connections after as little as two seconds, and a POST must not race that.
        super().__init__(limit=0, keepalive_timeout=1.5)
        self._connection = connection
        self._port = port
        self._bridges = tasks

    async def _create_connection(self, *_: Any, **__: Any) -> ResponseHandler:
        inside = SocketStream(await self._connection.dial(self._port))
        near, far = socket.socketpair()
        bridge = self._bridges.spawn(_bridge(far, inside), "HTTP into a sandbox")
        bridge.add_done_callback(lambda _: inside.close())
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: ResponseHandler(loop), sock=near))[1]


async def _bridge(far: socket.socket, inside: Stream) -> None:
    """aiohttp needs a socket of its own, and a provider's streams need not be one."""
    outside = SocketStream(await asyncio.open_connection(sock=far, limit=CHUNK))
    try:
        with suppress(OSError):
            await splice(outside, inside)
    finally:
        outside.close()
