"""Saved files. `create(snapshot=ID)` restores them."""

from __future__ import annotations

import builtins
from collections.abc import AsyncGenerator, Mapping

from sandyard._async.archives import archive_pieces, save
from sandyard._async.primitives import Source
from sandyard._async.transport import AsyncTransport
from sandyard._async.upload import AsyncUpload
from sandyard._fields import build, new_id
from sandyard._paths import LocalPath
from sandyard._sources import Progress
from sandyard.v1 import snapshot_service_pb2 as service
from sandyard.v1 import snapshot_service_pb2_grpc as stubs


class AsyncSnapshots:
    def __init__(self, rpc: AsyncTransport) -> None:
        self._rpc = rpc
        self._stub: stubs.SnapshotServiceAsyncStub = rpc.stub(stubs.SnapshotServiceStub)

    async def get(self, snapshot: str) -> service.Snapshot:
        request = build(service.GetSnapshotRequest, snapshot=snapshot)
        return (await self._rpc.call(self._stub.GetSnapshot, request)).snapshot

    async def list(
        self, labels: Mapping[str, str] | None = None, *, sandbox: str | None = None
    ) -> builtins.list[service.Snapshot]:
        request = build(service.ListSnapshotsRequest, labels=labels, sandbox=sandbox, page_size=1000)
        pages = self._rpc.pages(self._stub.ListSnapshots, request)
        return [snapshot async for page in pages for snapshot in page.snapshots]

    async def delete(self, snapshot: str, *, missing_ok: bool = False) -> None:
        """What was made from the snapshot is unharmed."""
        request = build(service.DeleteSnapshotRequest, snapshot=snapshot, allow_missing=missing_ok)
        await self._rpc.call(self._stub.DeleteSnapshot, request, repeatable=missing_ok)

    async def export(self, snapshot: str, local: LocalPath, *, progress: Progress | None = None) -> None:
        """Writes a workspace snapshot to a file, which appears only once it is whole."""
        total = (await self.get(snapshot)).size_bytes
        await save(self.stream(snapshot), local, progress=progress, total=total or None)

    def stream(self, snapshot: str) -> AsyncGenerator[bytes, None]:
        """The same in pieces. It is whole only if the iteration ends without an error."""
        request = build(service.ExportSnapshotRequest, snapshot=snapshot)
        return archive_pieces(self._rpc, self._stub.ExportSnapshot, request)

    async def load(
        self,
        archive: LocalPath | Source,
        *,
        labels: Mapping[str, str] | None = None,
        request_id: str | None = None,
        progress: Progress | None = None,
    ) -> service.Snapshot:
        """Imports an export: its path, or its content."""
        header = build(service.ImportSnapshotRequest.Header, labels=labels, request_id=request_id or new_id())
        request = service.ImportSnapshotRequest(header=header)
        upload = AsyncUpload(self._rpc, self._stub.ImportSnapshot, request, progress=progress)
        return (await upload.send_archive(archive)).snapshot
