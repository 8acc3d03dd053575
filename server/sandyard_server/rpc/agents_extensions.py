"""AgentService: extensions, tools, files and validation."""

from sandyard.v1 import agent_extension_pb2 as pb
from sandyard_server.agents import equipment
from sandyard_server.agents.extensions import calls
from sandyard_server.agents.service import Agents
from sandyard_server.agents.validation import Validator
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc


class AgentExtensionHandlers:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    @rpc(Role.NORMAL)
    async def ConfigureAgent(
        self, request: pb.ConfigureAgentRequest, caller: Caller
    ) -> pb.ConfigureAgentResponse:
        return await self._agents.configure(caller, request)

    @rpc(Role.NORMAL)
    async def DecideAgentTriggers(
        self, request: pb.DecideAgentTriggersRequest, caller: Caller
    ) -> pb.DecideAgentTriggersResponse:
        async with self._agents.use(caller, request.instance) as run:
            return await calls.decide_triggers(run.extensions, request)

    @rpc(Role.NORMAL)
    async def GetAgentTrajectory(
        self, request: pb.GetAgentTrajectoryRequest, caller: Caller
    ) -> pb.GetAgentTrajectoryResponse:
        async with self._agents.state_of(caller, request.instance) as state:
            return await state.trajectory(request)

    @rpc(Role.NORMAL)
    async def SaveAgentState(
        self, request: pb.SaveAgentStateRequest, caller: Caller
    ) -> pb.SaveAgentStateResponse:
        async with self._agents.state_of(caller, request.instance) as state:
            return pb.SaveAgentStateResponse(state=await state.save(request))

    @rpc(Role.NORMAL)
    async def LoadAgentState(
        self, request: pb.LoadAgentStateRequest, caller: Caller
    ) -> pb.LoadAgentStateResponse:
        async with self._agents.state_of(caller, request.instance) as state:
            return pb.LoadAgentStateResponse(context_id=await state.load(request))

    @rpc(Role.NORMAL)
    async def CollectAgentChangelog(
        self, request: pb.CollectAgentChangelogRequest, caller: Caller
    ) -> pb.CollectAgentChangelogResponse:
        async with self._agents.state_of(caller, request.instance) as state:
            area = self._agents.find(caller, request.instance).runtime.changelog_area
            return pb.CollectAgentChangelogResponse(increments=await state.collect_changelog(area))

    @rpc(Role.NORMAL)
    async def ApplyAgentChangelog(
        self, request: pb.ApplyAgentChangelogRequest, caller: Caller
    ) -> pb.ApplyAgentChangelogResponse:
        async with self._agents.state_of(caller, request.instance) as state:
            return await state.apply_changelog(request)

    @rpc(Role.NORMAL)
    async def CallAgentExtension(
        self, request: pb.CallAgentExtensionRequest, caller: Caller
    ) -> pb.CallAgentExtensionResponse:
        async with self._agents.use(caller, request.instance) as run:
            return await calls.call_any(run.extensions, request)

    @rpc(Role.NORMAL)
    async def InstallAgentTool(
        self, request: pb.InstallAgentToolRequest, caller: Caller
    ) -> pb.InstallAgentToolResponse:
        async with self._agents.use(caller, request.instance) as run:
            return pb.InstallAgentToolResponse(
                path=await equipment.install_tool(self._agents.file_sets, run.live, request)
            )

    @rpc(Role.NORMAL)
    async def LoadAgentFiles(
        self, request: pb.LoadAgentFilesRequest, caller: Caller
    ) -> pb.LoadAgentFilesResponse:
        async with self._agents.use(caller, request.instance) as run:
            return await equipment.load_files(self._agents.file_sets, run.live, request)

    @rpc(Role.NORMAL)
    async def ValidateAgent(
        self, request: pb.ValidateAgentRequest, caller: Caller
    ) -> pb.ValidateAgentResponse:
        async with self._agents.use(caller, request.instance) as run:
            return await Validator(
                run, self._agents.file_sets, caller.tenant, allow_changes=request.allow_changes
            ).report()
