# Generated from ../_async/agent_objects.py by `make generate`. Do not edit.
"""What every agent call shares: the stub, and the way to send files."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from sandyard._agent_files import INLINE_BYTES, Files, pack
from sandyard._paths import LocalPath
from sandyard._sync import primitives
from sandyard._sync.transport import Transport
from sandyard._sync.upload import Upload
from sandyard.v1 import agent_pb2, agent_service_pb2_grpc

if TYPE_CHECKING:
    from sandyard.v1.agent_service_pb2_grpc import AgentServiceStub


class AgentObjects:
    """Bytes that the server keeps for agents: folders, trajectories and saved state."""

    def __init__(self, rpc: Transport) -> None:
        self.rpc = rpc

    @property
    def stub(self) -> AgentServiceStub:
        stub: AgentServiceStub = self.rpc.stub(agent_service_pb2_grpc.AgentServiceStub)
        return stub

    def upload(self, content: LocalPath | primitives.Source) -> agent_pb2.AgentObject:
        """Stores a local file, or the content that is given."""
        header = agent_pb2.UploadAgentObjectRequest(header=agent_pb2.UploadAgentObjectRequest.Header())
        return (Upload(self.rpc, self.stub.UploadAgentObject, header).send_archive(content)).object

    def download(self, object_id: str) -> Generator[bytes, None, None]:
        request = agent_pb2.DownloadAgentObjectRequest(object_id=object_id)
        with closing(self.rpc.stream(self.stub.DownloadAgentObject, request, resumable=False)) as replies:
            for reply in replies:
                yield reply.data

    def file_set(self, files: Files) -> agent_pb2.FileSet:
        """Packs files, and uploads them if they are too many for a request."""
        if isinstance(files, agent_pb2.FileSet):
            return files
        with primitives.run_blocking(pack, files) as archive:
            small = archive.tell() <= INLINE_BYTES
            archive.seek(0)
            if small:
                return agent_pb2.FileSet(tar=archive.read())
            return agent_pb2.FileSet(object_id=(self.upload(archive)).id)
