"""What callers, and the parts of the server above this one, can do with snapshots."""

import secrets
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing, suppress
from pathlib import Path

from sandyard.errors import Aborted, FailedPrecondition, NotFound, Unsupported
from sandyard.v1 import snapshot_service_pb2 as pb
from sandyard.v1.provider_pb2 import CAPABILITY_FILESYSTEM_SNAPSHOTS, CAPABILITY_WORKSPACE_SNAPSHOTS
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxSpec
from sandyard.v1.snapshot_service_pb2 import SNAPSHOT_SCOPE_FILESYSTEM, SNAPSHOT_SCOPE_WORKSPACE, Snapshot
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.providers.provider import WORKSPACE
from sandyard_server.sandboxes.features import Live
from sandyard_server.sandboxes.service import Sandboxes, not_running
from sandyard_server.snapshots import contents, tables
from sandyard_server.snapshots.archives import Archives, seal, unsealed
from sandyard_server.snapshots.keeper import Keeper
from sandyard_server.snapshots.repeats import Repeats, check_same, fingerprint
from sandyard_server.snapshots.settings import SnapshotSettings
from sandyard_server.snapshots.tables import FORKING, READY, Saved
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks
from sandyard_server.workspace.tar import unpack

CAPABILITIES = {
    SNAPSHOT_SCOPE_FILESYSTEM: CAPABILITY_FILESYSTEM_SNAPSHOTS,
    SNAPSHOT_SCOPE_WORKSPACE: CAPABILITY_WORKSPACE_SNAPSHOTS,
}


class Snapshots:
    def __init__(
        self, store: Store, tasks: Tasks, sandboxes: Sandboxes, folder: Path, settings: SnapshotSettings
    ) -> None:
        self.keeper = Keeper(store, tasks, sandboxes.providers, Archives(folder), settings)
        self._store = store
        self._tasks = tasks
        self._sandboxes = sandboxes
        self._creates = Repeats[Snapshot](tasks, "snapshot")

    async def create(self, caller: Caller, request: pb.CreateSnapshotRequest) -> Snapshot:
        checks.enum("scope", request.scope, pb.SnapshotScope)
        checks.labels("labels", request.labels)
        mark = fingerprint(self._store.server_key, request)

        async def work() -> Snapshot:
            if earlier := await self._earlier(caller.tenant, request.request_id, mark):
                return earlier
            async with self._sandboxes.hold(caller, request.sandbox) as (sandbox, live):
                if live is None:
                    raise not_running(sandbox)
                snapshot = Snapshot(scope=request.scope, labels=request.labels)
                return await self.take(live, snapshot, request_id=request.request_id, mark=mark)

        return await self._creates.run(caller.tenant, request.request_id, mark, work)

    async def take(
        self, live: Live, snapshot: Snapshot, *, state: str = READY, request_id: str = "", mark: bytes = b""
    ) -> Snapshot:
        """Completes and stores `snapshot`. The caller keeps the sandbox from being stopped meanwhile."""
        sandbox, spec = live.sandbox, live.sandbox.spec
        snapshot.scope = _scope_for(sandbox, snapshot.scope)
        snapshot.sandbox_id, snapshot.provider, snapshot.image = sandbox.id, sandbox.provider, spec.image
        _name(snapshot, sandbox.tenant)
        defaults = SandboxSpec(image=spec.image, user=spec.user, cwd=spec.cwd, env=spec.env)
        async with self.keeper.making(Saved(snapshot, defaults, fingerprint=mark), request_id, state) as room:
            unsaved = set(live.unsaved_paths)
            if snapshot.scope == SNAPSHOT_SCOPE_WORKSPACE:
                async with self.keeper.archives.write(snapshot, room) as draft:
                    await contents.save_workspace(live, snapshot, draft, self.keeper.settings.limits)
            else:
                provider = self._sandboxes.providers[sandbox.provider]
                skipped = [] if contents.has_own_workspace(spec) else [f"{WORKSPACE}: it is a mount"]
                left_out = await contents.left_out(live)
                skipped += await provider.snapshot(sandbox, snapshot.id, left_out, for_fork=state == FORKING)
                snapshot.skipped.extend(skipped[: contents.MAX_REPORTED])
                snapshot.skipped_count = len(skipped)
            if not live.unsaved_paths <= unsaved:
                raise Aborted(
                    "a manifest was applied meanwhile, whose ephemeral entries must stay out; try again"
                )
        return snapshot

    async def get(self, caller: Caller, snapshot_id: str) -> Snapshot:
        return (await self.keeper.find(caller.tenant, snapshot_id)).snapshot

    async def page(self, caller: Caller, request: pb.ListSnapshotsRequest) -> pb.ListSnapshotsResponse:
        checks.labels("labels", request.labels)
        checks.text("sandbox", request.sandbox, 128)
        size, before = checks.page_size(request.page_size), checks.page_position(request.page_token)
        sandbox_id = request.sandbox
        if sandbox_id and not sandbox_id.startswith("sb-"):
            sandbox_id = (await self._sandboxes.get(caller, sandbox_id)).id
        found, token = await self._store.read(
            lambda db: tables.page(db, caller.tenant, sandbox_id, request.labels, before, size)
        )
        return pb.ListSnapshotsResponse(snapshots=found, next_page_token=token)

    async def delete(self, caller: Caller, request: pb.DeleteSnapshotRequest) -> None:
        with suppress(*([NotFound] if request.allow_missing else [])):
            snapshot = await self.get(caller, request.snapshot)
            await self._tasks.run(self.keeper.discard(snapshot), f"delete {snapshot.id}")

    async def export(self, caller: Caller, snapshot_id: str) -> AsyncGenerator[bytes, None]:
        snapshot = (await self.keeper.pin(caller.tenant, snapshot_id)).snapshot
        try:
            if snapshot.scope != SNAPSHOT_SCOPE_WORKSPACE:
                raise FailedPrecondition(
                    f"snapshot {snapshot.id} holds a whole file system, which stays with its provider; "
                    "only one that is taken with the workspace scope can be exported"
                )
            async with aclosing(self.keeper.archives.read(snapshot)) as pieces:
                async for piece in pieces:
                    yield piece
            yield seal(snapshot.checksum)
        finally:
            self.keeper.unpin(snapshot_id)

    async def import_(
        self, caller: Caller, header: pb.ImportSnapshotRequest.Header, export: AsyncIterable[bytes]
    ) -> Snapshot:
        checks.labels("header.labels", header.labels)
        checks.text("header.request_id", header.request_id, 128)
        mark = fingerprint(self._store.server_key, header)
        if earlier := await self._earlier(caller.tenant, header.request_id, mark):
            tail = b""
            async for piece in export:
                tail = (tail + piece)[-len(seal("")) :]
            check_same(seal(earlier.checksum), tail)
            return earlier
        snapshot = _name(Snapshot(scope=SNAPSHOT_SCOPE_WORKSPACE, labels=header.labels), caller.tenant)
        async with (
            self.keeper.making(Saved(snapshot, SandboxSpec(), fingerprint=mark), header.request_id) as room,
            self.keeper.archives.write(snapshot, room) as draft,
            aclosing(unsealed(export, draft)) as archive,
        ):
            # Reading every member refuses now what a restore would refuse later.
            async for _ in unpack(archive, self.keeper.settings.limits, "data"):
                pass
        return snapshot

    async def _earlier(self, tenant: str, request_id: str, mark: bytes) -> Snapshot | None:
        if request_id:
            for saved in await self.keeper.select("tenant = ? AND request_id = ?", tenant, request_id):
                check_same(saved.fingerprint, mark)
                if saved.state == READY:
                    return saved.snapshot
        return None


def _name(snapshot: Snapshot, tenant: str) -> Snapshot:
    snapshot.id, snapshot.tenant = f"sn-{secrets.token_hex(8)}", tenant
    snapshot.create_time.GetCurrentTime()
    return snapshot


def _scope_for(sandbox: Sandbox, asked: pb.SnapshotScope.ValueType) -> pb.SnapshotScope.ValueType:
    offered = [scope for scope, needed in CAPABILITIES.items() if needed in sandbox.enforced.capabilities]
    if not offered:
        raise Unsupported(f"provider {sandbox.provider} cannot take snapshots")
    if asked and asked not in offered:
        kind = "workspace" if asked == SNAPSHOT_SCOPE_WORKSPACE else "file-system"
        raise Unsupported(
            f"provider {sandbox.provider} cannot take {kind} snapshots; ask for the other scope"
        )
    scope = asked or offered[0]
    if scope == SNAPSHOT_SCOPE_WORKSPACE and not contents.has_own_workspace(sandbox.spec):
        raise FailedPrecondition(f"the workspace of {sandbox.id} is a mount, and snapshots leave mounts out")
    return scope
