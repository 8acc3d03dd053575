"""Turns blueprints into images: fetches the missing layers side by side, then records the result."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from sandyard.errors import ImageError
from sandyard.v1.image_service_pb2 import PullProgress
from sandyard_server.images.catalog import Catalog, Image
from sandyard_server.images.documents import Blueprint
from sandyard_server.images.layers import Layer, Layers, LayerSource
from sandyard_server.tasks import Tasks

_LAYERS_AT_ONCE = 4


@dataclass
class Installer:
    layers: Layers
    catalog: Catalog
    #: Held for every change to the catalog.
    changing: asyncio.Lock
    tasks: Tasks
    max_size: int

    async def install(self, blueprints: list[Blueprint], progress: PullProgress) -> list[Image]:
        """If it fails or is cancelled, the layers that only it wanted are deleted."""
        sources = {source.diff_id: source for blueprint in blueprints for source in blueprint.layers}
        self.layers.pin(sources.keys())
        try:
            fetched = await self._fetch_all(list(sources.values()), progress)
            # The recording goes on if the caller leaves, so it has pins of its own.
            self.layers.pin(fetched.keys())
            return await self.tasks.run(self._record(blueprints, fetched), "record images")
        finally:
            self.layers.unpin(sources.keys())
            await self.tasks.run(self.layers.sweep(), "sweep layers")

    async def _fetch_all(self, sources: list[LayerSource], progress: PullProgress) -> dict[str, Layer]:
        fetched = {source.diff_id: layer for source in sources if (layer := self.layers.get(source.diff_id))}
        # The largest decides when the whole is done, so it starts first.
        missing = sorted(
            (source for source in sources if source.diff_id not in fetched), key=lambda x: x.size
        )
        self._check_size(sum(source.size for source in sources))
        progress.total_bytes = sum(source.size for source in missing)
        progress.total_layers, progress.done_layers = len(sources), len(fetched)

        async def work() -> None:
            while missing:
                source = missing.pop()
                fetched[source.diff_id] = await self._fetch(source, progress)
                self._check_size(sum(layer.size for layer in fetched.values()))

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_LAYERS_AT_ONCE):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return fetched

    async def _fetch(self, source: LayerSource, progress: PullProgress) -> Layer:
        counted = 0

        async def read() -> AsyncGenerator[bytes, None]:
            nonlocal counted
            async with aclosing(source.read()) as chunks:
                async for chunk in chunks:
                    counted += len(chunk)
                    progress.done_bytes += len(chunk)
                    yield chunk

        layer = await self.layers.fetch(replace(source, read=read), self.max_size)
        # Another pull may have fetched it.
        progress.done_bytes += source.size - counted
        progress.done_layers += 1
        return layer

    def _check_size(self, size: int) -> None:
        if size > self.max_size:
            raise ImageError(f"it holds more than the limit of {self.max_size:,} bytes")

    async def _record(self, blueprints: list[Blueprint], fetched: dict[str, Layer]) -> list[Image]:
        images = []
        try:
            async with self.changing:
                for blueprint in blueprints:
                    parts = [fetched[source.diff_id] for source in blueprint.layers]
                    images.append(await self.catalog.add(blueprint.config, parts, blueprint.names))
        finally:
            self.layers.unpin(fetched.keys())
        return list(dict.fromkeys(images))
