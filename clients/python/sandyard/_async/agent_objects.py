"""What every agent call shares: the stub, and the way to send files."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

from sandyard._agent_files import INLINE_BYTES, Files, pack
from sandyard._async import primitives
from sandyard._async.transport import AsyncTransport
from sandyard._async.upload import AsyncUpload
from sandyard._paths import LocalPath
from sandyard.v1 import agent_pb2, agent_service_pb2_grpc

if TYPE_CHECKING:
    from sandyard.v1.agent_service_pb2_grpc import AgentServiceAsyncStub


class AsyncAgentObjects:
    """Bytes that the server keeps for agents: folders, trajectories and saved state."""

    def __init__(self, rpc: AsyncTransport) -> None:
        self.rpc = rpc

    @property
    def stub(self) -> AgentServiceAsyncStub:
        stub: AgentServiceAsyncStub = self.rpc.stub(agent_service_pb2_grpc.AgentServiceStub)
        return stub

    async def upload(self, content: LocalPath | primitives.Source) -> agent_pb2.AgentObject:
        """Stores a local file, or the content that is given."""
        header = agent_pb2.UploadAgentObjectRequest(header=agent_pb2.UploadAgentObjectRequest.Header())
        return (await AsyncUpload(self.rpc, self.stub.UploadAgentObject, header).send_archive(content)).object

    async def download(self, object_id: str) -> AsyncGenerator[bytes, None]:
        request = agent_pb2.DownloadAgentObjectRequest(object_id=object_id)
        async with aclosing(
            self.rpc.stream(self.stub.DownloadAgentObject, request, resumable=False)
        ) as replies:
            async for reply in replies:
                yield reply.data

    async def file_set(self, files: Files) -> agent_pb2.FileSet:
        """Packs files, and uploads them if they are too many for a request."""
        if isinstance(files, agent_pb2.FileSet):
            return files
        with await primitives.run_blocking(pack, files) as archive:
            small = archive.tell() <= INLINE_BYTES
            archive.seek(0)
            if small:
                return agent_pb2.FileSet(tar=archive.read())
            return agent_pb2.FileSet(object_id=(await self.upload(archive)).id)
