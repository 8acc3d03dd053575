"""What an agent has done: trajectories, saved conversations and changelogs."""

import itertools
import json

from sandyard.errors import AgentError, FailedPrecondition, InvalidArgument
from sandyard.v1 import agent_extension_pb2 as pb
from sandyard_server import checks
from sandyard_server.agents.a2a.json_values import Json, lenient, malformed, text
from sandyard_server.agents.extensions import staging
from sandyard_server.agents.extensions.operations import MAX_REPLY, Extensions
from sandyard_server.agents.extensions.staging import Area, temporary_area
from sandyard_server.agents.objects import MAX_OBJECT, Objects

MAX_ID = 256
_LIMITS = {"trajectory": 1 << 30, "workspace": MAX_OBJECT}


def required_id(field: str, value: str) -> str:
    if not checks.text(field, value, MAX_ID):
        raise InvalidArgument.at(field, "is required")
    return value


class AgentState:
    def __init__(self, extensions: Extensions, objects: Objects, tenant: str) -> None:
        self._extensions = extensions
        self._objects = objects
        self._tenant = tenant

    async def trajectory(self, request: pb.GetAgentTrajectoryRequest) -> pb.GetAgentTrajectoryResponse:
        subject = request.WhichOneof("subject") or "task_id"
        body: Json = {subject: required_id(subject, getattr(request, subject))}
        checks.between("limit", request.limit, 0, 1000)
        if request.HasField("after"):
            if request.as_object:
                raise InvalidArgument.at("as_object", "cannot be used together with `after`")
            body |= {"after": request.after} | ({"limit": request.limit} if request.limit else {})
        elif request.limit:
            raise InvalidArgument.at("limit", "needs `after`")
        if request.as_object:
            self._extensions.find("trajectory", "get").check([*body, "objects"])
            async with temporary_area(self._extensions) as area:
                limit = _LIMITS["trajectory"]
                body["objects"] = {"trajectory": area.invite("trajectory", limit, "application/json")}
                written = lenient(await self._extensions.call("trajectory", "get", body), "objects", dict)
                said = lenient(written, "trajectory", dict)
                stored = await area.collect("trajectory", self._objects, self._tenant, limit, said)
            return pb.GetAgentTrajectoryResponse(object=stored)
        reply = await self._extensions.call("trajectory", "get", body)
        if "after" not in body and "trajectory" not in reply:
            raise malformed("it holds no `trajectory`")
        encoded = json.dumps(reply if "after" in body else reply["trajectory"], separators=(",", ":"))
        if len(encoded) > MAX_REPLY:
            raise AgentError(
                f"the trajectory is larger than {MAX_REPLY:,} bytes; use `as_object`", problem="too_large"
            )
        return pb.GetAgentTrajectoryResponse(json=encoded)

    async def save(self, request: pb.SaveAgentStateRequest) -> pb.AgentSavedState:
        required_id("context_id", request.context_id)
        self._extensions.find("snapshot", "save")
        wanted = ["trajectory", "workspace"] if request.workspace else ["trajectory"]
        saved = pb.AgentSavedState()
        async with temporary_area(self._extensions) as area:
            grants = {name: area.invite(name, _LIMITS[name]) for name in wanted}
            reply = await self._extensions.call(
                "snapshot", "save", {"context_id": request.context_id, "objects": grants}
            )
            for name in wanted:
                if not (said := lenient(reply.get("objects"), name, dict)):
                    raise AgentError(f"the agent did not save its {name}", problem="extension_error")
                getattr(saved, name).CopyFrom(
                    await area.collect(name, self._objects, self._tenant, _LIMITS[name], said)
                )
        return saved

    async def load(self, request: pb.LoadAgentStateRequest) -> str:
        checks.text("context_id", request.context_id, MAX_ID)
        self._extensions.find("snapshot", "load")
        async with temporary_area(self._extensions) as area:
            grants = {
                name: await area.offer_object(
                    name, self._objects, self._tenant, f"state.{name}.id", getattr(request.state, name).id
                )
                for name in _LIMITS
                if name == "trajectory" or request.state.HasField("workspace")
            }
            target = {"target_context_id": request.context_id} if request.context_id else {}
            return text(
                await self._extensions.call("snapshot", "load", {"objects": grants, **target}), "context_id"
            )

    async def collect_changelog(self, area_id: str) -> list[pb.AgentIncrement]:
        if not area_id:
            raise FailedPrecondition("the agent's changelog is not on; set `changelog` with ConfigureAgent")
        area, increments, room = Area(self._extensions, area_id), [], staging.MAX_CHANGELOG
        for sequence, name in await area.changelog():
            stored = await area.collect(name, self._objects, self._tenant, min(room, MAX_OBJECT), {})
            room -= stored.size
            increments.append(pb.AgentIncrement(sequence=sequence, object=stored))
        return increments

    async def apply_changelog(self, request: pb.ApplyAgentChangelogRequest) -> pb.ApplyAgentChangelogResponse:
        checks.count("increments", request.increments, staging.MAX_INCREMENTS)
        checks.text("context_id", request.context_id, MAX_ID)
        if any(first.sequence >= second.sequence for first, second in itertools.pairwise(request.increments)):
            raise InvalidArgument.at("increments", "their sequence numbers must rise")
        self._extensions.find("snapshot", "apply-changelog")
        body: Json = {"increments": []}
        if request.resume_conversation:
            body["resume_conversation"] = True
        if request.context_id:
            body["target_context_id"] = request.context_id
        async with temporary_area(self._extensions) as area:
            for index, increment in enumerate(request.increments):
                field = f"increments[{index}].object.id"
                grant = await area.offer_object(
                    str(index), self._objects, self._tenant, field, increment.object.id
                )
                body["increments"].append({"sequence": increment.sequence, "object": grant})
            reply = await self._extensions.call("snapshot", "apply-changelog", body)
        if not isinstance(count := reply.get("count"), int) or not 0 <= count <= len(request.increments):
            raise malformed("it does not say how many increments were applied")
        return pb.ApplyAgentChangelogResponse(count=count, context_id=text(reply, "context_id"))
