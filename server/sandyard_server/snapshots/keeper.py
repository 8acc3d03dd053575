"""A snapshot's life: recorded before it is made, whole or gone afterwards, and kept while it is in use."""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
from sqlite_utils import Database

from sandyard.errors import Aborted, InvalidArgument, NotFound, ResourceExhausted, SandyardError
from sandyard.v1.snapshot_service_pb2 import SNAPSHOT_SCOPE_WORKSPACE, Snapshot
from sandyard_server import checks
from sandyard_server.providers.registry import Providers
from sandyard_server.snapshots import tables
from sandyard_server.snapshots.archives import Archives, past_allowance
from sandyard_server.snapshots.settings import SnapshotSettings
from sandyard_server.snapshots.tables import FORKING, READY, Saved
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

log = structlog.get_logger()


class Keeper:
    def __init__(
        self, store: Store, tasks: Tasks, providers: Providers, archives: Archives, settings: SnapshotSettings
    ) -> None:
        self.archives = archives
        self.settings = settings
        self._store = store
        self._tasks = tasks
        self._providers = providers
        self._users = Counter[str]()
        #: Deleted, but their files are still there.
        self._condemned: dict[str, Snapshot] = {}

    async def open(self) -> None:
        """Clears away whatever the last server did not finish."""
        for saved in await self.select("state != ?", READY):
            self._condemned[saved.snapshot.id] = saved.snapshot
        await self._store.write(lambda db: tables.condemn(db, *self._condemned))
        self._tasks.spawn(self._purge_all(), "purge snapshots")
        self._tasks.every(60, self._purge_all, "purge snapshots")

    async def select(self, condition: str, *values: str) -> list[Saved]:
        return await self._store.read(lambda db: tables.select(db, condition, *values))

    async def find(
        self, tenant: str, snapshot_id: str, field: str = "snapshot", *, forking: bool = False
    ) -> Saved:
        if not snapshot_id:
            raise InvalidArgument.at(field, "is required")
        checks.text(field, snapshot_id, 128)
        for saved in await self.select("tenant = ? AND id = ?", tenant, snapshot_id):
            if saved.state == READY or (forking and saved.state == FORKING):
                return saved
        raise NotFound(f"there is no snapshot `{snapshot_id}`; list them to see which exist", field=field)

    async def pin(self, tenant: str, snapshot_id: str, *, forking: bool = False) -> Saved:
        """Keeps a snapshot's files until `unpin`, even if it is deleted meanwhile."""
        self._users[snapshot_id] += 1
        try:
            return await self.find(tenant, snapshot_id, forking=forking)
        except BaseException:
            self.unpin(snapshot_id)
            raise

    def unpin(self, snapshot_id: str) -> None:
        self._users[snapshot_id] -= 1
        if not self._users[snapshot_id]:
            del self._users[snapshot_id]
            if snapshot_id in self._condemned:
                self._tasks.spawn(self._purge(snapshot_id), f"purge {snapshot_id}")

    @asynccontextmanager
    async def making(self, saved: Saved, request_id: str = "", state: str = READY) -> AsyncIterator[int]:
        """The block writes the files, and is told how many bytes it may use. If it fails, nothing is left."""
        snapshot = saved.snapshot
        # A stop or a fork must not fail because the tenant has kept too many.
        counted = state == READY and not snapshot.automatic
        allowance = self.settings.max_total_mib << 20

        def record(db: Database) -> int:
            count, size = tables.usage(db, snapshot.tenant)
            if counted and count >= self.settings.max_count:
                raise ResourceExhausted(f"the tenant has its limit of {count:,} snapshots; delete some")
            try:
                tables.insert(db, saved, request_id)
            except sqlite3.IntegrityError:
                raise Aborted("an earlier request with this request_id is still at work; try again") from None
            return allowance - (size if counted else 0)

        def finish(db: Database) -> None:
            # Snapshots that are made at the same time were each told of the same room.
            if counted and snapshot.scope == SNAPSHOT_SCOPE_WORKSPACE:
                room = allowance - tables.usage(db, snapshot.tenant)[1]
                if snapshot.size_bytes > room:
                    raise past_allowance(max(0, room))
            tables.finish(db, snapshot, state)

        try:
            yield max(0, await self._store.write(record))
            await self._store.write(finish, durable=state == READY)
        except BaseException:
            # In a task of its own, so that a second cancellation cannot cut it short.
            await self._tasks.run(self.discard(snapshot), f"discard {snapshot.id}")
            raise

    async def discard(self, snapshot: Snapshot) -> None:
        try:
            await self._store.write(lambda db: tables.condemn(db, snapshot.id), durable=True)
        except ResourceExhausted:
            # Deleting is how a full disk gets room.
            await self._remove_files(snapshot)
            await self._store.write(lambda db: tables.condemn(db, snapshot.id), durable=True)
        self._condemned[snapshot.id] = snapshot
        await self._purge(snapshot.id)

    async def _purge_all(self) -> None:
        for snapshot_id in list(self._condemned):
            await self._purge(snapshot_id)

    async def _purge(self, snapshot_id: str) -> None:
        if snapshot_id in self._users or (snapshot := self._condemned.pop(snapshot_id, None)) is None:
            return
        try:
            await self._remove_files(snapshot)
            await self._store.write(lambda db: tables.remove(db, snapshot_id))
        except (SandyardError, OSError) as error:
            self._condemned[snapshot_id] = snapshot
            log.warning("a deleted snapshot's files remain for now", snapshot=snapshot_id, error=str(error))

    async def _remove_files(self, snapshot: Snapshot) -> None:
        if snapshot.scope == SNAPSHOT_SCOPE_WORKSPACE:
            await self.archives.remove(snapshot.id)
        else:
            await self._providers[snapshot.provider].delete_snapshot(snapshot.id)
