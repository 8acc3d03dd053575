"""What is said to an agent, and what it answers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from google.protobuf.struct_pb2 import Struct, Value

from sandyard._fields import build, enum_word, new_id
from sandyard.errors import InvalidArgument
from sandyard.v1.agent_message_pb2 import AgentEvent, AgentMessage, AgentPart, AgentTask, AgentTaskState

#: Text, JSON data, a file's bytes, or the protocol's own form.
Part: TypeAlias = str | Mapping[str, Any] | bytes | AgentPart


class MessageOptions(TypedDict, total=False):
    #: Continues a conversation.
    context_id: str | None
    #: Answers a task that waits for input.
    task_id: str | None
    #: Makes a repeat harmless.
    message_id: str | None
    metadata: Mapping[str, Any] | None


def struct(field: str, value: Mapping[str, Any] | None) -> Struct | None:
    try:
        return None if value is None else ParseDict(dict(value), Struct())
    except (ParseError, TypeError, ValueError) as error:
        raise InvalidArgument.at(field, f"is not JSON data ({error})") from None


def plain(value: Value) -> Any:
    return MessageToDict(value)


def make_message(parts: Iterable[Part], options: MessageOptions) -> AgentMessage:
    def part(content: Part) -> AgentPart:
        if isinstance(content, AgentPart):
            return content
        if isinstance(content, Mapping):
            return AgentPart(data=Value(struct_value=struct("parts", content)))
        return build(AgentPart, **{"file" if isinstance(content, bytes) else "text": content})

    return build(
        AgentMessage,
        id=options.get("message_id") or new_id(),
        parts=[part(content) for content in parts],
        context_id=options.get("context_id"),
        task_id=options.get("task_id"),
        metadata=struct("metadata", options.get("metadata")),
    )


@dataclass(frozen=True)
class Answer:
    """A task, a plain message, or one update of a task."""

    info: AgentEvent

    @property
    def kind(self) -> str:
        """`task`, `message`, `status` or `artifact`."""
        return self.info.WhichOneof("event") or ""

    @property
    def task(self) -> AgentTask | None:
        return self.info.task if self.kind == "task" else None

    @property
    def task_id(self) -> str:
        return self.info.task.id or self.info.status.task_id or self.info.artifact.task_id

    @property
    def context_id(self) -> str:
        return str(getattr(self.info, self.kind).context_id)

    @property
    def state(self) -> str:
        """Such as `working`, `input_required`, `completed` or `failed`. A plain message is `completed`."""
        if self.kind in ("message", "artifact"):
            return "completed" if self.kind == "message" else "working"
        return enum_word(AgentTaskState, self.info.task.state or self.info.status.state)

    @property
    def parts(self) -> list[AgentPart]:
        """What the agent says: for a task, its artifacts, or else the message that came with its state."""
        info = self.info
        produced = [part for artifact in info.task.artifacts for part in artifact.parts]
        said = (info.message, info.task.status_message, info.status.message, info.artifact.artifact)
        spoken = [part for holder in said for part in holder.parts]
        return produced if produced and (self.state == "completed" or not spoken) else spoken

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)

    @property
    def data(self) -> list[Any]:
        return [plain(part.data) for part in self.parts if part.HasField("data")]
