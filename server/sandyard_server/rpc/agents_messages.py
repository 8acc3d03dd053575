"""AgentService: messages and tasks. Each of these may wake an agent, so none is open to a read-only token."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandyard.v1 import agent_message_pb2 as pb
from sandyard.v1.process_pb2 import Heartbeat
from sandyard_server.agents.conversations import Conversations
from sandyard_server.agents.service import Agents
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc

_HEARTBEAT = pb.AgentEvent(heartbeat=Heartbeat())


class AgentMessageHandlers:
    def __init__(self, agents: Agents, conversations: Conversations) -> None:
        self._find = agents.find
        self._conversations = conversations

    @rpc(Role.NORMAL)
    async def SendAgentMessage(
        self, request: pb.SendAgentMessageRequest, caller: Caller
    ) -> pb.SendAgentMessageResponse:
        return await self._conversations.send(self._find(caller, request.instance), request)

    @rpc(Role.NORMAL, heartbeat=pb.StreamAgentMessageResponse(event=_HEARTBEAT))
    async def StreamAgentMessage(
        self, request: pb.StreamAgentMessageRequest, caller: Caller
    ) -> AsyncGenerator[pb.StreamAgentMessageResponse, None]:
        async with aclosing(
            self._conversations.stream(self._find(caller, request.instance), request)
        ) as events:
            async for event in events:
                yield pb.StreamAgentMessageResponse(event=event)

    @rpc(Role.NORMAL)
    async def GetAgentTask(self, request: pb.GetAgentTaskRequest, caller: Caller) -> pb.GetAgentTaskResponse:
        length = request.history_length if request.HasField("history_length") else None
        task = await self._conversations.get(self._find(caller, request.instance), request.task_id, length)
        return pb.GetAgentTaskResponse(task=task)

    @rpc(Role.NORMAL)
    async def CancelAgentTask(
        self, request: pb.CancelAgentTaskRequest, caller: Caller
    ) -> pb.CancelAgentTaskResponse:
        task = await self._conversations.cancel(self._find(caller, request.instance), request.task_id)
        return pb.CancelAgentTaskResponse(task=task)

    @rpc(Role.NORMAL, heartbeat=pb.AttachAgentTaskResponse(event=_HEARTBEAT))
    async def AttachAgentTask(
        self, request: pb.AttachAgentTaskRequest, caller: Caller
    ) -> AsyncGenerator[pb.AttachAgentTaskResponse, None]:
        async with aclosing(
            self._conversations.attach(self._find(caller, request.instance), request.task_id)
        ) as events:
            async for event in events:
                yield pb.AttachAgentTaskResponse(event=event)
