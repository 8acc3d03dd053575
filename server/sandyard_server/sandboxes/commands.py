"""Running commands in sandboxes, and steering them."""

import asyncio
import secrets
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from sandyard.errors import InvalidArgument
from sandyard.v1 import provider_pb2
from sandyard.v1 import sandbox_service_pb2 as pb
from sandyard.v1.process_pb2 import Process, ProcessEvent
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.providers.connection import Reading
from sandyard_server.sandboxes import starts
from sandyard_server.sandboxes.service import Sandboxes
from sandyard_server.sandboxes.validation import MAX_INPUT, check_command, check_input, check_terminal

_MAX_PROCESS_ID = 64
_MAX_OFFSET = 1 << 62


def check_start(request: pb.ExecRequest | pb.RunRequest) -> str:
    """Returns the process id to use."""
    check_command("command", request.command)
    checks.count("stdin", request.stdin, MAX_INPUT, "bytes")
    if request.process_id == starts.MAIN:
        raise InvalidArgument.at("process_id", "`main` is kept for the main command")
    return _process_id(request.process_id) if request.process_id else "p-" + secrets.token_hex(8)


class Commands:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def exec(self, caller: Caller, request: pb.ExecRequest) -> AsyncGenerator[ProcessEvent, None]:
        process_id, reading = check_start(request), _reading(request)
        async with self._sandboxes.use(caller, request.sandbox, request.generation) as live:
            start = starts.plan(live, process_id, request.command, request.stdin, request.keep_stdin_open)
            if request.background:
                for event in await starts.start_in_background(live, start):
                    yield event
                return
            async with aclosing(live.connection.exec(start, reading)) as events:
                async for event in events:
                    if event.HasField("started"):
                        event.started.generation = live.sandbox.generation
                    yield event

    async def attach(
        self, caller: Caller, request: pb.AttachProcessRequest
    ) -> AsyncGenerator[ProcessEvent, None]:
        process_id, reading = _process_id(request.process_id), _reading(request)
        async with (
            self._sandboxes.use(caller, request.sandbox, request.generation) as live,
            aclosing(live.connection.attach(process_id, reading)) as events,
        ):
            async for event in events:
                if event.HasField("started"):
                    event.started.generation = live.sandbox.generation
                yield event

    async def interact(
        self, caller: Caller, requests: AsyncIterator[pb.ExecInteractiveRequest]
    ) -> AsyncGenerator[pb.ExecInteractiveResponse, None]:
        """Output and input flow independently, so a command that blocks on one cannot stall the other."""
        first = await anext(requests, None)
        if first is None or not first.HasField("start"):
            raise InvalidArgument.at("start", "must be the first message")
        start = first.start
        start.keep_stdin_open, start.background = True, False
        replies: asyncio.Queue[pb.ExecInteractiveResponse | Exception] = asyncio.Queue(1)

        async def forward(source: AsyncGenerator[pb.ExecInteractiveResponse, None]) -> None:
            try:
                async with aclosing(source):
                    async for reply in source:
                        await replies.put(reply)
            except Exception as error:
                await replies.put(error)

        pumps = [asyncio.create_task(forward(self._interactive_output(caller, start)))]
        try:
            while True:
                reply = await replies.get()
                if isinstance(reply, Exception):
                    raise reply
                if reply.event.HasField("started"):
                    feed = self._interactive_input(caller, start.sandbox, reply.event.started.id, requests)
                    pumps.append(asyncio.create_task(forward(feed)))
                yield reply
                if reply.event.HasField("result"):
                    return
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.wait(pumps)

    async def write_stdin(self, caller: Caller, request: pb.WriteStdinRequest) -> int:
        process_id = _process_id(request.process_id)
        check_input(request.input)
        async with self._sandboxes.use(caller, request.sandbox) as live:
            starts.require(live.sandbox, provider_pb2.CAPABILITY_STDIN)
            return await live.connection.write_stdin(process_id, request.input)

    async def signal(self, caller: Caller, request: pb.SignalProcessRequest) -> None:
        process_id = _process_id(request.process_id)
        checks.between("signal", request.signal, 0, 64)
        async with self._sandboxes.use(caller, request.sandbox) as live:
            starts.require(live.sandbox, provider_pb2.CAPABILITY_SIGNALS)
            await live.connection.signal(process_id, request.signal or signal.SIGKILL)

    async def resize(self, caller: Caller, request: pb.ResizeTerminalRequest) -> None:
        process_id = _process_id(request.process_id)
        check_terminal("size", request.size)
        async with self._sandboxes.use(caller, request.sandbox) as live:
            starts.require(live.sandbox, provider_pb2.CAPABILITY_PTY)
            await live.connection.resize(process_id, request.size)

    async def page(self, caller: Caller, request: pb.ListProcessesRequest) -> tuple[list[Process], str]:
        """The token is a start time, which stays valid while the sandbox forgets older commands."""
        size, after = checks.page_size(request.page_size), checks.page_position(request.page_token) or 0
        async with self._sandboxes.use(caller, request.sandbox) as live:
            processes = await live.connection.list_processes()
        matches = [
            process
            for process in processes
            if process.start_time.ToMicroseconds() >= after
            and not (request.running_only and process.HasField("result"))
        ]
        for process in matches[:size]:
            process.generation = live.sandbox.generation
        return matches[:size], str(matches[size].start_time.ToMicroseconds()) if matches[size:] else ""

    async def _interactive_output(
        self, caller: Caller, start: pb.ExecRequest
    ) -> AsyncGenerator[pb.ExecInteractiveResponse, None]:
        async with aclosing(self.exec(caller, start)) as events:
            async for event in events:
                yield pb.ExecInteractiveResponse(event=event)

    async def _interactive_input(
        self,
        caller: Caller,
        sandbox: str,
        process_id: str,
        requests: AsyncIterator[pb.ExecInteractiveRequest],
    ) -> AsyncGenerator[pb.ExecInteractiveResponse, None]:
        async for request in requests:
            if request.HasField("input"):
                write = pb.WriteStdinRequest(sandbox=sandbox, process_id=process_id, input=request.input)
                yield pb.ExecInteractiveResponse(stdin_offset=await self.write_stdin(caller, write))
            elif request.HasField("resize"):
                resize = pb.ResizeTerminalRequest(sandbox=sandbox, process_id=process_id, size=request.resize)
                await self.resize(caller, resize)
            else:
                raise InvalidArgument.at("action", "after `start`, each message must be `input` or `resize`")


def _process_id(process_id: str) -> str:
    checks.name("process_id", process_id, _MAX_PROCESS_ID)
    return process_id


def _reading(request: pb.ExecRequest | pb.AttachProcessRequest) -> Reading:
    checks.between("stdout_offset", request.stdout_offset, 0, _MAX_OFFSET)
    checks.between("stderr_offset", request.stderr_offset, 0, _MAX_OFFSET)
    return Reading(request.stdout_offset, request.stderr_offset)
