"""What callers can do with instances, other than deploy them and talk to them."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

from sandyard.errors import FailedPrecondition, NotFound
from sandyard.v1 import agent_extension_pb2 as extension_pb
from sandyard.v1 import agent_pb2
from sandyard.v1 import agent_service_pb2 as pb
from sandyard.v1.sandbox_pb2 import LogEntry
from sandyard.v1.sandbox_service_pb2 import UpdateSandboxRequest
from sandyard_server import checks
from sandyard_server.agents import tables
from sandyard_server.agents.addresses import Addresses
from sandyard_server.agents.extensions.state import AgentState
from sandyard_server.agents.file_sets import FileSets
from sandyard_server.agents.instance import Instance
from sandyard_server.agents.placement import SANDBOX_SLACK
from sandyard_server.agents.run import Run
from sandyard_server.agents.supervisor import Supervisor
from sandyard_server.agents.wiring import Wiring
from sandyard_server.caller import Caller
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.tasks import Tasks


@dataclass
class Agents:
    """A `reference` is an id or a name. Changes go on to their end even if the caller is cancelled."""

    sandboxes: Sandboxes
    supervisor: Supervisor
    wiring: Wiring
    addresses: Addresses
    file_sets: FileSets
    tasks: Tasks

    def find(self, caller: Caller, reference: str) -> Instance:
        return self.supervisor.instances.find(caller.tenant, reference)

    def page(
        self, caller: Caller, request: pb.ListAgentInstancesRequest
    ) -> tuple[list[agent_pb2.AgentInstance], str]:
        checks.labels("labels", request.labels)
        checks.text("agent", request.agent, 64)
        size, before = checks.page_size(request.page_size), checks.page_position(request.page_token)
        matches = [
            (position, instance)
            for instance in self.supervisor.instances
            if (info := instance.info).tenant == caller.tenant
            and request.agent in ("", info.agent)
            and all(info.labels.get(key) == value for key, value in request.labels.items())
            and (position := info.create_time.ToMicroseconds()) < (before or position + 1)
        ]
        matches.sort(key=lambda match: -match[0])
        return tables.page(
            ((position, instance.describe(card=False)) for position, instance in matches), size
        )

    async def renew(self, caller: Caller, request: pb.UpdateAgentInstanceRequest) -> Instance:
        longest = self.sandboxes.settings.max_ttl_seconds
        instance, ttl = self._deployed(caller, request.instance), checks.seconds("ttl", request.ttl, longest)

        async def change() -> None:
            if instance.expired:
                raise NotFound(f"the lifetime of agent instance {instance.id} is over")
            instance.info.expire_time.FromNanoseconds(time.time_ns() + int(ttl * 1e9))
            if instance.info.owns_sandbox:
                update = UpdateSandboxRequest(sandbox=instance.info.sandbox_id)
                update.ttl.FromMilliseconds(int(min(ttl + SANDBOX_SLACK, longest) * 1000))
                await self.sandboxes.update(caller, update)
            await self.supervisor.instances.save(instance)

        await self.tasks.run(change(), f"renew {instance.id}")
        return instance

    async def stop(self, caller: Caller, reference: str) -> Instance:
        instance = self._deployed(caller, reference)
        await self.tasks.run(
            self.supervisor.stop(instance, f"{caller.identity} stopped it"), f"stop {instance.id}"
        )
        return instance

    async def start(self, caller: Caller, reference: str) -> Instance:
        instance = self.find(caller, reference)
        with instance.busy():
            await self.supervisor.ready(instance, retry_failed=True)
        return instance

    async def delete(self, caller: Caller, request: pb.DeleteAgentInstanceRequest) -> None:
        with contextlib.suppress(*([NotFound] if request.allow_missing else [])):
            instance = self.find(caller, request.instance)
            await self.tasks.run(self.supervisor.remove(instance), f"delete {instance.id}")

    async def logs(
        self, caller: Caller, request: pb.StreamAgentLogsRequest
    ) -> AsyncGenerator[LogEntry, None]:
        instance = self._deployed(caller, request.instance)
        entries = self.sandboxes.logs.read(
            instance.info.sandbox_id,
            after=request.after_sequence,
            tail=request.tail if request.HasField("tail") else None,
            more_expected=lambda: request.follow and not instance.gone,
        )
        async with contextlib.aclosing(entries):
            async for entry in entries:
                of_an_agent = entry.event.kind.startswith("agent_")
                owner = entry.event.message if of_an_agent else entry.process_id or instance.id
                if owner.startswith(instance.id):
                    yield entry

    async def url(self, caller: Caller, request: pb.GetAgentUrlRequest) -> pb.GetAgentUrlResponse:
        instance = self._deployed(caller, request.instance)
        if request.rotate or not instance.runtime.token_epoch:
            instance.runtime.token_epoch += 1
            await self.supervisor.instances.save(instance)
        return await self.addresses.describe(instance)

    async def configure(
        self, caller: Caller, request: extension_pb.ConfigureAgentRequest
    ) -> extension_pb.ConfigureAgentResponse:
        instance, wanted = self.find(caller, request.instance), request.configuration
        await self.wiring.admit(caller.tenant, wanted)

        async def add() -> list[str]:
            while True:
                async with self.supervisor.use(instance) as run, instance.lock:
                    if instance.run is run:
                        await self.wiring.apply(instance, run, wanted)
                        return self.wiring.configurator(instance, run, wanted).dropped_keys(wanted)

        async def replace() -> list[str]:
            async with self.supervisor.use(instance) as run, instance.lock:
                self.wiring.configurator(instance, run, extension_pb.AgentConfiguration()).check(wanted)
                instance.configuration.Clear()
                await self.supervisor.restart(instance)
            return await add()

        dropped = await self.tasks.run(replace() if request.replace else add(), f"configure {instance.id}")
        return extension_pb.ConfigureAgentResponse(instance=instance.describe(), dropped_config_keys=dropped)

    def use(self, caller: Caller, reference: str) -> contextlib.AbstractAsyncContextManager[Run]:
        return self.supervisor.use(self.find(caller, reference))

    @contextlib.asynccontextmanager
    async def state_of(self, caller: Caller, reference: str) -> AsyncIterator[AgentState]:
        async with self.use(caller, reference) as run:
            yield AgentState(run.extensions, self.file_sets.objects, caller.tenant)

    def _deployed(self, caller: Caller, reference: str) -> Instance:
        instance = self.find(caller, reference)
        if instance.info.state == agent_pb2.AGENT_STATE_DEPLOYING:
            raise FailedPrecondition(f"instance {instance.id} is still being deployed")
        return instance
