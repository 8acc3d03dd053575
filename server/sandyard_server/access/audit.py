"""The audit log: who changed what. Entries are written in batches, a moment after their calls end."""

import asyncio
from collections.abc import Iterator
from functools import cache

import structlog
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from pydantic import Field
from sqlite_utils import Database, Migrations

from sandyard.v1.admin_service_pb2 import AuditEntry, ListAuditEntriesRequest
from sandyard_server import checks
from sandyard_server.caller import Role
from sandyard_server.calls import Call
from sandyard_server.settings import Section
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

log = structlog.get_logger()

_BATCH_SECONDS = 0.1
_MAX_PENDING = 50_000
_MAX_TARGET = 256
#: Fields that say what a call is about. Nothing else of a request is recorded.
_TARGET_FIELDS = {
    *("id", "name", "tenant", "profile", "reference", "path", "source", "target"),
    *("sandbox", "sandbox_id", "process_id", "snapshot", "agent", "instance"),
}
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
        for message in (call.request, call.reply):
            if message is not None:
                entry.targets.update(dict(_targets(message)))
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


def _targets(message: Message) -> Iterator[tuple[str, str]]:
    """Looks one level down too, where headers of streams and replies' resources sit."""
    names, parts = _layout(message.DESCRIPTOR)
    for name in names:
        if value := getattr(message, name):
            yield name, value[:_MAX_TARGET]
    for part, inner_names in parts:
        if message.HasField(part):
            inner = getattr(message, part)
            for name in inner_names:
                if value := getattr(inner, name):
                    yield part if name == "id" else f"{part}.{name}", value[:_MAX_TARGET]


@cache
def _layout(kind: Descriptor) -> tuple[list[str], list[tuple[str, list[str]]]]:
    def names(of: Descriptor) -> list[str]:
        text = (f for f in of.fields if f.type == FieldDescriptor.TYPE_STRING and not f.is_repeated)
        return [field.name for field in text if field.name in _TARGET_FIELDS]

    nested = [(f.name, names(f.message_type)) for f in kind.fields if f.message_type and not f.is_repeated]
    return names(kind), [part for part in nested if part[1]]
