"""Bytes kept for a tenant under their SHA-256: folders, skill bundles and saved state."""

import asyncio
import hashlib
import os
import re
import secrets
import shutil
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from pathlib import Path
from typing import BinaryIO

from sqlite_utils import Database

from sandyard.errors import DataLoss, InvalidArgument, NotFound, ResourceExhausted
from sandyard.v1.agent_pb2 import AgentObject
from sandyard_server.store import Store

MAX_OBJECT = 5 << 30
_PIECE = 512 << 10
_ID = re.compile(r"[0-9a-f]{64}")


def hold(db: Database, tenant: str, holder: str, object_ids: Iterable[str]) -> None:
    """Replaces the set of objects that `holder` keeps from expiring."""
    db.execute("DELETE FROM agent_object_holds WHERE tenant = ? AND holder = ?", [tenant, holder])
    for object_id in set(object_ids):
        db.execute("INSERT INTO agent_object_holds VALUES (?, ?, ?)", [tenant, object_id, holder])


class Objects:
    def __init__(self, store: Store, folder: Path, *, tenant_bytes: int, retention: float) -> None:
        self._store = store
        self._folder = folder / "objects-v1"
        self._drafts = folder / "drafts"
        self._tenant_bytes = tenant_bytes
        self._retention = retention
        self._arriving = Counter[str]()

    async def open(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self._drafts, ignore_errors=True)

    async def put(self, tenant: str, chunks: AsyncIterable[bytes], limit: int = MAX_OBJECT) -> AgentObject:
        query = "SELECT total(size) FROM agent_objects WHERE tenant = ?"
        room = self._tenant_bytes - await self._store.read(
            lambda db: db.execute(query, [tenant]).fetchone()[0]
        )
        draft, size = _Draft(self._drafts / secrets.token_hex(16)), 0
        try:
            async for chunk in chunks:
                size += len(chunk)
                self._arriving[tenant] += len(chunk)
                if size > limit:
                    raise ResourceExhausted(f"the object is larger than the limit of {limit:,} bytes")
                if self._arriving[tenant] > room:
                    raise ResourceExhausted(
                        f"the tenant's agent objects would pass {self._tenant_bytes:,} bytes"
                    )
                await asyncio.to_thread(draft.write, chunk)
            stored = AgentObject(id=draft.digest.hexdigest(), size=size)
            await asyncio.to_thread(draft.finish, self._path(tenant, stored.id))
            await self._store.write(lambda db: self._commit(db, tenant, stored, draft))
            return stored
        except OSError as error:
            raise ResourceExhausted(f"the server cannot store the object: {error.strerror}") from error
        finally:
            self._arriving[tenant] -= size
            await asyncio.shield(asyncio.to_thread(draft.discard))

    def _commit(self, db: Database, tenant: str, stored: AgentObject, draft: "_Draft") -> None:
        # On the database's thread, so that a sweep cannot come between the file and its row.
        path = self._path(tenant, stored.id)
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.path.rename(path)
        row = [tenant, stored.id, stored.size, time.time()]
        db.execute("INSERT OR REPLACE INTO agent_objects VALUES (?, ?, ?, ?)", row)

    async def use(self, tenant: str, field: str, object_id: str) -> AgentObject:
        """Finds an object and restarts its retention time."""
        if not _ID.fullmatch(object_id):
            raise InvalidArgument.at(field, "must be an object's id: 64 lower-case hex digits")
        query = "UPDATE agent_objects SET used_at = ? WHERE tenant = ? AND id = ? RETURNING size"
        rows = await self._store.write(
            lambda db: db.execute(query, [time.time(), tenant, object_id]).fetchall()
        )
        if not rows:
            raise NotFound(f"{field}: there is no object {object_id}; it may have expired")
        return AgentObject(id=object_id, size=rows[0][0])

    async def read(self, tenant: str, stored: AgentObject) -> AsyncGenerator[bytes, None]:
        try:
            with await asyncio.to_thread(self._path(tenant, stored.id).open, "rb") as file:
                left = stored.size
                while left and (piece := await asyncio.to_thread(file.read, min(left, _PIECE))):
                    left -= len(piece)
                    yield piece
        except OSError as error:
            raise DataLoss(f"the object {stored.id} cannot be read: {error.strerror}") from error
        if left:
            raise DataLoss(f"the object {stored.id} is cut short")

    async def sweep(self) -> None:
        def drop(db: Database) -> None:
            unheld = "(tenant, id) NOT IN (SELECT tenant, id FROM agent_object_holds)"
            query = f"DELETE FROM agent_objects WHERE used_at < ? AND {unheld} RETURNING tenant, id"
            for tenant, object_id in db.execute(query, [time.time() - self._retention]).fetchall():
                self._path(tenant, object_id).unlink(missing_ok=True)

        await self._store.write(drop)

    def _path(self, tenant: str, object_id: str) -> Path:
        return self._folder / f"{hashlib.sha256(tenant.encode()).hexdigest()[:16]}-{object_id}"


class _Draft:
    """An object on its way in. Every method blocks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.digest = hashlib.sha256()
        self._file: BinaryIO | None = None

    def write(self, chunk: bytes) -> BinaryIO:
        if self._file is None:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = self.path.open("wb")
        self.digest.update(chunk)
        self._file.write(chunk)
        return self._file

    def finish(self, destination: Path) -> None:
        file = self.write(b"")
        file.flush()
        if not destination.exists():
            os.fsync(file.fileno())

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        if self._file is not None:
            self._file.close()
