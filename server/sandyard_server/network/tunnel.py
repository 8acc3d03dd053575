"""Carries one TCP connection to a sandbox's port in the messages of a call."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress

from sandyard.errors import GuestError, InvalidArgument
from sandyard.v1.port_pb2 import TunnelPortRequest, TunnelPortResponse
from sandyard.v1.provider_pb2 import CAPABILITY_PORTS
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.network.streams import SocketStream, Stream, stop
from sandyard_server.sandboxes.service import Sandboxes
from sandyard_server.sandboxes.starts import require


async def tunnel(
    sandboxes: Sandboxes, caller: Caller, requests: AsyncIterator[TunnelPortRequest]
) -> AsyncGenerator[TunnelPortResponse, None]:
    first = await anext(requests, None)
    if first is None or not first.HasField("open"):
        raise InvalidArgument.at("open", "must be the first message")
    async with sandboxes.use(caller, first.open.sandbox) as live:
        checks.between("open.port", first.open.port, 1, 65535)
        require(live.sandbox, CAPABILITY_PORTS)
        port = SocketStream(await live.connection.dial(first.open.port))
        sending = asyncio.create_task(_send(requests, port))
        try:
            yield TunnelPortResponse(opened=True)
            while data := await _receive(port, sending):
                yield TunnelPortResponse(data=data)
            yield TunnelPortResponse(end=True)
            await sending
        finally:
            port.close()
            await stop(sending)


async def _receive(port: Stream, sending: asyncio.Task[None]) -> bytes:
    try:
        data = await port.read()
    except OSError as error:
        raise GuestError("the connection to the sandbox's port was reset") from error
    if sending.done():
        sending.result()
    return data


async def _send(requests: AsyncIterator[TunnelPortRequest], port: Stream) -> None:
    try:
        # A port that has stopped reading may still have something to say.
        with suppress(OSError):
            async for request in requests:
                if request.HasField("open"):
                    raise InvalidArgument.at("open", "must be the first message only")
                if request.end:
                    break
                checks.count("data", request.data, 3 * checks.MIB, "bytes")
                if request.data:
                    await port.write(request.data)
            await port.end()
    except InvalidArgument:
        port.close()
        raise
