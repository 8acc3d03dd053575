"""SandboxService's calls on ports."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from sandyard.v1 import port_pb2 as pb
from sandyard.v1.process_pb2 import Heartbeat
from sandyard_server.caller import Caller, Role
from sandyard_server.network import Ports
from sandyard_server.network.tunnel import tunnel
from sandyard_server.rpc.handler import rpc
from sandyard_server.sandboxes.service import Sandboxes


class PortHandlers:
    def __init__(self, sandboxes: Sandboxes, ports: Ports) -> None:
        self._sandboxes = sandboxes
        self._ports = ports

    @rpc(Role.NORMAL)
    async def ExposePort(self, request: pb.ExposePortRequest, caller: Caller) -> pb.ExposePortResponse:
        return pb.ExposePortResponse(exposure=await self._ports.expose(caller, request))

    @rpc(Role.READ_ONLY)
    async def ListPorts(self, request: pb.ListPortsRequest, caller: Caller) -> pb.ListPortsResponse:
        return pb.ListPortsResponse(exposures=await self._ports.exposures(caller, request.sandbox))

    @rpc(Role.NORMAL)
    async def RevokePort(self, request: pb.RevokePortRequest, caller: Caller) -> pb.RevokePortResponse:
        await self._ports.revoke(caller, request.sandbox, request.exposure_id)
        return pb.RevokePortResponse()

    @rpc(Role.NORMAL, heartbeat=pb.TunnelPortResponse(heartbeat=Heartbeat()))
    async def TunnelPort(
        self, requests: AsyncIterator[pb.TunnelPortRequest], caller: Caller
    ) -> AsyncGenerator[pb.TunnelPortResponse, None]:
        async with aclosing(tunnel(self._sandboxes, caller, requests)) as responses:
            async for response in responses:
                yield response
