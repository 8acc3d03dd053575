"""Offsets, back-pressure and the spool's bounds."""

import asyncio
import os
import random

import pytest

from guest.rig import collect, eventually
from sandyard.errors import OutOfRange
from sandyard_server.providers.connection import Reading

MIB = 1 << 20
DATA = random.Random(2).randbytes(6 * MIB + 17)
SMALL = ("--spool-stream-bytes", MIB, "--spool-total-bytes", 2 * MIB)


@pytest.fixture
def flood(work):
    (work / "data").write_bytes(DATA)
    return ["cat", str(work / "data")]


def assert_tail_after_gap(ran):
    (gap,) = ran.gaps
    assert (gap.offset, ran.result.stdout_size) == (0, len(DATA))
    assert ran.stdout == DATA[gap.size :]


async def test_attach_goes_on_from_any_offset(guest, flood):
    await guest.run(flood, process_id="x")
    for offset in (0, 1, 65535, 65536, len(DATA)):
        assert (await collect(guest.connection.attach("x", Reading(offset)))).stdout == DATA[offset:]
    with pytest.raises(OutOfRange, match="stderr_offset"):
        await collect(guest.connection.attach("x", Reading(0, 1)))


async def test_slow_readers_lose_nothing_from_a_small_spool(launch, flood):
    guest = launch(*SMALL)
    streams = [guest.exec(flood) for _ in range(4)]
    for events in streams:
        await anext(events)
    await asyncio.sleep(0.2)
    for events in streams:
        ran = await collect(events)
        assert (ran.gaps, ran.stdout == DATA) == ([], True)


async def test_a_command_waits_for_a_reader_to_come_back(launch, flood):
    guest = launch("--spool-stream-bytes", 4 * MIB)
    seen = b""
    while len(seen) < len(DATA):
        events = guest.exec(flood, Reading(len(seen)), process_id="x")
        await anext(events)
        event = await anext(events)
        assert event.HasField("output"), event
        seen += event.output.data
        await events.aclose()
    assert seen == DATA


async def test_a_follower_never_holds_a_command_up(launch, flood):
    guest = launch(*SMALL)
    process_id = await guest.spawn(flood)
    await eventually(lambda: guest.ended(process_id))
    ran = await collect(guest.connection.attach(process_id, Reading()))
    assert_tail_after_gap(ran)
    assert MIB // 2 < len(ran.stdout) <= MIB


async def test_a_reader_that_stalls_is_waited_for_only_so_long(launch, flood):
    guest = launch(*SMALL, "--patience", "0.1")
    events = guest.exec(flood, process_id="x")
    await anext(events)
    await eventually(lambda: guest.ended("x"))
    ran = await collect(events)
    (gap,) = ran.gaps
    assert ran.stdout == DATA[: gap.offset] + DATA[gap.offset + gap.size :]


async def test_the_oldest_commands_output_goes_first(launch, flood, work):
    guest = launch(*SMALL, "--spool", work / "spool")
    await guest.run("echo short", process_id="short")
    for number in range(3):
        await guest.run(flood, process_id=str(number))
    kept = [await collect(guest.connection.attach(name, Reading())) for name in ("short", "0", "2")]
    assert [ran.stdout for ran in kept[:2]] == [b"short\n", b""]
    assert_tail_after_gap(kept[2])
    assert os.listdir(work / "spool") == []


@pytest.mark.parametrize("size", ["4k", "300k"])
async def test_a_full_spool_disk_costs_a_reader_nothing(launch, flood, work, size):
    guest = launch(
        "--spool", work / "spool", setup=f"mkdir {work}/spool; mount -t tmpfs -o size={size} x {work}/spool"
    )
    for number in range(3):
        events = guest.exec(flood, process_id=str(number))
        await anext(events)
        await asyncio.sleep(0.1)
        ran = await collect(events)
        assert (ran.gaps, ran.stdout == DATA) == ([], True)
    assert_tail_after_gap(await collect(guest.connection.attach("2", Reading())))
