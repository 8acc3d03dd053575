"""Connects a running agent to what it is configured with: its extensions, its peers and the model gateway."""

from dataclasses import dataclass

from sandyard.errors import InvalidArgument
from sandyard.v1.agent_extension_pb2 import AgentConfiguration
from sandyard_server import checks
from sandyard_server.agents.a2a.card import Card
from sandyard_server.agents.a2a.json_values import Json
from sandyard_server.agents.extensions import configuration
from sandyard_server.agents.extensions.configuration import Configurator
from sandyard_server.agents.file_sets import FileSets
from sandyard_server.agents.instance import Instance, Instances
from sandyard_server.agents.run import Run
from sandyard_server.network import Egress
from sandyard_server.sandboxes import Live

#: The names of the hosts that the server offers to sandboxes.
PEERS = "peers"
MODELS = "models"


@dataclass(frozen=True)
class ModelRoute:
    url: str
    #: Stands for the key, which only the server has.
    placeholder: str


def card_for_peers(card: Card) -> Json:
    """As AgentEnv's peer tools read a card: A2A 0.3, with an address that is relative to the peer's."""
    kept = {
        key: value
        for key, value in card.document.items()
        if not key.endswith("Interfaces") and key != "signatures"
    }
    capabilities = {"streaming": card.streams and card.protocol != "1.0"}
    form = {"protocolVersion": "0.3.0", "preferredTransport": "JSONRPC", "capabilities": capabilities}
    return {"skills": []} | kept | form | {"url": card.rpc_path}


class Wiring:
    #: Set once the server's parts are put together.
    peers_url: str

    def __init__(
        self, instances: Instances, file_sets: FileSets, egress: Egress, gateway: ModelRoute | None
    ) -> None:
        self._instances = instances
        self._file_sets = file_sets
        self._egress = egress
        self.gateway = gateway

    async def gateway_env(self, instance: Instance, live: Live) -> dict[str, str]:
        if not (self.gateway and instance.runtime.uses_gateway):
            return {}
        await self._egress.grant(live, MODELS)
        return {"LITELLM_BASE_URL": self.gateway.url, "LITELLM_API_KEY": self.gateway.placeholder}

    async def admit(self, tenant: str, wanted: AgentConfiguration) -> None:
        """Checks a configuration, and puts it into the form in which it is stored."""
        configuration.check(wanted)
        for index, peer in enumerate(wanted.peers.peers):
            field = f"configuration.peers.peers[{index}]"
            found = self._instances.find(tenant, peer.instance, f"{field}.instance").info
            peer.instance, peer.name = found.id, peer.name or found.name or found.agent
            checks.name(f"{field}.name", peer.name)
            checks.text(f"{field}.description", peer.description, 4096)
        if len({peer.name for peer in wanted.peers.peers}) < len(wanted.peers.peers):
            raise InvalidArgument.at("configuration.peers", "two peers have the same name; give each its own")
        await configuration.keep_bundles(self._file_sets, tenant, wanted)

    def configurator(self, instance: Instance, run: Run, applied: AgentConfiguration) -> Configurator:
        return Configurator(run.extensions, self._file_sets, instance.info.tenant, applied)

    async def apply(self, instance: Instance, run: Run, wanted: AgentConfiguration) -> None:
        """Adds to what a ready agent has. The caller holds the lock."""
        try:
            await self._apply(instance, run, wanted, instance.configuration, replay=False)
        finally:
            await self._instances.save(instance)

    async def replay(self, instance: Instance, run: Run) -> None:
        """Gives an agent that has just started all that is stored for it."""
        wanted = AgentConfiguration()
        if instance.runtime.default_model and run.extensions.offers("agent-config", "set"):
            wanted.config["model"] = instance.runtime.default_model
        wanted.MergeFrom(instance.configuration)
        instance.runtime.changelog_area = ""
        if wanted.ListFields():
            await self._apply(instance, run, wanted, AgentConfiguration(), replay=True)

    def note_card(self, instance: Instance, run: Run) -> None:
        info = instance.info
        info.card_json, info.protocol = run.card.text, run.card.protocol
        info.extensions[:] = [uri[:256] for uri in run.card.extensions][:256]

    async def withdraw(self, instance: Instance) -> None:
        """Takes back from a borrowed sandbox what no other instance in it needs."""
        sandbox_id = instance.info.sandbox_id
        others = [
            each for each in self._instances if each.info.sandbox_id == sandbox_id and each is not instance
        ]
        if not any(each.runtime.uses_gateway for each in others):
            await self._egress.withdraw(sandbox_id, MODELS)
        if not any(each.configuration.peers.peers for each in others):
            await self._egress.withdraw(sandbox_id, PEERS)

    def peer_base(self, instance: Instance, name: str) -> str:
        return f"{self.peers_url}/{instance.id}/{name}"

    async def _apply(
        self,
        instance: Instance,
        run: Run,
        wanted: AgentConfiguration,
        applied: AgentConfiguration,
        *,
        replay: bool,
    ) -> None:
        configurator = self.configurator(instance, run, applied)
        configurator.check(wanted)
        if wanted.peers.peers:
            await self._egress.grant(run.live, PEERS)
        await configurator.apply(wanted, self._peers(instance, wanted), replay=replay)
        instance.runtime.changelog_area = configurator.changelog_area or instance.runtime.changelog_area
        if wanted.skills or wanted.config.fields:
            # These change the card.
            run.use_card(await run.http.card())
            self.note_card(instance, run)

    def _peers(self, instance: Instance, wanted: AgentConfiguration) -> list[Json]:
        """Leaves out those that have been deleted since."""
        peers = []
        for peer in wanted.peers.peers:
            if (found := self._instances.by_id(peer.instance)) and found.info.card_json:
                card = card_for_peers(Card.parse(found.info.card_json.encode()))
                described = {"description": peer.description} if peer.description else {}
                peers.append(
                    {"name": peer.name, "url": self.peer_base(instance, peer.name), "card": card, **described}
                )
        return peers
