"""The steps from one state to the next. The caller holds the entry's lock throughout.

Intent is stored before a provider acts, so `settle` can finish whatever a killed server left half done.
"""

import contextlib
import hmac
import time
from collections.abc import Sequence
from functools import partial

from sandyard.errors import (
    ProviderError,
    SandyardError,
    Unavailable,
    Unsupported,
)
from sandyard.v1 import sandbox_pb2 as pb
from sandyard.v1.sandbox_pb2 import Ending, Sandbox
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_server.providers import BackingGone, Launch, Placement
from sandyard_server.providers.registry import Providers
from sandyard_server.sandboxes.endings import expiry, failed_start
from sandyard_server.sandboxes.features import Feature, Live
from sandyard_server.sandboxes.logs import Logs
from sandyard_server.sandboxes.main_command import MainCommands
from sandyard_server.sandboxes.roster import Entry, Roster
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

DEFAULT_GRACE = 2.0
#: A sandbox ends itself this long after its lifetime, should the server not be there to do it.
_DEADLINE_SLACK = 30
_ORDERLY = (pb.END_REASON_STOPPED, pb.END_REASON_IDLE, pb.END_REASON_MAIN_ENDED)


class Lifecycle:
    def __init__(
        self,
        roster: Roster,
        providers: Providers,
        features: Sequence[Feature],
        logs: Logs,
        store: Store,
        tasks: Tasks,
    ) -> None:
        self._roster = roster
        self._providers = providers
        self._features = features
        self._logs = logs
        self._store = store
        self._main = MainCommands(store, logs, tasks, self.on_ended)

    async def place(self, entry: Entry) -> Live:
        """Has the provider create a recorded sandbox, or start a stopped one."""
        sandbox = entry.draft()
        provider = self._providers[sandbox.provider]
        launch = Launch(sandbox, self._token(sandbox), partial(self._logs.note, sandbox.id, "progress"))
        for feature in self._features:
            await feature.prepare(launch)
        try:
            creating = sandbox.state == pb.SANDBOX_STATE_CREATING
            placement = await (provider.create(launch) if creating else self._restart(launch))
        except ProviderError:
            self._providers.doubt(sandbox.provider)
            raise
        sandbox.provider_ref = placement.ref
        if placement.image_config is not None:
            sandbox.image_config.CopyFrom(placement.image_config)
        entry.sandbox = sandbox
        entry.live = Live(sandbox, await provider.connect(sandbox, launch.token))
        return entry.live

    async def make_ready(self, entry: Entry, request: CreateSandboxRequest | None) -> None:
        assert entry.live
        live = entry.live
        live.sandbox = entry.sandbox
        for feature in self._features:
            await feature.started(live, request)
        await self._main.start(live)
        sandbox = entry.draft()
        sandbox.state = pb.SANDBOX_STATE_RUNNING
        now = time.time_ns()
        sandbox.start_time.FromNanoseconds(now)
        if request is not None:
            sandbox.expire_time.FromNanoseconds(now + sandbox.spec.ttl.ToNanoseconds())
        await set_deadline(live, sandbox.expire_time.seconds)
        entry.active_at = time.time()
        await self._roster.commit(entry, sandbox)
        self._main.follow(entry, live)

    async def start(self, entry: Entry) -> None:
        sandbox = entry.draft()
        sandbox.state = pb.SANDBOX_STATE_STARTING
        sandbox.generation += 1
        sandbox.ClearField("ending")
        sandbox.ClearField("restored_from")
        self._roster.check_room(sandbox)
        entry.starting = True
        try:
            await self._roster.commit(entry, sandbox)
            await self.place(entry)
            await self.make_ready(entry, None)
        except Exception as error:
            if entry.state == pb.SANDBOX_STATE_STARTING:
                with contextlib.suppress(SandyardError):
                    await self.stop(entry, failed_start(error))
            raise
        finally:
            entry.starting = False

    async def adopt(self, entry: Entry) -> Live:
        """Returns the way into a running sandbox, connecting again if the server has restarted."""
        if entry.live is None:
            sandbox = entry.sandbox
            connection = await self._providers[sandbox.provider].connect(sandbox, self._token(sandbox))
            live = Live(sandbox, connection)
            try:
                for feature in self._features:
                    await feature.adopted(live)
            except BaseException:
                await live.connection.close()
                raise
            entry.live = live
            self._main.follow(entry, live)
        return entry.live

    async def stop(self, entry: Entry, ending: Ending, grace: float = DEFAULT_GRACE) -> None:
        """Leaves it STOPPED after an orderly ending, and FAILED after any other."""
        if entry.state != pb.SANDBOX_STATE_STOPPING:
            orderly = ending.reason in _ORDERLY
            await self._leave(entry, pb.SANDBOX_STATE_STOPPING, ending, ask_features=orderly)
            await self._main.end(entry, grace if orderly else 0)
        await self._disconnect(entry)
        with contextlib.suppress(Unsupported):
            await self._providers[entry.sandbox.provider].stop(entry.sandbox)
        for feature in reversed(self._features):
            await feature.stopped(entry.sandbox, force=False)
        sandbox = entry.draft()
        sandbox.state = (
            pb.SANDBOX_STATE_STOPPED if sandbox.ending.reason in _ORDERLY else pb.SANDBOX_STATE_FAILED
        )
        await self._roster.commit(entry, sandbox)

    async def delete(self, entry: Entry, ending: Ending, *, force: bool = False) -> None:
        if entry.state == pb.SANDBOX_STATE_DELETED:
            return
        if entry.state != pb.SANDBOX_STATE_DELETING:
            if entry.state == pb.SANDBOX_STATE_CREATING:
                # Nothing was made, so a retry may try again under the same id.
                entry.request_id = ""
            asked = ending.reason == pb.END_REASON_DELETED and not force
            await self._leave(entry, pb.SANDBOX_STATE_DELETING, ending, ask_features=asked)
            await self._main.end(entry, 0)
        await self._disconnect(entry)
        if entry.sandbox.provider in self._providers or not force:
            await self._providers[entry.sandbox.provider].delete(entry.sandbox.id)
        for feature in reversed(self._features):
            await feature.stopped(entry.sandbox, force=force)
        for feature in reversed(self._features):
            await feature.deleted(entry.sandbox)
        sandbox = entry.draft()
        sandbox.state = pb.SANDBOX_STATE_DELETED
        await self._roster.commit(entry, sandbox)

    async def settle(self, entry: Entry, *, force: bool = False) -> None:
        """Finishes or undoes a change that nobody is working on any more."""
        interrupted = Ending(
            reason=pb.END_REASON_START_FAILED, message="the server stopped while starting it"
        )
        if entry.state in (pb.SANDBOX_STATE_CREATING, pb.SANDBOX_STATE_DELETING):
            await self.delete(entry, interrupted, force=force)
        elif entry.state in (pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_STOPPING):
            await self.stop(entry, interrupted)

    async def on_ended(self, sandbox_id: str, generation: int, ending: Ending) -> None:
        """Records that a sandbox ended by itself. This one takes the lock."""
        if (entry := self._roster.get(sandbox_id)) is None:
            return
        async with entry.lock:
            if entry.warm:
                await self.delete(entry, ending)
            elif entry.state == pb.SANDBOX_STATE_RUNNING and entry.sandbox.generation == generation:
                await (self.delete(entry, expiry()) if entry.expired else self.stop(entry, ending))

    def _token(self, sandbox: Sandbox) -> bytes:
        return hmac.digest(self._store.server_key, b"guest " + sandbox.id.encode(), "sha256")

    async def _restart(self, launch: Launch) -> Placement:
        sandbox = launch.sandbox
        provider = self._providers[sandbox.provider]
        try:
            return await provider.start(launch)
        except BackingGone as gone:
            for feature in self._features:
                if snapshot_id := await feature.recover(launch):
                    sandbox.restored_from = snapshot_id
                    self._logs.note(sandbox.id, "restored", f"its files come from snapshot {snapshot_id}")
                    await provider.delete(sandbox.id)
                    return await provider.create(launch)
            raise BackingGone(f"cannot start {sandbox.id}: {gone.message}, and it has no snapshot") from None

    async def _leave(
        self, entry: Entry, state: pb.SandboxState.ValueType, ending: Ending, ask_features: bool
    ) -> None:
        deleting = state == pb.SANDBOX_STATE_DELETING
        entry.leaving = True
        try:
            if ask_features and entry.state == pb.SANDBOX_STATE_RUNNING:
                await self._hand_over(entry, ending, deleting)
            sandbox = entry.draft()
            sandbox.state = state
            if sandbox.HasField("ending") and entry.state != pb.SANDBOX_STATE_STOPPING:
                ending = Ending(
                    reason=ending.reason,
                    message=f"{ending.message}; before that, {sandbox.ending.message}",
                    main_result=sandbox.ending.main_result
                    if sandbox.ending.HasField("main_result")
                    else None,
                )
            sandbox.ending.CopyFrom(ending)
            if not ending.HasField("time"):
                sandbox.ending.time.GetCurrentTime()
            await self._roster.commit_if_room(entry, sandbox)
        finally:
            entry.leaving = False

    async def _hand_over(self, entry: Entry, ending: Ending, deleting: bool) -> None:
        try:
            live = await self.adopt(entry)
            for feature in reversed(self._features):
                await feature.stopping(live, deleting=deleting)
        except SandyardError as error:
            # An unreachable sandbox must still be deletable, and nobody would retry after a main command.
            unreachable = deleting and isinstance(error, Unavailable)
            if not (unreachable or ending.reason == pb.END_REASON_MAIN_ENDED):
                if entry.live:
                    for feature in self._features:
                        await feature.stayed(entry.live)
                raise
            self._logs.note(entry.sandbox.id, "warning", f"it ends without its last save: {error.message}")

    async def _disconnect(self, entry: Entry) -> None:
        live, entry.live = entry.live, None
        if entry.main:
            entry.main.cancel()
            entry.main = None
        if live:
            live.ended = True
            await live.connection.close()


async def set_deadline(live: Live, expires_at: float) -> None:
    await live.connection.set_deadline(max(expires_at - time.time(), 0) + _DEADLINE_SLACK)
