"""Checks that a running agent keeps to the protocol. No check needs a model."""

import asyncio
import contextlib
import secrets
import uuid
from collections.abc import Awaitable, Callable

from sandyard.errors import AgentError, NotFound, SandyardError
from sandyard.v1 import agent_extension_pb2 as pb
from sandyard.v1.agent_message_pb2 import AgentEvent, AgentMessage, AgentPart, AgentTaskState
from sandyard.v1.agent_pb2 import FileSet
from sandyard_server.agents.a2a.card import Card
from sandyard_server.agents.a2a.client import task_id_of
from sandyard_server.agents.a2a.json_values import Json, lenient, valid_text
from sandyard_server.agents.extensions.configuration import Configurator
from sandyard_server.agents.extensions.install import Recipe
from sandyard_server.agents.extensions.operations import short_name
from sandyard_server.agents.extensions.staging import temporary_area
from sandyard_server.agents.extensions.state import AgentState
from sandyard_server.agents.file_sets import FileSets, once
from sandyard_server.agents.run import Run
from sandyard_server.enums import word

_CHECK_SECONDS = 120
_CARD_FIELDS = {
    "name": str,
    "description": str,
    "version": str,
    "capabilities": dict,
    "defaultInputModes": list,
    "defaultOutputModes": list,
    "skills": list,
}


class _Skipped(Exception):
    pass


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise AgentError(problem, problem="check_failed")


class Validator:
    def __init__(self, run: Run, file_sets: FileSets, tenant: str, *, allow_changes: bool) -> None:
        self._run = run
        self._file_sets = file_sets
        self._tenant = tenant
        self._allow_changes = allow_changes
        self._call = run.extensions.call
        self._state = AgentState(run.extensions, file_sets.objects, tenant)
        self._name = f"sandyard-check-{secrets.token_hex(4)}"
        self._answer = AgentEvent()

    async def report(self) -> pb.ValidateAgentResponse:
        by_extension: dict[str, Callable[[], Awaitable[str]]] = {
            "agent-config": self._config,
            "mcp-config": self._mcp,
            "skill-config": self._skills,
            "trajectory": self._trajectory,
            "snapshot": self._snapshot,
            "peer-agents": self._peers,
            "triggers": self._triggers,
            "staging": self._staging,
            "attribution-probe": self._probe,
            "install": self._install,
        }
        steps: dict[str, Callable[[], Awaitable[str]]] = {
            "card": self._card,
            "message": self._message,
            "get task": self._get,
            "stream": self._stream,
        }
        for name in list(map(short_name, self._run.card.extensions))[:256]:
            steps[f"extension {name[:200]}"] = by_extension.get(name, _unknown)
        results = [await _try(name, step) for name, step in steps.items()]
        return pb.ValidateAgentResponse(
            checks=results, passed=all(r.result != pb.AgentCheck.RESULT_FAILED for r in results)
        )

    async def _card(self) -> str:
        card: Card = await self._run.http.card()
        # A 1.0 card leaves out what is empty.
        optional = ("skills", "capabilities") if card.protocol == "1.0" else ()
        wrong = [
            key
            for key, kind in _CARD_FIELDS.items()
            if not isinstance(card.document.get(key, kind() if key in optional else None), kind)
        ]
        _expect(not wrong, f"missing or of the wrong type: {', '.join(wrong)}")
        return f"A2A {card.protocol} at {card.rpc_path[:200]}"

    async def _message(self) -> str:
        self._answer = await self._run.client.send(_greeting(), wait=True)
        async for task in self._run.client.poll(self._answer.task):
            self._answer = AgentEvent(task=task)
        if self._answer.HasField("message"):
            return "answered with a message"
        _expect(self._answer.task.state, "its task is in no known state")
        return f"its task ended as {word(AgentTaskState, self._answer.task.state)}"

    async def _get(self) -> str:
        task = await self._run.client.get(self._task_id())
        _expect(
            (task.id, task.state) == (self._answer.task.id, self._answer.task.state),
            "the task came back changed",
        )
        try:
            await self._run.client.get(str(uuid.uuid4()))
        except NotFound:
            return "finds its task, and refuses an unknown one"
        raise AgentError("it returned a task that does not exist", problem="check_failed")

    async def _stream(self) -> str:
        if not self._run.card.streams:
            raise _Skipped("the card does not advertise streaming")
        count, task_ids = 0, set()
        async with contextlib.aclosing(self._run.client.stream(_greeting())) as events:
            async for event in events:
                count += 1
                task_ids.add(task_id_of(event))
                _expect(len(task_ids - {""}) <= 1, "its events belong to several tasks")
        return f"{count} events"

    async def _config(self) -> str:
        extensions = self._run.extensions
        forms = extensions.find("agent-config", "set").forms()
        if extensions.offers("agent-config", "get"):
            _expect(
                isinstance((await self._call("agent-config", "get")).get("config"), dict),
                "`get` gave no config",
            )
        elif not self._allow_changes:
            raise _Skipped("it has no `get`, and changes were not allowed")
        if self._allow_changes:
            await self._call("agent-config", "set", {"description": self._name})
            _expect(
                (await self._run.http.card()).document.get("description") == self._name,
                "`set` did not change its card",
            )
        return f"supports {', '.join(sorted(forms[0][1]))}"

    async def _mcp(self) -> str:
        server = pb.AgentConfiguration.McpServer(name=self._name, url=f"http://{self._name}.invalid/mcp")
        return await self._add_and_list(
            pb.AgentConfiguration(mcp_servers=[server]), "mcp-config", "list", "mcp_servers"
        )

    async def _skills(self) -> str:
        text = f"---\nname: {self._name}\ndescription: A check.\n---\nThere is nothing to do.\n"
        wanted, add = pb.AgentConfiguration(), self._run.extensions.find("skill-config", "add")
        if add.takes(["name", "description", "skill_md"]):
            wanted.skills.add(name=self._name, description="A check.", text=text)
        if add.takes(["name", "description", "skill_bundle"]):
            bundle = FileSet(
                files=[FileSet.File(path="SKILL.md", text=text.replace(self._name, f"{self._name}-b"))]
            )
            wanted.skills.add(name=f"{self._name}-b", description="A check.", bundle=bundle)
        return await self._add_and_list(wanted, "skill-config", "list", "skills")

    async def _peers(self) -> str:
        peers: list[Json] = [{"name": self._name, "url": f"http://{self._name}.invalid"}]
        wanted = pb.AgentConfiguration(peers=pb.AgentConfiguration.Peers())
        return await self._add_and_list(wanted, "peer-agents", "list", "peers", peers)

    async def _triggers(self) -> str:
        wanted = pb.AgentConfiguration()
        when: Json = {"type": "step", "turn": 1, "cmp": "eq"}
        actions = [{"type": "say", "text": self._name}]
        wanted.triggers.add().update({"id": self._name, "when": when, "actions": actions})
        done = await self._add_and_list(wanted, "triggers", "state", "triggers")
        if self._allow_changes:
            decision = await self._call("triggers", "decide", {"turn": 1, "context_id": self._name})
            _expect(self._name in str(decision.get("parts")), "a trigger that was due did not fire")
        return done

    async def _add_and_list(
        self,
        wanted: pb.AgentConfiguration,
        extension: str,
        operation: str,
        key: str,
        peers: list[Json] | None = None,
    ) -> str:
        if self._allow_changes:
            configurator = Configurator(
                self._run.extensions, self._file_sets, self._tenant, pb.AgentConfiguration()
            )
            await configurator.apply(wanted, peers or [])
        listed = (await self._call(extension, operation)).get(key)
        _expect(isinstance(listed, dict | list), f"`{operation}` gave no `{key}`")
        if not self._allow_changes:
            return f"lists its {key}; adding was not tried"
        _expect(self._name in str(listed), f"`{operation}` does not show what was added")
        return f"adds and lists {key}"

    async def _trajectory(self) -> str:
        reply = await self._state.trajectory(
            pb.GetAgentTrajectoryRequest(task_id=self._task_id(completed=True))
        )
        return f"{len(reply.json):,} bytes for its task"

    async def _snapshot(self) -> str:
        self._task_id(completed=True)
        saved = await self._state.save(pb.SaveAgentStateRequest(context_id=self._answer.task.context_id))
        loaded = await self._state.load(pb.LoadAgentStateRequest(state=saved, context_id=self._name))
        _expect(loaded == self._name, "`load` did not use the context id that it was given")
        return "saves a conversation and loads it again"

    async def _staging(self) -> str:
        data = b"sandyard staging check"
        async with temporary_area(self._run.extensions) as area:
            await area.offer("check", once(data), len(data))
            async with contextlib.aclosing(area.content("check")) as pieces:
                returned = b""
                async for piece in pieces:
                    _expect(
                        len(returned := returned + piece) <= len(data), "it gave back more than it was given"
                    )
        _expect(returned == data, "it gave back other bytes than it was given")
        return "stores an object and gives it back"

    async def _probe(self) -> str:
        _expect(
            "last_seen_attribution" in await self._call("attribution-probe", "probe"),
            "it gave no attribution",
        )
        return "answers"

    async def _install(self) -> str:
        params = self._run.extensions.params("install")
        kinds = [kind for kind in ("", "_host") if params.get(f"install_commands{kind}")]
        _expect(kinds, "it lists no commands")
        for kind in kinds:
            declared = {
                name: "x" for name in lenient(params, f"required_params{kind}", list) if isinstance(name, str)
            }
            Recipe.on(self._run.card, in_container=not kind).argv(declared)
        return "its commands use only the parameters that they declare; they were not run"

    def _task_id(self, *, completed: bool = False) -> str:
        task = self._answer.task
        if not task.id or (completed and word(AgentTaskState, task.state) != "completed"):
            raise _Skipped(f"it needs a {'completed ' if completed else ''}task, and the message gave none")
        return task.id


def _greeting() -> AgentMessage:
    return AgentMessage(id=str(uuid.uuid4()), parts=[AgentPart(text="Reply with the word OK.")])


async def _unknown() -> str:
    raise _Skipped("there is no check for this extension")


async def _try(name: str, step: Callable[[], Awaitable[str]]) -> pb.AgentCheck:
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            result, detail = pb.AgentCheck.RESULT_PASSED, await step()
    except _Skipped as reason:
        result, detail = pb.AgentCheck.RESULT_SKIPPED, str(reason)
    except TimeoutError:
        result, detail = pb.AgentCheck.RESULT_FAILED, f"no answer in {_CHECK_SECONDS} seconds"
    except SandyardError as error:
        result, detail = pb.AgentCheck.RESULT_FAILED, error.message
    return pb.AgentCheck(name=name, result=result, detail=valid_text(detail[:1000]))
