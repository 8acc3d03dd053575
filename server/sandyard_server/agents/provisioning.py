"""Makes the place in which an agent runs: its image, its folder and the result of its set-up."""

import asyncio
import contextlib
import hashlib
import secrets
import signal
import weakref
from collections.abc import AsyncIterable, Callable
from typing import Protocol, runtime_checkable

from sandyard.errors import AgentError, ImageError, NotFound, SandyardError, Unsupported
from sandyard.v1 import provider_pb2
from sandyard.v1 import snapshot_service_pb2 as snapshot_pb
from sandyard.v1.agent_pb2 import DOCKERFILE_USE_REQUIRED, AgentVersion, FileSet
from sandyard.v1.network_pb2 import NETWORK_MODE_NONE, NetworkPolicy
from sandyard.v1.process_pb2 import Command
from sandyard.v1.sandbox_pb2 import PULL_POLICY_NEVER, Sandbox, SandboxSpec
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_server.agents.catalog import Catalog
from sandyard_server.agents.file_sets import FileSets
from sandyard_server.agents.run import last_lines
from sandyard_server.caller import Caller
from sandyard_server.providers.connection import Attributes, FileAccess, Reading
from sandyard_server.sandboxes import Live, Sandboxes, starts
from sandyard_server.sandboxes.endings import describe_result
from sandyard_server.snapshots import Snapshots

#: Takes a step's description as text, and a command's output as bytes.
Report = Callable[[str | bytes], None]

FOLDER = "/opt/agent"
#: What a set-up's result depends on. The rest of a deploy's spec does not reach it.
_ROOT_FIELDS = ("image", "snapshot", "user", "profile")


@runtime_checkable
class Builder(Protocol):
    """A provider that can build a Dockerfile."""

    def build_refusal(self, caller: Caller) -> str | None: ...

    async def build(self, context_tar: AsyncIterable[bytes], report: Callable[[str], None]) -> str: ...

    async def delete_build(self, image: str) -> None: ...


def setup_network(version: AgentVersion) -> NetworkPolicy:
    setup = version.spec.setup
    return setup.network if setup.HasField("network") else NetworkPolicy(mode=NETWORK_MODE_NONE)


class Provisioner:
    def __init__(
        self, sandboxes: Sandboxes, snapshots: Snapshots, catalog: Catalog, file_sets: FileSets
    ) -> None:
        self._sandboxes = sandboxes
        self._snapshots = snapshots
        self._catalog = catalog
        self._file_sets = file_sets
        self._locks: weakref.WeakValueDictionary[tuple[str, str, int], asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    async def use_built_image(
        self, caller: Caller, version: AgentVersion, spec: SandboxSpec, report: Report
    ) -> bool:
        """Points `spec` at the image of the version's Dockerfile. False means that none can be built."""
        name, builder = await self._find_builder(spec)
        current = await self._current(caller, version)
        # Anyone in the tenant may deploy what an admin has built.
        refusal = builder.build_refusal(caller) if builder and name not in current.built_images else None
        if builder is None or refusal:
            if version.spec.dockerfile == DOCKERFILE_USE_REQUIRED:
                raise Unsupported(
                    "the agent needs its Dockerfile built, and no provider that may be used can build one; "
                    f"{refusal or 'enable `docker`'}; or name an `image` or a `command` in agent.toml"
                )
            report("no provider can build the Dockerfile, so the command runs in the folder itself")
            return False
        async with self._lock(caller, version):
            if not (image := (await self._current(caller, version)).built_images.get(name)):
                report(f"building the Dockerfile on {name}")
                async with contextlib.aclosing(
                    self._file_sets.objects.read(caller.tenant, version.folder)
                ) as context:
                    image = await builder.build(
                        context, lambda line: report(f"{line}\n".encode(errors="replace"))
                    )
                await self._note(caller, version, lambda stored: stored.built_images.update({name: image}))
        spec.provider, spec.image, spec.pull_policy = name, image, PULL_POLICY_NEVER
        return True

    async def forget_built_image(self, caller: Caller, version: AgentVersion, provider: str) -> None:
        await self._note(caller, version, lambda stored: stored.built_images.pop(provider, None))

    async def use_setup_snapshot(
        self,
        caller: Caller,
        version: AgentVersion,
        spec: SandboxSpec,
        report: Report,
        *,
        request_id: str,
        built: bool,
    ) -> bool:
        """Points `spec` at the result of the version's set-up. False if its provider cannot keep one."""
        planned = await self._sandboxes.creator.design(caller, CreateSandboxRequest(spec=spec))
        if provider_pb2.CAPABILITY_FILESYSTEM_SNAPSHOTS not in planned.enforced.capabilities:
            return False
        root = SandboxSpec(provider=planned.provider, **{name: getattr(spec, name) for name in _ROOT_FIELDS})
        digest = hashlib.sha256(root.SerializeToString(deterministic=True)).hexdigest()
        key = f"{planned.provider}/{digest[:12]}"
        async with self._lock(caller, version):
            snapshot_id = (await self._current(caller, version)).setup_snapshots.get(key, "")
            try:
                snapshot_id = snapshot_id and (await self._snapshots.get(caller, snapshot_id)).id
            except NotFound:
                snapshot_id = ""
            if snapshot_id:
                report(f"set-up is kept in snapshot {snapshot_id}")
            else:
                root.pull_policy, root.docker_engine = spec.pull_policy, version.spec.sandbox.docker_engine
                root.limits.CopyFrom(spec.limits)
                root.attribution.update(spec.attribution)
                snapshot_id = await self._set_up_once(caller, version, root, key, report, request_id, built)
        spec.provider, spec.snapshot = planned.provider, snapshot_id
        return True

    def folder_in(self, sandbox: Sandbox, suffix: str = "") -> str:
        """Somewhere that can be written, and that outlasts a stop."""
        lasting = self._sandboxes.providers[sandbox.provider].keeps_files and not sandbox.spec.read_only_root
        return (FOLDER if lasting else "/workspace/.agent") + suffix

    async def copy_folder(self, live: Live, version: AgentVersion, folder: str) -> None:
        if live.user:
            await live.connection.make_dir(
                FileAccess(), folder.encode(), Attributes(owner=live.user), parents=True
            )
        members = self._file_sets.members(live.sandbox.tenant, "folder", FileSet(object_id=version.folder.id))
        async with contextlib.aclosing(members):
            await live.connection.write_tree(
                FileAccess(live.user), folder.encode(), members, keep_owners=False
            )

    async def run_setup(self, live: Live, version: AgentVersion, folder: str, report: Report) -> None:
        setup = version.spec.setup
        env = {key: value for key, value in version.spec.sandbox.env.items() if key not in live.env}
        for number, script in enumerate(setup.commands, 1):
            report(f"set-up {number} of {len(setup.commands)}: {script.splitlines()[0][:200]}")
            command = Command(shell=script, cwd=folder, env=env, timeout=setup.timeout)
            start, tail = starts.plan(live, f"setup-{secrets.token_hex(8)}", command), b""
            try:
                async with contextlib.aclosing(live.connection.exec(start, Reading())) as events:
                    async for event in events:
                        if data := event.output.data:
                            report(data)
                            tail = (tail + data)[-4096:]
            except asyncio.CancelledError:
                with contextlib.suppress(SandyardError):
                    await live.connection.signal(start.process_id, signal.SIGKILL)
                raise
            if not event.result.HasField("exited") or event.result.exited.code:
                problem = f"set-up command {number} {describe_result(event.result)}{last_lines(tail)}"
                raise AgentError(problem, problem="setup_failed")

    async def release(self, caller: Caller, version: AgentVersion) -> None:
        """Removes what was made from a version that has been deleted."""
        for snapshot_id in version.setup_snapshots.values():
            await self._snapshots.delete(
                caller, snapshot_pb.DeleteSnapshotRequest(snapshot=snapshot_id, allow_missing=True)
            )
        for name, image in version.built_images.items():
            if name in self._sandboxes.providers and isinstance(
                builder := self._sandboxes.providers[name], Builder
            ):
                with contextlib.suppress(ImageError):
                    await builder.delete_build(image)

    async def _set_up_once(
        self,
        caller: Caller,
        version: AgentVersion,
        spec: SandboxSpec,
        key: str,
        report: Report,
        request_id: str,
        built: bool,
    ) -> str:
        setup, labels = version.spec.setup, {"sandyard.agent": f"{version.agent}@{version.version}"}
        spec.network.CopyFrom(setup_network(version))
        spec.secrets.extend(setup.secrets)
        spec.labels.update(labels)
        spec.ttl.seconds = int(
            min(len(setup.commands) * setup.timeout.seconds + 600, self._sandboxes.settings.max_ttl_seconds)
        )

        async def keep(sandbox_id: str) -> str:
            scope = snapshot_pb.SNAPSHOT_SCOPE_FILESYSTEM
            request = snapshot_pb.CreateSnapshotRequest(sandbox=sandbox_id, scope=scope, labels=labels)
            snapshot = await self._snapshots.create(caller, request)
            await self._note(
                caller, version, lambda stored: stored.setup_snapshots.update({key: snapshot.id})
            )
            return snapshot.id

        try:
            sandbox = await self._sandboxes.create(
                caller, CreateSandboxRequest(spec=spec, request_id=request_id)
            )
            async with self._sandboxes.use(caller, sandbox.id) as live:
                if not built:
                    await self.copy_folder(live, version, FOLDER)
                await self.run_setup(live, version, "" if built else FOLDER, report)
            report("keeping the set-up as a snapshot")
            keeping = asyncio.ensure_future(keep(sandbox.id))
            try:
                return await asyncio.shield(keeping)
            finally:
                # A snapshot that is taken must be on the version's record, or nothing would delete it.
                await asyncio.wait([keeping])
        finally:
            with contextlib.suppress(NotFound):
                await self._sandboxes.delete_by_request(caller, request_id, force=True)

    async def _find_builder(self, spec: SandboxSpec) -> tuple[str, Builder | None]:
        providers = self._sandboxes.providers
        for name in [spec.provider] if spec.provider else [*spec.selection.prefer, *providers]:
            if name not in providers:
                continue
            if isinstance(builder := providers[name], Builder) and (await providers.describe(name)).healthy:
                return name, builder
        return "", None

    def _lock(self, caller: Caller, version: AgentVersion) -> asyncio.Lock:
        return self._locks.setdefault((caller.tenant, version.agent, version.version), asyncio.Lock())

    async def _current(self, caller: Caller, version: AgentVersion) -> AgentVersion:
        return (await self._catalog.get(caller.tenant, version.agent, version.version)).version

    async def _note(
        self, caller: Caller, version: AgentVersion, change: Callable[[AgentVersion], object]
    ) -> None:
        await self._catalog.note(caller.tenant, version.agent, version.version, change)
