"""Moves objects through the agent's own staging route, so that no object store or TLS is needed.

A grant must name an HTTPS address. Ours cannot resolve; its header tells the agent to use its own port.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from sandyard.errors import DeadlineExceeded, SandyardError
from sandyard.v1.agent_pb2 import AgentObject
from sandyard_server.agents.a2a import json_values
from sandyard_server.agents.a2a.card import path_of
from sandyard_server.agents.a2a.http import read
from sandyard_server.agents.a2a.json_values import Json, lenient, malformed
from sandyard_server.agents.extensions.operations import CALL_SECONDS, MAX_REPLY, Extensions, refusal
from sandyard_server.agents.objects import Objects

OCTETS = "application/octet-stream"
MAX_INCREMENTS = 10_000
MAX_CHANGELOG = 10 << 30
_ORIGIN = "https://staging.sandyard.invalid"
_CHANGELOG_ROOT = "changelog"


def new_area_id() -> str:
    return secrets.token_hex(16)


class Area:
    """One folder of an agent's staging, with a name that nobody can guess."""

    def __init__(self, extensions: Extensions, area_id: str) -> None:
        endpoint = lenient(extensions.params("staging"), "endpoint", str) or "/ext/staging"
        self._http = extensions.http
        self._root = f"{path_of(endpoint).rstrip('/')}/{area_id}"

    async def offer(self, name: str, chunks: AsyncIterable[bytes], size: int, sha256: str = "") -> Json:
        """Stages an object, and returns the grant to read it."""
        async with _bounded():
            await self._call("PUT", name, chunks, {"Content-Length": str(size)})
        grant = {"kind": "http-get", "expires_at": _expiry(), **self._address(name)}
        checked = {"sha256": sha256} if sha256 else {}
        return {"media_type": OCTETS, "max_bytes": max(size, 1), "size_bytes": size, "read": grant, **checked}

    async def offer_object(
        self, name: str, objects: Objects, tenant: str, field: str, object_id: str
    ) -> Json:
        stored = await objects.use(tenant, field, object_id)
        async with aclosing(objects.read(tenant, stored)) as chunks:
            return await self.offer(name, chunks, stored.size, stored.id)

    def invite(self, name: str, limit: int, media_type: str = OCTETS) -> Json:
        """Returns the grant to write an object."""
        grant = {"kind": "http-put", "expires_at": _expiry(), **self._address(name)}
        return {"media_type": media_type, "max_bytes": limit, "write": grant}

    def invite_changelog(self) -> Json:
        form = {"kind": "http-post-policy", "fields": {}, "path_field": "key", "file_field": "file"}
        return {
            "root_path": _CHANGELOG_ROOT,
            "expires_at": _expiry(timedelta(days=366)),
            "max_objects": MAX_INCREMENTS,
            "max_object_bytes": 5 << 30,
            "max_total_bytes": MAX_CHANGELOG,
            "write": form | self._address(""),
        }

    async def changelog(self) -> list[tuple[int, str]]:
        """The sequence number and name of each increment, in order."""
        async with _bounded():
            data = await self._call("GET", f"{_CHANGELOG_ROOT}/")
        try:
            paths = [
                json_values.text(entry, "path")
                for entry in json_values.member(json_values.parse(data), "objects", list)
            ]
        except ValueError:
            raise malformed("its staging listing is not JSON") from None
        numbered = {
            int(path[:6]): path
            for path in paths
            if path[:6].isascii() and path[:6].isdigit() and "/" not in path
        }
        if len(numbered) > MAX_INCREMENTS:
            raise malformed(f"its changelog has more than {MAX_INCREMENTS:,} increments")
        return [(number, f"{_CHANGELOG_ROOT}/{quote(path)}") for number, path in sorted(numbered.items())]

    async def collect(
        self, name: str, objects: Objects, tenant: str, limit: int, uploaded: Json
    ) -> AgentObject:
        """Keeps what the agent wrote. `uploaded` is what it says that it wrote."""
        async with _bounded(), aclosing(self.content(name)) as chunks:
            stored = await objects.put(tenant, chunks, limit)
        if (
            uploaded.get("size_bytes", stored.size) != stored.size
            or (uploaded.get("sha256") or stored.id) != stored.id
        ):
            raise malformed(f"the staged {name} is not what it says that it wrote")
        return stored

    async def clear(self) -> None:
        with suppress(SandyardError, TimeoutError):
            async with asyncio.timeout(10):
                await self._call("DELETE", "")

    async def content(self, name: str) -> AsyncGenerator[bytes, None]:
        async with self._http.request("GET", f"{self._root}/{name}") as response:
            if response.status != 200:
                raise refusal(
                    f"to hand over the staged {name}", response.status, await read(response, MAX_REPLY)
                )
            async for piece in response.content.iter_chunked(1 << 20):
                yield piece

    async def _call(
        self,
        verb: str,
        name: str,
        body: AsyncIterable[bytes] | None = None,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        async with self._http.request(verb, f"{self._root}/{name}", body, headers) as response:
            data = await read(response, MAX_REPLY)
        if not 200 <= response.status < 300:
            raise refusal(f"a staging {verb}", response.status, data)
        return data

    def _address(self, name: str) -> Json:
        path = f"{self._root}/{name}".rstrip("/")
        return {"url": _ORIGIN + path, "headers": {"AgentEnv-Staging-Path": path}}


@asynccontextmanager
async def temporary_area(extensions: Extensions) -> AsyncIterator[Area]:
    area = Area(extensions, new_area_id())
    try:
        yield area
    finally:
        await area.clear()


@asynccontextmanager
async def _bounded() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(CALL_SECONDS):
            yield
    except TimeoutError:
        raise DeadlineExceeded(f"a transfer to or from the agent took over {CALL_SECONDS} seconds") from None


def _expiry(after: timedelta = timedelta(hours=12)) -> str:
    return (datetime.now(UTC) + after).strftime("%Y-%m-%dT%H:%M:%SZ")
