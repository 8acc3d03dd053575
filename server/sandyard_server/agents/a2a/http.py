"""HTTP calls to an agent's port, with bounded replies and the service's own errors."""

import asyncio
import importlib
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from sandyard.errors import AgentError
from sandyard_server.agents.a2a.card import CARD_PATHS, MAX_CARD, Card, bad_card
from sandyard_server.providers.connection import Connection

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

CARD_SECONDS = 10


class AgentHttp:
    """Keeps its connections open between calls."""

    def __init__(self, connection: Connection, port: int) -> None:
        self._connection = connection
        self._port = port
        self._session: ClientSession | None = None
        self._resources = AsyncExitStack()
        self._closed = False

    async def aclose(self) -> None:
        self._closed = True
        await self._resources.aclose()

    async def _open(self) -> "ClientSession":
        # Importing aiohttp takes long enough to stall other calls.
        client = await asyncio.to_thread(importlib.import_module, "sandyard_server.network.client")
        if self._session is None and not self._closed:
            self._session = await self._resources.enter_async_context(
                client.session(self._connection, self._port)
            )
        return self._session  # type: ignore[return-value]

    @asynccontextmanager
    async def request(
        self,
        verb: str,
        path: str,
        body: bytes | AsyncIterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator["ClientResponse"]:
        """Sets no time limit, follows no redirect and unpacks nothing. `path` is already escaped."""
        session = self._session or await self._open()
        if self._closed:
            raise AgentError("the agent has ended", problem="connection_lost")
        import aiohttp
        from yarl import URL

        try:
            async with session.request(
                verb,
                URL(path, encoded=True),
                data=body,
                headers={"Accept-Encoding": "identity", **(headers or {})},
                allow_redirects=False,
                auto_decompress=False,
            ) as response:
                yield response
        except aiohttp.ClientResponseError as error:
            raise AgentError("the agent's reply is not HTTP", problem="bad_reply") from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError) as error:
            problem = f"the agent dropped the connection ({type(error).__name__}); see its log"
            raise AgentError(problem, problem="connection_lost") from error

    async def card(self) -> Card:
        statuses = []
        try:
            async with asyncio.timeout(CARD_SECONDS):
                for path in CARD_PATHS:
                    async with self.request("GET", path) as response:
                        if response.status == 200:
                            return Card.parse(await read(response, MAX_CARD, "card"))
                        statuses.append(response.status)
        except TimeoutError:
            raise AgentError(
                f"the agent sent no card in {CARD_SECONDS} seconds", problem="card_late"
            ) from None
        seen = ", ".join(
            f"{path} answered {status}" for path, status in zip(CARD_PATHS, statuses, strict=True)
        )
        problem = "card_late" if max(statuses) >= 500 else "no_card"
        raise AgentError(bad_card(f"is missing: {seen}").message, problem=problem)


async def read(response: "ClientResponse", limit: int, what: str = "reply") -> bytes:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > limit:
            raise AgentError(f"the agent's {what} is larger than {limit:,} bytes", problem="too_large")
    return bytes(body)


def excerpt(body: bytes | str) -> str:
    """The start of something that an agent said, fit for one line of an error."""
    text = body[:300].decode(errors="replace") if isinstance(body, bytes) else body[:300]
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())
