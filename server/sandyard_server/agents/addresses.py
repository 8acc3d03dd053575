"""Each instance's A2A URL on the ingress."""

from sandyard.v1.agent_service_pb2 import GetAgentUrlResponse
from sandyard_server.agents.instance import Instance
from sandyard_server.network import Ingress

PREFIX = "agents"


class Addresses:
    def __init__(self, ingress: Ingress) -> None:
        self._ingress = ingress

    def token(self, instance: Instance) -> str:
        return self._ingress.token(f"agent {instance.id} {instance.runtime.token_epoch}")

    async def describe(self, instance: Instance) -> GetAgentUrlResponse:
        base, token = f"{await self._ingress.start()}/{PREFIX}/{instance.id}", self.token(instance)
        return GetAgentUrlResponse(url=f"{base}.{token}", bearer_url=base, token=token)
