"""Warm pools: sandboxes that a provider has already made, waiting for a create that matches."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import Field
from sqlite_utils import Database, Migrations

from sandyard.errors import InvalidArgument, ResourceExhausted, SandyardError
from sandyard.v1 import admin_service_pb2
from sandyard.v1.sandbox_pb2 import END_REASON_DELETED, SANDBOX_STATE_CREATING, Ending, Sandbox, SandboxSpec
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_server import checks
from sandyard_server.caller import DEFAULT_TENANT, Caller, Role
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.sandboxes.lifecycle import set_deadline
from sandyard_server.sandboxes.roster import Entry
from sandyard_server.settings import Section
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks, report

_MAX_SIZE = 1000
_MAX_POOLS = 256
#: A waiting sandbox is replaced at this age, so that it follows its image's tag and never nears its deadline.
_MAX_AGE = 3600
_AT_ONCE = 8
#: The refill waits this long after a sandbox is taken, so that its first command has the machine.
_REFILL_DELAY = 0.05
_CHECK_SECONDS = 5

migrations = Migrations("pools")


@migrations(name="v1")
def _create(db: Database) -> None:
    db.execute(
        "CREATE TABLE pools (tenant TEXT, profile TEXT, size INTEGER NOT NULL, PRIMARY KEY (tenant, profile))"
    )


class PoolSettings(Section):
    size: int = Field(ge=0, le=_MAX_SIZE)
    tenant: str = DEFAULT_TENANT


@dataclass
class _Pool:
    tenant: str
    profile: str
    size: int = 0
    problem: str = ""
    made: list[Entry] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    keeper: asyncio.Task[None] | None = None

    def waiting(self) -> list[Entry]:
        return [entry for entry in self.made if entry.warm and entry.state == SANDBOX_STATE_CREATING]

    def describe(self) -> admin_service_pb2.Pool:
        return admin_service_pb2.Pool(
            profile=self.profile,
            tenant=self.tenant,
            size=self.size,
            ready=len(self.waiting()),
            problem=self.problem,
        )


class Pools:
    def __init__(self, sandboxes: Sandboxes, store: Store, tasks: Tasks) -> None:
        self._sandboxes = sandboxes
        self._store = store
        self._tasks = tasks
        self._pools: dict[tuple[str, str], _Pool] = {}
        sandboxes.creator.shelves.on_taken = self._on_taken

    async def open(self, configured: Mapping[str, PoolSettings]) -> None:
        """The config file wins over a size that a call has set for the same pool."""
        for tenant, profile, size in await self._store.read(
            lambda db: db.execute("SELECT * FROM pools").fetchall()
        ):
            self._resize(tenant, profile, size)
        for profile, settings in configured.items():
            self._request(profile, f"pools.{profile}")
            self._resize(settings.tenant, profile, settings.size)

    async def close(self) -> None:
        """No later server could hand them out."""
        keepers = [pool.keeper for pool in self._pools.values() if pool.keeper]
        for pool in self._pools.values():
            pool.size = 0
            pool.changed.set()
        if keepers:
            await asyncio.wait(keepers, timeout=30)

    def describe(self) -> list[admin_service_pb2.Pool]:
        return [pool.describe() for _, pool in sorted(self._pools.items()) if pool.size]

    async def set(self, caller: Caller, request: admin_service_pb2.SetPoolRequest) -> admin_service_pb2.Pool:
        tenant, profile, size = request.tenant or caller.tenant, request.profile, request.size
        checks.name("tenant", tenant, 64)
        checks.name("profile", profile)
        checks.between("size", size, 0, _MAX_SIZE)
        if size:
            await self._design(tenant, profile)
            if (tenant, profile) not in self._pools and len(self._pools) >= _MAX_POOLS:
                raise ResourceExhausted(f"the server has {_MAX_POOLS} pools, which is the limit")

        def write(db: Database) -> None:
            db.execute("INSERT OR REPLACE INTO pools VALUES (?, ?, ?)", [tenant, profile, size])
            db.execute("DELETE FROM pools WHERE size = 0")

        await self._store.write(write)
        return self._resize(tenant, profile, size).describe()

    def _resize(self, tenant: str, profile: str, size: int) -> _Pool:
        pool = self._pools.setdefault((tenant, profile), _Pool(tenant, profile))
        pool.size = size
        pool.changed.set()
        pool.keeper = pool.keeper or self._tasks.spawn(self._keep(pool), f"pool {profile}")
        return pool

    def _on_taken(self, sandbox: Sandbox) -> None:
        if pool := self._pools.get((sandbox.tenant, sandbox.spec.profile)):
            asyncio.get_running_loop().call_later(_REFILL_DELAY, pool.changed.set)

    async def _keep(self, pool: _Pool) -> None:
        while pool.size or pool.waiting():
            pool.changed.clear()
            waiting = pool.made = pool.waiting()
            stale = sum(entry.sandbox.create_time.seconds < time.time() - _MAX_AGE for entry in waiting)
            if surplus := min(max(len(waiting) - pool.size, stale), _AT_ONCE):
                pool.made = waiting[surplus:]
                await asyncio.gather(*(self._discard(entry) for entry in waiting[:surplus]))
                continue
            if missing := min(pool.size - len(waiting), _AT_ONCE):
                problems = await asyncio.gather(*(self._add(pool) for _ in range(missing)))
                pool.problem = max(problems)
                if not pool.problem:
                    continue
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(pool.changed.wait(), _CHECK_SECONDS)
        del self._pools[pool.tenant, pool.profile]

    def _request(self, profile: str, field: str) -> CreateSandboxRequest:
        spec = SandboxSpec(profile=profile)
        self._sandboxes.creator.profiles.apply(spec, field)
        if spec.HasField("workspace") or spec.mounts or spec.snapshot:
            raise InvalidArgument.at(
                field, "a profile with a workspace, mounts or a snapshot cannot be pooled"
            )
        return CreateSandboxRequest(spec=spec)

    async def _design(self, tenant: str, profile: str) -> Sandbox:
        caller = Caller(tenant, Role.NORMAL, "pool")
        return await self._sandboxes.creator.design(caller, self._request(profile, "profile"))

    async def _add(self, pool: _Pool) -> str:
        """Returns what went wrong, if anything."""
        roster = self._sandboxes.roster
        try:
            entry = Entry(await self._design(pool.tenant, pool.profile), warm=True)
            entry.sandbox.spec.name = ""
            roster.add(entry)
        except Exception as error:
            return report(error, f"warm {pool.profile}")
        try:
            async with entry.lock:
                await roster.commit(entry, entry.sandbox)
                await set_deadline(await self._sandboxes.lifecycle.place(entry), time.time() + 2 * _MAX_AGE)
        except Exception as error:
            await self._discard(entry)
            return report(error, f"warm {pool.profile}")
        pool.made.append(entry)
        self._sandboxes.creator.shelves.put(entry)
        return ""

    async def _discard(self, entry: Entry) -> None:
        # What fails here, the reconciler finishes.
        with contextlib.suppress(SandyardError):
            async with entry.lock:
                if entry.warm:
                    ending = Ending(reason=END_REASON_DELETED, message="its pool no longer needs it")
                    await self._sandboxes.lifecycle.delete(entry, ending, force=True)
