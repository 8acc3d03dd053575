"""Queries on sandboxes' records. All run on the store's thread."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sqlite_utils import Database

from sandyard.v1.sandbox_pb2 import SANDBOX_STATE_DELETED, Sandbox, SandboxState
from sandyard_server.checks import MIB

_NOT_DELETED = [state for state in SandboxState.values() if state not in (0, SANDBOX_STATE_DELETED)]
_COLUMNS = "record, request_id, fingerprint, active_at, tenant = ''"
_HAS_LABEL = "EXISTS (SELECT 1 FROM sandbox_labels WHERE sandbox = position AND key = ? AND value = ?)"
_PAGE_BYTES = 3 * MIB


@dataclass(slots=True)
class Row:
    sandbox: Sandbox
    request_id: str = ""
    #: A keyed hash of the request that made it.
    fingerprint: bytes = b""
    active_at: float = 0
    #: It waits in a pool, and no caller sees it.
    warm: bool = False


def _row(values: Sequence[Any]) -> Row:
    record, request_id, fingerprint, active_at, warm = values
    return Row(Sandbox.FromString(record), request_id or "", fingerprint, active_at, bool(warm))


def save(db: Database, row: Row, *, labels_changed: bool) -> None:
    sandbox = row.sandbox
    ((position,),) = db.conn.execute(
        """INSERT INTO sandboxes (id, tenant, state, request_id, fingerprint, active_at, deleted_at, record)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT (id) DO UPDATE SET
        (tenant, state, request_id, fingerprint, active_at, deleted_at, record) = (?2, ?3, ?4, ?5, ?6, ?7, ?8)
        RETURNING position""",
        (
            sandbox.id,
            "" if row.warm else sandbox.tenant,
            sandbox.state,
            row.request_id or None,
            row.fingerprint,
            row.active_at,
            time.time() if sandbox.state == SANDBOX_STATE_DELETED else None,
            sandbox.SerializeToString(),
        ),
    ).fetchall()
    if labels_changed:
        db.conn.execute("DELETE FROM sandbox_labels WHERE sandbox = ?", (position,))
        labels = [(position, *label) for label in sandbox.spec.labels.items()]
        db.conn.executemany("INSERT INTO sandbox_labels VALUES (?, ?, ?)", labels)


def save_activity(db: Database, times: Sequence[tuple[float, str]]) -> None:
    db.conn.executemany("UPDATE sandboxes SET active_at = ? WHERE id = ?", times)


def load_undeleted(db: Database) -> list[Row]:
    query = f"SELECT {_COLUMNS} FROM sandboxes WHERE state != ? ORDER BY position"
    return [_row(values) for values in db.conn.execute(query, (SANDBOX_STATE_DELETED,))]


def by_id(db: Database, tenant: str, sandbox_id: str) -> Row | None:
    query = f"SELECT {_COLUMNS} FROM sandboxes WHERE id = ? AND tenant = ?"
    values = db.conn.execute(query, (sandbox_id, tenant)).fetchone()
    return _row(values) if values else None


def by_request(db: Database, tenant: str, request_id: str) -> Row | None:
    query = f"SELECT {_COLUMNS} FROM sandboxes WHERE request_id = ? AND tenant = ?"
    values = db.conn.execute(query, (request_id, tenant)).fetchone()
    return _row(values) if values else None


def _matching(
    tenant: str, labels: Mapping[str, str], states: Sequence[int], before: int | None = None
) -> tuple[str, list[object]]:
    """A query for the positions that match, as `found`."""
    states = sorted(set(states)) or _NOT_DELETED
    values: list[object] = [1 << 62 if before is None else before, tenant, *states]
    values += (part for label in labels.items() for part in label)
    conditions = ["found < ?", "tenant = ?", f"state IN ({', '.join('?' * len(states))})"]
    tests = [_HAS_LABEL] * len(labels)
    source = "position AS found FROM sandboxes"
    if labels and SANDBOX_STATE_DELETED in states:
        # Deleted records can be very many, so a label's own index leads. Otherwise the states' does.
        source = "sandbox AS found FROM sandbox_labels CROSS JOIN sandboxes ON position = sandbox"
        tests[0] = "key = ? AND value = ?"
    return f"SELECT {source} WHERE {' AND '.join(conditions + tests)}", values


def count(db: Database, tenant: str, labels: Mapping[str, str], states: Sequence[int]) -> int:
    query, values = _matching(tenant, labels, states)
    return int(db.conn.execute(f"SELECT count(*) FROM ({query})", values).fetchone()[0])


def page(
    db: Database, tenant: str, labels: Mapping[str, str], states: Sequence[int], before: int | None, size: int
) -> tuple[list[Sandbox], str]:
    """Returns the sandboxes, newest first, and the next page's token."""
    matches, values = _matching(tenant, labels, states, before)
    query = f"""SELECT position, record FROM sandboxes
        WHERE position IN ({matches} ORDER BY found DESC LIMIT ?) ORDER BY position DESC"""
    sandboxes: list[Sandbox] = []
    room = _PAGE_BYTES
    with closing(db.conn.execute(query, [*values, size + 1])) as rows:
        for position, record in rows:
            room -= len(record)
            if len(sandboxes) == size or (sandboxes and room < 0):
                return sandboxes, str(position + 1)
            sandboxes.append(Sandbox.FromString(record))
    return sandboxes, ""


def retention_cutoff(db: Database, seconds: float, most: int) -> float:
    """Records that were deleted at this time or before are past retention."""
    query = "SELECT deleted_at FROM sandboxes WHERE deleted_at IS NOT NULL ORDER BY 1 DESC LIMIT 1 OFFSET ?"
    surplus = db.conn.execute(query, (most,)).fetchone()
    return max(time.time() - seconds, float(surplus[0]) if surplus else 0)


def deleted_before(db: Database, cutoff: float, limit: int) -> list[tuple[str, str]]:
    """Returns ids and tenants."""
    query = "SELECT id, tenant FROM sandboxes WHERE deleted_at <= ? ORDER BY deleted_at LIMIT ?"
    return db.conn.execute(query, (cutoff, limit)).fetchall()


def forget(db: Database, sandbox_ids: Sequence[str]) -> None:
    db.conn.executemany("DELETE FROM sandboxes WHERE id = ?", [(sandbox_id,) for sandbox_id in sandbox_ids])
