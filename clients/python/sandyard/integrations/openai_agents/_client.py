"""Makes, resumes and deletes sessions."""

import uuid
from typing import Literal

from agents.sandbox import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.dependencies import Dependencies
from agents.sandbox.session.manager import Instrumentation
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from sandyard._async.sandbox import AsyncSandbox
from sandyard.errors import Unsupported
from sandyard.integrations._clients import FRAMEWORK_LABEL, Clients
from sandyard.integrations._settings import SandboxSettings
from sandyard.integrations.openai_agents._session import SandyardSession, SandyardSessionState
from sandyard.v1.workspace_pb2 import Mount

_FRAMEWORK = "openai-agents"


class SandyardOptions(BaseSandboxClientOptions):
    type: Literal["sandyard"] = "sandyard"
    settings: SandboxSettings = SandboxSettings()
    #: The ports that `resolve_exposed_port` may be asked for.
    exposed_ports: tuple[int, ...] = ()


class SandyardClient(BaseSandboxClient[SandyardOptions | None]):
    backend_id = "sandyard"
    supports_default_options = True

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._clients = Clients(address, token)
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SandyardOptions | None = None,
    ) -> SandboxSession:
        options, session_id = options or SandyardOptions(), uuid.uuid4()
        state = SandyardSessionState(
            session_id=session_id,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            exposed_ports=options.exposed_ports,
            settings=options.settings,
        )
        session = SandyardSession(state, await self._create_sandbox(state))
        return self._wrap_session(session, instrumentation=self._instrumentation)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Attaches to the session's sandbox. If that is gone, a new one starts from the snapshot."""
        if not isinstance(state, SandyardSessionState):
            raise TypeError(f"cannot resume a {type(state).__name__} on Sandyard")
        state.assert_path_grants_rebound()
        box = await self._clients.find(state.sandbox_id, _FRAMEWORK)
        if box and box.labels.get("session") != str(state.session_id):
            box = None
        if box and box.labels.get("grants") != _describe_grants(state.manifest):
            raise ValueError(f"sandbox {box.id} has other host paths than the manifest; make a new session")
        session = SandyardSession(state, box or await self._create_sandbox(state))
        session._set_start_state_preserved(box is not None)
        return self._wrap_session(session, instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if not isinstance(inner := session._inner, SandyardSession):
            raise TypeError(f"cannot delete a {type(inner).__name__} on Sandyard")
        await inner.delete()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SandyardSessionState)

    async def close(self) -> None:
        await self._clients.close()

    async def _create_sandbox(self, state: SandyardSessionState) -> AsyncSandbox:
        manifest = state.manifest
        for _, path in manifest.mount_targets():
            raise Unsupported(f"{path}: mount entries need FUSE inside; put the bucket in a profile's mounts")
        labels = {"session": str(state.session_id), "grants": _describe_grants(manifest)}
        options = state.settings.options(
            cwd=manifest.root,
            labels={FRAMEWORK_LABEL: _FRAMEWORK, **labels},
            mounts=[*(state.settings.mounts or ()), *_host_mounts(manifest)],
        )
        box = await self._clients.current.create(**options)
        state.sandbox_id, state.workspace_root_ready = box.id, False
        return box


def _host_mounts(manifest: Manifest) -> list[Mount]:
    return [
        Mount(path=grant.path, host_path=grant.host_path, read_only=grant.read_only)
        for grant in manifest.extra_path_grants
        if grant.host_path
    ]


def _describe_grants(manifest: Manifest) -> str:
    mounts = _host_mounts(manifest)
    return ",".join(sorted(f"{m.host_path}:{m.path}:{'ro' if m.read_only else 'rw'}" for m in mounts))
