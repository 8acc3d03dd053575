"""The network's tables."""

from sqlite_utils import Database, Migrations

migrations = Migrations("network")


@migrations(name="v1")
def _create_tables(db: Database) -> None:
    db.execute(
        "CREATE TABLE egress_grants (sandbox_id TEXT, service TEXT, PRIMARY KEY (sandbox_id, service))"
    )
    db.execute(
        "CREATE TABLE exposures (id TEXT PRIMARY KEY, sandbox_id TEXT NOT NULL, tenant TEXT NOT NULL,"
        " request_id TEXT NOT NULL, record BLOB NOT NULL)"
    )
    db.execute("CREATE TABLE ingress_ports (host TEXT PRIMARY KEY, port INTEGER NOT NULL)")
