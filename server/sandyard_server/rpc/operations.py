"""AdminService: pools and the reaper's dry run."""

from sandyard.v1 import admin_service_pb2 as pb
from sandyard_server import checks
from sandyard_server.caller import Caller, Role
from sandyard_server.operations.pools import Pools
from sandyard_server.operations.preview import preview_reap
from sandyard_server.rpc.handler import rpc
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.sandboxes.reaper import Reaper


class OperationHandlers:
    def __init__(self, sandboxes: Sandboxes, pools: Pools, reaper: Reaper) -> None:
        self._sandboxes = sandboxes
        self._pools = pools
        self._reaper = reaper

    @rpc(Role.ADMIN)
    async def SetPool(self, request: pb.SetPoolRequest, caller: Caller) -> pb.SetPoolResponse:
        return pb.SetPoolResponse(pool=await self._pools.set(caller, request))

    @rpc(Role.ADMIN)
    async def ListPools(self, request: pb.ListPoolsRequest, caller: Caller) -> pb.ListPoolsResponse:
        return pb.ListPoolsResponse(pools=self._pools.describe())

    @rpc(Role.ADMIN)
    async def PreviewReap(self, request: pb.PreviewReapRequest, caller: Caller) -> pb.PreviewReapResponse:
        within = checks.seconds("within", request.within, allow_zero=True)
        return await preview_reap(self._sandboxes, self._reaper, within)
