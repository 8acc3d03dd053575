"""A handle on one deployed agent."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Self, Unpack

from sandyard._agent_messages import Answer, MessageOptions, Part, make_message
from sandyard._async.agent_extensions import AsyncAgentExtensions
from sandyard._async.agent_objects import AsyncAgentObjects
from sandyard._command import check_keywords
from sandyard._fields import Seconds, build, duration, enum_word
from sandyard.v1 import agent_message_pb2 as talk
from sandyard.v1 import agent_service_pb2 as service
from sandyard.v1.agent_pb2 import AgentInstance, AgentState
from sandyard.v1.sandbox_pb2 import LogEntry


class AsyncAgent(AsyncAgentExtensions):
    """An instance. Leaving a `with` block deletes it only if this handle deployed it."""

    def __init__(self, objects: AsyncAgentObjects, info: AgentInstance, *, owned: bool = False) -> None:
        super().__init__(objects, info)
        self.owned = owned

    def __repr__(self) -> str:
        return f"<agent {self.info.agent} {self.id} {self.state}>"

    @property
    def state(self) -> str:
        """`deploying`, `ready`, `starting`, `stopped` or `failed`."""
        return enum_word(AgentState, self.info.state)

    @property
    def card(self) -> Any:
        """The card as the agent gave it. A handle from a listing has none until `refresh`."""
        return json.loads(self.info.card_json or "null")

    async def send(
        self,
        *parts: Part,
        wait: bool = True,
        timeout: Seconds | None = None,
        **options: Unpack[MessageOptions],
    ) -> Answer:
        """Sends text, data (a dict) or files, and waits until the task has ended or needs input."""
        check_keywords(options, MessageOptions.__annotations__)
        request = talk.SendAgentMessageRequest(
            instance=self.id,
            message=make_message(parts, options),
            return_immediately=not wait,
            timeout=duration(timeout, "timeout"),
        )
        # A server that restarts forgets message ids, so only the caller can decide to send one again.
        reply = await self._rpc.call(self._stub.SendAgentMessage, request, repeatable=False)
        return Answer(
            talk.AgentEvent(task=reply.task)
            if reply.HasField("task")
            else talk.AgentEvent(message=reply.message)
        )

    async def stream(
        self, *parts: Part, timeout: Seconds | None = None, **options: Unpack[MessageOptions]
    ) -> AsyncGenerator[Answer, None]:
        """Sends a message and yields each update. After a drop, `attach` picks the task up again."""
        check_keywords(options, MessageOptions.__annotations__)
        request = talk.StreamAgentMessageRequest(
            instance=self.id, message=make_message(parts, options), timeout=duration(timeout, "timeout")
        )
        async with aclosing(
            self._rpc.stream(self._stub.StreamAgentMessage, request, resumable=False)
        ) as replies:
            async for reply in replies:
                if not reply.event.HasField("heartbeat"):
                    yield Answer(reply.event)

    async def attach(self, task_id: str) -> AsyncGenerator[Answer, None]:
        """Yields the whole task, then its updates until it has ended or needs input."""
        request = build(talk.AttachAgentTaskRequest, instance=self.id, task_id=task_id)
        async with aclosing(self._rpc.stream(self._stub.AttachAgentTask, request)) as replies:
            async for reply in replies:
                if not reply.event.HasField("heartbeat"):
                    yield Answer(reply.event)

    async def task(self, task_id: str, *, history_length: int | None = None) -> Answer:
        request = build(
            talk.GetAgentTaskRequest, instance=self.id, task_id=task_id, history_length=history_length
        )
        return Answer(talk.AgentEvent(task=(await self._rpc.call(self._stub.GetAgentTask, request)).task))

    async def cancel(self, task_id: str) -> Answer:
        request = build(talk.CancelAgentTaskRequest, instance=self.id, task_id=task_id)
        return Answer(talk.AgentEvent(task=(await self._rpc.call(self._stub.CancelAgentTask, request)).task))

    async def url(self, *, rotate: bool = False) -> str:
        """An address for any A2A client. It holds a token, so treat it as a credential."""
        return (await self.access(rotate=rotate)).url

    async def access(self, *, rotate: bool = False) -> service.GetAgentUrlResponse:
        """The same, and also the address without the token, for clients that send it as a header."""
        return await self._rpc.call(
            self._stub.GetAgentUrl, service.GetAgentUrlRequest(instance=self.id, rotate=rotate)
        )

    async def logs(self, *, tail: int | None = None, follow: bool = False) -> AsyncGenerator[LogEntry, None]:
        """The agent's output and the events of its life. `follow` goes on until it is deleted."""
        request = build(service.StreamAgentLogsRequest, instance=self.id, tail=tail, follow=follow)
        async with aclosing(self._rpc.stream(self._stub.StreamAgentLogs, request)) as replies:
            async for reply in replies:
                if reply.HasField("entry"):
                    request.after_sequence = reply.entry.sequence
                    yield reply.entry

    async def refresh(self) -> Self:
        request = service.GetAgentInstanceRequest(instance=self.id)
        self.info = (await self._rpc.call(self._stub.GetAgentInstance, request)).instance
        return self

    async def update(self, *, ttl: Seconds) -> None:
        """Sets the lifetime, counted from now."""
        request = service.UpdateAgentInstanceRequest(instance=self.id, ttl=duration(ttl, "ttl"))
        self.info = (await self._rpc.call(self._stub.UpdateAgentInstance, request)).instance

    async def stop(self) -> None:
        """Ends the agent until the next request."""
        request = service.StopAgentInstanceRequest(instance=self.id)
        self.info = (await self._rpc.call(self._stub.StopAgentInstance, request)).instance

    async def start(self) -> None:
        request = service.StartAgentInstanceRequest(instance=self.id)
        self.info = (await self._rpc.call(self._stub.StartAgentInstance, request)).instance

    async def delete(self) -> None:
        """Ends the agent, and deletes its sandbox unless that is borrowed. A repeat succeeds."""
        await self._rpc.call(self._stub.DeleteAgentInstance, self._deletion())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *failure: object) -> None:
        if self.owned and kind is None:
            await self.delete()
        elif self.owned:
            await self._rpc.clean_up(self._stub.DeleteAgentInstance, self._deletion())

    def _deletion(self) -> service.DeleteAgentInstanceRequest:
        return service.DeleteAgentInstanceRequest(instance=self.id, allow_missing=True)
