"""The sandboxes that are not deleted. Commands find theirs here without touching the database."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import structlog
from sqlite_utils import Database

from sandyard.errors import AlreadyExists, ResourceExhausted
from sandyard.v1 import sandbox_pb2
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxState
from sandyard_server.enums import word
from sandyard_server.sandboxes import records
from sandyard_server.sandboxes.features import Live
from sandyard_server.sandboxes.logs import Logs, event
from sandyard_server.sandboxes.request_ids import RequestIds
from sandyard_server.sandboxes.settings import Quota
from sandyard_server.sandboxes.watchers import Watchers
from sandyard_server.store import Store

log = structlog.get_logger()

ENDED = (
    sandbox_pb2.SANDBOX_STATE_STOPPED,
    sandbox_pb2.SANDBOX_STATE_FAILED,
    sandbox_pb2.SANDBOX_STATE_DELETED,
)
#: The quota of tenants that have none of their own.
OTHER_TENANTS = "*"


@dataclass(slots=True)
class Entry(records.Row):
    """A record, and what the server holds for it in memory. A change replaces `sandbox`, never edits it."""

    #: Held for every change of state.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    live: Live | None = None
    #: The server has decided to end it, so new calls wait for the lock.
    leaving: bool = False
    #: It is being started, so it counts toward its tenant's quota before its record says so.
    starting: bool = False
    open_calls: int = 0
    #: Follows the main command.
    main: asyncio.Task[None] | None = None

    @property
    def state(self) -> SandboxState.ValueType:
        return self.sandbox.state

    @property
    def expired(self) -> bool:
        expiry = self.sandbox.expire_time
        return 0 < expiry.seconds + expiry.nanos / 1e9 <= time.time()

    def draft(self) -> Sandbox:
        copy = Sandbox()
        copy.CopyFrom(self.sandbox)
        return copy


class Roster:
    def __init__(self, store: Store, logs: Logs, max_count: int, quotas: Mapping[str, Quota]) -> None:
        self.watchers = Watchers()
        self.request_ids = RequestIds()
        #: Told the old and the new record at every change.
        self.on_change: Callable[[Sandbox, Sandbox], None] = lambda *_: None
        self._store = store
        self._logs = logs
        self._max_count = max_count
        self._quotas = quotas
        self._entries: dict[str, Entry] = {}
        self._named: dict[tuple[str, str], Entry] = {}

    async def load(self) -> None:
        await self._store.read(self.request_ids.load)
        for row in await self._store.read(records.load_undeleted):
            self._index(Entry(row.sandbox, row.request_id, row.fingerprint, row.active_at, row.warm))

    def __iter__(self) -> Iterator[Entry]:
        return iter(list(self._entries.values()))

    def get(self, sandbox_id: str) -> Entry | None:
        return self._entries.get(sandbox_id)

    def find(self, tenant: str, reference: str) -> Entry | None:
        entry = self._entries.get(reference) or self._named.get((tenant, reference))
        return entry if entry and entry.sandbox.tenant == tenant and not entry.warm else None

    def quota(self, tenant: str) -> Quota | None:
        return self._quotas.get(tenant) or self._quotas.get(OTHER_TENANTS)

    def check_room(self, sandbox: Sandbox) -> None:
        """Raises unless its name is free and it fits beside the others."""
        holder = self._named.get((sandbox.tenant, sandbox.spec.name))
        if holder and holder.sandbox.id != sandbox.id:
            raise AlreadyExists(f"the name `{sandbox.spec.name}` is taken by {holder.sandbox.id}")
        if sandbox.id not in self._entries and len(self._entries) >= self._max_count:
            raise ResourceExhausted(f"the server is full with {self._max_count:,} sandboxes; delete some")
        if quota := self.quota(sandbox.tenant):
            self._check_quota(sandbox, quota)

    def add(self, entry: Entry) -> None:
        self.check_room(entry.sandbox)
        self._index(entry)

    def drop(self, entry: Entry) -> None:
        self._entries.pop(entry.sandbox.id, None)
        name = (entry.sandbox.tenant, entry.sandbox.spec.name)
        if self._named.get(name) is entry:
            del self._named[name]

    async def commit(self, entry: Entry, sandbox: Sandbox, kind: str = "", message: str = "") -> None:
        """Stores a new version of the record with an event in its log, and only then shows it."""
        kind = kind or word(SandboxState, sandbox.state)
        message = (
            message or sandbox.ending.message or f"generation {sandbox.generation} on {sandbox.provider}"
        )
        row = records.Row(sandbox, entry.request_id, entry.fingerprint, entry.active_at, entry.warm)
        fresh = entry.state == sandbox_pb2.SANDBOX_STATE_CREATING
        labels_changed = fresh or sandbox.spec.labels != entry.sandbox.spec.labels

        def write(db: Database) -> None:
            if entry.warm and sandbox.state == sandbox_pb2.SANDBOX_STATE_DELETED:
                records.forget(db, [sandbox.id])
                return
            records.save(db, row, labels_changed=labels_changed)
            self._logs.append(db, sandbox.id, [event(kind, message)])

        await self._store.write(write)
        self._show(entry, sandbox)
        if sandbox.state == sandbox_pb2.SANDBOX_STATE_RUNNING or sandbox.state in ENDED:
            log.info(f"sandbox {kind}", sandbox=sandbox.id, tenant=sandbox.tenant, detail=message)

    async def commit_if_room(self, entry: Entry, sandbox: Sandbox) -> None:
        """For the first step of an ending, which a full disk must not prevent: it may be what frees it."""
        try:
            await self.commit(entry, sandbox)
        except ResourceExhausted:
            self._show(entry, sandbox)

    def _show(self, entry: Entry, sandbox: Sandbox) -> None:
        before, entry.sandbox = entry.sandbox, sandbox
        if entry.live:
            entry.live.sandbox = sandbox
        if sandbox.state == sandbox_pb2.SANDBOX_STATE_DELETED:
            self.drop(entry)
        if not entry.warm:
            self.watchers.publish(sandbox)
            self.on_change(before, sandbox)
        self._logs.wake(sandbox.id)

    def _index(self, entry: Entry) -> None:
        self._entries[entry.sandbox.id] = entry
        if entry.sandbox.spec.name:
            self._named[entry.sandbox.tenant, entry.sandbox.spec.name] = entry

    def _check_quota(self, sandbox: Sandbox, quota: Quota) -> None:
        others = [e for e in self if e.sandbox.tenant == sandbox.tenant and e.sandbox.id != sandbox.id]
        running = [e.sandbox.enforced.limits for e in others if e.starting or e.state not in ENDED]
        running.append(sandbox.enforced.limits)
        for unit, allowed, wanted in (
            ("sandboxes", quota.sandboxes, len(others) + 1),
            ("cpus", quota.cpus, round(sum(limits.cpus for limits in running), 6)),
            ("memory_mib", quota.memory_mib, sum(limits.memory_mib for limits in running)),
        ):
            if allowed is not None and wanted > allowed:
                raise ResourceExhausted(
                    f"tenant {sandbox.tenant} has a quota of {allowed:g} {unit}; this makes {wanted:g}",
                    quota=unit,
                )
