"""Named workspaces: folders that the server keeps for a tenant."""

import asyncio
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sqlite_utils import Database, Migrations

from sandyard.errors import FailedPrecondition, NotFound, ResourceExhausted, SandyardError
from sandyard.v1.file_service_pb2 import ListWorkspacesResponse
from sandyard_server import checks
from sandyard_server.providers.registry import Providers
from sandyard_server.store import Store

migrations = Migrations("named_workspaces")


@migrations(name="v1")
def _create_tables(db: Database) -> None:
    db.execute(
        "CREATE TABLE workspaces (folder TEXT PRIMARY KEY, tenant TEXT NOT NULL, name TEXT,"
        " created_ns INTEGER NOT NULL, UNIQUE (tenant, name))"
    )
    db.execute("CREATE TABLE workspace_uses (folder TEXT, sandbox_id TEXT, PRIMARY KEY (folder, sandbox_id))")
    db.execute("CREATE INDEX workspace_uses_by_sandbox ON workspace_uses (sandbox_id)")


class NamedWorkspaces:
    """A row whose name is NULL is a deleted workspace whose files are still to be removed."""

    def __init__(self, store: Store, folder: Path, limit: int, providers: Providers) -> None:
        self._store = store
        self._folder = folder
        self._limit = limit
        self._providers = providers
        self._removing = asyncio.Lock()

    async def use(self, tenant: str, name: str, sandbox_id: str) -> Path:
        def record(db: Database) -> str:
            folder = _folder_of(db, tenant, name)
            if folder is None:
                (count,) = db.execute("SELECT count(*) FROM workspaces WHERE tenant = ?", [tenant]).fetchone()
                if count >= self._limit:
                    raise ResourceExhausted(
                        f"a tenant has at most {self._limit:,} named workspaces; delete some"
                    )
                folder = secrets.token_hex(12)
                db.execute(
                    "INSERT INTO workspaces VALUES (?, ?, ?, ?)", [folder, tenant, name, time.time_ns()]
                )
            db.execute("INSERT OR IGNORE INTO workspace_uses VALUES (?, ?)", [folder, sandbox_id])
            with suppress(FileExistsError):
                (self._folder / folder).mkdir()
                (self._folder / folder).chmod(0o755)
            return folder

        return self._folder / await self._store.write(record, durable=True)

    async def release(self, sandbox_id: str) -> None:
        await self._store.write(
            lambda db: db.execute("DELETE FROM workspace_uses WHERE sandbox_id = ?", [sandbox_id]).rowcount
        )

    async def list_page(self, tenant: str, page_size: int, page_token: str) -> ListWorkspacesResponse:
        size = checks.page_size(page_size)
        if page_token:
            checks.name("page_token", page_token)

        def read(db: Database) -> ListWorkspacesResponse:
            query = (
                "SELECT folder, name, created_ns FROM workspaces"
                " WHERE tenant = ? AND name > ? ORDER BY name LIMIT ?"
            )
            rows = db.execute(query, [tenant, page_token, size + 1]).fetchall()
            page = ListWorkspacesResponse(next_page_token=rows[size - 1][1] if len(rows) > size else "")
            for folder, name, created_ns in rows[:size]:
                page.workspaces.add(name=name, sandbox_ids=_users(db, folder)).create_time.FromNanoseconds(
                    created_ns
                )
            return page

        return await self._store.read(read)

    async def delete(self, tenant: str, name: str, *, missing_ok: bool) -> None:
        checks.name("name", name)

        def mark(db: Database) -> str | None:
            folder = _folder_of(db, tenant, name)
            if folder is None and not missing_ok:
                raise NotFound(f"there is no workspace named {name}")
            if folder and (users := _users(db, folder)):
                raise FailedPrecondition(
                    f"workspace {name} belongs to {', '.join(users[:5])}; delete those sandboxes first"
                )
            db.execute("UPDATE workspaces SET name = NULL WHERE folder = ?", [folder])
            return folder

        if folder := await self._store.write(mark, durable=True):
            await self._remove(folder)

    async def sweep(self) -> None:
        """Finishes deletes that failed, or that a killed server left."""
        query = "SELECT folder FROM workspaces WHERE name IS NULL"
        for (folder,) in await self._store.read(lambda db: db.execute(query).fetchall()):
            with suppress(FailedPrecondition):
                await self._remove(folder)

    async def _remove(self, folder: str) -> None:
        async with self._removing:
            await self._remove_tree(self._folder / folder)
        await self._store.write(
            lambda db: db.execute("DELETE FROM workspaces WHERE folder = ?", [folder]).rowcount
        )

    async def _remove_tree(self, path: Path) -> None:
        """Unless the server is root, a sandbox's files can belong to ids that only its provider has."""
        await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)
        for name in self._providers:
            remove = getattr(self._providers[name], "remove_tree", None)
            if remove and await asyncio.to_thread(path.exists):
                with suppress(SandyardError):
                    await remove(path)
        if await asyncio.to_thread(path.exists):
            raise FailedPrecondition(
                f"the workspace is gone, but some of its files are not; an operator must remove {path}"
            )


def _folder_of(db: Database, tenant: str, name: str) -> str | None:
    row = db.execute("SELECT folder FROM workspaces WHERE tenant = ? AND name = ?", [tenant, name]).fetchone()
    return row[0] if row else None


def _users(db: Database, folder: str) -> list[str]:
    query = "SELECT sandbox_id FROM workspace_uses WHERE folder = ? ORDER BY sandbox_id LIMIT 100"
    return [row[0] for row in db.execute(query, [folder])]
