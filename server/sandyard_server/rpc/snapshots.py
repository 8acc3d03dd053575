"""SnapshotService."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from sandyard.v1 import snapshot_service_pb2 as pb
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc
from sandyard_server.rpc.uploads import Upload
from sandyard_server.snapshots import Forks, Snapshots


class SnapshotHandlers:
    def __init__(self, snapshots: Snapshots, forks: Forks) -> None:
        self._snapshots = snapshots
        self._forks = forks

    @rpc(Role.NORMAL)
    async def CreateSnapshot(
        self, request: pb.CreateSnapshotRequest, caller: Caller
    ) -> pb.CreateSnapshotResponse:
        return pb.CreateSnapshotResponse(snapshot=await self._snapshots.create(caller, request))

    @rpc(Role.READ_ONLY)
    async def GetSnapshot(self, request: pb.GetSnapshotRequest, caller: Caller) -> pb.GetSnapshotResponse:
        return pb.GetSnapshotResponse(snapshot=await self._snapshots.get(caller, request.snapshot))

    @rpc(Role.READ_ONLY)
    async def ListSnapshots(
        self, request: pb.ListSnapshotsRequest, caller: Caller
    ) -> pb.ListSnapshotsResponse:
        return await self._snapshots.page(caller, request)

    @rpc(Role.NORMAL)
    async def DeleteSnapshot(
        self, request: pb.DeleteSnapshotRequest, caller: Caller
    ) -> pb.DeleteSnapshotResponse:
        await self._snapshots.delete(caller, request)
        return pb.DeleteSnapshotResponse()

    # An export holds files that a path policy would keep from a read-only caller.
    @rpc(Role.NORMAL)
    async def ExportSnapshot(
        self, request: pb.ExportSnapshotRequest, caller: Caller
    ) -> AsyncGenerator[pb.ExportSnapshotResponse, None]:
        async with aclosing(self._snapshots.export(caller, request.snapshot)) as pieces:
            async for piece in pieces:
                yield pb.ExportSnapshotResponse(data=piece)

    @rpc(Role.NORMAL)
    async def ImportSnapshot(
        self, requests: AsyncIterator[pb.ImportSnapshotRequest], caller: Caller
    ) -> AsyncGenerator[pb.ImportSnapshotResponse, None]:
        upload = Upload(requests)
        header = await upload.header()
        async for reply in upload.replies(
            pb.ImportSnapshotResponse,
            "snapshot",
            lambda: self._snapshots.import_(caller, header, upload.data()),
        ):
            yield reply

    @rpc(Role.NORMAL)
    async def ForkSandbox(self, request: pb.ForkSandboxRequest, caller: Caller) -> pb.ForkSandboxResponse:
        return await self._forks.fork(caller, request)
