"""Gives each sandbox its secrets, as values or as placeholders, and keeps them current."""

import asyncio
import hashlib
import posixpath
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sqlite_utils import Database

from sandyard.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound, SandyardError
from sandyard.v1.file_pb2 import FILE_TYPE_SYMLINK
from sandyard.v1.network_pb2 import SecretUse
from sandyard.v1.provider_pb2 import CAPABILITY_BOUND_SECRETS, Capability
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.providers import Launch
from sandyard_server.providers.connection import Attributes, Connection, FileAccess
from sandyard_server.sandboxes.features import Feature, Live
from sandyard_server.secrets.catalog import Secrets, SecretValue, check_name
from sandyard_server.secrets.masking import Needle, needles_for
from sandyard_server.secrets.redaction import redacting
from sandyard_server.store import Store

#: In every sandbox: in memory, writable by its root alone, and in no snapshot.
RUNTIME_FOLDER = "/run/sandyard"
_FILES = f"{RUNTIME_FOLDER}/secrets"
#: A rotated value may still be in a sandbox's files or processes, so it stays masked.
_VALUES_MASKED = 256
_FILE_SECONDS = 10
_HEADER_VALUE = re.compile(rb"[^\x00-\x1f\x7f]+")

#: Puts an event into a sandbox's log: its id, a kind and a message.
Report = Callable[[str, str, str], None]


@dataclass(frozen=True, slots=True)
class Credential:
    """A bound secret, and the text that stands for it inside a sandbox."""

    placeholder: bytes
    secret: SecretValue

    @classmethod
    def of(cls, tenant: str, secret: SecretValue) -> "Credential":
        """The placeholder is the same in all of a tenant's sandboxes, so files in snapshots go on working."""
        digest = hashlib.sha256(f"{tenant}/{secret.name}".encode()).hexdigest()
        return cls(f"sandyard-secret-{digest[:32]}".encode(), secret)

    @property
    def header_value(self) -> bytes | None:
        """None if no header can hold it."""
        value = self.secret.value.strip()
        return value if _HEADER_VALUE.fullmatch(value) else None


@dataclass
class _Holder:
    live: Live
    credentials: dict[str, Credential] = field(default_factory=dict)
    #: The plain values that it has now, by name.
    given: dict[str, bytes] = field(default_factory=dict)
    #: Those and earlier ones, oldest first.
    masked: dict[bytes, list[Needle]] = field(default_factory=dict)
    needles: list[Needle] = field(default_factory=list)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class SecretDelivery(Feature):
    def __init__(self, secrets: Secrets, store: Store, report: Report) -> None:
        self._secrets = secrets
        self._store = store
        self._report = report
        self._holders: dict[str, _Holder] = {}
        secrets.on_change.append(self._changed)

    def credentials(self, sandbox_id: str) -> Sequence[Credential]:
        """A running sandbox's bound secrets, as they are now."""
        holder = self._holders.get(sandbox_id)
        return list(holder.credentials.values()) if holder else ()

    async def admit(self, caller: Caller, request: CreateSandboxRequest) -> None:
        checks.count("spec.secrets", request.spec.secrets, 64)
        taken: dict[tuple[str, str], str] = {}
        for index, use in enumerate(request.spec.secrets):
            at = f"spec.secrets[{index}]"
            _canonicalize(at, use)
            for place in (("env", use.env), ("file", use.file)):
                if place[1] and taken.setdefault(place, use.name) != use.name:
                    raise InvalidArgument.at(f"{at}.{place[0]}", f"is taken by secret {taken[place]}")
            secret = await self._secrets.reveal(caller.tenant, use.name)
            use.bound = use.bound or secret.bound
            _content(caller.tenant, use, secret)

    def needs(self, request: CreateSandboxRequest) -> Iterable[Capability.ValueType]:
        return [CAPABILITY_BOUND_SECRETS] if any(use.bound for use in request.spec.secrets) else []

    async def prepare(self, launch: Launch) -> None:
        sandbox = launch.sandbox
        for use in sandbox.spec.secrets:
            _content(sandbox.tenant, use, await self._secrets.reveal(sandbox.tenant, use.name))

    async def started(self, live: Live, request: CreateSandboxRequest | None) -> None:
        if live.sandbox.spec.secrets:
            holder = await self._hold(live)
            for use in live.sandbox.spec.secrets:
                await self._deliver(holder, use)

    async def adopted(self, live: Live) -> None:
        if live.sandbox.spec.secrets:
            await self._renew(await self._hold(live), None)

    async def stopping(self, live: Live, *, deleting: bool) -> None:
        spec = live.sandbox.spec
        # A delete takes the sandbox's own files with it, but not those in a mount.
        if not deleting or spec.mounts or spec.HasField("workspace"):
            for use in spec.secrets:
                await _remove_file(live, use)

    async def stayed(self, live: Live) -> None:
        if holder := self._holders.get(live.sandbox.id):
            await self._renew(holder, None)

    async def stopped(self, sandbox: Sandbox, *, force: bool) -> None:
        self._holders.pop(sandbox.id, None)

    async def deleted(self, sandbox: Sandbox) -> None:
        if any(not use.bound for use in sandbox.spec.secrets):
            query = "DELETE FROM secret_copies WHERE sandbox_id = ?"
            await self._store.write(lambda db: db.execute(query, [sandbox.id]).rowcount)

    async def _hold(self, live: Live) -> _Holder:
        holder = _Holder(live)
        uses = live.sandbox.spec.secrets
        live.unsaved_paths.update(use.file for use in uses if use.file)
        if any(not use.bound for use in uses):
            for value in await self._store.read(lambda db: self._earlier_values(db, live.sandbox.id)):
                _mask(holder, value)
            live.connection = redacting(live.connection, holder.needles)
        self._holders[live.sandbox.id] = holder
        return holder

    async def _changed(self, tenant: str, name: str) -> None:
        async with asyncio.TaskGroup() as group:
            for holder in self._holders.values():
                sandbox = holder.live.sandbox
                if sandbox.tenant == tenant and any(use.name == name for use in sandbox.spec.secrets):
                    group.create_task(self._renew(holder, name))

    async def _renew(self, holder: _Holder, name: str | None) -> None:
        """One sandbox's trouble goes to its log, and must not keep a change from the others."""
        sandbox = holder.live.sandbox
        for use in sandbox.spec.secrets:
            if name in (None, use.name):
                try:
                    await self._deliver(holder, use)
                except SandyardError as error:
                    self._report(sandbox.id, "secret_unavailable", error.message)

    async def _deliver(self, holder: _Holder, use: SecretUse) -> None:
        live, tenant = holder.live, holder.live.sandbox.tenant
        async with holder.lock:
            try:
                secret = await self._secrets.reveal(tenant, use.name)
                content = _content(tenant, use, secret)
            except (NotFound, FailedPrecondition, DataLoss):
                holder.credentials.pop(use.name, None)
                live.env.pop(use.env, None)
                await _remove_file(live, use)
                raise
            if use.bound:
                holder.credentials[use.name] = Credential.of(tenant, secret)
            else:
                holder.given[use.name] = content
                if content not in holder.masked:
                    await self._store.write(lambda db: self._keep_value(db, live.sandbox.id, content))
                    _mask(holder, content)
            if use.env:
                live.env[use.env] = content.decode()
            if use.file:
                await _write_file(live, use, content)

    def _earlier_values(self, db: Database, sandbox_id: str) -> list[bytes]:
        values = []
        query = "SELECT sealed FROM secret_copies WHERE sandbox_id = ? ORDER BY rowid"
        for (sealed,) in db.execute(query, [sandbox_id]).fetchall():
            with suppress(DataLoss):
                values.append(self._secrets.vault.unseal(sealed, f"a secret of {sandbox_id}"))
        return values

    def _keep_value(self, db: Database, sandbox_id: str, value: bytes) -> None:
        sealed = self._secrets.vault.seal(value, f"a secret of {sandbox_id}")
        db.execute("INSERT INTO secret_copies VALUES (?, ?)", [sandbox_id, sealed])
        db.execute(
            "DELETE FROM secret_copies WHERE rowid IN"
            " (SELECT rowid FROM secret_copies WHERE sandbox_id = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            [sandbox_id, _VALUES_MASKED],
        )


async def put_file(
    connection: Connection, path: str, content: bytes, attributes: Attributes, user: str = ""
) -> None:
    async def pieces() -> AsyncIterator[bytes]:
        yield content

    await connection.write_file(FileAccess(user), path.encode(), pieces(), attributes)


def _mask(holder: _Holder, value: bytes) -> None:
    holder.masked[value] = needles_for(value)
    if len(holder.masked) > _VALUES_MASKED:
        del holder.masked[next(old for old in holder.masked if old not in holder.given.values())]
    holder.needles[:] = [needle for needles in holder.masked.values() for needle in needles]


def _canonicalize(at: str, use: SecretUse) -> None:
    check_name(f"{at}.name", use.name)
    checks.text(f"{at}.env", use.env, 1024)
    checks.text(f"{at}.file", use.file, checks.MAX_PATH - len(_FILES) - 1)
    if "=" in use.env:
        raise InvalidArgument.at(f"{at}.env", "is a variable's name, and must not hold '='")
    if not use.file:
        use.env = use.env or use.name
        return
    parts = use.file.split("/")
    if ".." in parts or parts[-1] in ("", ".") or (len(parts) > 1 and parts[0]):
        raise InvalidArgument.at(f"{at}.file", "must be a bare file name, or an absolute path with no '..'")
    use.file = "/" + posixpath.normpath(posixpath.join(_FILES, use.file)).lstrip("/")


def _content(tenant: str, use: SecretUse, secret: SecretValue) -> bytes:
    """What the sandbox is given."""
    if use.bound != secret.bound:
        state = "is bound to hosts" if secret.bound else "is not bound to any host"
        raise FailedPrecondition(f"secret {use.name} {state}, which is not what the sandbox asked for")
    if use.bound:
        credential = Credential.of(tenant, secret)
        if credential.header_value is None:
            raise FailedPrecondition(
                f"secret {use.name} holds a line break or control byte, so no request header can carry it"
            )
        return credential.placeholder
    if use.env and (b"\0" in secret.value or secret.value.decode(errors="ignore").encode() != secret.value):
        raise FailedPrecondition(
            f"secret {use.name} is not UTF-8 text without NUL bytes, so no variable can hold it; use a file"
        )
    return secret.value


def _writer(live: Live, use: SecretUse) -> str:
    """Elsewhere root would follow a link that the workload put in the file's place."""
    return "" if posixpath.dirname(use.file) == _FILES else live.user


async def _write_file(live: Live, use: SecretUse, content: bytes) -> None:
    writer = _writer(live, use)
    attributes = Attributes(mode=0o600, owner=live.user if writer != live.user else None)
    try:
        async with asyncio.timeout(_FILE_SECONDS):
            if posixpath.dirname(use.file) == _FILES:
                # Made along with the file, the folder would be the user's too.
                await live.connection.make_dir(FileAccess(), _FILES.encode(), Attributes(0o755), parents=True)
            else:
                await _remove_link(live.connection, FileAccess(writer), use.file.encode())
            await put_file(live.connection, use.file, content, attributes, writer)
    except TimeoutError:
        raise FailedPrecondition(f"writing secret {use.name} to {use.file} took too long") from None
    except SandyardError as error:
        raise type(error)(f"cannot write secret {use.name}: {error.message}", **error.details) from error


async def _remove_link(connection: Connection, access: FileAccess, path: bytes) -> None:
    """Written through a link, the value would land where snapshots and removal do not look for it."""
    with suppress(NotFound):
        if (await connection.stat(access, path)).type == FILE_TYPE_SYMLINK:
            await connection.remove(access, path, recursive=False)


async def _remove_file(live: Live, use: SecretUse) -> None:
    if use.file:
        with suppress(SandyardError, TimeoutError):
            async with asyncio.timeout(_FILE_SECONDS):
                access = FileAccess(_writer(live, use))
                await live.connection.remove(access, use.file.encode(), recursive=False)
