"""The five A2A calls, in whichever version an agent's card declares."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

from sandyard.errors import (
    AgentError,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    SandyardError,
    Unsupported,
)
from sandyard.v1 import agent_message_pb2 as pb
from sandyard_server.agents.a2a import decode, encode, json_values
from sandyard_server.agents.a2a.card import Card
from sandyard_server.agents.a2a.event_stream import EventParser
from sandyard_server.agents.a2a.http import AgentHttp, excerpt, read
from sandyard_server.agents.a2a.json_values import Json, lenient, malformed

if TYPE_CHECKING:
    from aiohttp import ClientResponse

#: What fits, as protobuf, in a message that any gRPC client takes.
MAX_REPLY = 7 << 19
CALL_SECONDS = 60
_NEW_NAMES = {
    "message/send": "SendMessage",
    "message/stream": "SendStreamingMessage",
    "tasks/get": "GetTask",
    "tasks/cancel": "CancelTask",
    "tasks/resubscribe": "SubscribeToTask",
}
_ERRORS: dict[int, type[SandyardError]] = {
    -32001: NotFound,
    -32004: Unsupported,
    -32005: InvalidArgument,
    -32602: InvalidArgument,
}
RUNNING = (pb.AGENT_TASK_STATE_SUBMITTED, pb.AGENT_TASK_STATE_WORKING)


def task_id_of(event: pb.AgentEvent) -> str:
    return event.task.id or event.status.task_id or event.artifact.task_id


def is_last(event: pb.AgentEvent) -> bool:
    if event.HasField("artifact"):
        return False
    return event.HasField("message") or (event.task.state or event.status.state) not in RUNNING


class A2AClient:
    def __init__(self, http: AgentHttp, card: Card) -> None:
        self._http = http
        self._card = card

    async def send(self, message: pb.AgentMessage, *, wait: bool) -> pb.AgentEvent:
        """Returns a task or a message. An agent may ignore `wait`, either way."""
        setting: Json = {"returnImmediately": not wait}
        if self._card.protocol != "1.0":
            setting = {"blocking": wait, "acceptedOutputModes": []}
        params = {"message": encode.message(message, self._card.protocol), "configuration": setting}
        event = await self._call("message/send", params)
        if event.WhichOneof("event") not in ("task", "message"):
            raise malformed("it is neither a task nor a message")
        return event

    async def begin(self, message: pb.AgentMessage) -> AsyncGenerator[pb.AgentEvent, None]:
        """Yields a task or a message as early as the agent allows, and perhaps updates after that."""
        if self._card.protocol != "0.2" or not self._card.streams:
            yield await self.send(message, wait=False)
            return
        # A 0.2 agent makes every send wait, but names the task at the start of a stream.
        async with aclosing(self.stream(message)) as events:
            first = await anext(events)
            whole = first.WhichOneof("event") in ("task", "message")
            yield first if whole else pb.AgentEvent(task=await self.get(task_id_of(first)))
            async for event in events:
                yield event

    async def get(self, task_id: str, history_length: int | None = None) -> pb.AgentTask:
        history = {} if history_length is None else {"historyLength": history_length}
        task = await self._call_for_task("tasks/get", {"id": task_id, **history})
        if history_length is not None:
            # Some agents take zero for "all".
            del task.history[: max(0, len(task.history) - history_length)]
        return task

    async def cancel(self, task_id: str) -> pb.AgentTask:
        # A 0.2 agent would cancel a finished task, and later ones refuse a repeat.
        task = await self.get(task_id)
        if task.state == pb.AGENT_TASK_STATE_CANCELED:
            return task
        if task.state in (
            pb.AGENT_TASK_STATE_COMPLETED,
            pb.AGENT_TASK_STATE_FAILED,
            pb.AGENT_TASK_STATE_REJECTED,
        ):
            state = pb.AgentTaskState.Name(task.state).removeprefix("AGENT_TASK_STATE_").lower()
            raise AgentError(f"the task has already ended as {state}", problem="not_cancelable")
        return await self._call_for_task("tasks/cancel", {"id": task_id})

    async def stream(self, message: pb.AgentMessage) -> AsyncGenerator[pb.AgentEvent, None]:
        if not self._card.streams:
            yield (first := await self.send(message, wait=False))
            if not is_last(first):
                async for task in self.poll(first.task):
                    yield pb.AgentEvent(task=task)
            return
        last = None
        params = {"message": encode.message(message, self._card.protocol)}
        async with aclosing(self._events("message/stream", params)) as events:
            async for event in events:
                # An answer to a waiting task may begin with that task in its old state.
                stale = last is None and bool(message.task_id) and event.HasField("task") and is_last(event)
                last = event
                if stale:
                    continue
                yield event
                if is_last(event):
                    return
        # Some agents end a stream without saying so; the task itself shows whether anything is missing.
        if last is not None and (task_id := task_id_of(last)):
            ending = pb.AgentEvent(task=await self.get(task_id))
            if is_last(ending):
                yield ending
                return
        task_id = task_id_of(last) if last else ""
        raise AgentError(
            "the agent's event stream ended before its task had settled",
            problem="broken_stream",
            task_id=task_id,
        )

    async def follow(self, task_id: str) -> AsyncGenerator[pb.AgentEvent, None]:
        """Yields the whole task, then changes. Agents differ in what a new subscriber misses, so the
        last event is the whole task again."""
        task = await self.get(task_id)
        yield pb.AgentEvent(task=task)
        if task.state not in RUNNING:
            return
        if self._card.streams:
            try:
                async with aclosing(self._events("tasks/resubscribe", {"id": task_id})) as events:
                    async for event in events:
                        if is_last(event):
                            break
                        yield event
            except SandyardError as error:
                # It refuses if the task has ended meanwhile, or if it keeps no queue for it.
                if "rpc_code" not in error.details:
                    raise
        async for changed in self.poll(task):
            yield pb.AgentEvent(task=changed)

    async def poll(self, task: pb.AgentTask) -> AsyncGenerator[pb.AgentTask, None]:
        """Yields the task whenever it has changed, until it has settled."""
        pause = 0.002
        while task.state in RUNNING:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.5)
            before, task = task, await self.get(task.id)
            if task != before:
                yield task

    async def _call_for_task(self, method: str, params: Json) -> pb.AgentTask:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                event = await self._call(method, params)
        except TimeoutError:
            raise DeadlineExceeded(f"the agent did not answer {method} in {CALL_SECONDS} seconds") from None
        if not event.HasField("task"):
            raise malformed("it is not a task")
        return event.task

    async def _call(self, method: str, params: Json) -> pb.AgentEvent:
        async with self._http.request("POST", *self._request(method, params, "application/json")) as response:
            return await _whole_reply(response)

    async def _events(self, method: str, params: Json) -> AsyncGenerator[pb.AgentEvent, None]:
        async with self._http.request(
            "POST", *self._request(method, params, "text/event-stream")
        ) as response:
            if response.status != 200 or response.content_type != "text/event-stream":
                yield await _whole_reply(response)
                return
            parser = EventParser(MAX_REPLY)
            async for piece in response.content.iter_any():
                for data in parser.feed(piece):
                    if data.strip() != b"[DONE]":
                        yield await _read_aside(data)
            if parser.in_event:
                raise AgentError("the agent's event stream ended inside an event", problem="broken_stream")

    def _request(self, method: str, params: Json, accept: str) -> tuple[str, bytes, dict[str, str]]:
        headers = {"Content-Type": "application/json", "Accept": accept}
        if self._card.protocol == "1.0":
            method, headers["A2A-Version"] = _NEW_NAMES[method], "1.0"
            if self._card.tenant:
                params = params | {"tenant": self._card.tenant}
        body = json_values.encode({"jsonrpc": "2.0", "id": "1", "method": method, "params": params})
        return self._card.rpc_path, body, headers


async def _whole_reply(response: "ClientResponse") -> pb.AgentEvent:
    body = await read(response, MAX_REPLY)
    if response.status != 200 and b'"jsonrpc"' not in body:
        raise AgentError(f"the agent answered HTTP {response.status}: {excerpt(body)}", problem="http_error")
    return await _read_aside(body)


async def _read_aside(data: bytes) -> pb.AgentEvent:
    """A large reply can hold enough values to stall every other call."""
    return read_reply(data) if len(data) < 64 << 10 else await asyncio.to_thread(read_reply, data)


def read_reply(data: bytes) -> pb.AgentEvent:
    """Reads one JSON-RPC response, and raises the error that it holds."""
    try:
        reply = json_values.parse(data)
    except ValueError:
        raise malformed(f"it is not JSON: {excerpt(data)}") from None
    if error := json_values.member(reply, "error", dict):
        code = lenient(error, "code", int)
        said = excerpt(lenient(error, "message", str))
        raise _ERRORS.get(code, AgentError)(
            f"the agent answered with error {code}: {said}", problem="rpc_error", rpc_code=str(code)
        )
    event = decode.event(json_values.member(reply, "result", dict))
    if event.ByteSize() > MAX_REPLY:
        raise AgentError(f"the agent's reply is larger than {MAX_REPLY:,} bytes", problem="too_large")
    return event
