"""Writes A2A objects in the form of one version."""

import base64

from sandyard.errors import InvalidArgument
from sandyard.v1.agent_message_pb2 import AgentMessage, AgentPart, AgentTask, AgentTaskState
from sandyard_server.agents.a2a.json_values import Json, from_struct, from_value


def message(source: AgentMessage, protocol: str) -> Json:
    role = "agent" if source.role == AgentMessage.ROLE_AGENT else "user"
    form = {"role": f"ROLE_{role.upper()}"} if protocol == "1.0" else {"kind": "message", "role": role}
    parts = [_part(f"message.parts[{index}]", part, protocol) for index, part in enumerate(source.parts)]
    metadata = from_struct("message.metadata", source.metadata)
    optional = _present(contextId=source.context_id, taskId=source.task_id, metadata=metadata)
    return {"messageId": source.id, **form, "parts": parts, **optional}


def old_task(source: AgentTask) -> Json:
    """A task as A2A 0.3 has it."""
    state = AgentTaskState.Name(source.state).removeprefix("AGENT_TASK_STATE_").lower().replace("_", "-")
    status: Json = {"state": state.replace("unspecified", "unknown")}
    if source.HasField("status_message"):
        status["message"] = message(source.status_message, "0.3")
    artifacts = [
        {"artifactId": artifact.id, "parts": [_part("part", part, "0.3") for part in artifact.parts]}
        | _present(name=artifact.name, description=artifact.description)
        for artifact in source.artifacts
    ]
    history = [message(earlier, "0.3") for earlier in source.history]
    optional = _present(artifacts=artifacts, history=history, metadata=from_struct("task", source.metadata))
    return {"kind": "task", "id": source.id, "contextId": source.context_id, "status": status, **optional}


def _part(field: str, part: AgentPart, protocol: str) -> Json:
    metadata = _present(metadata=from_struct(f"{field}.metadata", part.metadata))
    kind = part.WhichOneof("content")
    if kind is None:
        raise InvalidArgument.at(field, "needs `text`, `data`, `file` or `url`")
    if kind == "data":
        content = from_value(f"{field}.data", part.data)
    else:
        content = base64.b64encode(part.file).decode() if kind == "file" else getattr(part, kind)
    if protocol == "1.0":
        about = _present(filename=part.filename, mediaType=part.media_type)
        return {"raw" if kind == "file" else kind: content, **about, **metadata}
    if kind in ("file", "url"):
        about = _present(name=part.filename, mimeType=part.media_type)
        return {"kind": "file", "file": {"bytes" if kind == "file" else "uri": content, **about}, **metadata}
    if kind == "data" and not isinstance(content, dict):
        raise InvalidArgument.at(
            f"{field}.data", f"must be an object for an agent that speaks A2A {protocol}"
        )
    return {"kind": kind, kind: content, **metadata}


def _present(**members: object) -> Json:
    return {key: value for key, value in members.items() if value}
