# Generated from ../_async/handle.py by `make generate`. Do not edit.
"""What the parts of a sandbox's handle share."""

from sandyard._fields import enum_word
from sandyard._sync.transport import Transport
from sandyard.v1 import file_service_pb2_grpc as file_stubs
from sandyard.v1 import sandbox_pb2
from sandyard.v1.sandbox_service_pb2 import GetSandboxRequest


class Handle:
    def __init__(self, rpc: Transport, info: sandbox_pb2.Sandbox, *, owned: bool = False) -> None:
        self._rpc = rpc
        #: The server's record as it was last seen. `refresh` reads it again.
        self.info = info
        #: Whether leaving a `with` block deletes the sandbox. True for the handle that made it.
        self.owned = owned

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def name(self) -> str:
        return self.info.spec.name

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.info.spec.labels)

    @property
    def provider(self) -> str:
        return self.info.provider

    @property
    def state(self) -> str:
        """As last seen: `running`, `stopped`, `failed`, `deleted`, or a step between such as `stopping`."""
        return enum_word(sandbox_pb2.SandboxState, self.info.state)

    @property
    def _files(self) -> "file_stubs.FileServiceStub":
        stub: file_stubs.FileServiceStub = self._rpc.stub(file_stubs.FileServiceStub)
        return stub

    def refresh(self) -> sandbox_pb2.Sandbox:
        reply = self._rpc.call(self._rpc.sandboxes.GetSandbox, GetSandboxRequest(sandbox=self.id))
        self.info = reply.sandbox
        return self.info

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.state}>"
