"""Handlers for manifests and named workspaces."""

from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial

from sandyard.v1 import file_service_pb2 as pb
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc
from sandyard_server.rpc.uploads import Upload
from sandyard_server.tasks import Tasks
from sandyard_server.workspace.manifest.feature import Manifests
from sandyard_server.workspace.mounts.named import NamedWorkspaces
from sandyard_server.workspace.staging import StagedArchives


class WorkspaceHandlers:
    def __init__(
        self, manifests: Manifests, staged: StagedArchives, named: NamedWorkspaces, tasks: Tasks
    ) -> None:
        self._manifests = manifests
        self._staged = staged
        self._named = named
        self._tasks = tasks

    @rpc(Role.NORMAL)
    async def ApplyManifest(
        self, request: pb.ApplyManifestRequest, caller: Caller
    ) -> pb.ApplyManifestResponse:
        work = self._manifests.apply(caller, request.sandbox, request.manifest)
        return pb.ApplyManifestResponse(commits=await self._tasks.run(work, "apply a manifest"))

    @rpc(Role.NORMAL)
    async def StageArchive(
        self, requests: AsyncIterator[pb.StageArchiveRequest], caller: Caller
    ) -> AsyncGenerator[pb.StageArchiveResponse, None]:
        upload = Upload(requests)
        await upload.header()
        stage = partial(self._staged.put, caller.tenant, upload.data())
        async for reply in upload.replies(pb.StageArchiveResponse, "staged_id", stage):
            yield reply

    @rpc(Role.READ_ONLY)
    async def ListWorkspaces(
        self, request: pb.ListWorkspacesRequest, caller: Caller
    ) -> pb.ListWorkspacesResponse:
        return await self._named.list_page(caller.tenant, request.page_size, request.page_token)

    @rpc(Role.NORMAL)
    async def DeleteWorkspace(
        self, request: pb.DeleteWorkspaceRequest, caller: Caller
    ) -> pb.DeleteWorkspaceResponse:
        work = self._named.delete(caller.tenant, request.name, missing_ok=request.allow_missing)
        await self._tasks.run(work, "delete a workspace")
        return pb.DeleteWorkspaceResponse()
