"""What the audit log, metrics and traces learn of each call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from google.protobuf.message import Message

from sandyard_server.caller import Caller, Role


@dataclass(slots=True)
class Call:
    #: Such as `SandboxService/Exec`.
    method: str
    #: The least role that may make it.
    role: Role
    peer: str
    metadata: Mapping[str, str | bytes]
    start_ns: int
    #: None if it was not authenticated.
    caller: Caller | None = None
    #: Of a stream, the first message.
    request: Message | None = None
    #: Of a stream, the last message.
    reply: Message | None = None
    #: The name of the status code.
    code: str = "CANCELLED"


#: Called when a call has ended. It must be quick, and must not raise.
Observer = Callable[[Call], None]
