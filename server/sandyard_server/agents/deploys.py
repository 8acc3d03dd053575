"""Turns a request into a ready instance, once however often it is sent, or into nothing at all."""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from sandyard.errors import Aborted, AlreadyExists, FailedPrecondition, NotFound, SandyardError
from sandyard.v1 import agent_pb2 as pb
from sandyard.v1.agent_service_pb2 import DeployAgentRequest, DeployAgentResponse
from sandyard_server.agents import deploy_rules
from sandyard_server.agents.a2a.card import Card
from sandyard_server.agents.catalog import Catalog
from sandyard_server.agents.extensions.install import Recipe
from sandyard_server.agents.file_sets import FileSets
from sandyard_server.agents.instance import ID_PREFIX, Instance, Runtime
from sandyard_server.agents.placement import Placement
from sandyard_server.agents.provisioning import Provisioner
from sandyard_server.agents.settings import AgentSettings
from sandyard_server.agents.supervisor import Supervisor
from sandyard_server.agents.wiring import Wiring
from sandyard_server.caller import Caller
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.tasks import Tasks

_BACKLOG_BYTES = 8 << 20


@dataclass(eq=False)
class _Watcher:
    """One caller's unread progress. Output that it reads too slowly is dropped, and it is told so."""

    backlog: deque[DeployAgentResponse] = field(default_factory=deque)
    size: int = 0
    dropped: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def offer(self, step: str | bytes) -> None:
        if isinstance(step, bytes) and self.size > _BACKLOG_BYTES:
            self.dropped += len(step)
            return
        if self.dropped:
            self.backlog.append(
                DeployAgentResponse(progress=f"{self.dropped:,} bytes of output were dropped")
            )
        reply = (
            DeployAgentResponse(output=step)
            if isinstance(step, bytes)
            else DeployAgentResponse(progress=step)
        )
        self.backlog.append(reply)
        self.size, self.dropped = self.size + len(reply.output) + 64, 0
        self.changed.set()


@dataclass
class _Attempt:
    fingerprint: str
    watchers: set[_Watcher] = field(default_factory=set)
    task: asyncio.Task[Instance] = field(init=False)

    def report(self, step: str | bytes) -> None:
        for watcher in self.watchers:
            watcher.offer(step)


@dataclass
class Deployer:
    sandboxes: Sandboxes
    catalog: Catalog
    provisioner: Provisioner
    supervisor: Supervisor
    wiring: Wiring
    file_sets: FileSets
    settings: AgentSettings
    tasks: Tasks
    server_key: bytes
    _attempts: dict[tuple[str, str], _Attempt] = field(default_factory=dict)
    #: By tenant. Keeps a version from being deleted between its look-up and its first use.
    _using: defaultdict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))

    async def deploy(
        self, caller: Caller, request: DeployAgentRequest
    ) -> AsyncGenerator[DeployAgentResponse, None]:
        deploy_rules.check_request(request, self.sandboxes.settings.max_ttl_seconds)
        attempt, watcher = await self._join(caller, request), _Watcher()
        attempt.watchers.add(watcher)
        attempt.task.add_done_callback(lambda _: watcher.changed.set())
        try:
            while watcher.backlog or not attempt.task.done():
                if watcher.backlog:
                    yield (reply := watcher.backlog.popleft())
                    watcher.size -= len(reply.output) + 64
                else:
                    watcher.changed.clear()
                    await watcher.changed.wait()
            if attempt.task.cancelled():
                raise Aborted("the deploy was interrupted, and undone")
            yield DeployAgentResponse(instance=attempt.task.result().describe())
        finally:
            attempt.watchers.discard(watcher)
            if not attempt.watchers:
                attempt.task.cancel()

    async def delete(self, caller: Caller, request: pb.DeleteAgentRequest) -> None:
        with contextlib.suppress(*([NotFound] if request.allow_missing else [])):
            await self.catalog.get(caller.tenant, request.agent, request.version)
            await self.tasks.run(self._delete(caller, request.agent, request.version), "delete an agent")

    async def _delete(self, caller: Caller, name: str, number: int) -> None:
        async with self._using[caller.tenant]:
            for instance in self.supervisor.instances:
                info = instance.info
                if (info.tenant, info.agent) == (caller.tenant, name) and number in (0, info.version):
                    raise FailedPrecondition(f"instance {info.id} uses agent {name}; delete that first")
            versions = await self.catalog.delete(caller.tenant, name, number)
        for version in versions:
            await self.provisioner.release(caller, version)

    async def _join(self, caller: Caller, request: DeployAgentRequest) -> _Attempt:
        key = (caller.tenant, request.request_id or secrets.token_hex(16))
        fingerprint = hmac.digest(
            self.server_key, request.SerializeToString(deterministic=True), "sha256"
        ).hex()
        # One that its callers have left is being undone.
        while (attempt := self._attempts.get(key)) and not attempt.watchers and not attempt.task.done():
            await asyncio.wait([attempt.task])
        if attempt is None or attempt.task.done():
            attempt = self._attempts[key] = _Attempt(fingerprint)
            attempt.task = self.tasks.spawn(self._attempt(caller, request, attempt), "deploy")
            attempt.task.add_done_callback(
                lambda _: self._attempts.get(key) is attempt and self._attempts.pop(key)
            )
        if attempt.fingerprint != fingerprint:
            raise _conflict()
        return attempt

    async def _attempt(self, caller: Caller, request: DeployAgentRequest, attempt: _Attempt) -> Instance:
        if earlier := await self._earlier(caller, request.request_id, attempt.fingerprint):
            return earlier
        await self.wiring.admit(caller.tenant, request.configuration)
        name, number, recipe, created = request.agent, request.version, None, False
        if request.HasField("install"):
            source = self.supervisor.instances.find(
                caller.tenant, request.install.instance, "install.instance"
            ).info
            name, number = source.agent, source.version
            recipe = Recipe.on(
                Card.parse(source.card_json.encode()), in_container=bool(request.install.container)
            )
        instance = None
        try:
            if request.HasField("put"):
                putting = self.tasks.spawn(self.catalog.put(caller.tenant, request.put), "put an agent")
                try:
                    await asyncio.shield(putting)
                finally:
                    put = await putting
                    name, number, created = put.version.agent, put.version.version, put.created
            async with self._using[caller.tenant]:
                version = (await self.catalog.get(caller.tenant, name, number)).version
                draft = _new_instance(caller, request, version, attempt.fingerprint)
                self.supervisor.instances.add(draft)
                instance = draft
            attempt.report(f"deploying {version.agent} version {version.version} as {instance.id}")
            parts = self.sandboxes, self.provisioner, self.supervisor.instances, self.file_sets, self.wiring
            placement = Placement(*parts, caller, request, version, instance, attempt.report, recipe)
            await self.supervisor.begin(instance, self._bring_up(placement))
            return instance
        except BaseException:
            # In a task of its own, as this one is cancelled if its caller leaves meanwhile.
            await self.tasks.run(
                self._undo(caller, instance, name, number if created else 0), "undo a deploy"
            )
            raise

    async def _earlier(self, caller: Caller, request_id: str, fingerprint: str) -> Instance | None:
        for instance in self.supervisor.instances if request_id else ():
            if (instance.info.tenant, instance.runtime.request_id) == (caller.tenant, request_id):
                if instance.info.state == pb.AGENT_STATE_DEPLOYING:
                    await self.supervisor.remove(instance)
                elif instance.runtime.fingerprint != fingerprint:
                    raise _conflict()
                else:
                    return instance
        return None

    async def _bring_up(self, placement: Placement) -> None:
        instance, request, agent = placement.instance, placement.request, placement.version.spec
        stated = request.ttl if request.HasField("ttl") else agent.sandbox.ttl
        ttl = min(
            stated.ToNanoseconds() / 1e9 or self.settings.default_ttl_seconds,
            self.sandboxes.settings.max_ttl_seconds,
        )
        async with instance.lock:
            await self.supervisor.instances.save(instance)
            await (placement.in_borrowed_sandbox() if request.sandbox else placement.in_new_sandbox(ttl))
            placement.report(f"starting the agent, and waiting for its card on port {instance.info.port}")
            async with self.sandboxes.use(placement.caller, instance.info.sandbox_id) as live:
                run = await self.supervisor.launch(instance, live)
            configurator = self.wiring.configurator(instance, run, instance.configuration)
            for key in configurator.dropped_keys(instance.configuration):
                placement.report(
                    f"the agent does not support the config key `{key[:200]}`, so it was dropped"
                )
                del instance.configuration.config[key]
            instance.info.expire_time.FromNanoseconds(time.time_ns() + int(ttl * 1e9))
            await self.supervisor.mark_ready(instance, run)

    async def _undo(self, caller: Caller, instance: Instance | None, name: str, made_version: int) -> None:
        if instance:
            try:
                await self.supervisor.remove(instance)
            except SandyardError:
                # The caller should hear of the first cause; the upkeep tries again.
                instance.abandoned = True
        if made_version:
            # Another deploy may be using the version by now.
            with contextlib.suppress(FailedPrecondition, NotFound):
                await self._delete(caller, name, made_version)


def _new_instance(
    caller: Caller, request: DeployAgentRequest, version: pb.AgentVersion, fingerprint: str
) -> Instance:
    info = pb.AgentInstance(
        id=ID_PREFIX + secrets.token_hex(8),
        name=request.name,
        tenant=caller.tenant,
        agent=version.agent,
        version=version.version,
        state=pb.AGENT_STATE_DEPLOYING,
        owns_sandbox=not request.sandbox,
        labels=request.labels,
    )
    info.create_time.GetCurrentTime()
    for holder in (version.spec, request):
        if holder.HasField("idle_timeout"):
            info.idle_timeout.CopyFrom(holder.idle_timeout)
    ready = request.ready_timeout if request.HasField("ready_timeout") else version.spec.ready_timeout
    runtime = Runtime(
        request.request_id, fingerprint, ready.ToNanoseconds() / 1e9, default_model=version.spec.default_model
    )
    instance = Instance(info, runtime)
    instance.configuration.CopyFrom(request.configuration)
    return instance


def _conflict() -> SandyardError:
    return AlreadyExists("request_id: it was used before for a different request", field="request_id")
