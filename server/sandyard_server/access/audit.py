"""The audit log: who changed what. Entries are written in batches, a moment after their calls end."""

import asyncio

import structlog
from pydantic import Field
from sqlite_utils import Database, Migrations

from sandyard.v1.admin_service_pb2 import AuditEntry, ListAuditEntriesRequest
from sandyard_server import checks
from sandyard_server.caller import Role
from sandyard_server.calls import Call, targets
from sandyard_server.settings import Section
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

log = structlog.get_logger()

_BATCH_SECONDS = 0.1
_MAX_PENDING = 50_000
#: Parts of a call's subject, such as keystrokes, and reads of the operator's.
_UNRECORDED = (
    "/WriteStdin",
    "/ResizeTerminal",
    "/ListTokens",
    "/ListAuditEntries",
    "/ListPools",
    "/PreviewReap",
)

migrations = Migrations("audit")


@migrations(name="v1")
def _create(db: Database) -> None:
    db.execute(
        """CREATE TABLE audit (
        position INTEGER PRIMARY KEY AUTOINCREMENT, tenant TEXT NOT NULL, entry BLOB NOT NULL)"""
    )
    db.execute("CREATE INDEX audit_by_tenant ON audit (tenant, position)")


class AuditSettings(Section):
    max_entries: int = Field(1_000_000, ge=1)


class Audit:
    def __init__(self, store: Store, tasks: Tasks, settings: AuditSettings) -> None:
        self._store = store
        self._tasks = tasks
        self._max_entries = settings.max_entries
        self._pending: list[tuple[str, bytes]] = []

    def observe(self, call: Call) -> None:
        if call.caller is None or call.role == Role.READ_ONLY or call.method.endswith(_UNRECORDED):
            return
        if len(self._pending) >= _MAX_PENDING:
            log.error("an audit entry was dropped, because the database is far behind", method=call.method)
            return
        entry = AuditEntry(
            tenant=call.caller.tenant,
            identity=call.caller.identity,
            method=call.method,
            code=call.code,
            peer=call.peer,
        )
        entry.time.FromNanoseconds(call.start_ns)
        entry.targets.update(targets(call))
        if not self._pending:
            self._tasks.spawn(self._flush_soon(), "audit")
        self._pending.append((entry.tenant, entry.SerializeToString()))

    async def flush(self) -> None:
        batch, self._pending = self._pending, []

        def write(db: Database) -> None:
            db.conn.executemany("INSERT INTO audit VALUES (NULL, ?, ?)", batch)
            db.conn.execute(
                "DELETE FROM audit WHERE position <= last_insert_rowid() - ?", (self._max_entries,)
            )

        if batch:
            await self._store.write(write)

    async def page(self, request: ListAuditEntriesRequest) -> tuple[list[AuditEntry], str]:
        checks.text("tenant", request.tenant, 64)
        size, start = checks.page_size(request.page_size), checks.page_position(request.page_token)
        await self.flush()
        of_tenant = "tenant = ?2" if request.tenant else "?2 = ''"
        query = (
            f"SELECT position, entry FROM audit WHERE position <= ?1 AND {of_tenant} ORDER BY 1 DESC LIMIT ?3"
        )
        values = [1 << 62 if start is None else start, request.tenant, size + 1]
        rows = await self._store.read(lambda db: db.execute(query, values).fetchall())
        return [AuditEntry.FromString(entry) for _, entry in rows[:size]], str(rows[size][0]) if rows[
            size:
        ] else ""

    async def _flush_soon(self) -> None:
        await asyncio.sleep(_BATCH_SECONDS)
        try:
            await self.flush()
        except Exception as error:
            log.error("audit entries were lost", error=str(error))
