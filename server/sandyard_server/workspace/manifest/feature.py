"""Manifests in a sandbox's life."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakValueDictionary

from sandyard.errors import GuestError, InvalidArgument, SandyardError
from sandyard.v1.provider_pb2 import CAPABILITY_MULTIPLE_USERS, CAPABILITY_POSIX_FILES, Capability
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxSpec
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard.v1.workspace_pb2 import Manifest
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.sandboxes.features import Feature, Live
from sandyard_server.sandboxes.starts import require
from sandyard_server.workspace.manifest import validation
from sandyard_server.workspace.manifest.application import Applier
from sandyard_server.workspace.manifest.records import Record

#: For the sandbox's own user, whose id must be chosen before the image's accounts can be read.
_OWN_ID = 20_000


class Manifests(Feature):
    def __init__(self, sandboxes: Sandboxes, applier: Applier) -> None:
        self._sandboxes = sandboxes
        self._applier = applier
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def apply(self, caller: Caller, reference: str, manifest: Manifest) -> dict[str, str]:
        """Returns the commit of each git entry, by path."""
        await asyncio.to_thread(validation.check, manifest)
        async with self._sandboxes.use(caller, reference) as live:
            _check_fit(live.sandbox.spec, manifest)
            for capability in _needs(manifest):
                require(live.sandbox, capability)
            async with self._lock(live.sandbox.id):
                return await self._applier.apply(live, manifest)

    async def admit(self, caller: Caller, request: CreateSandboxRequest) -> None:
        if not request.HasField("manifest"):
            return
        spec, manifest = request.spec, request.manifest
        await asyncio.to_thread(validation.check, manifest)
        _check_fit(spec, manifest)
        _number_own_user(spec, manifest)
        # In the spec they show in the record, and reach forks.
        spec.env.update(manifest.env)
        manifest.ClearField("env")
        checks.environment("manifest.env (with spec.env)", spec.env)

    def needs(self, request: CreateSandboxRequest) -> Iterator[Capability.ValueType]:
        return _needs(request.manifest)

    async def started(self, live: Live, request: CreateSandboxRequest | None) -> None:
        if request is None:
            await self.adopted(live)
        elif request.manifest.ListFields():
            await self._applier.apply(live, request.manifest)

    async def adopted(self, live: Live) -> None:
        async with self._lock(live.sandbox.id):
            try:
                await self._applier.settle(live)
            except GuestError:
                raise
            except SandyardError as error:
                message = f"an interrupted manifest could not be undone: {error}"
                self._sandboxes.logs.note(live.sandbox.id, "manifest_failed", message)
                record = await self._applier.records.get(live.sandbox.id)
                left = [record.plan.stage] if record.plan else []
                record = replace(record, plan=None, ephemeral_paths=record.ephemeral_paths + left)
                await self._applier.records.put(live.sandbox.id, record)
            await self._applier.restore(live)

    async def deleted(self, sandbox: Sandbox) -> None:
        await self._applier.records.put(sandbox.id, Record())

    def _lock(self, sandbox_id: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox_id, asyncio.Lock())


def _needs(manifest: Manifest) -> Iterator[Capability.ValueType]:
    if manifest.entries or manifest.users or manifest.groups:
        yield CAPABILITY_POSIX_FILES
    owners = {part for entry in manifest.entries for part in entry.owner.split(":")}
    if manifest.users or owners - {"", "0", "root"}:
        yield CAPABILITY_MULTIPLE_USERS


def _check_fit(spec: SandboxSpec, manifest: Manifest) -> None:
    if spec.read_only_root and (manifest.users or manifest.groups):
        raise InvalidArgument.at(
            "manifest.users", "accounts cannot be added with `read_only_root`, which covers /etc"
        )
    if spec.workspace.read_only and manifest.entries:
        raise InvalidArgument.at("manifest.entries", "cannot be written, since the workspace is read-only")


def _number_own_user(spec: SandboxSpec, manifest: Manifest) -> None:
    """The provider needs the sandbox's user before the manifest can add its account."""
    user_name, colon, group_name = spec.user.partition(":")
    for user in manifest.users:
        if user.name == user_name != "root":
            user.uid = user.uid if user.HasField("uid") else _OWN_ID
            user_name = str(user.uid)
    for group in manifest.groups:
        if group.name == group_name != "root":
            group.gid = group.gid if group.HasField("gid") else _OWN_ID + 1
            group_name = str(group.gid)
    if colon and group_name == spec.user.partition(":")[0] != user_name:
        group_name = user_name
    spec.user = user_name + colon + group_name
