"""Streams a copy of the state folder while the server works: a tar archive, sealed like an export."""

import asyncio
import hashlib
import secrets
import sqlite3
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from sandyard.errors import FailedPrecondition, NotFound, ResourceExhausted
from sandyard.v1.snapshot_service_pb2 import SNAPSHOT_SCOPE_WORKSPACE, Snapshot
from sandyard_server.operations.backup_tar import Selection
from sandyard_server.operations.backup_worker import working
from sandyard_server.providers.local import LocalProvider
from sandyard_server.providers.registry import Providers
from sandyard_server.snapshots.archives import seal
from sandyard_server.snapshots.keeper import Keeper
from sandyard_server.snapshots.tables import DELETING, READY
from sandyard_server.state_dir import DATABASE

KEY_FILE = "secrets.key"
_COPIES = "backup-*.db"
_NAMED_WORKSPACES = "workspace/named"
_AGENT_OBJECTS = "agents/objects-v1"
_AT_ONCE = 2


class Backups:
    def __init__(self, state_dir: Path, key_file: Path, providers: Providers, snapshots: Keeper) -> None:
        self._state = state_dir.resolve()
        self._key_file = key_file.resolve()
        self._providers = providers
        self._snapshots = snapshots
        self._running = 0

    def remove_leftovers(self) -> None:
        for copy in self._state.glob(f"{_COPIES}*"):
            copy.unlink()

    async def stream(self, *, include_key: bool) -> AsyncGenerator[bytes, None]:
        if self._running >= _AT_ONCE:
            raise ResourceExhausted(f"{_AT_ONCE} backups are running already")
        self._running += 1
        try:
            async with AsyncExitStack() as held:
                output = await self._begin(held, include_key)
                digest = hashlib.sha256()
                while piece := await output.read(1 << 20):
                    await asyncio.to_thread(digest.update, piece)
                    yield piece
        except FailedPrecondition as error:
            raise FailedPrecondition(f"the backup failed: {error}") from error
        finally:
            self._running -= 1
        yield seal(f"sha256:{digest.hexdigest()}", "backup")

    async def _begin(self, held: AsyncExitStack, include_key: bool) -> asyncio.StreamReader:
        """Files are held before the database is copied, so that each row of the copy has its own."""
        snapshots = await self._pin_snapshots(held)
        archives = self._snapshots.archives
        paths = [
            f"snapshots/{archives.path(each.id).name}"
            for each in snapshots
            if each.scope == SNAPSHOT_SCOPE_WORKSPACE
        ]
        identities = []
        for name in self._providers:
            provider = self._providers[name]
            if isinstance(provider, LocalProvider):
                own = [
                    each.id
                    for each in snapshots
                    if each.provider == name and each.scope != SNAPSHOT_SCOPE_WORKSPACE
                ]
                # A provider that is unusable refuses, which is better than a backup without its snapshots.
                kept = await held.enter_async_context(provider.kept(own)) if own or provider.identity else []
                paths += [f"providers/{name}/{path}" for path in kept]
                if provider.identity and (kept or (await self._providers.describe(name)).healthy):
                    identities.append(provider.identity)

        copy = self._state / _COPIES.replace("*", secrets.token_hex(6))
        held.callback(copy.unlink, missing_ok=True)
        ids = {each.id for each in snapshots}
        copying = asyncio.ensure_future(asyncio.to_thread(self._copy_database, copy, ids))
        # A thread cannot be cancelled, and would make the copy again after its removal.
        held.push_async_callback(lambda: asyncio.gather(copying, return_exceptions=True))
        workspaces = await asyncio.shield(copying)
        if (self._state / _AGENT_OBJECTS).exists():
            paths.append(_AGENT_OBJECTS)
        selection = _nest([*paths, *(f"{_NAMED_WORKSPACES}/{folder}" for folder in workspaces)])
        selection[DATABASE] = copy.name
        if include_key:
            selection[KEY_FILE] = str(self._key_file)
        order = {"folder": str(self._state), "selection": selection}
        return await held.enter_async_context(working(order, identities))

    async def _pin_snapshots(self, held: AsyncExitStack) -> list[Snapshot]:
        pinned = []
        for saved in await self._snapshots.select("state = ?", READY):
            with suppress(NotFound):
                await self._snapshots.pin(saved.snapshot.tenant, saved.snapshot.id)
                held.callback(self._snapshots.unpin, saved.snapshot.id)
                pinned.append(saved.snapshot)
        return pinned

    def _copy_database(self, copy: Path, snapshot_ids: set[str]) -> list[str]:
        """Returns the folders of the named workspaces that the copy lists."""
        try:
            copy.touch(0o600)
            with (
                closing(sqlite3.connect(self._state / DATABASE)) as source,
                closing(sqlite3.connect(copy)) as target,
            ):
                source.backup(target)
                target.execute("PRAGMA journal_mode=DELETE")
                with target:
                    later = {row[0] for row in target.execute("SELECT id FROM snapshots")} - snapshot_ids
                    target.executemany(
                        "UPDATE snapshots SET state = ? WHERE id = ?", [(DELETING, each) for each in later]
                    )
                return [row[0] for row in target.execute("SELECT folder FROM workspaces WHERE name NOT NULL")]
        except (sqlite3.Error, OSError) as error:
            raise ResourceExhausted(f"the backup failed: the database cannot be copied: {error}") from error


def _nest(paths: list[str]) -> Selection:
    top: Selection = {}
    for path in paths:
        *parents, name = path.split("/")
        folder = top
        for parent in parents:
            folder = folder.setdefault(parent, {})
        folder[name] = None
    return top
