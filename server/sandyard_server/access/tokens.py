"""Bearer tokens. They are long and random, so a plain hash is enough to store them safely."""

import hashlib
import secrets
import time
from collections.abc import Callable

from sqlite_utils import Database, Migrations

from sandyard.errors import AlreadyExists, InvalidArgument, NotFound, Unauthenticated
from sandyard.v1 import admin_service_pb2 as pb
from sandyard.v1.admin_service_pb2 import Token
from sandyard_server import checks
from sandyard_server.caller import DEFAULT_TENANT, Caller, Role
from sandyard_server.store import Store

_MIN_CONFIGURED_LENGTH = 16

migrations = Migrations("tokens")


@migrations(name="v1")
def _create(db: Database) -> None:
    db.execute(
        """CREATE TABLE tokens (position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
        tenant TEXT NOT NULL, request_id TEXT UNIQUE, hash BLOB NOT NULL, record BLOB NOT NULL)"""
    )


class Tokens:
    def __init__(self, store: Store, configured: str | None) -> None:
        self._store = store
        #: By hash: the caller, and when the token expires.
        self._valid: dict[bytes, tuple[Caller, float | None]] = {}
        #: Told the id of a token that has stopped working.
        self.on_revoked: Callable[[str], None] = lambda _: None
        if configured:
            if len(configured) < _MIN_CONFIGURED_LENGTH:
                raise InvalidArgument.at("token", f"must have at least {_MIN_CONFIGURED_LENGTH} characters")
            self._valid[_hash(configured)] = (Caller(DEFAULT_TENANT, Role.ADMIN, "config"), None)

    async def open(self) -> None:
        await self._store.migrate(migrations)
        for digest, record in await self._store.read(
            lambda db: db.execute("SELECT hash, record FROM tokens").fetchall()
        ):
            self._admit(digest, Token.FromString(record))

    def authenticate(self, secret: str) -> tuple[Caller, float | None]:
        """Returns the caller, and for how many more seconds the token works."""
        caller, expires_at = self._valid.get(_hash(secret), (None, None))
        remaining = None if expires_at is None else expires_at - time.time()
        if caller is None or (remaining is not None and remaining <= 0):
            raise Unauthenticated(
                "the token is unknown, expired or revoked; make one with `sandyard token create`"
            )
        return caller, remaining

    async def create(self, caller: Caller, request: pb.CreateTokenRequest) -> tuple[Token, str]:
        token = _design(caller, request)
        secret = "syt_" + secrets.token_urlsafe(32)

        def write(db: Database) -> Token:
            row = db.execute(
                "SELECT record FROM tokens WHERE request_id = ?", [request.request_id]
            ).fetchone()
            if row is None:
                values = [
                    token.id,
                    token.tenant,
                    request.request_id or None,
                    _hash(secret),
                    token.SerializeToString(),
                ]
                db.execute("INSERT INTO tokens VALUES (NULL, ?, ?, ?, ?, ?)", values)
                return token
            earlier = Token.FromString(row[0])
            if (earlier.tenant, earlier.role) != (token.tenant, token.role) or earlier.HasField(
                "revoke_time"
            ):
                raise AlreadyExists("request_id: it was used before for a different or revoked token")
            db.execute("UPDATE tokens SET hash = ? WHERE id = ?", [_hash(secret), earlier.id])
            return earlier

        stored = await self._store.write(write, durable=True)
        self._withdraw(stored.id)
        self._admit(_hash(secret), stored)
        return stored, secret

    async def page(self, request: pb.ListTokensRequest) -> tuple[list[Token], str]:
        checks.text("tenant", request.tenant, 64)
        size, start = checks.page_size(request.page_size), checks.page_position(request.page_token) or 0
        query = """SELECT position, record FROM tokens WHERE position >= ?1 AND ?2 IN ('', tenant)
            ORDER BY 1 LIMIT ?3"""
        rows = await self._store.read(
            lambda db: db.execute(query, [start, request.tenant, size + 1]).fetchall()
        )
        return [Token.FromString(record) for _, record in rows[:size]], str(rows[size][0]) if rows[
            size:
        ] else ""

    async def revoke(self, token_id: str) -> Token:
        checks.name("id", token_id)
        # First, so that a cancelled call or a full disk cannot leave the token working.
        self._withdraw(token_id)

        def write(db: Database) -> Token:
            row = db.execute("SELECT record FROM tokens WHERE id = ?", [token_id]).fetchone()
            if row is None:
                raise NotFound("there is no token with that id; `sandyard token ls` lists them")
            token = Token.FromString(row[0])
            if not token.HasField("revoke_time"):
                token.revoke_time.GetCurrentTime()
                db.execute("UPDATE tokens SET record = ? WHERE id = ?", [token.SerializeToString(), token_id])
            return token

        try:
            return await self._store.write(write, durable=True)
        finally:
            # A repeated create that was ahead in the queue has admitted it again.
            self._withdraw(token_id)

    def _admit(self, digest: bytes, token: Token) -> None:
        if not token.HasField("revoke_time"):
            expires_at = token.expire_time.ToNanoseconds() / 1e9 if token.HasField("expire_time") else None
            self._valid[digest] = (Caller(token.tenant, Role(token.role), token.id), expires_at)

    def _withdraw(self, token_id: str) -> None:
        if token_id.startswith("tk-"):
            self._valid = {
                digest: grant for digest, grant in self._valid.items() if grant[0].identity != token_id
            }
            self.on_revoked(token_id)


def _design(caller: Caller, request: pb.CreateTokenRequest) -> Token:
    checks.name("tenant", request.tenant or caller.tenant, 64)
    checks.enum("role", request.role, pb.Role)
    checks.text("description", request.description, 1024)
    checks.text("request_id", request.request_id, 128)
    token = Token(
        id="tk-" + secrets.token_hex(6),
        tenant=request.tenant or caller.tenant,
        role=request.role or pb.ROLE_NORMAL,
        description=request.description,
    )
    token.create_time.GetCurrentTime()
    if request.HasField("ttl"):
        checks.seconds("ttl", request.ttl, 10 * checks.YEAR)
        token.expire_time.FromNanoseconds(time.time_ns() + request.ttl.ToNanoseconds())
    return token


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
