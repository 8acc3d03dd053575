"""Each tenant's secrets in the database."""

import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sqlite_utils import Database, Migrations

from sandyard.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from sandyard.v1.secret_service_pb2 import (
    DeleteSecretRequest,
    ListSecretsRequest,
    ListSecretsResponse,
    PutSecretRequest,
    Secret,
)
from sandyard_server import checks, hostnames
from sandyard_server.secrets.vault import Vault
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

MAX_VALUE = 64 * checks.KIB
MAX_SECRETS = 10_000
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")

migrations = Migrations("secrets")


@migrations(name="v1")
def _create_tables(db: Database) -> None:
    db.execute(
        "CREATE TABLE secrets (tenant TEXT, name TEXT, record BLOB NOT NULL, sealed BLOB NOT NULL,"
        " PRIMARY KEY (tenant, name))"
    )
    db.execute("CREATE TABLE secret_copies (sandbox_id TEXT NOT NULL, sealed BLOB NOT NULL)")
    db.execute("CREATE INDEX secret_copies_by_sandbox ON secret_copies (sandbox_id)")


@dataclass(frozen=True, slots=True)
class SecretValue:
    name: str
    value: bytes = field(repr=False)
    #: Each `host`, which means port 443, or `host:port`. The host may be `*.domain`.
    hosts: tuple[str, ...] = ()

    @property
    def bound(self) -> bool:
        return bool(self.hosts)

    def is_bound_to(self, host: str, port: int = 443) -> bool:
        try:
            host = hostnames.canonical_host(host)
        except ValueError:
            return False
        return any(
            (bound_port or 443) == port and hostnames.matches(pattern.strip("[]"), host)
            for pattern, bound_port in map(hostnames.split_authority, self.hosts)
        )


class Secrets:
    def __init__(self, store: Store, vault: Vault, tasks: Tasks) -> None:
        self.vault = vault
        self._store = store
        self._tasks = tasks
        #: Each is given the tenant and the name after a put or delete, which waits for it.
        self.on_change: list[Callable[[str, str], Awaitable[None]]] = []

    async def put(self, tenant: str, request: PutSecretRequest) -> Secret:
        check_name("name", request.name)
        if not request.value:
            raise InvalidArgument.at("value", "is empty")
        checks.count("value", request.value, MAX_VALUE, "bytes")
        hosts = _canonical_hosts(request.hosts)
        return await self._change(
            tenant, request.name, lambda db: self._put(db, tenant, request.name, request.value, hosts)
        )

    async def delete(self, tenant: str, request: DeleteSecretRequest) -> None:
        check_name("name", request.name)

        def remove(db: Database) -> Secret:
            found = db.execute("DELETE FROM secrets WHERE tenant = ? AND name = ?", [tenant, request.name])
            if not found.rowcount and not request.allow_missing:
                raise _missing(request.name)
            return Secret()

        await self._change(tenant, request.name, remove)

    async def list_page(self, tenant: str, request: ListSecretsRequest) -> ListSecretsResponse:
        size = checks.page_size(request.page_size)
        if request.page_token and not _NAME.fullmatch(request.page_token):
            raise InvalidArgument.at("page_token", "is not one that this server gave out")
        query = "SELECT record FROM secrets WHERE tenant = ? AND name > ? ORDER BY name LIMIT ?"
        rows = await self._store.read(
            lambda db: db.execute(query, [tenant, request.page_token, size + 1]).fetchall()
        )
        page = ListSecretsResponse()
        room = 3 * checks.MIB
        for (record,) in rows:
            room -= len(record) + 8
            if len(page.secrets) == size or room < 0:
                page.next_page_token = page.secrets[-1].name
                break
            page.secrets.append(Secret.FromString(record))
        return page

    async def reveal(self, tenant: str, name: str) -> SecretValue:
        """For the server's own use. A bound value may go only where `is_bound_to` says."""

        def read(db: Database) -> SecretValue:
            secret, sealed = _find(db, tenant, name)
            if not sealed:
                raise _missing(name)
            return SecretValue(name, self.vault.unseal(sealed, _place(tenant, secret)), tuple(secret.hosts))

        return await self._store.read(read)

    def _put(self, db: Database, tenant: str, name: str, value: bytes, hosts: list[str]) -> Secret:
        secret, sealed = _find(db, tenant, name)
        if not sealed:
            (count,) = db.execute("SELECT count(*) FROM secrets WHERE tenant = ?", [tenant]).fetchone()
            if count >= MAX_SECRETS:
                raise ResourceExhausted(f"a tenant holds at most {MAX_SECRETS:,} secrets; delete some")
            secret.create_time.GetCurrentTime()
        elif hosts and not secret.hosts:
            raise FailedPrecondition(
                f"secret {name} is not bound, so sandboxes may hold its value; delete it before binding it"
            )
        elif hosts in ([], list(secret.hosts)):
            with suppress(DataLoss):
                if self.vault.unseal(sealed, _place(tenant, secret)) == value:
                    return secret
        if hosts:
            secret.hosts[:] = hosts
        secret.version += 1
        secret.update_time.GetCurrentTime()
        db.execute(
            "INSERT OR REPLACE INTO secrets VALUES (?, ?, ?, ?)",
            [tenant, name, secret.SerializeToString(), self.vault.seal(value, _place(tenant, secret))],
        )
        return secret

    async def _change(self, tenant: str, name: str, change: Callable[[Database], Secret]) -> Secret:
        async def store_and_tell() -> Secret:
            secret = await self._store.write(change, durable=True)
            for listener in self.on_change:
                await listener(tenant, name)
            return secret

        return await self._tasks.run(store_and_tell(), "change a secret")


def check_name(field: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidArgument.at(
            field, "must be 1 to 128 letters, digits, '.', '_' and '-', and start with neither '.' nor '-'"
        )


def _canonical_hosts(entries: Sequence[str]) -> list[str]:
    checks.count("hosts", entries, 64)
    hosts = set()
    for index, entry in enumerate(entries):
        checks.text(f"hosts[{index}]", entry, 512)
        try:
            if entry.strip() == "*":
                raise ValueError("is a bare '*'; name the hosts that may be given the value")
            pattern = hostnames.parse_pattern(entry)
            if pattern.scheme not in ("", "https"):
                raise ValueError("must be reached over HTTPS; write the host with no scheme")
        except ValueError as error:
            raise InvalidArgument.at(f"hosts[{index}]", str(error)) from None
        hosts.add(hostnames.join_authority(pattern.host, None if pattern.port == 443 else pattern.port))
    return sorted(hosts)


def _find(db: Database, tenant: str, name: str) -> tuple[Secret, bytes]:
    query = "SELECT record, sealed FROM secrets WHERE tenant = ? AND name = ?"
    row = db.execute(query, [tenant, name]).fetchone()
    return (Secret.FromString(row[0]), row[1]) if row else (Secret(name=name), b"")


def _place(tenant: str, secret: Secret) -> str:
    """Holds the hosts too, so that write access to the database cannot send a value elsewhere."""
    binding = f" for {','.join(secret.hosts)}" if secret.hosts else ""
    return f"secret {tenant}/{secret.name}{binding}"


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no secret named {name[:128]}")
