"""Named workspaces: folders that outlive sandboxes."""

from __future__ import annotations

import builtins

from sandyard._async.transport import AsyncTransport
from sandyard._fields import build
from sandyard.v1 import file_service_pb2 as service
from sandyard.v1 import file_service_pb2_grpc as stubs
from sandyard.v1.workspace_pb2 import NamedWorkspace


class AsyncWorkspaces:
    """One is made on first use, by `create(workspace=NAME)` or a mount."""

    def __init__(self, rpc: AsyncTransport) -> None:
        self._rpc = rpc
        self._stub: stubs.FileServiceAsyncStub = rpc.stub(stubs.FileServiceStub)

    async def list(self) -> builtins.list[NamedWorkspace]:
        pages = self._rpc.pages(self._stub.ListWorkspaces, service.ListWorkspacesRequest(page_size=1000))
        return [workspace async for page in pages for workspace in page.workspaces]

    async def delete(self, name: str, *, missing_ok: bool = False) -> None:
        request = build(service.DeleteWorkspaceRequest, name=name, allow_missing=missing_ok)
        await self._rpc.call(self._stub.DeleteWorkspace, request, repeatable=missing_ok)
