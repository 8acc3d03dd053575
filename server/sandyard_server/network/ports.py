"""Exposed ports: their records, their TCP listeners, and their ends."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import structlog

from sandyard.errors import (
    AlreadyExists,
    FailedPrecondition,
    NotFound,
    ResourceExhausted,
    SandyardError,
    Unavailable,
)
from sandyard.v1.port_pb2 import (
    EXPOSURE_KIND_HTTP,
    EXPOSURE_KIND_TCP,
    ExposePortRequest,
    Exposure,
    ExposureKind,
)
from sandyard.v1.provider_pb2 import CAPABILITY_PORTS
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard_server import checks
from sandyard_server.caller import Caller, Role
from sandyard_server.network.ingress import Ingress
from sandyard_server.network.sessions import Sessions
from sandyard_server.network.streams import CHUNK, SocketStream, splice
from sandyard_server.providers.connection import Streams
from sandyard_server.sandboxes.features import Feature
from sandyard_server.sandboxes.service import Sandboxes
from sandyard_server.sandboxes.starts import require
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

if TYPE_CHECKING:
    from aiohttp import web

log = structlog.get_logger()

PREFIX = "p"
MAX_EXPOSURES = 256


@dataclass(eq=False)
class OpenPort:
    exposure: Exposure
    tenant: str
    request_id: str
    sessions: Sessions = field(default_factory=Sessions)
    listener: asyncio.Server | None = None
    expiry: asyncio.TimerHandle | None = None

    @property
    def seconds_left(self) -> float | None:
        ends = self.exposure.expire_time.ToNanoseconds()
        return ends / 1e9 - time.time() if ends else None

    @property
    def current(self) -> bool:
        left = self.seconds_left
        return left is None or left > 0


class Ports(Feature):
    def __init__(self, sandboxes: Sandboxes, ingress: Ingress, store: Store, tasks: Tasks) -> None:
        self.ingress = ingress
        self._sandboxes = sandboxes
        self._store = store
        self._tasks = tasks
        self._changing = asyncio.Lock()
        self._by_sandbox: dict[str, dict[str, OpenPort]] = {}
        #: By the token's hash, so that the time of a look-up says nothing about any token.
        self._by_token: dict[bytes, OpenPort] = {}
        ingress.mount(PREFIX, self._serve_http)
        ingress.fallback = self._serve_http

    async def load(self) -> None:
        query = "SELECT tenant, request_id, record FROM exposures ORDER BY rowid"
        for tenant, request_id, record in await self._store.read(lambda db: db.execute(query).fetchall()):
            self._index(OpenPort(Exposure.FromString(record), tenant, request_id))

    async def resume(self) -> None:
        """Listens again after a server restart, once the sandboxes can be reached."""
        if self._by_token:
            await self.ingress.start()
        for port in [port for ports in self._by_sandbox.values() for port in ports.values()]:
            if (address := port.exposure.address) and port.current:
                await self._listen(port)
                if port.exposure.address != address:
                    await self._save(port)

    async def close(self) -> None:
        for ports in list(self._by_sandbox.values()):
            for port in list(ports.values()):
                await self._shut(port)

    async def expose(self, caller: Caller, request: ExposePortRequest) -> Exposure:
        checks.between("port", request.port, 1, 65535)
        checks.enum("kind", request.kind, ExposureKind)
        checks.text("request_id", request.request_id, 128)
        if request.HasField("ttl"):
            checks.seconds("ttl", request.ttl)
        port = await self._tasks.run(self._expose(caller, request), "expose a port")
        exposure = Exposure()
        exposure.CopyFrom(port.exposure)
        if exposure.kind == EXPOSURE_KIND_HTTP:
            exposure.url = f"{await self.ingress.start()}/{PREFIX}/{self.ingress.token(exposure.id)}/"
        return exposure

    async def exposures(self, caller: Caller, reference: str) -> list[Exposure]:
        sandbox = await self._sandboxes.get(caller, reference)
        return [port.exposure for port in self._by_sandbox.get(sandbox.id, {}).values() if port.current]

    async def revoke(self, caller: Caller, reference: str, exposure_id: str) -> None:
        sandbox = await self._sandboxes.get(caller, reference)
        checks.name("exposure_id", exposure_id)
        if port := self._by_sandbox.get(sandbox.id, {}).get(exposure_id):
            await self._tasks.run(self._end(port), "revoke a port")

    async def deleted(self, sandbox: Sandbox) -> None:
        for port in list(self._by_sandbox.get(sandbox.id, {}).values()):
            await self._end(port)

    def find(self, token: str) -> OpenPort | None:
        port = self._by_token.get(_digest(token))
        return port if port and port.current else None

    @asynccontextmanager
    async def connect(self, port: OpenPort) -> AsyncIterator[Streams]:
        """Dials the port. The block is interrupted, with no error, when the exposure ends."""
        exposure, limit = port.exposure, self.ingress.settings.max_connections
        if len(port.sessions) >= limit:
            raise ResourceExhausted(f"this port has {limit:,} connections open, which is its limit")
        if exposure.id not in self._by_sandbox.get(exposure.sandbox_id, ()) or not port.current:
            raise NotFound("this port is no longer exposed")
        caller = Caller(port.tenant, Role.NORMAL, exposure.id)
        async with port.sessions.open() as session, self._sandboxes.use(caller, exposure.sandbox_id) as live:
            try:
                streams = await live.connection.dial(exposure.port)
            except FailedPrecondition as error:
                raise Unavailable(error.message) from error
            session.streams.append(SocketStream(streams))
            yield streams

    async def _expose(self, caller: Caller, request: ExposePortRequest) -> OpenPort:
        async with self._sandboxes.use(caller, request.sandbox) as live, self._changing:
            require(live.sandbox, CAPABILITY_PORTS)
            exposure = _exposure(live.sandbox.id, request)
            others = self._by_sandbox.get(live.sandbox.id, {}).values()
            for other in others:
                if request.request_id and other.request_id == request.request_id and other.current:
                    if _terms(other.exposure) != _terms(exposure):
                        raise AlreadyExists("request_id was used before, for another port, kind or ttl")
                    return other
            if len(others) >= MAX_EXPOSURES:
                raise ResourceExhausted(f"a sandbox has at most {MAX_EXPOSURES} exposures; revoke some")
            port = OpenPort(exposure, caller.tenant, request.request_id)
            await (self._listen(port) if exposure.kind == EXPOSURE_KIND_TCP else self.ingress.start())
            self._index(port)
            try:
                await self._save(port)
                # A delete that ran meanwhile may have missed this one.
                async with self._sandboxes.use(caller, exposure.sandbox_id):
                    return port
            except SandyardError:
                await self._expire(port)
                raise

    async def _listen(self, port: OpenPort) -> None:
        """Takes the address that it had before, if that is still free."""
        serve = partial(self._serve_tcp, port)
        for number in (int(port.exposure.address.rpartition(":")[2] or 0), 0):
            try:
                port.listener = await asyncio.start_server(serve, "127.0.0.1", number, limit=CHUNK)
            except OSError as error:
                if not number:
                    raise ResourceExhausted(f"cannot listen on 127.0.0.1: {error.strerror}") from error
                log.warning("an exposed port moves, as its address is taken", exposure=port.exposure.id)
            else:
                port.exposure.address = f"127.0.0.1:{port.listener.sockets[0].getsockname()[1]}"
                return

    async def _serve_tcp(
        self, port: OpenPort, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        client = SocketStream((reader, writer))
        try:
            with suppress(SandyardError):
                async with self.connect(port) as inside:
                    await splice(client, SocketStream(inside))
        finally:
            client.close()

    async def _serve_http(self, request: "web.BaseRequest") -> "web.StreamResponse":
        from sandyard_server.network.previews import serve

        return await serve(self, request)

    def _index(self, port: OpenPort) -> None:
        exposure = port.exposure
        self._by_sandbox.setdefault(exposure.sandbox_id, {})[exposure.id] = port
        if exposure.kind == EXPOSURE_KIND_HTTP:
            self._by_token[_digest(self.ingress.token(exposure.id))] = port
        if (left := port.seconds_left) is not None:
            port.expiry = asyncio.get_running_loop().call_later(
                max(left, 0), lambda: self._tasks.spawn(self._expire(port), "expire a port")
            )

    async def _save(self, port: OpenPort) -> None:
        exposure = port.exposure
        row = [exposure.id, exposure.sandbox_id, port.tenant, port.request_id, exposure.SerializeToString()]
        await self._store.write(
            lambda db: db.execute("INSERT OR REPLACE INTO exposures VALUES (?, ?, ?, ?, ?)", row).rowcount
        )

    async def _expire(self, port: OpenPort) -> None:
        """Closes it even if the database cannot be written."""
        await self._shut(port)
        await self._end(port)

    async def _end(self, port: OpenPort) -> None:
        query = "DELETE FROM exposures WHERE id = ?"
        await self._store.write(lambda db: db.execute(query, [port.exposure.id]).rowcount, durable=True)
        await self._shut(port)

    async def _shut(self, port: OpenPort) -> None:
        exposure = port.exposure
        siblings = self._by_sandbox.get(exposure.sandbox_id, {})
        siblings.pop(exposure.id, None)
        if not siblings:
            self._by_sandbox.pop(exposure.sandbox_id, None)
        self._by_token.pop(_digest(self.ingress.token(exposure.id)), None)
        if port.expiry:
            port.expiry.cancel()
        if port.listener:
            port.listener.close()
        await port.sessions.cut()


def _exposure(sandbox_id: str, request: ExposePortRequest) -> Exposure:
    exposure = Exposure(
        id=f"px-{secrets.token_hex(10)}",
        sandbox_id=sandbox_id,
        port=request.port,
        kind=request.kind or EXPOSURE_KIND_HTTP,
    )
    exposure.create_time.GetCurrentTime()
    if request.HasField("ttl"):
        exposure.expire_time.FromNanoseconds(
            exposure.create_time.ToNanoseconds() + request.ttl.ToNanoseconds()
        )
    return exposure


def _terms(exposure: Exposure) -> tuple[int, int, int]:
    ends = exposure.expire_time.ToNanoseconds()
    return exposure.port, exposure.kind, ends and ends - exposure.create_time.ToNanoseconds()


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
