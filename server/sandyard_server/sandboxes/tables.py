"""The tables that hold sandboxes and their logs. A record is a serialised `Sandbox`."""

from sqlite_utils import Database, Migrations

migrations = Migrations("sandboxes")


@migrations(name="v1")
def _create(db: Database) -> None:
    for statement in (
        # A warm sandbox that nobody has taken has an empty tenant here, so that no query finds it.
        """CREATE TABLE sandboxes (
            position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL,
            state INTEGER NOT NULL, request_id TEXT, fingerprint BLOB NOT NULL, active_at REAL NOT NULL,
            deleted_at REAL, record BLOB NOT NULL)""",
        "CREATE INDEX sandboxes_by_state ON sandboxes (tenant, state, position)",
        "CREATE UNIQUE INDEX sandboxes_by_request ON sandboxes (request_id, tenant)",
        "CREATE INDEX sandboxes_by_deletion ON sandboxes (deleted_at) WHERE deleted_at IS NOT NULL",
        """CREATE TABLE sandbox_labels (
            sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE, key TEXT NOT NULL,
            value TEXT NOT NULL, PRIMARY KEY (sandbox, key)) WITHOUT ROWID""",
        "CREATE INDEX sandbox_labels_by_value ON sandbox_labels (key, value)",
        # `total` is the size of the log up to and including the entry.
        """CREATE TABLE log_entries (
            sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE, sequence INTEGER NOT NULL,
            total INTEGER NOT NULL, entry BLOB NOT NULL, PRIMARY KEY (sandbox_id, sequence))""",
        """CREATE TABLE log_captures (
            sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE, process_id TEXT NOT NULL,
            generation INTEGER NOT NULL, stdout_offset INTEGER NOT NULL, stderr_offset INTEGER NOT NULL,
            PRIMARY KEY (sandbox_id, process_id)) WITHOUT ROWID""",
    ):
        db.execute(statement)
