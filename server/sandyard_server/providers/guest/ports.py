"""Connections to and from a sandbox's loopback."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Awaitable, Callable

import structlog

from sandyard.errors import InvalidArgument, SandyardError
from sandyard_server.providers.connection import Listener, Streams
from sandyard_server.providers.guest.channel import Channel, Channels
from sandyard_server.providers.guest.wire import CHUNK, U32, U64, Ask, Fields, Frame, blob
from sandyard_server.tasks import Tasks

log = structlog.get_logger()

#: The guest keeps to the same number, but is not trusted to.
_MAX_CALLERS = 1024
_FIRST_RETRY, _SLOWEST_RETRY = 0.05, 5.0
_RELEASE_SECONDS = 5.0


async def open_streams(channels: Channels, ask: Ask, request: bytes) -> Streams:
    """Makes a request after whose reply the connection carries plain bytes."""
    with await channels.open(ask, request) as channel:
        channel.read_ahead = 0
        await channel.expect(Frame.DONE, patient=False)
        sock = channel.detach()
    try:
        return await asyncio.open_connection(sock=sock, limit=CHUNK)
    except BaseException:
        sock.close()
        raise


def encode_port(port: int) -> bytes:
    if not 0 < port < 65536:
        raise InvalidArgument.at("port", "must be from 1 to 65535")
    return U32.pack(port)


class GuestListener(Listener):
    """The guest announces each caller on one standing channel, and we dial in to fetch it."""

    def __init__(
        self,
        channels: Channels,
        address: str,
        port: int,
        serve: Callable[[Streams], Awaitable[None]],
        registry: set["GuestListener"],
    ) -> None:
        try:
            parsed = ipaddress.ip_address(address)
        except ValueError:
            parsed = None
        if parsed is None or not parsed.is_loopback:
            raise InvalidArgument.at("address", "must be a loopback IP address")
        self._request = encode_port(port) + blob(parsed.packed)
        self._channels = channels
        self._serve = serve
        self._registry = registry
        self._tasks = Tasks()
        self._callers = 0
        self._ticket = 0
        self._channel: Channel | None = None

    async def start(self) -> None:
        self._tasks.spawn(self._run(await self._bind()), "guest listener")
        self._registry.add(self)

    async def close(self) -> None:
        await self.abandon()
        # A guest that cannot be reached has most likely ended, and its ports with it.
        with contextlib.suppress(SandyardError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self._channels.call(Ask.UNLISTEN, U64.pack(self._ticket))

    async def abandon(self) -> None:
        """Stops serving, and leaves the port bound."""
        self._registry.discard(self)
        await self._tasks.close()
        if self._channel is not None:
            self._channel.close()

    async def _bind(self) -> Channel:
        channel = self._channel = await self._channels.open(Ask.LISTEN, self._request)
        try:
            self._ticket = Fields(await channel.expect(Frame.DONE, patient=False)).number(U64)
        except BaseException:
            channel.close()
            raise
        return channel

    async def _run(self, channel: Channel | None) -> None:
        pause = _FIRST_RETRY
        while not self._channels.closed:
            try:
                with channel or await self._bind() as channel:
                    while (payload := await channel.next_of(Frame.CALLER)) is not None:
                        ticket = Fields(payload).number(U64)
                        pause = _FIRST_RETRY
                        if self._callers < _MAX_CALLERS:
                            self._callers += 1
                            self._tasks.spawn(self._fetch(ticket), "guest caller")
                # A later listener has taken the port over.
                return
            except SandyardError as error:
                log.debug("listener lost its guest", error=error.message)
            channel = None
            await asyncio.sleep(pause)
            pause = min(pause * 2, _SLOWEST_RETRY)

    async def _fetch(self, ticket: int) -> None:
        try:
            reader, writer = await open_streams(self._channels, Ask.ACCEPT, U64.pack(ticket))
            try:
                await self._serve((reader, writer))
                writer.close()
                await writer.wait_closed()
            except BaseException:
                writer.transport.abort()
                raise
        except ConnectionError:
            pass
        finally:
            self._callers -= 1
