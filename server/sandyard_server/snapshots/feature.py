"""Makes sandboxes from snapshots, and keeps the workspace where a provider keeps no files."""

from collections.abc import Iterable
from contextlib import aclosing

from sandyard.errors import InvalidArgument
from sandyard.v1.provider_pb2 import CAPABILITY_WORKSPACE_SNAPSHOTS, Capability
from sandyard.v1.sandbox_pb2 import SANDBOX_STATE_CREATING, Sandbox
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard.v1.snapshot_service_pb2 import SNAPSHOT_SCOPE_FILESYSTEM, SNAPSHOT_SCOPE_WORKSPACE, Snapshot
from sandyard_server.caller import Caller
from sandyard_server.providers import Launch
from sandyard_server.providers.registry import Providers
from sandyard_server.sandboxes.features import Feature, Live
from sandyard_server.snapshots import contents
from sandyard_server.snapshots.archives import damaged
from sandyard_server.snapshots.service import Snapshots
from sandyard_server.snapshots.tables import READY
from sandyard_server.workspace.tar import TreeLimits, unpack

#: A snapshot was within the limits when it was made, and must come back even if they are lower now.
_ANY_SIZE = TreeLimits(2**63, 2**63)
_FIELD = "spec.snapshot"


class SnapshotFeature(Feature):
    """It goes first, so that the other features see the inherited spec and lay their files over its own."""

    def __init__(self, snapshots: Snapshots, providers: Providers) -> None:
        self._snapshots = snapshots
        self._keeper = snapshots.keeper
        self._providers = providers
        #: By sandbox id, the pinned snapshot that it is being made from.
        self._restoring: dict[str, Snapshot] = {}

    async def admit(self, caller: Caller, request: CreateSandboxRequest) -> None:
        spec = request.spec
        if not spec.snapshot:
            return
        saved = await self._keeper.find(caller.tenant, spec.snapshot, _FIELD, forking=True)
        snapshot, defaults = saved.snapshot, saved.defaults
        if snapshot.scope == SNAPSHOT_SCOPE_FILESYSTEM:
            for name, value in (("provider", snapshot.provider), ("image", snapshot.image)):
                if getattr(spec, name) not in ("", value):
                    raise InvalidArgument.at(
                        f"spec.{name}",
                        f"a file-system snapshot keeps its own, which is {value or 'none'}; "
                        "only a workspace snapshot can move to another",
                    )
            spec.provider = snapshot.provider
        elif not contents.has_own_workspace(spec):
            raise InvalidArgument.at("spec.workspace", "a workspace snapshot cannot be restored into a mount")
        # A user or folder of one image may not exist in another.
        if spec.image in ("", defaults.image):
            spec.image, spec.user, spec.cwd = (
                defaults.image,
                spec.user or defaults.user,
                spec.cwd or defaults.cwd,
            )
        spec.env.update({key: value for key, value in defaults.env.items() if key not in spec.env})

    def needs(self, request: CreateSandboxRequest) -> Iterable[Capability.ValueType]:
        # A file-system snapshot names its provider, and one that takes those also restores workspaces.
        return [CAPABILITY_WORKSPACE_SNAPSHOTS] if request.spec.snapshot else []

    async def prepare(self, launch: Launch) -> None:
        if launch.sandbox.spec.snapshot and launch.sandbox.state == SANDBOX_STATE_CREATING:
            await self._restore(launch, launch.sandbox.spec.snapshot)

    async def recover(self, launch: Launch) -> str | None:
        for snapshot in await self._of(launch.sandbox):
            await self._restore(launch, snapshot.id)
            return snapshot.id
        return None

    async def _restore(self, launch: Launch, snapshot_id: str) -> None:
        saved = await self._keeper.pin(launch.sandbox.tenant, snapshot_id, forking=True)
        self._restoring[launch.sandbox.id] = saved.snapshot
        if saved.snapshot.scope == SNAPSHOT_SCOPE_FILESYSTEM:
            launch.snapshot_id = snapshot_id

    async def started(self, live: Live, request: CreateSandboxRequest | None) -> None:
        snapshot = self._restoring.get(live.sandbox.id)
        if snapshot is not None and snapshot.scope == SNAPSHOT_SCOPE_WORKSPACE:
            async with aclosing(self._keeper.archives.read(snapshot)) as archive:
                try:
                    await contents.restore_workspace(live, unpack(archive, _ANY_SIZE, _FIELD))
                except InvalidArgument as error:
                    if error.details.get("field") != _FIELD:
                        raise
                    raise damaged(snapshot, "its file is not the archive that was written") from error
        self._release(live.sandbox.id)

    async def stopping(self, live: Live, *, deleting: bool) -> None:
        if not deleting and self._loses_files(live.sandbox) and contents.has_own_workspace(live.sandbox.spec):
            earlier = await self._of(live.sandbox)
            await self._snapshots.take(live, Snapshot(scope=SNAPSHOT_SCOPE_WORKSPACE, automatic=True))
            await self._discard_automatic(earlier)

    async def stopped(self, sandbox: Sandbox, *, force: bool) -> None:
        self._release(sandbox.id)

    async def deleted(self, sandbox: Sandbox) -> None:
        if self._loses_files(sandbox):
            await self._discard_automatic(await self._of(sandbox))

    def _release(self, sandbox_id: str) -> None:
        if snapshot := self._restoring.pop(sandbox_id, None):
            self._keeper.unpin(snapshot.id)

    def _loses_files(self, sandbox: Sandbox) -> bool:
        return sandbox.provider not in self._providers or not self._providers[sandbox.provider].keeps_files

    async def _of(self, sandbox: Sandbox) -> list[Snapshot]:
        """Newest first."""
        condition = "tenant = ? AND sandbox_id = ? AND state = ?"
        return [
            saved.snapshot
            for saved in await self._keeper.select(condition, sandbox.tenant, sandbox.id, READY)
        ]

    async def _discard_automatic(self, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            if snapshot.automatic:
                await self._keeper.discard(snapshot)
