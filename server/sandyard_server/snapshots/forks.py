"""Makes copies of a sandbox from a snapshot that lasts only as long as that takes: all of them, or none."""

import asyncio
import secrets
import time
from contextlib import suppress

from sandyard.errors import FailedPrecondition, NotFound, SandyardError
from sandyard.v1 import snapshot_service_pb2 as pb
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxSpec
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard.v1.workspace_pb2 import Mount, Workspace
from sandyard_server import checks
from sandyard_server.caller import Caller, Role
from sandyard_server.providers.provider import WORKSPACE
from sandyard_server.sandboxes.service import Sandboxes, not_running
from sandyard_server.snapshots.contents import has_own_workspace
from sandyard_server.snapshots.repeats import Repeats, check_same, fingerprint
from sandyard_server.snapshots.service import Snapshots
from sandyard_server.snapshots.tables import FORKING
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

MAX_COUNT = 1000
_AT_ONCE = 16
_REMEMBERED_SECONDS = 24 * 3600
_REPLY_BYTES = 3 * checks.MIB


class Forks:
    def __init__(self, store: Store, tasks: Tasks, sandboxes: Sandboxes, snapshots: Snapshots) -> None:
        self._store = store
        self._tasks = tasks
        self._sandboxes = sandboxes
        self._snapshots = snapshots
        self._repeats = Repeats[pb.ForkSandboxResponse](tasks, "fork")

    async def open(self) -> None:
        """Undoes the forks that the last server did not finish."""
        query = "SELECT tenant, id, count FROM forks WHERE outcome IS NULL"
        for tenant, fork_id, count in await self._store.read(lambda db: db.execute(query).fetchall()):
            self._tasks.spawn(
                self._undo(Caller(tenant, Role.NORMAL, "the server"), fork_id, count), "undo fork"
            )

    async def fork(self, caller: Caller, request: pb.ForkSandboxRequest) -> pb.ForkSandboxResponse:
        checks.between("count", request.count, 0, MAX_COUNT)
        checks.enum("scope", request.scope, pb.SnapshotScope)
        checks.labels("labels", request.labels)
        if request.HasField("ttl"):
            checks.seconds("ttl", request.ttl, self._sandboxes.settings.max_ttl_seconds)
        mark = fingerprint(self._store.server_key, request)

        async def work() -> pb.ForkSandboxResponse:
            reply = await self._earlier(caller, request.request_id, mark) or await self._fork(
                caller, request, mark
            )
            if reply.ByteSize() > _REPLY_BYTES:
                for sandbox in reply.sandboxes:
                    sandbox.ClearField("spec")
                    sandbox.ClearField("image_config")
            return reply

        return await self._repeats.run(caller.tenant, request.request_id, mark, work)

    async def _earlier(self, caller: Caller, request_id: str, mark: bytes) -> pb.ForkSandboxResponse | None:
        query = (
            "SELECT fingerprint, outcome FROM forks WHERE tenant = ? AND request_id = ? AND outcome NOT NULL"
        )
        row = await self._store.read(lambda db: db.execute(query, [caller.tenant, request_id]).fetchone())
        if row is None:
            return None
        check_same(row[0], mark)
        reply = pb.ForkSandboxResponse.FromString(row[1])
        for sandbox in reply.sandboxes:
            sandbox.CopyFrom(await self._sandboxes.get(caller, sandbox.id))
        return reply

    async def _fork(
        self, caller: Caller, request: pb.ForkSandboxRequest, mark: bytes
    ) -> pb.ForkSandboxResponse:
        async with self._sandboxes.hold(caller, request.sandbox) as (source, live):
            if live is None:
                raise not_running(source)
            spec = _spec_of_copies(source, request)
            snapshot = await self._snapshots.take(live, pb.Snapshot(scope=request.scope), state=FORKING)
        spec.snapshot = snapshot.id
        fork_id, count = f"fork-{secrets.token_hex(12)}", request.count or 1
        try:
            row = [fork_id, caller.tenant, request.request_id or None, mark, count, time.time()]
            await self._execute("INSERT INTO forks VALUES (?, ?, ?, ?, ?, ?, NULL)", *row)
            copies = await self._create_all(caller, spec, fork_id, count)
            outcome = pb.ForkSandboxResponse(
                sandboxes=[Sandbox(id=each.id) for each in copies], skipped=snapshot.skipped
            )
            await self._execute(
                "UPDATE forks SET outcome = ? WHERE id = ?", outcome.SerializeToString(), fork_id
            )
        except Exception:
            # If this fails too, the next server finishes it. The caller should hear of the first cause.
            with suppress(SandyardError):
                await self._undo(caller, fork_id, count)
            raise
        finally:
            await self._snapshots.keeper.discard(snapshot)
        await self._execute(
            "DELETE FROM forks WHERE outcome NOT NULL AND time < ?", time.time() - _REMEMBERED_SECONDS
        )
        return pb.ForkSandboxResponse(sandboxes=copies, skipped=snapshot.skipped)

    async def _create_all(self, caller: Caller, spec: SandboxSpec, fork_id: str, count: int) -> list[Sandbox]:
        numbers = iter(range(count))
        copies: dict[int, Sandbox] = {}

        async def create_some() -> None:
            for number in numbers:
                request = CreateSandboxRequest(spec=spec, request_id=f"{fork_id}-{number}")
                copies[number] = await self._sandboxes.create(caller, request)

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(count, _AT_ONCE)):
                    workers.create_task(create_some())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [copies[number] for number in range(count)]

    async def _undo(self, caller: Caller, fork_id: str, count: int) -> None:
        for number in range(count):
            with suppress(NotFound):
                await self._sandboxes.delete_by_request(caller, f"{fork_id}-{number}", force=True)
        await self._execute("DELETE FROM forks WHERE id = ?", fork_id)

    async def _execute(self, statement: str, *values: object) -> None:
        await self._store.write(lambda db: db.execute(statement, values).close())


def _spec_of_copies(source: Sandbox, request: pb.ForkSandboxRequest) -> SandboxSpec:
    spec = SandboxSpec()
    spec.CopyFrom(source.spec)
    if not request.share_mounts and (shared := _writable_mounts(spec)):
        raise FailedPrecondition(
            f"the copies would all write to the mount at {shared[0]}; set share_mounts to allow that"
        )
    # The profile is in the spec already, and may have changed since.
    spec.name = spec.profile = ""
    spec.provider = source.provider
    if has_own_workspace(spec):
        spec.ClearField("workspace")
    spec.labels.update(request.labels)
    checks.labels("labels", spec.labels)
    if request.HasField("ttl"):
        spec.ttl.CopyFrom(request.ttl)
    return spec


def _writable_mounts(spec: SandboxSpec) -> list[str]:
    paths = []
    mounts: list[tuple[str, Workspace | Mount]] = [(WORKSPACE, spec.workspace)]
    for path, mount in mounts + [(each.path, each) for each in spec.mounts]:
        source = mount.WhichOneof("source")
        by_default = source in ("name", "workspace", "volume")
        if source not in (None, "copy_of") and (
            not mount.read_only if mount.HasField("read_only") else by_default
        ):
            paths.append(path)
    return paths
