"""One connection on one thread. Each part of the server brings its own tables and migrations."""

import asyncio
import secrets
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from sqlite_utils import Database, Migrations

from sandyard.errors import DataLoss, FailedPrecondition, ResourceExhausted

T = TypeVar("T")

_migrations = Migrations("store")


@_migrations(name="v1")
def _create_meta(db: Database) -> None:
    db.execute("CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
    db.execute("INSERT INTO meta VALUES ('server_id', ?)", [secrets.token_hex(6)])
    db.execute("INSERT INTO meta VALUES ('server_key', ?)", [secrets.token_hex(32)])


class Store:
    """Runs functions on the database's thread. They finish even if the caller is cancelled."""

    #: Labels everything that this server makes, so that it never touches another's.
    server_id: str
    #: Guest tokens and request fingerprints are derived from this.
    server_key: bytes

    def __init__(self, path: Path) -> None:
        self.path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._db: Database

    async def open(self) -> None:
        await self._submit(self._connect)
        await self.migrate(_migrations)
        meta = dict(await self.read(lambda db: db.execute("SELECT key, value FROM meta").fetchall()))
        self.server_id = meta["server_id"]
        self.server_key = bytes.fromhex(meta["server_key"])

    async def close(self) -> None:
        await self._submit(self._db.close)
        self._thread.shutdown()

    async def migrate(self, migrations: Migrations) -> None:
        """Brings one part's tables up to date. A migration's name is its format version."""
        await self._submit(lambda: self._apply(migrations))

    async def read(self, query: Callable[[Database], T]) -> T:
        return await self._submit(lambda: query(self._db))

    async def write(self, change: Callable[[Database], T], *, durable: bool = False) -> T:
        """Runs `change` as one transaction, which survives a killed server.

        With `durable` it also survives a power cut, at the price of an fsync.
        """
        return await self._submit(lambda: self._transact(change, durable))

    def _connect(self) -> None:
        self.path.touch(mode=0o600)
        self._db = Database(self.path, execute_plugins=False)
        for pragma in ("journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON", "busy_timeout=5000"):
            self._db.execute(f"PRAGMA {pragma}")
        self._db.execute(f"PRAGMA journal_size_limit={8 << 20}")

    def _apply(self, migrations: Migrations) -> None:
        applied = {migration.name for migration in migrations.applied(self._db)}
        known = {migration.name for migration in migrations.pending(Database(memory=True))}
        if applied - known:
            raise FailedPrecondition(
                f"{self.path} holds {migrations.name} in format {max(applied - known)}, "
                "which a newer Sandyard wrote; upgrade this one"
            )
        migrations.apply(self._db)

    def _transact(self, change: Callable[[Database], T], durable: bool) -> T:
        if durable:
            self._db.execute("PRAGMA synchronous=FULL")
        try:
            with self._db.atomic():
                return change(self._db)
        finally:
            if durable:
                self._db.execute("PRAGMA synchronous=NORMAL")

    async def _submit(self, work: Callable[[], T]) -> T:
        # A shielded `run_in_executor` chains three futures, which costs more than most statements do.
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()

        def settle(how: Callable[[Any], None], value: object) -> None:
            if not outcome.cancelled():
                how(value)

        def run() -> None:
            try:
                loop.call_soon_threadsafe(settle, outcome.set_result, work())
            except Exception as error:
                loop.call_soon_threadsafe(settle, outcome.set_exception, error)

        self._thread.submit(run)
        try:
            return await outcome
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise ResourceExhausted(f"the server cannot write its database: {error}") from error
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise DataLoss(f"the server's database is damaged: {error}; restore a backup") from error
            raise
