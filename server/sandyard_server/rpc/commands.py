"""SandboxService: commands."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from sandyard.v1 import sandbox_service_pb2 as pb
from sandyard.v1.process_pb2 import Heartbeat, ProcessEvent
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc
from sandyard_server.sandboxes import Commands, Sandboxes, runs

_QUIET = ProcessEvent(heartbeat=Heartbeat())


class CommandHandlers:
    def __init__(self, sandboxes: Sandboxes, commands: Commands) -> None:
        self._sandboxes = sandboxes
        self._commands = commands

    @rpc(Role.NORMAL, heartbeat=pb.ExecResponse(event=_QUIET))
    async def Exec(self, request: pb.ExecRequest, caller: Caller) -> AsyncIterator[pb.ExecResponse]:
        async with aclosing(self._commands.exec(caller, request)) as events:
            async for event in events:
                yield pb.ExecResponse(event=event)

    @rpc(Role.NORMAL, heartbeat=pb.ExecInteractiveResponse(event=_QUIET))
    def ExecInteractive(
        self, requests: AsyncIterator[pb.ExecInteractiveRequest], caller: Caller
    ) -> AsyncIterator[pb.ExecInteractiveResponse]:
        return self._commands.interact(caller, requests)

    @rpc(Role.NORMAL)
    async def Run(self, request: pb.RunRequest, caller: Caller) -> pb.RunResponse:
        return await runs.run(self._sandboxes, caller, request)

    @rpc(Role.READ_ONLY, heartbeat=pb.AttachProcessResponse(event=_QUIET))
    async def AttachProcess(
        self, request: pb.AttachProcessRequest, caller: Caller
    ) -> AsyncIterator[pb.AttachProcessResponse]:
        async with aclosing(self._commands.attach(caller, request)) as events:
            async for event in events:
                yield pb.AttachProcessResponse(event=event)

    @rpc(Role.NORMAL)
    async def WriteStdin(self, request: pb.WriteStdinRequest, caller: Caller) -> pb.WriteStdinResponse:
        return pb.WriteStdinResponse(stdin_offset=await self._commands.write_stdin(caller, request))

    @rpc(Role.NORMAL)
    async def SignalProcess(
        self, request: pb.SignalProcessRequest, caller: Caller
    ) -> pb.SignalProcessResponse:
        await self._commands.signal(caller, request)
        return pb.SignalProcessResponse()

    @rpc(Role.NORMAL)
    async def ResizeTerminal(
        self, request: pb.ResizeTerminalRequest, caller: Caller
    ) -> pb.ResizeTerminalResponse:
        await self._commands.resize(caller, request)
        return pb.ResizeTerminalResponse()

    @rpc(Role.READ_ONLY)
    async def ListProcesses(
        self, request: pb.ListProcessesRequest, caller: Caller
    ) -> pb.ListProcessesResponse:
        found, token = await self._commands.page(caller, request)
        return pb.ListProcessesResponse(processes=found, next_page_token=token)
