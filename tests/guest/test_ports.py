"""Ports, both directly and through the relay. The guest shares the test's loopback."""

import asyncio
import os
import random

import pytest

from guest.rig import TOKEN, collect, eventually, free_port, start
from harness import require_root
from sandyard.errors import AlreadyExists, FailedPrecondition, GuestError, InvalidArgument
from sandyard_server.providers.connection import Reading
from sandyard_server.providers.guest import GuestConnection, RelayConnection

DATA = random.Random(5).randbytes(5 << 20)


class Relays:
    """Starts real relays, as a provider would with its daemon's exec call."""

    def __init__(self, guest):
        self.guest = guest
        self.started = []

    async def __call__(self):
        process = await asyncio.create_subprocess_exec(
            *(self.guest.binary, "relay", "/proc/self/cwd/socket"),
            cwd=self.guest.path.parent,
            stdin=-1,
            stdout=-1,
        )
        self.started.append(process)
        return Stdio(process)


class Stdio:
    def __init__(self, process):
        self.process = process

    async def read(self):
        return await self.process.stdout.read(1 << 20)

    async def write(self, data):
        self.process.stdin.write(data)
        await self.process.stdin.drain()

    async def close(self):
        self.process.stdin.close()
        await self.process.stdout.read()
        await self.process.wait()


@pytest.fixture(params=["direct", "relayed"])
async def connection(request, guest):
    if request.param == "direct":
        yield guest.connection
        return
    relays = Relays(guest)
    relayed = RelayConnection(relays, TOKEN)
    yield relayed
    await relayed.close()
    assert [process.returncode for process in relays.started] == [0]


async def reverse(streams):
    reader, writer = streams
    writer.write((await reader.read())[::-1])


async def ask(streams, data):
    reader, writer = streams
    writer.write(data)
    writer.write_eof()
    try:
        return await reader.read()
    finally:
        writer.close()


async def test_bytes_and_half_closes_pass_both_ways(connection):
    port = free_port()
    await connection.listen("127.0.0.1", port, reverse)
    assert await ask(await connection.dial(port), DATA) == DATA[::-1]


async def test_a_burst_of_callers_is_served(connection):
    port = free_port()
    await connection.listen("127.8.9.10", port, reverse)

    async def call(number):
        return await ask(await asyncio.open_connection("127.8.9.10", port), b"%d!" % number)

    assert await asyncio.gather(*map(call, range(120))) == [(b"%d!" % n)[::-1] for n in range(120)]


@pytest.fixture
def as_root():
    require_root("to see the descriptors of a process that is not dumpable")


async def test_connections_that_are_cut_leave_nothing_open(as_root, connection, guest):
    port, descriptors = free_port(), f"/proc/{guest.pid}/fd"
    await connection.listen("127.0.0.1", port, reverse)
    before = len(os.listdir(descriptors))
    for size in (0, 1, len(DATA)):
        _, writer = await connection.dial(port)
        writer.write(DATA[:size])
        writer.transport.abort()

    async def tidy():
        return len(os.listdir(descriptors)) <= before

    await eventually(tidy)


async def test_a_stalled_connection_holds_up_no_other(connection):
    port, stop = free_port(), asyncio.Event()
    await connection.listen("127.0.0.1", port, lambda streams: stop.wait())
    _, writer = await connection.dial(port)
    writer.write(DATA * 8)
    assert (await collect(connection.exec(start("echo ok"), Reading()))).stdout == b"ok\n"
    assert writer.transport.get_write_buffer_size()


async def test_a_port_outlives_the_server_but_not_its_listener(connection, guest):
    port = free_port()
    with pytest.raises(FailedPrecondition, match=str(port)):
        await connection.dial(port)
    earlier = GuestConnection(guest.dial, TOKEN)
    await earlier.listen("127.0.0.1", port, reverse)
    await earlier.close()
    with pytest.raises(OSError, match="in use"):
        await asyncio.start_server(print, "127.0.0.1", port)

    first = await connection.listen("127.0.0.1", port, reverse)
    second = await connection.listen("127.0.0.1", port, reverse)
    await first.close()
    assert await ask(await connection.dial(port), b"ab") == b"ba"
    await second.close()
    async with await asyncio.start_server(print, "127.0.0.1", port):
        with pytest.raises(AlreadyExists):
            await connection.listen("127.0.0.1", port, reverse)
    with pytest.raises(InvalidArgument):
        await connection.listen("localhost", port, reverse)


async def test_a_relay_that_dies_is_replaced_and_its_listeners_return(guest):
    relays, port = Relays(guest), free_port()
    connection = RelayConnection(relays, TOKEN)
    await connection.listen("127.0.0.1", port, reverse)
    events = connection.exec(start(["sleep", "300"]), Reading())
    await anext(events)
    relays.started[0].kill()
    with pytest.raises(GuestError):
        await anext(events)

    async def served():
        try:
            return await ask(await asyncio.open_connection("127.0.0.1", port), b"ab") == b"ba"
        except OSError:
            return False

    await eventually(served)
    await connection.close()


async def test_an_idle_relay_ends(guest):
    relays = Relays(guest)
    connection = RelayConnection(relays, TOKEN, idle=0.05)
    for count in (1, 2):
        await connection.ping()
        assert (len(relays.started), await relays.started[-1].wait()) == (count, 0)
    await connection.close()
