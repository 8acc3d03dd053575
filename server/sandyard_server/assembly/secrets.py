"""Installs secrets."""

import asyncio
from pathlib import Path

from sandyard_server.assembly.app import App
from sandyard_server.rpc.secrets import SecretHandlers
from sandyard_server.secrets import SecretDelivery, Secrets, Vault, catalog
from sandyard_server.settings import Section

KEY_FILE = "secrets.key"


class SecretSettings(Section):
    #: Without it, a key is made in the state folder.
    key_file: Path | None = None


async def install(app: App) -> None:
    named = app.settings.section("secrets", SecretSettings).key_file
    path = named.expanduser() if named else app.state_dir / KEY_FILE
    vault = await asyncio.to_thread(Vault.from_file, path, create=named is None)
    await app.store.migrate(catalog.migrations)
    secrets = app.share(Secrets(app.store, vault, app.tasks))
    app.sandboxes.features.append(app.share(SecretDelivery(secrets, app.store, app.sandboxes.logs.note)))
    app.handlers.append(SecretHandlers(secrets))
