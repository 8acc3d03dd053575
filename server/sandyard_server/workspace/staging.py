"""Archives that wait for a manifest. They lie in files with no name, which end with the server."""

import asyncio
import hashlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from sandyard.errors import NotFound, ResourceExhausted
from sandyard_server.workspace.tar import PIECE

_KEPT_SECONDS = 15 * 60
_MAX_ARCHIVES = 256


@dataclass(slots=True)
class _Staged:
    file: IO[bytes]
    size: int = 0
    readers: int = 0
    used: float = field(default_factory=time.monotonic)
    was_read: bool = False


class StagedArchives:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._held: dict[tuple[str, str], _Staged] = {}
        #: For each tenant, with uploads that are under way.
        self._bytes: Counter[str] = Counter()
        self._count: Counter[str] = Counter()

    async def put(self, tenant: str, content: AsyncIterable[bytes]) -> str:
        staged = _Staged(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        self._count[tenant] += 1
        digest = hashlib.sha256()

        def write(piece: bytes) -> None:
            digest.update(piece)
            staged.file.write(piece)
            staged.file.flush()

        try:
            # An upload that sends nothing holds a descriptor all the same.
            await self._make_room(tenant)
            async for piece in content:
                staged.size += len(piece)
                self._bytes[tenant] += len(piece)
                await self._make_room(tenant)
                await asyncio.to_thread(write, piece)
        except BaseException as error:
            await self._drop(tenant, staged)
            if isinstance(error, OSError):
                raise ResourceExhausted(f"the server cannot hold the archive: {error.strerror}") from error
            raise
        staged_id = f"sha256:{digest.hexdigest()}"
        kept = self._held.setdefault((tenant, staged_id), staged)
        kept.used, kept.was_read = time.monotonic(), False
        if kept is not staged:
            await self._drop(tenant, staged)
        return staged_id

    async def read(self, tenant: str, staged_id: str, field: str) -> AsyncGenerator[bytes, None]:
        staged = self._held.get((tenant, staged_id))
        if staged is None:
            raise NotFound(f"{field}: that archive is not staged, or no longer; stage it again", field=field)
        staged.readers += 1
        try:
            for offset in range(0, staged.size, PIECE):
                yield await asyncio.to_thread(os.pread, staged.file.fileno(), PIECE, offset)
        finally:
            staged.readers -= 1
            staged.used, staged.was_read = time.monotonic(), True

    async def expire(self) -> None:
        for key, staged in list(self._held.items()):
            if (
                self._held.get(key) is staged
                and not staged.readers
                and time.monotonic() - staged.used > _KEPT_SECONDS
            ):
                await self._drop(key[0], self._held.pop(key))

    async def _make_room(self, tenant: str) -> None:
        """Archives that have served a manifest give way to new ones."""
        while self._bytes[tenant] > self._max_bytes or self._count[tenant] > _MAX_ARCHIVES:
            spare = [
                key
                for key, held in self._held.items()
                if key[0] == tenant and held.was_read and not held.readers
            ]
            if not spare:
                raise ResourceExhausted(
                    f"a tenant may stage {self._max_bytes >> 20:,} MiB in {_MAX_ARCHIVES} archives at once"
                )
            await self._drop(tenant, self._held.pop(min(spare, key=lambda key: self._held[key].used)))

    async def _drop(self, tenant: str, staged: _Staged) -> None:
        self._bytes[tenant] -= staged.size
        self._count[tenant] -= 1
        await asyncio.gather(asyncio.to_thread(staged.file.close), return_exceptions=True)
