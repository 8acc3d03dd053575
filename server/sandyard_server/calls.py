"""What the audit log, metrics and traces learn of each call."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from sandyard_server.caller import Caller, Role

_MAX_TARGET = 256
#: Fields that say what a call is about. Nothing else of a request is recorded.
_TARGET_FIELDS = {
    *("id", "name", "tenant", "profile", "reference", "path", "source", "target"),
    *("sandbox", "sandbox_id", "process_id", "snapshot", "agent", "instance"),
}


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


def targets(call: Call) -> dict[str, str]:
    """The ids, names and paths that a call was about, by field."""
    messages = (message for message in (call.request, call.reply) if message is not None)
    return {name: value for message in messages for name, value in _targets(message)}


def _targets(message: Message) -> Iterator[tuple[str, str]]:
    """Looks one level down too, where headers of streams and replies' resources sit."""
    names, parts = _layout(message.DESCRIPTOR)
    for name in names:
        if value := getattr(message, name):
            yield name, value[:_MAX_TARGET]
    for part, inner_names in parts:
        if message.HasField(part):
            inner = getattr(message, part)
            for name in inner_names:
                if value := getattr(inner, name):
                    yield part if name == "id" else f"{part}.{name}", value[:_MAX_TARGET]


@cache
def _layout(kind: Descriptor) -> tuple[list[str], list[tuple[str, list[str]]]]:
    def names(of: Descriptor) -> list[str]:
        text = (f for f in of.fields if f.type == FieldDescriptor.TYPE_STRING and not f.is_repeated)
        return [field.name for field in text if field.name in _TARGET_FIELDS]

    nested = [(f.name, names(f.message_type)) for f in kind.fields if f.message_type and not f.is_repeated]
    return names(kind), [part for part in nested if part[1]]
