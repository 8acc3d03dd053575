"""Installs agents."""

import asyncio
import functools
from typing import TYPE_CHECKING

from sandyard_server.agents import addresses, tables, upkeep, wiring
from sandyard_server.agents.catalog import Catalog
from sandyard_server.agents.conversations import Conversations
from sandyard_server.agents.deploys import Deployer
from sandyard_server.agents.file_sets import FileSets
from sandyard_server.agents.instance import Instances
from sandyard_server.agents.objects import Objects
from sandyard_server.agents.provisioning import Provisioner
from sandyard_server.agents.service import Agents
from sandyard_server.agents.settings import AgentSettings
from sandyard_server.agents.supervisor import Supervisor
from sandyard_server.assembly.app import App
from sandyard_server.checks import MIB
from sandyard_server.network import Egress, Ingress
from sandyard_server.rpc.agents import AgentDefinitionHandlers, AgentInstanceHandlers
from sandyard_server.rpc.agents_extensions import AgentExtensionHandlers
from sandyard_server.rpc.agents_messages import AgentMessageHandlers
from sandyard_server.secrets import Secrets
from sandyard_server.snapshots import Snapshots
from sandyard_server.tasks import Tasks

if TYPE_CHECKING:
    from sandyard_server.agents.gateway import Gateway

_SWEEP_SECONDS = 600


async def install(app: App) -> None:
    settings = app.settings.section("agents", AgentSettings)
    sandboxes, egress, ingress = app.sandboxes, app.part(Egress), app.part(Ingress)
    await app.store.migrate(tables.MIGRATIONS)
    room, retention = settings.tenant_objects_mib * MIB, settings.object_retention_seconds
    objects = Objects(app.store, app.state_dir / "agents", tenant_bytes=room, retention=retention)
    await objects.open()
    instances = Instances(app.store, app.part(Secrets).vault, settings.max_instances)
    await instances.load()

    models = None
    if gateway := settings.model_gateway:
        key = await asyncio.to_thread(gateway.read_key)
        models = wiring.ModelRoute(*egress.offer_gateway(wiring.MODELS, gateway.base_url, key))

    # Ended before the providers close, so that a shutdown does not look like a crash of every agent.
    tasks = Tasks()
    file_sets = FileSets(objects)
    catalog = Catalog(app.store, file_sets)
    wires = wiring.Wiring(instances, file_sets, egress, models)
    provisioner = Provisioner(sandboxes, app.part(Snapshots), catalog, file_sets)
    supervisor = Supervisor(instances, sandboxes, wires, settings, tasks)
    agents = app.share(Agents(sandboxes, supervisor, wires, addresses.Addresses(ingress), file_sets, tasks))
    deployer = Deployer(
        sandboxes, catalog, provisioner, supervisor, wires, file_sets, settings, tasks, app.store.server_key
    )
    app.cleanup.push_async_callback(supervisor.close)

    @functools.cache
    def http() -> "Gateway":
        from sandyard_server.agents.gateway import Gateway

        return Gateway(supervisor, agents.addresses, wires)

    ingress.mount(addresses.PREFIX, lambda request: http().serve_caller(request))
    wires.peers_url = egress.offer_handler(
        wiring.PEERS, lambda sandbox, request: http().serve_peer(sandbox, request)
    )

    async def resume() -> None:
        await objects.sweep()
        for instance in instances:
            supervisor.adopt(instance)
        if any(instance.runtime.token_epoch for instance in instances):
            await ingress.start()
        tasks.every(upkeep.TICK_SECONDS, upkeep.Upkeep(supervisor, sandboxes, tasks).tick, "agent upkeep")
        tasks.every(_SWEEP_SECONDS, objects.sweep, "sweep agent objects")

    app.on_start.append(resume)
    app.handlers += [
        AgentDefinitionHandlers(catalog, objects, deployer),
        AgentInstanceHandlers(agents, deployer),
        AgentMessageHandlers(agents, Conversations(supervisor, tasks)),
        AgentExtensionHandlers(agents),
    ]
