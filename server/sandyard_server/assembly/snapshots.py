"""Installs snapshots and forks."""

from sandyard_server.assembly.app import App
from sandyard_server.rpc.snapshots import SnapshotHandlers
from sandyard_server.snapshots import Forks, SnapshotFeature, Snapshots, SnapshotSettings, migrations


async def install(app: App) -> None:
    settings = app.settings.section("snapshots", SnapshotSettings)
    await app.store.migrate(migrations)
    snapshots = app.share(
        Snapshots(app.store, app.tasks, app.sandboxes, app.state_dir / "snapshots", settings)
    )
    forks = Forks(app.store, app.tasks, app.sandboxes, snapshots)
    await snapshots.keeper.open()
    app.sandboxes.features.insert(0, SnapshotFeature(snapshots, app.sandboxes.providers))
    app.handlers.append(SnapshotHandlers(snapshots, forks))
    app.on_start.append(forks.open)
