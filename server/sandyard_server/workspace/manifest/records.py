"""What manifests leave behind that must outlast the server. It holds no content and no ephemeral value."""

import json
from dataclasses import dataclass, field

from sqlite_utils import Database, Migrations

from sandyard_server.store import Store
from sandyard_server.workspace.manifest.transaction import Plan

migrations = Migrations("manifests")


@migrations(name="v1")
def _create_tables(db: Database) -> None:
    db.execute("CREATE TABLE manifest_records (sandbox_id TEXT PRIMARY KEY, record TEXT NOT NULL)")


@dataclass(frozen=True)
class Record:
    env: dict[str, str] = field(default_factory=dict)
    ephemeral_paths: list[str] = field(default_factory=list)
    #: Under which the sandbox remembers its ephemeral variables.
    memory_key: str = ""
    #: A change that has not finished, and is to be undone.
    plan: Plan | None = None


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        #: So that a sandbox with no record costs no query.
        self._known: set[str] = set()

    async def open(self) -> None:
        await self._store.migrate(migrations)
        rows = await self._store.read(
            lambda db: db.execute("SELECT sandbox_id FROM manifest_records").fetchall()
        )
        self._known = {sandbox_id for (sandbox_id,) in rows}

    async def get(self, sandbox_id: str) -> Record:
        def read(db: Database) -> Record:
            row = db.execute(
                "SELECT record FROM manifest_records WHERE sandbox_id = ?", [sandbox_id]
            ).fetchone()
            values = json.loads(row[0]) if row else {}
            plan = values.pop("plan", None)
            return Record(**values, plan=plan and Plan(**plan))

        return await self._store.read(read) if sandbox_id in self._known else Record()

    async def put(self, sandbox_id: str, record: Record) -> None:
        def write(db: Database) -> None:
            if record == Record():
                db.execute("DELETE FROM manifest_records WHERE sandbox_id = ?", [sandbox_id])
            else:
                text = json.dumps(record, default=vars)
                db.execute("INSERT OR REPLACE INTO manifest_records VALUES (?, ?)", [sandbox_id, text])

        if record != Record():
            self._known.add(sandbox_id)
        if sandbox_id in self._known:
            await self._store.write(write)
        if record == Record():
            self._known.discard(sandbox_id)
