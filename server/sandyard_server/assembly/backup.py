"""Installs backups."""

import asyncio

from sandyard_server.assembly.app import App
from sandyard_server.assembly.secrets import KEY_FILE, SecretSettings
from sandyard_server.operations.backup import Backups
from sandyard_server.rpc.backup import BackupHandlers
from sandyard_server.snapshots import Snapshots


async def install(app: App) -> None:
    named = app.settings.section("secrets", SecretSettings).key_file
    key_file = named.expanduser() if named else app.state_dir / KEY_FILE
    backups = Backups(app.state_dir, key_file, app.sandboxes.providers, app.part(Snapshots).keeper)
    await asyncio.to_thread(backups.remove_leftovers)
    app.handlers.append(BackupHandlers(backups))
