"""Puts the server together. Each module here installs one part."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from sandyard_server.access.tokens import Tokens
from sandyard_server.assembly import (
    access,
    agents,
    backup,
    images,
    network,
    operations,
    secrets,
    snapshots,
    workspace,
)
from sandyard_server.assembly.app import App
from sandyard_server.assembly.core import open_core
from sandyard_server.rpc.server import RpcServer
from sandyard_server.settings import Settings

#: A part may use those before it.
_PARTS = (access, images, secrets, network, workspace, snapshots, agents, operations, backup)


@asynccontextmanager
async def running(
    settings: Settings, state_dir: Path, addresses: Sequence[str]
) -> AsyncIterator[tuple[App, list[str]]]:
    """Serves while the block runs. It gives the addresses as they were bound."""
    async with AsyncExitStack() as stack:
        app = await open_core(settings, state_dir, stack)
        for part in _PARTS:
            await part.install(app)
        server = RpcServer(settings, app.part(Tokens), app.observers)
        settings.reject_unread()
        for start in app.on_start:
            await start()
        async with server.serving(app.handlers, addresses) as bound:
            yield app, bound
