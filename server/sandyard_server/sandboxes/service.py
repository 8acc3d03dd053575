"""What callers, and the parts of the server above this one, can do with sandboxes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence

from sandyard.errors import Aborted, GuestError, InvalidArgument, NotFound, SandboxNotRunning, SandyardError
from sandyard.v1 import provider_pb2
from sandyard.v1 import sandbox_pb2 as pb
from sandyard.v1.process_pb2 import ProcessResult
from sandyard.v1.sandbox_pb2 import Ending, LogEntry, Sandbox, SandboxStats
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest, UpdateSandboxRequest
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.enums import word
from sandyard_server.providers.registry import Providers
from sandyard_server.sandboxes import records, updates
from sandyard_server.sandboxes.capture import capture
from sandyard_server.sandboxes.creation import Creator
from sandyard_server.sandboxes.features import Feature, Live
from sandyard_server.sandboxes.lifecycle import DEFAULT_GRACE, Lifecycle, set_deadline
from sandyard_server.sandboxes.logs import Logs
from sandyard_server.sandboxes.profiles import Profiles
from sandyard_server.sandboxes.roster import ENDED, Entry, Roster
from sandyard_server.sandboxes.selection import Selector
from sandyard_server.sandboxes.settings import Quota, SandboxSettings
from sandyard_server.sandboxes.starts import require
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

#: After a broken connection, the pauses before each question to the provider, which may learn of it late.
_INQUEST_PAUSES = (0, 0.05, 0.25, 0.7)


class Sandboxes:
    """A `reference` is an id or a name. Changes go on to their end even if the caller is cancelled."""

    def __init__(
        self,
        store: Store,
        tasks: Tasks,
        providers: Providers,
        settings: SandboxSettings,
        profiles: Profiles,
        quotas: Mapping[str, Quota],
    ) -> None:
        self._store = store
        self._tasks = tasks
        self.providers = providers
        self.settings = settings
        #: Filled before the server starts.
        self.features: list[Feature] = []
        self.logs = Logs(store, tasks, settings.log_mib * checks.MIB)
        self.roster = Roster(store, self.logs, settings.max_count, quotas)
        self.selector = Selector(providers, settings)
        self.lifecycle = Lifecycle(self.roster, providers, self.features, self.logs, store, tasks)
        self.creator = Creator(
            self.roster, self.lifecycle, self.selector, profiles, self.features, settings, store, tasks
        )

    async def create(self, caller: Caller, request: CreateSandboxRequest) -> Sandbox:
        return await self.creator.create(caller, request)

    async def get(self, caller: Caller, reference: str) -> Sandbox:
        return (await self._find(caller, reference)).sandbox

    async def page(
        self, caller: Caller, labels: Mapping[str, str], states: Sequence[int], size: int = 0, token: str = ""
    ) -> tuple[list[Sandbox], str]:
        _check_filter(labels, states)
        size, before = checks.page_size(size), checks.page_position(token)
        return await self._store.read(
            lambda db: records.page(db, caller.tenant, labels, states, before, size)
        )

    async def count(self, caller: Caller, labels: Mapping[str, str], states: Sequence[int]) -> int:
        _check_filter(labels, states)
        return await self._store.read(lambda db: records.count(db, caller.tenant, labels, states))

    async def update(self, caller: Caller, request: UpdateSandboxRequest) -> Sandbox:
        await updates.admit(caller, request, self.features, self.settings.max_ttl_seconds)

        async def change(entry: Entry) -> None:
            if entry.state in (pb.SANDBOX_STATE_DELETING, pb.SANDBOX_STATE_DELETED) or entry.expired:
                raise not_running(entry.sandbox, "its lifetime is over" if entry.expired else "")
            sandbox, summary = updates.apply(entry.draft(), request)
            live = await self.lifecycle.adopt(entry) if entry.state == pb.SANDBOX_STATE_RUNNING else None
            if live and request.HasField("ttl"):
                # Until the new time is stored the old one holds, so the guest must allow for both.
                await set_deadline(live, max(sandbox.expire_time.seconds, entry.sandbox.expire_time.seconds))
            await self.roster.commit(entry, sandbox, "updated", summary)
            if live and request.HasField("network"):
                for feature in self.features:
                    await feature.updated(live)

        return await self._change(await self._find(caller, request.sandbox), change)

    async def stop(
        self, caller: Caller, reference: str, grace: float = DEFAULT_GRACE, ending: Ending | None = None
    ) -> Sandbox:
        async def change(entry: Entry) -> None:
            await self.lifecycle.settle(entry)
            if entry.state == pb.SANDBOX_STATE_RUNNING:
                require(entry.sandbox, provider_pb2.CAPABILITY_STOP_START)
                asked = Ending(reason=pb.END_REASON_STOPPED, message=f"{caller.identity} stopped it")
                await self.lifecycle.stop(entry, ending or asked, grace)

        return await self._change(await self._find(caller, reference), change)

    async def start(self, caller: Caller, reference: str) -> Sandbox:
        async def change(entry: Entry) -> None:
            await self.lifecycle.settle(entry)
            if entry.state == pb.SANDBOX_STATE_DELETED or entry.expired:
                raise not_running(entry.sandbox, "its lifetime is over" if entry.expired else "")
            if entry.state != pb.SANDBOX_STATE_RUNNING:
                require(entry.sandbox, provider_pb2.CAPABILITY_STOP_START)
                await self.lifecycle.start(entry)

        return await self._change(await self._find(caller, reference), change)

    async def delete(self, caller: Caller, reference: str, *, force: bool = False) -> Sandbox:
        entry = await self._find(caller, reference)
        self.creator.interrupt(entry.sandbox.id)
        ending = Ending(reason=pb.END_REASON_DELETED, message=f"{caller.identity} deleted it")
        return await self._change(entry, lambda entry: self.lifecycle.delete(entry, ending, force=force))

    async def delete_by_request(self, caller: Caller, request_id: str, *, force: bool = False) -> Sandbox:
        checks.text("create_request_id", request_id, 128)
        if sandbox := await self.creator.withdraw(caller.tenant, request_id):
            return await self.delete(caller, sandbox.id, force=force)
        raise NotFound("no sandbox came of that request id")

    async def stats(self, caller: Caller, reference: str) -> SandboxStats:
        sandbox = await self.get(caller, reference)
        if sandbox.state != pb.SANDBOX_STATE_RUNNING:
            raise not_running(sandbox)
        stats = await self.providers[sandbox.provider].stats(sandbox)
        stats.time.GetCurrentTime()
        return stats

    async def watch(
        self, caller: Caller, reference: str = "", labels: Mapping[str, str] | None = None
    ) -> AsyncGenerator[Sandbox | None, None]:
        """Yields each match as it is, then None, then every change."""
        wanted = dict(labels or {})
        checks.labels("labels", wanted)
        only = await self._find(caller, reference) if reference else None

        def wants(sandbox: Sandbox) -> bool:
            if sandbox.tenant != caller.tenant or (only and sandbox.id != only.sandbox.id):
                return False
            return all(sandbox.spec.labels.get(key) == value for key, value in wanted.items())

        with self.roster.watchers.watch(wants) as watcher:
            present = [only.sandbox] if only else [entry.sandbox for entry in self.roster if not entry.warm]
            for sandbox in filter(wants, present):
                yield sandbox
            yield None
            last = present[0] if only else None
            while not (only and last and last.state == pb.SANDBOX_STATE_DELETED):
                yield (last := await watcher.next())

    async def read_log(
        self, caller: Caller, reference: str, *, after: int = 0, tail: int | None = None, follow: bool = False
    ) -> AsyncGenerator[LogEntry, None]:
        entry = await self._find(caller, reference)
        entries = self.logs.read(
            entry.sandbox.id,
            after=after,
            tail=tail,
            more_expected=lambda: follow and entry.state not in ENDED,
        )
        async with contextlib.aclosing(entries):
            async for item in entries:
                yield item

    async def capture(self, live: Live, process_id: str) -> ProcessResult:
        """Copies a command's output into the log until it ends. A second call resumes the first."""
        return await capture(self._store, self.logs, live, process_id)

    @contextlib.asynccontextmanager
    async def use(self, caller: Caller, reference: str, generation: int = 0) -> AsyncIterator[Live]:
        """Gives a running sandbox, which is not idle meanwhile. If it ends, the error says why."""
        entry = self.roster.find(caller.tenant, reference) or await self._find(caller, reference)
        live = entry.live
        if live is None or entry.leaving or entry.state != pb.SANDBOX_STATE_RUNNING:
            live = await self._await_running(entry)
        if generation and generation != live.sandbox.generation:
            raise _restarted(live.sandbox)
        entry.open_calls += 1
        try:
            yield live
        except GuestError:
            await self._explain(entry, live)
            raise
        finally:
            entry.open_calls -= 1
            entry.active_at = time.time()

    @contextlib.asynccontextmanager
    async def hold(self, caller: Caller, reference: str) -> AsyncIterator[tuple[Sandbox, Live | None]]:
        """Keeps a running, stopped or failed sandbox in its state, for work such as a snapshot."""
        entry = await self._find(caller, reference)
        async with entry.lock:
            await self.lifecycle.settle(entry)
            if entry.state == pb.SANDBOX_STATE_DELETED:
                raise not_running(entry.sandbox)
            running = entry.state == pb.SANDBOX_STATE_RUNNING
            try:
                yield entry.sandbox, await self.lifecycle.adopt(entry) if running else None
            finally:
                entry.active_at = time.time()

    async def _find(self, caller: Caller, reference: str) -> Entry:
        if entry := self.roster.find(caller.tenant, reference):
            return entry
        if not reference:
            raise InvalidArgument.at("sandbox", "is required")
        checks.text("sandbox", reference, 128)
        row = await self._store.read(lambda db: records.by_id(db, caller.tenant, reference))
        if row is None or row.sandbox.state != pb.SANDBOX_STATE_DELETED:
            raise NotFound(f"there is no sandbox `{reference}`; list them to see which exist")
        return Entry(row.sandbox)

    async def _change(self, entry: Entry, change: Callable[[Entry], Awaitable[None]]) -> Sandbox:
        async def locked() -> Sandbox:
            async with entry.lock:
                await change(entry)
                return entry.sandbox

        return await self._tasks.run(locked(), f"change {entry.sandbox.id}")

    async def _await_running(self, entry: Entry) -> Live:
        if entry.state not in (
            pb.SANDBOX_STATE_RUNNING,
            pb.SANDBOX_STATE_CREATING,
            pb.SANDBOX_STATE_STARTING,
        ):
            raise not_running(entry.sandbox)

        async def adopt(entry: Entry) -> None:
            if entry.state == pb.SANDBOX_STATE_RUNNING:
                await self.lifecycle.adopt(entry)

        try:
            await self._change(entry, adopt)
        except GuestError:
            await self._explain(entry, entry.live)
            raise
        if entry.live is None or entry.state != pb.SANDBOX_STATE_RUNNING:
            raise not_running(entry.sandbox)
        return entry.live

    async def _explain(self, entry: Entry, live: Live | None) -> None:
        """Raises why the connection broke, if that is because the sandbox ended."""
        sandbox = live.sandbox if live else entry.sandbox
        for pause in _INQUEST_PAUSES:
            await asyncio.sleep(pause)
            if entry.state == pb.SANDBOX_STATE_RUNNING and entry.sandbox.generation == sandbox.generation:
                with contextlib.suppress(SandyardError):
                    if ending := await self.providers[sandbox.provider].inspect(sandbox):
                        ended = self.lifecycle.on_ended(sandbox.id, sandbox.generation, ending)
                        await self._tasks.run(ended, f"end {sandbox.id}")
            if entry.sandbox.generation != sandbox.generation:
                raise _restarted(entry.sandbox) from None
            if entry.state != pb.SANDBOX_STATE_RUNNING:
                raise not_running(entry.sandbox) from None


def not_running(sandbox: Sandbox, why: str = "") -> SandboxNotRunning:
    state = word(pb.SandboxState, sandbox.state)
    why = sandbox.ending.message or why
    message = f"sandbox {sandbox.id} is {state}" + (f": {why}" if why else "")
    return SandboxNotRunning(message, state=state, end_reason=word(pb.EndReason, sandbox.ending.reason))


def _restarted(sandbox: Sandbox) -> Aborted:
    return Aborted(
        f"sandbox {sandbox.id} has been started again, and its earlier commands are gone",
        generation=str(sandbox.generation),
    )


def _check_filter(labels: Mapping[str, str], states: Sequence[int]) -> None:
    checks.labels("labels", labels)
    checks.count("states", states, 32)
    for state in states:
        checks.enum("states", state, pb.SandboxState)
