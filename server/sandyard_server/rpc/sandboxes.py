"""SandboxService: lifecycle, logs and providers."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from sandyard.v1 import sandbox_service_pb2 as pb
from sandyard.v1.process_pb2 import Heartbeat
from sandyard_server import checks
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.sandboxes.lifecycle import DEFAULT_GRACE

_NO_CHANGE = pb.WatchSandboxesResponse(heartbeat=Heartbeat())


class SandboxHandlers:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    @rpc(Role.NORMAL)
    async def CreateSandbox(
        self, request: pb.CreateSandboxRequest, caller: Caller
    ) -> pb.CreateSandboxResponse:
        return pb.CreateSandboxResponse(sandbox=await self._sandboxes.create(caller, request))

    @rpc(Role.READ_ONLY)
    async def GetSandbox(self, request: pb.GetSandboxRequest, caller: Caller) -> pb.GetSandboxResponse:
        return pb.GetSandboxResponse(sandbox=await self._sandboxes.get(caller, request.sandbox))

    @rpc(Role.READ_ONLY)
    async def ListSandboxes(
        self, request: pb.ListSandboxesRequest, caller: Caller
    ) -> pb.ListSandboxesResponse:
        found, token = await self._sandboxes.page(
            caller, request.labels, request.states, request.page_size, request.page_token
        )
        return pb.ListSandboxesResponse(sandboxes=found, next_page_token=token)

    @rpc(Role.READ_ONLY)
    async def CountSandboxes(
        self, request: pb.CountSandboxesRequest, caller: Caller
    ) -> pb.CountSandboxesResponse:
        return pb.CountSandboxesResponse(
            count=await self._sandboxes.count(caller, request.labels, request.states)
        )

    @rpc(Role.NORMAL)
    async def UpdateSandbox(
        self, request: pb.UpdateSandboxRequest, caller: Caller
    ) -> pb.UpdateSandboxResponse:
        return pb.UpdateSandboxResponse(sandbox=await self._sandboxes.update(caller, request))

    @rpc(Role.NORMAL)
    async def StopSandbox(self, request: pb.StopSandboxRequest, caller: Caller) -> pb.StopSandboxResponse:
        grace = checks.seconds("grace", request.grace, 600, allow_zero=True)
        grace = grace if request.HasField("grace") else DEFAULT_GRACE
        return pb.StopSandboxResponse(sandbox=await self._sandboxes.stop(caller, request.sandbox, grace))

    @rpc(Role.NORMAL)
    async def StartSandbox(self, request: pb.StartSandboxRequest, caller: Caller) -> pb.StartSandboxResponse:
        return pb.StartSandboxResponse(sandbox=await self._sandboxes.start(caller, request.sandbox))

    @rpc(Role.NORMAL)
    async def DeleteSandbox(
        self, request: pb.DeleteSandboxRequest, caller: Caller
    ) -> pb.DeleteSandboxResponse:
        if request.create_request_id:
            deleting = self._sandboxes.delete_by_request(
                caller, request.create_request_id, force=request.force
            )
        else:
            deleting = self._sandboxes.delete(caller, request.sandbox, force=request.force)
        return pb.DeleteSandboxResponse(sandbox=await deleting)

    @rpc(Role.READ_ONLY, heartbeat=_NO_CHANGE)
    async def WatchSandboxes(
        self, request: pb.WatchSandboxesRequest, caller: Caller
    ) -> AsyncIterator[pb.WatchSandboxesResponse]:
        async with aclosing(self._sandboxes.watch(caller, request.sandbox, request.labels)) as changes:
            async for sandbox in changes:
                yield _NO_CHANGE if sandbox is None else pb.WatchSandboxesResponse(sandbox=sandbox)

    @rpc(Role.READ_ONLY)
    async def GetSandboxStats(
        self, request: pb.GetSandboxStatsRequest, caller: Caller
    ) -> pb.GetSandboxStatsResponse:
        return pb.GetSandboxStatsResponse(stats=await self._sandboxes.stats(caller, request.sandbox))

    @rpc(Role.READ_ONLY, heartbeat=pb.StreamLogsResponse(heartbeat=Heartbeat()))
    async def StreamLogs(
        self, request: pb.StreamLogsRequest, caller: Caller
    ) -> AsyncIterator[pb.StreamLogsResponse]:
        tail = request.tail if request.HasField("tail") else None
        entries = self._sandboxes.read_log(
            caller, request.sandbox, after=request.after_sequence, tail=tail, follow=request.follow
        )
        async with aclosing(entries):
            async for entry in entries:
                yield pb.StreamLogsResponse(entry=entry)

    @rpc(Role.READ_ONLY)
    async def ListProviders(
        self, request: pb.ListProvidersRequest, caller: Caller
    ) -> pb.ListProvidersResponse:
        return pb.ListProvidersResponse(providers=await self._sandboxes.selector.describe())
