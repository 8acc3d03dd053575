"""AgentService: definitions, objects and instances."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from sandyard.v1 import agent_pb2 as pb
from sandyard.v1 import agent_service_pb2 as service
from sandyard.v1.process_pb2 import Heartbeat
from sandyard_server.agents.catalog import Catalog
from sandyard_server.agents.deploys import Deployer
from sandyard_server.agents.objects import Objects
from sandyard_server.agents.service import Agents
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc
from sandyard_server.rpc.uploads import Upload


class AgentDefinitionHandlers:
    def __init__(self, catalog: Catalog, objects: Objects, deployer: Deployer) -> None:
        self._catalog = catalog
        self._objects = objects
        self._deployer = deployer

    @rpc(Role.NORMAL)
    async def PutAgent(self, request: pb.PutAgentRequest, caller: Caller) -> pb.PutAgentResponse:
        return await self._catalog.put(caller.tenant, request)

    @rpc(Role.READ_ONLY)
    async def GetAgent(self, request: pb.GetAgentRequest, caller: Caller) -> pb.GetAgentResponse:
        return await self._catalog.get(caller.tenant, request.agent, request.version)

    @rpc(Role.READ_ONLY)
    async def ListAgents(self, request: pb.ListAgentsRequest, caller: Caller) -> pb.ListAgentsResponse:
        return await self._catalog.list_agents(caller.tenant, request)

    @rpc(Role.READ_ONLY)
    async def ListAgentVersions(
        self, request: pb.ListAgentVersionsRequest, caller: Caller
    ) -> pb.ListAgentVersionsResponse:
        return await self._catalog.list_versions(caller.tenant, request)

    @rpc(Role.NORMAL)
    async def UpdateAgent(self, request: pb.UpdateAgentRequest, caller: Caller) -> pb.UpdateAgentResponse:
        return pb.UpdateAgentResponse(agent=await self._catalog.update(caller.tenant, request))

    @rpc(Role.NORMAL)
    async def DeleteAgent(self, request: pb.DeleteAgentRequest, caller: Caller) -> pb.DeleteAgentResponse:
        await self._deployer.delete(caller, request)
        return pb.DeleteAgentResponse()

    @rpc(Role.NORMAL)
    async def UploadAgentObject(
        self, requests: AsyncIterator[pb.UploadAgentObjectRequest], caller: Caller
    ) -> AsyncGenerator[pb.UploadAgentObjectResponse, None]:
        upload = Upload(requests)
        await upload.header()
        replies = upload.replies(
            pb.UploadAgentObjectResponse, "object", lambda: self._objects.put(caller.tenant, upload.data())
        )
        async with aclosing(replies):
            async for reply in replies:
                yield reply

    @rpc(Role.NORMAL)
    async def DownloadAgentObject(
        self, request: pb.DownloadAgentObjectRequest, caller: Caller
    ) -> AsyncGenerator[pb.DownloadAgentObjectResponse, None]:
        stored = await self._objects.use(caller.tenant, "object_id", request.object_id)
        async with aclosing(self._objects.read(caller.tenant, stored)) as pieces:
            async for piece in pieces:
                yield pb.DownloadAgentObjectResponse(data=piece)


class AgentInstanceHandlers:
    def __init__(self, agents: Agents, deployer: Deployer) -> None:
        self._agents = agents
        self._deployer = deployer

    @rpc(Role.NORMAL, heartbeat=service.DeployAgentResponse(heartbeat=Heartbeat()))
    def DeployAgent(
        self, request: service.DeployAgentRequest, caller: Caller
    ) -> AsyncGenerator[service.DeployAgentResponse, None]:
        return self._deployer.deploy(caller, request)

    @rpc(Role.READ_ONLY)
    async def GetAgentInstance(
        self, request: service.GetAgentInstanceRequest, caller: Caller
    ) -> service.GetAgentInstanceResponse:
        return service.GetAgentInstanceResponse(
            instance=self._agents.find(caller, request.instance).describe()
        )

    @rpc(Role.READ_ONLY)
    async def ListAgentInstances(
        self, request: service.ListAgentInstancesRequest, caller: Caller
    ) -> service.ListAgentInstancesResponse:
        instances, token = self._agents.page(caller, request)
        return service.ListAgentInstancesResponse(instances=instances, next_page_token=token)

    @rpc(Role.NORMAL)
    async def UpdateAgentInstance(
        self, request: service.UpdateAgentInstanceRequest, caller: Caller
    ) -> service.UpdateAgentInstanceResponse:
        return service.UpdateAgentInstanceResponse(
            instance=(await self._agents.renew(caller, request)).describe()
        )

    @rpc(Role.NORMAL)
    async def StopAgentInstance(
        self, request: service.StopAgentInstanceRequest, caller: Caller
    ) -> service.StopAgentInstanceResponse:
        return service.StopAgentInstanceResponse(
            instance=(await self._agents.stop(caller, request.instance)).describe()
        )

    @rpc(Role.NORMAL)
    async def StartAgentInstance(
        self, request: service.StartAgentInstanceRequest, caller: Caller
    ) -> service.StartAgentInstanceResponse:
        return service.StartAgentInstanceResponse(
            instance=(await self._agents.start(caller, request.instance)).describe()
        )

    @rpc(Role.NORMAL)
    async def DeleteAgentInstance(
        self, request: service.DeleteAgentInstanceRequest, caller: Caller
    ) -> service.DeleteAgentInstanceResponse:
        await self._agents.delete(caller, request)
        return service.DeleteAgentInstanceResponse()

    @rpc(Role.READ_ONLY, heartbeat=service.StreamAgentLogsResponse(heartbeat=Heartbeat()))
    async def StreamAgentLogs(
        self, request: service.StreamAgentLogsRequest, caller: Caller
    ) -> AsyncGenerator[service.StreamAgentLogsResponse, None]:
        async with aclosing(self._agents.logs(caller, request)) as entries:
            async for entry in entries:
                yield service.StreamAgentLogsResponse(entry=entry)

    @rpc(Role.NORMAL)
    async def GetAgentUrl(
        self, request: service.GetAgentUrlRequest, caller: Caller
    ) -> service.GetAgentUrlResponse:
        return await self._agents.url(caller, request)
