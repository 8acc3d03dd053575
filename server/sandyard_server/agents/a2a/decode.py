"""Reads A2A objects of any version. Real agents mix the forms, so each object is judged by itself."""

import base64
from typing import Any

from sandyard.v1.agent_message_pb2 import (
    AGENT_TASK_STATE_UNSPECIFIED,
    AgentArtifact,
    AgentEvent,
    AgentMessage,
    AgentPart,
    AgentTask,
    AgentTaskState,
)
from sandyard_server.agents.a2a.json_values import Json, fill_struct, fill_value, malformed, member, text

_KINDS = {
    "task": "task",
    "message": "message",
    "statusUpdate": "status-update",
    "artifactUpdate": "artifact-update",
}
_STATES = {name.removeprefix("AGENT_TASK_STATE_"): value for name, value in AgentTaskState.items()}


def event(result: Any) -> AgentEvent:
    """Reads the result of a send or a get, or one event of a stream."""
    kind, body = _unwrap(result)
    decoded = AgentEvent()
    if kind == "task":
        _task(decoded.task, body)
    elif kind == "message":
        message(decoded.message, body)
    elif kind == "status-update":
        status = member(body, "status", dict)
        decoded.status.task_id = text(body, "taskId")
        decoded.status.context_id = text(body, "contextId")
        decoded.status.state = _state(status)
        if said := member(status, "message", dict):
            message(decoded.status.message, said)
    else:
        decoded.artifact.task_id = text(body, "taskId")
        decoded.artifact.context_id = text(body, "contextId")
        decoded.artifact.append = member(body, "append", bool)
        decoded.artifact.last_chunk = member(body, "lastChunk", bool)
        _artifact(decoded.artifact.artifact, member(body, "artifact", dict))
    return decoded


def _unwrap(result: Any) -> tuple[str, Json]:
    if (kind := text(result, "kind")) in _KINDS.values():
        return kind, result
    if "status" in result:
        return ("status-update" if "taskId" in result else "task"), result
    if "parts" in result:
        return "message", result
    for key, kind in _KINDS.items():
        if body := member(result, key, dict):
            return kind, body
    raise malformed("it is not a task, a message or an update of a task")


def _state(status: Json) -> AgentTaskState.ValueType:
    name = text(status, "state").upper().replace("-", "_").removeprefix("TASK_STATE_")
    return _STATES.get(name.replace("CANCELLED", "CANCELED"), AGENT_TASK_STATE_UNSPECIFIED)


def _task(target: AgentTask, body: Json) -> None:
    status = member(body, "status", dict)
    target.id = text(body, "id")
    if not target.id:
        raise malformed("its task has no `id`")
    target.context_id = text(body, "contextId")
    target.state = _state(status)
    if said := member(status, "message", dict):
        message(target.status_message, said)
    for artifact in member(body, "artifacts", list):
        _artifact(target.artifacts.add(), artifact)
    for earlier in member(body, "history", list):
        message(target.history.add(), earlier)
    fill_struct(target.metadata, member(body, "metadata", dict))


def message(target: AgentMessage, body: Any) -> None:
    from_user = text(body, "role").lower().endswith("user")
    target.role = AgentMessage.ROLE_USER if from_user else AgentMessage.ROLE_AGENT
    target.id = text(body, "messageId")
    target.context_id = text(body, "contextId")
    target.task_id = text(body, "taskId")
    _contents(target, body)


def _artifact(target: AgentArtifact, body: Any) -> None:
    target.id = text(body, "artifactId")
    target.name = text(body, "name")
    target.description = text(body, "description")
    _contents(target, body)


def _contents(target: AgentMessage | AgentArtifact, body: Json) -> None:
    for part in member(body, "parts", list):
        _part(target.parts.add(), part)
    fill_struct(target.metadata, member(body, "metadata", dict))


def _part(target: AgentPart, body: Any) -> None:
    file = member(body, "file", dict)
    target.filename = text(body, "filename") or text(file, "name")
    target.media_type = text(body, "mediaType") or text(file, "mimeType")
    fill_struct(target.metadata, member(body, "metadata", dict))
    if body.get("text") is not None:
        target.text = text(body, "text")
    elif url := text(body, "url") or text(file, "uri"):
        target.url = url
    elif body.get("raw") is not None or file.get("bytes") is not None:
        target.file = _base64(text(body, "raw") or text(file, "bytes"))
    elif "data" in body:
        fill_value(target.data, body["data"])
    else:
        raise malformed("a part holds no text, data or file")


def _base64(encoded: str) -> bytes:
    """Either alphabet, padded or not, with or without line breaks."""
    bare = "".join(encoded.split()).rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise malformed("a file's bytes are not base64") from None
