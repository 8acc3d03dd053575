"""Finds the server for an adapter."""

import asyncio
import threading

from sandyard._async.client import AsyncClient
from sandyard._async.sandbox import AsyncSandbox
from sandyard.errors import NotFound

#: Its value names the framework that made the sandbox.
FRAMEWORK_LABEL = "framework"


class Clients:
    """One client for each event loop: a channel serves only its own, and frameworks start several."""

    def __init__(self, address: str | None = None, token: str | None = None) -> None:
        self._address, self._token = address, token
        self._by_loop: dict[asyncio.AbstractEventLoop, AsyncClient] = {}
        self._lock = threading.Lock()

    @property
    def current(self) -> AsyncClient:
        loop = asyncio.get_running_loop()
        with self._lock:
            if loop not in self._by_loop:
                self._by_loop = {old: client for old, client in self._by_loop.items() if not old.is_closed()}
                self._by_loop[loop] = AsyncClient(self._address, self._token)
            return self._by_loop[loop]

    async def find(self, sandbox: str, framework: str) -> AsyncSandbox | None:
        """The sandbox with this id or name, if that framework made it and it is not deleted."""
        try:
            box = await self.current.get(sandbox)
        except NotFound:
            return None
        ours = box.labels.get(FRAMEWORK_LABEL) == framework
        return box if ours and box.state not in ("deleting", "deleted") else None

    async def close(self) -> None:
        with self._lock:
            client = self._by_loop.pop(asyncio.get_running_loop(), None)
        if client:
            await client.close()
