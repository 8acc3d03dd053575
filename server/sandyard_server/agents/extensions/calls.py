"""The operations that pass JSON through and leave nothing to store."""

from sandyard.errors import InvalidArgument
from sandyard.v1 import agent_extension_pb2 as pb
from sandyard_server import checks
from sandyard_server.agents.a2a.json_values import Json, fill_value, from_struct
from sandyard_server.agents.extensions.operations import Extensions
from sandyard_server.agents.extensions.state import MAX_ID


async def decide_triggers(
    extensions: Extensions, request: pb.DecideAgentTriggersRequest
) -> pb.DecideAgentTriggersResponse:
    checks.between("turn", request.turn, 1, 2**32)
    checks.text("solver_message", request.solver_message, checks.MIB)
    checks.text("context_id", request.context_id, MAX_ID)
    optional: Json = {
        "solver_message": request.solver_message,
        "context_id": request.context_id,
        "env_triggers": from_struct("env_triggers", request.env_triggers),
    }
    body = {"turn": request.turn} | {key: value for key, value in optional.items() if value}
    reply = pb.DecideAgentTriggersResponse()
    fill_value(reply.decision, await extensions.call("triggers", "decide", body))
    return reply


async def call_any(
    extensions: Extensions, request: pb.CallAgentExtensionRequest
) -> pb.CallAgentExtensionResponse:
    for field in ("extension", "operation"):
        if not checks.text(field, getattr(request, field), 256):
            raise InvalidArgument.at(field, "is required")
    reply, body = pb.CallAgentExtensionResponse(), from_struct("body", request.body)
    fill_value(reply.result, await extensions.call_for_any(request.extension, request.operation, body))
    return reply
