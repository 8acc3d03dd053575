"""Ends sandboxes whose time is up. Deadlines are read from the records, so a restart changes none."""

import asyncio
import time
from collections.abc import Iterator

from sandyard.v1 import sandbox_pb2 as pb
from sandyard.v1.sandbox_pb2 import Ending
from sandyard_server.sandboxes import records
from sandyard_server.sandboxes.endings import expiry
from sandyard_server.sandboxes.roster import Entry
from sandyard_server.sandboxes.service import Sandboxes
from sandyard_server.sandboxes.starts import MAIN
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks, report

TICK_SECONDS = 0.5
_AT_ONCE = 32
_PURGE_BATCH = 200


class Reaper:
    def __init__(self, sandboxes: Sandboxes, store: Store, tasks: Tasks) -> None:
        self._sandboxes = sandboxes
        self._store = store
        self._tasks = tasks
        self._working_on: set[str] = set()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._activity_saved_at = time.time()

    def due(self, at: float) -> Iterator[tuple[Entry, pb.EndReason.ValueType]]:
        """Those whose time is up at `at` if nothing happens before. An idle one may yet prove busy."""
        for entry in self._sandboxes.roster:
            sandbox = entry.sandbox
            expires = sandbox.expire_time
            if 0 < expires.seconds <= at - expires.nanos / 1e9 and sandbox.state != pb.SANDBOX_STATE_DELETING:
                yield entry, pb.END_REASON_EXPIRED
            elif _idle_at(entry, at):
                yield entry, pb.END_REASON_IDLE

    async def tick(self) -> None:
        now = time.time()
        for entry, _ in self.due(now):
            if entry.sandbox.id not in self._working_on:
                self._working_on.add(entry.sandbox.id)
                self._tasks.spawn(self._reap(entry), f"reap {entry.sandbox.id}")
        since, self._activity_saved_at = self._activity_saved_at, now
        active = [
            (now if entry.open_calls else entry.active_at, entry.sandbox.id)
            for entry in self._sandboxes.roster
            if (entry.open_calls or entry.active_at >= since) and entry.sandbox.spec.HasField("idle_timeout")
        ]
        if active:
            await self._store.write(lambda db: records.save_activity(db, active))

    async def past_retention(self, limit: int, within: float = 0) -> list[tuple[str, str]]:
        """The ids and tenants of deleted sandboxes whose records and logs are to go."""
        settings = self._sandboxes.settings
        seconds = settings.retention_seconds - within
        return await self._store.read(
            lambda db: records.deleted_before(
                db, records.retention_cutoff(db, seconds, settings.retention_count), limit
            )
        )

    async def purge(self) -> None:
        while await self._forget([sandbox_id for sandbox_id, _ in await self.past_retention(_PURGE_BATCH)]):
            pass

    async def _forget(self, sandbox_ids: list[str]) -> bool:
        if sandbox_ids:
            await self._store.write(lambda db: records.forget(db, sandbox_ids))
        return len(sandbox_ids) == _PURGE_BATCH

    async def _reap(self, entry: Entry) -> None:
        lifecycle = self._sandboxes.lifecycle
        try:
            # A renewal or a call may have come first, so everything is decided again under the lock.
            async with entry.lock, self._turns:
                if entry.expired:
                    await lifecycle.delete(entry, expiry())
                elif _idle_at(entry, time.time()) and await self._confirm_idle(entry):
                    spec = entry.sandbox.spec
                    message = f"it was idle for {spec.idle_timeout.ToNanoseconds() / 1e9:g} seconds"
                    end = lifecycle.stop if spec.idle_action == pb.IDLE_ACTION_STOP else lifecycle.delete
                    await end(entry, Ending(reason=pb.END_REASON_IDLE, message=message))
        except Exception as error:
            report(error, f"reap {entry.sandbox.id}")
            await asyncio.sleep(5)
        finally:
            self._working_on.discard(entry.sandbox.id)

    async def _confirm_idle(self, entry: Entry) -> bool:
        """Background commands count as activity until they end."""
        live = await self._sandboxes.lifecycle.adopt(entry)
        for process in await live.connection.list_processes():
            if process.id != MAIN:
                ended = (
                    process.result.end_time.ToNanoseconds() / 1e9
                    if process.HasField("result")
                    else time.time()
                )
                entry.active_at = max(entry.active_at, min(ended, time.time()))
        return _idle_at(entry, time.time())


def _idle_at(entry: Entry, at: float) -> bool:
    sandbox = entry.sandbox
    if (
        entry.open_calls
        or not sandbox.spec.HasField("idle_timeout")
        or sandbox.state != pb.SANDBOX_STATE_RUNNING
    ):
        return False
    return at - entry.active_at >= sandbox.spec.idle_timeout.ToNanoseconds() / 1e9
