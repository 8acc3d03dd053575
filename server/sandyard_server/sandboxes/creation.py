"""Turns a request into a running sandbox, once however often it is sent."""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from sandyard.errors import Aborted, AlreadyExists, InvalidArgument, SandyardError
from sandyard.v1 import sandbox_pb2 as pb
from sandyard.v1.sandbox_pb2 import Sandbox
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.sandboxes import records
from sandyard_server.sandboxes.endings import failed_start
from sandyard_server.sandboxes.features import Feature
from sandyard_server.sandboxes.lifecycle import Lifecycle
from sandyard_server.sandboxes.profiles import Profiles
from sandyard_server.sandboxes.roster import Entry, Roster
from sandyard_server.sandboxes.selection import LIMIT_CAPABILITIES, Selector
from sandyard_server.sandboxes.settings import SandboxSettings
from sandyard_server.sandboxes.shelves import Shelves
from sandyard_server.sandboxes.validation import ID_PREFIX, check_spec
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks, wait_for_result

#: How long an unfinished create with a request id waits for its caller to come back.
_RETRY_WINDOW = 5.0


@dataclass(slots=True)
class _Attempt:
    fingerprint: bytes
    task: asyncio.Task[Sandbox] | None = None
    #: Expiring this gives the create up. The clean-up that follows is outside it.
    patience: asyncio.Timeout | None = None
    give_up_at: float | None = None
    waiters: int = 0

    def give_up(self, delay: float | None) -> None:
        self.give_up_at = None if delay is None else asyncio.get_running_loop().time() + delay
        if self.patience and not self.patience.expired():
            self.patience.reschedule(self.give_up_at)


class Creator:
    def __init__(
        self,
        roster: Roster,
        lifecycle: Lifecycle,
        selector: Selector,
        profiles: Profiles,
        features: Sequence[Feature],
        settings: SandboxSettings,
        store: Store,
        tasks: Tasks,
    ) -> None:
        self.shelves = Shelves(roster)
        self._roster = roster
        self._lifecycle = lifecycle
        self._selector = selector
        self.profiles = profiles
        self._features = features
        self._settings = settings
        self._store = store
        self._tasks = tasks
        self._by_request: dict[tuple[str, str], _Attempt] = {}
        self._by_sandbox: dict[str, _Attempt] = {}

    async def create(self, caller: Caller, request: CreateSandboxRequest) -> Sandbox:
        checks.text("request_id", request.request_id, 128)
        key = (caller.tenant, request.request_id)
        fingerprint = b""
        if request.request_id:
            fingerprint = hmac.digest(
                self._store.server_key, request.SerializeToString(deterministic=True), "sha256"
            )
        attempt = self._by_request.get(key)
        if attempt is None:
            attempt = _Attempt(fingerprint)
            attempt.task = self._tasks.spawn(self._attempt(caller, request, attempt), "create")
            if request.request_id:
                self._by_request[key] = attempt
        elif attempt.fingerprint != fingerprint:
            raise _conflict()
        assert attempt.task
        attempt.waiters += 1
        attempt.give_up(None)
        try:
            return await wait_for_result(attempt.task)
        finally:
            attempt.waiters -= 1
            if not attempt.waiters:
                attempt.give_up(_RETRY_WINDOW if request.request_id else 0)

    def interrupt(self, sandbox_id: str) -> None:
        if attempt := self._by_sandbox.get(sandbox_id):
            attempt.give_up(0)

    async def withdraw(self, tenant: str, request_id: str) -> Sandbox | None:
        """Gives up the create with this id if it is unfinished. Returns what it made, if anything."""
        if attempt := self._by_request.get((tenant, request_id)):
            assert attempt.task
            attempt.give_up(0)
            await asyncio.wait([attempt.task])
        row = await self._store.read(lambda db: records.by_request(db, tenant, request_id))
        return row.sandbox if row else None

    async def design(self, caller: Caller, request: CreateSandboxRequest) -> Sandbox:
        """Validates a request, in place, and returns the record that it calls for."""
        spec = request.spec
        self.profiles.apply(spec)
        check_spec(spec, self._settings.max_ttl_seconds)
        if not spec.HasField("ttl"):
            ttl = min(self._settings.default_ttl_seconds, self._settings.max_ttl_seconds)
            spec.ttl.FromNanoseconds(int(ttl * 1e9))
        for feature in self._features:
            await feature.admit(caller, request)
        needs = [capability for feature in self._features for capability in feature.needs(request)]
        quota = self._roster.quota(caller.tenant)
        for name in ("cpus", "memory_mib"):
            if quota and getattr(quota, name) is not None:
                needs.append(LIMIT_CAPABILITIES[name])
                if not (getattr(spec.limits, name) or getattr(self._settings.default_limits, name)):
                    raise InvalidArgument.at(
                        f"spec.limits.{name}", "is required, since the tenant has a quota on it"
                    )
        provider, enforced = await self._selector.choose(spec, needs)
        sandbox = Sandbox(
            id=ID_PREFIX + secrets.token_hex(8),
            tenant=caller.tenant,
            spec=spec,
            state=pb.SANDBOX_STATE_CREATING,
            provider=provider,
            enforced=enforced,
            generation=1,
        )
        sandbox.create_time.GetCurrentTime()
        return sandbox

    async def _attempt(self, caller: Caller, request: CreateSandboxRequest, attempt: _Attempt) -> Sandbox:
        try:
            if request.request_id and (
                earlier := await self._earlier(caller.tenant, request.request_id, attempt)
            ):
                return earlier
            own = CreateSandboxRequest()
            own.CopyFrom(request)
            sandbox = await self.design(caller, own)
            entry = self.shelves.take(sandbox) or Entry(sandbox)
            entry.request_id, entry.fingerprint = request.request_id, attempt.fingerprint
            self._roster.add(entry)
            async with entry.lock:
                await self._bring_up(entry, own, attempt)
            return entry.sandbox
        finally:
            self._by_request.pop((caller.tenant, request.request_id), None)

    async def _earlier(self, tenant: str, request_id: str, attempt: _Attempt) -> Sandbox | None:
        if not self._roster.request_ids.note(request_id):
            return None
        row = await self._store.read(lambda db: records.by_request(db, tenant, request_id))
        if row is None:
            return None
        entry = self._roster.get(row.sandbox.id)
        if entry and row.sandbox.state == pb.SANDBOX_STATE_CREATING:
            async with entry.lock:
                await self._lifecycle.settle(entry)
            return None
        if row.fingerprint != attempt.fingerprint:
            raise _conflict()
        return row.sandbox

    async def _bring_up(self, entry: Entry, request: CreateSandboxRequest, attempt: _Attempt) -> None:
        if entry.live is None:
            try:
                await self._roster.commit(entry, entry.sandbox)
            except SandyardError:
                self._roster.drop(entry)
                raise
        self._by_sandbox[entry.sandbox.id] = attempt
        patience = asyncio.timeout_at(attempt.give_up_at)
        try:
            async with patience as attempt.patience:
                if entry.live is None:
                    await self._lifecycle.place(entry)
                await self._lifecycle.make_ready(entry, request)
        except Exception as error:
            attempt.patience = None
            cause = Aborted("the create was given up before it finished") if patience.expired() else error
            # If this fails too, the reconciler finishes it. The caller should hear of the first cause.
            with contextlib.suppress(SandyardError):
                await self._lifecycle.delete(entry, failed_start(cause), force=True)
            raise cause from cause.__cause__
        finally:
            attempt.patience = None
            del self._by_sandbox[entry.sandbox.id]


def _conflict() -> AlreadyExists:
    return AlreadyExists("request_id: it was used before for a different request", field="request_id")
