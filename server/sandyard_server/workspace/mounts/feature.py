"""Workspace modes and mounts in a sandbox's life."""

import asyncio
import posixpath
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from pathlib import Path

from sandyard.errors import InvalidArgument
from sandyard.v1 import provider_pb2
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxSpec
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard.v1.workspace_pb2 import Mount
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.providers.connection import FileAccess, TreeEntry
from sandyard_server.providers.provider import WORKSPACE, Bind, Launch
from sandyard_server.sandboxes.features import Feature, Live
from sandyard_server.secrets import RUNTIME_FOLDER
from sandyard_server.workspace import names
from sandyard_server.workspace.host_tree import read_host_tree
from sandyard_server.workspace.mounts import options, stores
from sandyard_server.workspace.mounts.buckets import Buckets
from sandyard_server.workspace.mounts.commands import MountCommands
from sandyard_server.workspace.mounts.host_paths import HostPaths
from sandyard_server.workspace.mounts.named import NamedWorkspaces
from sandyard_server.workspace.mounts.place import Place
from sandyard_server.workspace.settings import WorkspaceSettings

_RESERVED = ("/proc", "/sys", "/dev", RUNTIME_FOLDER)
_COPY = "spec.workspace.copy_of"


class Mounts(Feature):
    """The operator's rules are checked at create, and again at each start."""

    def __init__(
        self,
        settings: WorkspaceSettings,
        folder: Path,
        server_id: str,
        host_paths: HostPaths,
        named: NamedWorkspaces,
        buckets: Buckets,
        commands: MountCommands,
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._server_id = server_id
        self._host_paths = host_paths
        self._named = named
        self._buckets = buckets
        self._commands = commands

    async def admit(self, caller: Caller, request: CreateSandboxRequest) -> None:
        spec = request.spec
        if spec.HasField("workspace"):
            await self._admit_workspace(caller.tenant, spec)
        checks.count("spec.mounts", spec.mounts, 32)
        taken = {mount.path for _, mount in _workspace_mount(spec)}
        for index, mount in enumerate(spec.mounts):
            field = f"spec.mounts[{index}]"
            mount.path = _target(f"{field}.path", mount.path)
            if mount.path in taken or (mount.path == WORKSPACE and spec.workspace.copy_of):
                raise InvalidArgument.at(f"{field}.path", f"{mount.path} already has a source")
            taken.add(mount.path)
            await self._admit_source(field, caller.tenant, mount)

    def needs(self, request: CreateSandboxRequest) -> Iterator[provider_pb2.Capability.ValueType]:
        if request.spec.workspace.copy_of:
            yield provider_pb2.CAPABILITY_POSIX_FILES
        for _, mount in _mounts(request.spec):
            yield (
                provider_pb2.CAPABILITY_VOLUMES
                if mount.HasField("volume")
                else provider_pb2.CAPABILITY_HOST_MOUNTS
            )

    async def prepare(self, launch: Launch) -> None:
        """After a failure, `stopped` undoes the earlier mounts."""
        sandbox, tenant = launch.sandbox, launch.sandbox.tenant
        host_binds = []
        for field, mount in sorted(_mounts(sandbox.spec), key=lambda item: item[1].path.count("/")):
            if mount.HasField("volume"):
                launch.volumes.append(
                    options.volume(f"{field}.volume", mount, tenant, self._server_id, self._settings)
                )
                continue
            if mount.HasField("host_path"):
                host_binds.append(
                    bind := Bind(await self._host_path(field, tenant, mount), mount.path, mount.read_only)
                )
            elif mount.HasField("workspace"):
                folder = await self._named.use(tenant, mount.workspace, sandbox.id)
                bind = Bind(folder, mount.path, mount.read_only, managed=True)
            else:
                launch.report(f"mounting {mount.path}")
                place = self._place(sandbox, mount)
                if mount.HasField("bucket"):
                    await self._buckets.attach(f"{field}.bucket", tenant, mount, place)
                else:
                    await self._commands.attach(f"{field}.command", tenant, mount, place)
                bind = Bind(place.mountpoint, mount.path, mount.read_only)
            launch.binds.append(bind)
        if host_binds:
            await self._host_paths.before_bind(sandbox.id, host_binds)

    async def started(self, live: Live, request: CreateSandboxRequest | None) -> None:
        spec = live.sandbox.spec
        await self._host_paths.after_bind(live.sandbox.id)
        live.unsaved_paths |= {mount.path for mount in spec.mounts}
        if request is not None and spec.workspace.copy_of and not spec.snapshot:
            async with aclosing(self._copy(live.sandbox)) as members:
                await live.connection.write_tree(
                    FileAccess(live.user), WORKSPACE.encode(), members, keep_owners=False
                )

    async def adopted(self, live: Live) -> None:
        sandbox = live.sandbox
        live.unsaved_paths |= {mount.path for mount in sandbox.spec.mounts}
        mounts = [mount for _, mount in _mounts(sandbox.spec)]
        self._host_paths.hold(
            sandbox.id, (Path(m.host_path) for m in mounts if m.host_path and not m.read_only)
        )
        for mount in mounts:
            if mount.HasField("bucket"):
                await self._buckets.adopt(self._place(sandbox, mount))

    async def stopped(self, sandbox: Sandbox, *, force: bool) -> None:
        self._host_paths.release(sandbox.id)
        releases = [
            self._buckets.release(
                f"{field}.bucket", sandbox.tenant, mount, self._place(sandbox, mount), force=force
            )
            if mount.HasField("bucket")
            else self._commands.release(mount, self._place(sandbox, mount), force=force)
            for field, mount in _mounts(sandbox.spec)
            if mount.HasField("bucket") or mount.HasField("command")
        ]
        for outcome in await asyncio.gather(*releases, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def deleted(self, sandbox: Sandbox) -> None:
        mounts = [mount for _, mount in _mounts(sandbox.spec)]
        if any(mount.HasField("workspace") for mount in mounts):
            await self._named.release(sandbox.id)
        for mount in mounts:
            if mount.HasField("bucket"):
                await self._buckets.discard(self._place(sandbox, mount))

    async def _admit_workspace(self, tenant: str, spec: SandboxSpec) -> None:
        workspace = spec.workspace
        source = workspace.WhichOneof("source")
        if source in (None, "copy_of") and workspace.read_only:
            raise InvalidArgument.at("spec.workspace.read_only", "goes only with `host_path` or `name`")
        if source == "name":
            checks.name("spec.workspace.name", workspace.name)
        elif source == "host_path":
            workspace.read_only = workspace.read_only or not workspace.HasField("read_only")
            workspace.host_path = str(
                await self._host_path("spec.workspace", tenant, next(_workspace_mount(spec))[1])
            )
        elif source == "copy_of" and not spec.snapshot:
            workspace.copy_of = str(
                await self._host_paths.resolve(_COPY, tenant, workspace.copy_of, writable=False, folder=True)
            )

    async def _admit_source(self, field: str, tenant: str, mount: Mount) -> None:
        source = mount.WhichOneof("source")
        if not mount.HasField("read_only"):
            mount.read_only = source not in ("workspace", "volume")
        match source:
            case "host_path":
                mount.host_path = str(await self._host_path(field, tenant, mount))
            case "workspace":
                checks.name(f"{field}.workspace", mount.workspace)
            case "volume":
                options.volume(f"{field}.volume", mount, tenant, self._server_id, self._settings)
            case "bucket":
                stores.check(f"{field}.bucket", mount.bucket)
            case "command":
                self._commands.check(f"{field}.command", tenant, mount)
            case _:
                raise InvalidArgument.at(
                    field, "needs one of host_path, workspace, volume, bucket and command"
                )

    async def _host_path(self, field: str, tenant: str, mount: Mount) -> Path:
        return await self._host_paths.resolve(
            f"{field}.host_path",
            tenant,
            mount.host_path,
            writable=not mount.read_only,
            folder=mount.path == WORKSPACE,
        )

    async def _copy(self, sandbox: Sandbox) -> AsyncGenerator[TreeEntry | bytes, None]:
        limits, size, count = self._settings.tree_limits, 0, 0
        async with aclosing(read_host_tree(Path(sandbox.spec.workspace.copy_of))) as members:
            async for member in members:
                if isinstance(member, TreeEntry):
                    size, count = size + member.info.size, count + 1
                    if size > limits.max_bytes or count > limits.max_entries:
                        raise InvalidArgument.at(
                            _COPY, f"holds over {limits.max_bytes:,} bytes or {limits.max_entries:,} files"
                        )
                    if member.path == b".":
                        continue
                yield member

    def _place(self, sandbox: Sandbox, mount: Mount) -> Place:
        index = [other.path for other in sandbox.spec.mounts].index(mount.path)
        return Place(self._folder / sandbox.id / str(index))


def _target(field: str, text: str) -> str:
    options.check_value(field, text, checks.MAX_PATH - len(WORKSPACE) - 1)
    if not text:
        raise InvalidArgument.at(field, "is required")
    path = names.absolute(field, posixpath.join(WORKSPACE, text))
    if any(names.within(path, reserved) or names.within(reserved, path) for reserved in _RESERVED):
        raise InvalidArgument.at(field, f"must not overlap {', '.join(_RESERVED)}")
    return path


def _workspace_mount(spec: SandboxSpec) -> Iterator[tuple[str, Mount]]:
    workspace = spec.workspace
    if workspace.HasField("host_path"):
        yield (
            "spec.workspace",
            Mount(path=WORKSPACE, host_path=workspace.host_path, read_only=workspace.read_only),
        )
    elif workspace.HasField("name"):
        yield "spec.workspace", Mount(path=WORKSPACE, workspace=workspace.name, read_only=workspace.read_only)


def _mounts(spec: SandboxSpec) -> Iterator[tuple[str, Mount]]:
    """Each with its field. A live or named workspace is a mount like any other."""
    yield from _workspace_mount(spec)
    for index, mount in enumerate(spec.mounts):
        yield f"spec.mounts[{index}]", mount
