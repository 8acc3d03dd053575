"""The rows of snapshots. A row is written before any file, so that a crash leaves nothing unaccounted for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlite_utils import Database, Migrations

from sandyard.v1.sandbox_pb2 import SandboxSpec
from sandyard.v1.snapshot_service_pb2 import Snapshot

migrations = Migrations("snapshots")

#: A snapshot is MAKING, then READY, or FORKING if only a fork uses it. Callers see only READY ones.
MAKING, READY, FORKING, DELETING = "making", "ready", "forking", "deleting"
_PAGE_BYTES = 3 << 20
_COLUMNS = "record, defaults, state, fingerprint"


@migrations(name="v1")
def _create(db: Database) -> None:
    db.execute(
        """CREATE TABLE snapshots (
            position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL,
            sandbox_id TEXT NOT NULL, state TEXT NOT NULL, request_id TEXT, fingerprint BLOB NOT NULL,
            size INTEGER NOT NULL DEFAULT 0, labels TEXT NOT NULL, record BLOB NOT NULL,
            defaults BLOB NOT NULL
        )"""
    )
    db.execute("CREATE UNIQUE INDEX snapshots_by_request ON snapshots (tenant, request_id)")
    db.execute("CREATE INDEX snapshots_by_sandbox ON snapshots (tenant, sandbox_id)")
    db.execute(
        """CREATE TABLE forks (
            id TEXT PRIMARY KEY, tenant TEXT NOT NULL, request_id TEXT, fingerprint BLOB NOT NULL,
            count INTEGER NOT NULL, time REAL NOT NULL, outcome BLOB
        )"""
    )
    db.execute("CREATE INDEX forks_by_request ON forks (tenant, request_id)")


@dataclass(frozen=True)
class Saved:
    snapshot: Snapshot
    #: What a sandbox that is made from it inherits.
    defaults: SandboxSpec
    state: str = MAKING
    fingerprint: bytes = b""


def _saved(row: Any) -> Saved:
    return Saved(Snapshot.FromString(row[0]), SandboxSpec.FromString(row[1]), row[2], row[3])


def select(db: Database, condition: str, *values: str) -> list[Saved]:
    """Newest first. `condition` is this package's own SQL."""
    query = f"SELECT {_COLUMNS} FROM snapshots WHERE {condition} ORDER BY position DESC"
    return [_saved(row) for row in db.execute(query, values).fetchall()]


def usage(db: Database, tenant: str) -> tuple[int, int]:
    """The count and the bytes."""
    query = "SELECT count(*), coalesce(sum(size), 0) FROM snapshots WHERE tenant = ? AND state != ?"
    count, size = db.execute(query, [tenant, DELETING]).fetchone()
    return count, size


def insert(db: Database, saved: Saved, request_id: str) -> None:
    snapshot = saved.snapshot
    db.execute(
        "INSERT INTO snapshots (id, tenant, sandbox_id, state, request_id, fingerprint, labels, record,"
        " defaults) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            *(
                snapshot.id,
                snapshot.tenant,
                snapshot.sandbox_id,
                MAKING,
                request_id or None,
                saved.fingerprint,
            ),
            *(
                json.dumps(dict(snapshot.labels)),
                snapshot.SerializeToString(),
                saved.defaults.SerializeToString(),
            ),
        ],
    )


def finish(db: Database, snapshot: Snapshot, state: str) -> None:
    values = [state, snapshot.size_bytes, snapshot.SerializeToString(), snapshot.id]
    db.execute("UPDATE snapshots SET state = ?, size = ?, record = ? WHERE id = ?", values)


def condemn(db: Database, *snapshot_ids: str) -> None:
    for snapshot_id in snapshot_ids:
        db.execute("UPDATE snapshots SET state = ?, request_id = NULL WHERE id = ?", [DELETING, snapshot_id])


def remove(db: Database, snapshot_id: str) -> None:
    db.execute("DELETE FROM snapshots WHERE id = ?", [snapshot_id])


def page(
    db: Database, tenant: str, sandbox_id: str, labels: Mapping[str, str], before: int | None, size: int
) -> tuple[list[Snapshot], str]:
    query = "SELECT position, record FROM snapshots WHERE tenant = ? AND state = ?"
    values: list[object] = [tenant, READY]
    for condition, value in (("sandbox_id = ?", sandbox_id or None), ("position < ?", before)):
        if value is not None:
            query += f" AND {condition}"
            values.append(value)
    for label in labels.items():
        query += " AND EXISTS (SELECT 1 FROM json_each(labels) WHERE key = ? AND value = ?)"
        values += label
    found: list[Snapshot] = []
    total = last = 0
    rows = db.execute(f"{query} ORDER BY position DESC LIMIT ?", [*values, size + 1])
    try:
        for position, record in rows:
            total += len(record)
            if found and (len(found) == size or total > _PAGE_BYTES):
                return found, str(last)
            found.append(Snapshot.FromString(record))
            last = position
    finally:
        rows.close()
    return found, ""
