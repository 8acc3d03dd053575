"""The database tables of agents. Messages are stored in protobuf's binary form."""

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import Message
from sqlite_utils import Database, Migrations

M = TypeVar("M", bound=Message)

MIGRATIONS = Migrations("agents")
_PAGE_BYTES = 2 << 20


@MIGRATIONS(name="v1")
def _create_tables(db: Database) -> None:
    for table in (
        """agent_objects (
            tenant TEXT NOT NULL, id TEXT NOT NULL, size INTEGER NOT NULL, used_at REAL NOT NULL,
            PRIMARY KEY (tenant, id))""",
        """agent_object_holds (
            tenant TEXT NOT NULL, id TEXT NOT NULL, holder TEXT NOT NULL,
            PRIMARY KEY (tenant, id, holder))""",
        """agents (
            position INTEGER PRIMARY KEY AUTOINCREMENT, tenant TEXT NOT NULL, name TEXT NOT NULL,
            versions_made INTEGER NOT NULL, body BLOB NOT NULL, UNIQUE (tenant, name))""",
        """agent_versions (
            tenant TEXT NOT NULL, agent TEXT NOT NULL, version INTEGER NOT NULL, digest TEXT NOT NULL,
            body BLOB NOT NULL, PRIMARY KEY (tenant, agent, version))""",
        """agent_instances (
            id TEXT PRIMARY KEY, body BLOB NOT NULL, runtime TEXT NOT NULL,
            sealed_command BLOB NOT NULL, sealed_configuration BLOB NOT NULL)""",
    ):
        db.execute(f"CREATE TABLE {table}")


def page(rows: Iterable[tuple[int, M]], size: int) -> tuple[list[M], str]:
    """Takes a page from rows of position and message, and gives the token of the next one."""
    taken: list[M] = []
    total = last = 0
    for position, message in rows:
        total += message.ByteSize()
        if len(taken) == size or (taken and total > _PAGE_BYTES):
            return taken, str(last)
        taken.append(message)
        last = position
    return taken, ""
