"""Deleted snapshots and builds, whose images must stay for as long as a container uses them."""

import asyncio

from sandyard_server.providers.docker.daemon import Daemon, ignoring
from sandyard_server.providers.docker.names import Names


class Retired:
    def __init__(self, daemon: Daemon, owner: Names) -> None:
        self._daemon = daemon
        self._repository = owner.repository("retired")
        self._any_left = True
        self._lock = asyncio.Lock()

    async def add(self, image: str) -> None:
        """Takes away the image's name at once, and the image as soon as it can."""
        async with self._lock:
            with ignoring(404):
                tag = image.rpartition(":")[2]
                await self._daemon.call("POST", f"images/{image}/tag", repo=self._repository, tag=tag)
                self._any_left = True
                await self._daemon.call("DELETE", f"images/{image}")
        await self.sweep()

    async def sweep(self) -> None:
        async with self._lock:
            if self._any_left:
                self._any_left = await self._daemon.remove_unused_images(self._repository)
