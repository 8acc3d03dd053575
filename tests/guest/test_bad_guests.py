"""The client against guests that stall, lie or send nonsense."""

import asyncio
import contextlib
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guest.rig import ANYONE, collect, pieces, start
from sandyard.errors import GuestError, SandyardError
from sandyard.v1.process_pb2 import Input
from sandyard_server.providers.connection import Attributes, Reading
from sandyard_server.providers.guest import GuestConnection, RelayConnection
from sandyard_server.providers.guest.wire import HEADER, Frame, blob, frame

STARTED = frame(Frame.PROCESS, blob(b"x") + bytes(20) + blob(b"") + b"\0")


def entry(path, size=0):
    info = struct.pack("<IIIQqI", 0o100644, 0, 0, size, 0, 0) + blob(b"")
    return frame(Frame.ENTRY, blob(path) + blob(b"") + blob(b"") + info)


async def drain(items):
    async for item in items:
        if hasattr(item, "SerializeToString"):
            item.SerializeToString()


CALLS = {
    "exec": lambda guest: drain(guest.exec(start("true", process_id="x"), Reading())),
    "stdin": lambda guest: guest.write_stdin("x", Input(data=b"x")),
    "list": lambda guest: guest.list_processes(),
    "recall": lambda guest: guest.recall("x"),
    "read": lambda guest: drain(guest.read_file(ANYONE, b"/x", 0, 10)),
    "write": lambda guest: guest.write_file(ANYONE, b"/x", pieces(bytes(70_000)), Attributes()),
    "stat": lambda guest: guest.stat(ANYONE, b"/x"),
    "list_dir": lambda guest: drain(guest.list_dir(ANYONE, b"/x")),
    "read_tree": lambda guest: drain(guest.read_tree(ANYONE, b"/x")),
    "watch": lambda guest: drain(guest.watch(ANYONE, b"/x", recursive=True)),
    "dial": lambda guest: guest.dial(1),
}


@contextlib.asynccontextmanager
async def scripted(reply, *, hang_up=True, patience=30.0):
    """A connection whose guest has already sent `reply`."""
    ours, theirs = socket.socketpair()
    theirs.sendall(reply)
    if hang_up:
        theirs.shutdown(socket.SHUT_WR)

    async def dial():
        return ours

    connection = GuestConnection(dial, b"token", patience=patience)
    with theirs:
        try:
            yield connection, theirs
        finally:
            await connection.close()
            await asyncio.sleep(0)
            assert ours.fileno() == -1


FIELDS = st.one_of(
    st.binary(max_size=12),
    st.binary(max_size=6).map(blob),
    st.sampled_from([bytes(4), bytes(32), b"\xff" * 8, b"\x01", b"\x03", b"\x09", blob(b"x")]),
)
FRAMES = st.builds(frame, st.sampled_from(Frame), st.lists(FIELDS, max_size=8).map(b"".join))
REPLIES = st.lists(FRAMES | st.sampled_from([STARTED, entry(b"a", 3)]) | st.binary(max_size=9), max_size=5)


@settings(max_examples=300)
@given(st.sampled_from(list(CALLS)), REPLIES)
def test_nonsense_gives_only_the_services_errors(call, reply):
    async def attempt():
        async with scripted(b"".join(reply)) as (connection, _):
            with contextlib.suppress(SandyardError):
                await CALLS[call](connection)

    asyncio.run(attempt())


@settings(max_examples=30)
@given(st.sampled_from(list(CALLS)), st.integers(0, len(STARTED) - 1))
def test_a_guest_that_stalls_is_given_up_on(call, sent):
    async def attempt():
        async with scripted(STARTED[:sent], hang_up=False, patience=0.01) as (connection, _):
            with pytest.raises(GuestError, match="did not answer"):
                await CALLS[call](connection)

    asyncio.run(attempt())


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        ("exec", STARTED),
        ("exec", STARTED + HEADER.pack(1 << 31, Frame.STDOUT)),
        ("exec", STARTED + frame(Frame.GAP, b"\0" + b"\xff" * 8)),
        ("exec", STARTED + frame(Frame.STDOUT, b"x") + frame(Frame.RESULT, b"\x01" + bytes(39))),
        ("exec", STARTED + frame(Frame.RESULT, bytes(40))),
        ("list", STARTED),
        ("read", frame(Frame.INFO, bytes(36)) + frame(Frame.DATA, bytes(11)) + frame(Frame.DONE)),
        ("list_dir", entry(b"a/b") + frame(Frame.DONE)),
        ("read_tree", entry(b"../x") + frame(Frame.DONE)),
        ("read_tree", entry(b"/x") + frame(Frame.DONE)),
        ("read_tree", entry(b"x", 2) + frame(Frame.DATA, b"1") + frame(Frame.DONE)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_cut_or_impossible_reply_is_never_a_success(call, reply):
    async with scripted(reply) as (connection, _):
        with pytest.raises(GuestError):
            await CALLS[call](connection)


async def test_heartbeats_do_not_prolong_a_short_call():
    async with scripted(b"", hang_up=False, patience=0.1) as (connection, theirs):
        pinging = asyncio.create_task(connection.ping())
        while not (await asyncio.wait([pinging], timeout=0.01))[0]:
            with contextlib.suppress(OSError):
                theirs.send(frame(Frame.HEARTBEAT))
        with pytest.raises(GuestError, match="did not answer"):
            await pinging


async def test_a_flood_lets_other_tasks_run():
    async with scripted(STARTED + frame(Frame.HEARTBEAT) * 5000) as (connection, _):
        turn = asyncio.create_task(asyncio.sleep(0))
        with pytest.raises(GuestError):
            await collect(connection.attach("x", Reading()))
        assert turn.done()


RELAYED = st.builds(
    lambda kind, lane, data: frame(kind, struct.pack("<I", lane) + data),
    *(st.integers(0, 7), st.integers(0, 2), st.binary(max_size=8)),
)


@settings(max_examples=60)
@given(st.lists(RELAYED | st.binary(min_size=1, max_size=9), max_size=6))
def test_a_relay_that_sends_nonsense_is_closed(script):
    class Stream:
        closed = False
        left = iter([frame(6, bytes(4)), *script])

        async def read(self):
            await asyncio.sleep(0.001)
            return next(self.left, b"")

        async def write(self, data):
            pass

        async def close(self):
            Stream.closed = True

    async def open_relay():
        return Stream()

    async def attempt():
        connection = RelayConnection(open_relay, b"token")
        with pytest.raises(GuestError):
            await connection.stat(ANYONE, b"/x")
        await connection.close()
        assert Stream.closed

    asyncio.run(attempt())
