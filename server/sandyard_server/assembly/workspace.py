"""Installs file calls, path policies, mounts and manifests."""

import asyncio
import shutil
from pathlib import Path

from sandyard_server.assembly.app import App
from sandyard_server.network import Egress
from sandyard_server.rpc.files import FileHandlers
from sandyard_server.rpc.workspaces import WorkspaceHandlers
from sandyard_server.secrets import Secrets
from sandyard_server.workspace.manifest.application import Applier
from sandyard_server.workspace.manifest.feature import Manifests
from sandyard_server.workspace.manifest.git import Repositories
from sandyard_server.workspace.manifest.records import Records
from sandyard_server.workspace.mounts import named
from sandyard_server.workspace.mounts.buckets import Buckets
from sandyard_server.workspace.mounts.commands import MountCommands
from sandyard_server.workspace.mounts.feature import Mounts
from sandyard_server.workspace.mounts.host_paths import HostPaths
from sandyard_server.workspace.policy import PathPolicies
from sandyard_server.workspace.settings import WorkspaceSettings
from sandyard_server.workspace.staging import StagedArchives


async def install(app: App) -> None:
    settings = app.settings.section("workspace", WorkspaceSettings)
    secrets, egress = app.part(Secrets), app.part(Egress)
    folder = await asyncio.to_thread(_make_folders, app.state_dir)

    await app.store.migrate(named.migrations)
    workspaces = named.NamedWorkspaces(
        app.store, folder / "named", settings.max_named_workspaces, app.sandboxes.providers
    )
    app.tasks.spawn(workspaces.sweep(), "remove deleted workspaces")
    buckets = Buckets(settings, secrets, egress)
    app.cleanup.push_async_callback(buckets.close)
    host_paths, commands = HostPaths(settings.host_roots, app.state_dir), MountCommands(settings, secrets)
    mounts = Mounts(
        settings, folder / "mounts", app.store.server_id, host_paths, workspaces, buckets, commands
    )
    app.sandboxes.features += [PathPolicies(), mounts]

    staged = app.share(StagedArchives(folder / "tmp", settings.max_staged_mib << 20))
    app.tasks.every(60, staged.expire, "drop staged archives")
    records = Records(app.store)
    await records.open()
    repositories = Repositories(folder / "tmp", settings, secrets, egress)
    manifests = app.share(
        Manifests(app.sandboxes, Applier(records, repositories, staged, settings.tree_limits))
    )
    # Last, so that a manifest is laid over the files that a snapshot or a copied folder brings.
    app.sandboxes.features.append(manifests)
    app.handlers += [
        FileHandlers(app.sandboxes, app.tasks, settings.tree_limits),
        WorkspaceHandlers(manifests, staged, workspaces, app.tasks),
    ]


def _make_folders(state_dir: Path) -> Path:
    folder = state_dir.resolve() / "workspace"
    shutil.rmtree(folder / "tmp", ignore_errors=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    for name in ("tmp", "named", "mounts"):
        (folder / name).mkdir(exist_ok=True)
    return folder
