"""Work outlives connections: the SDK resumes what a bad network drops, and repeats nothing."""

import hashlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard import Client
from sandyard_conformance import FULL_SIZE, wait_until
from sandyard_conformance.relay import Relay


@pytest.mark.needs("streaming", "stdin")
def test_a_stream_that_is_cut_forty_times_arrives_whole(server, box):
    with Relay(server) as relay, Client(relay.address) as far:
        process = far.get(box.id).spawn(["cat"], keep_stdin_open=True)
        near = box.attach(process.id)
        near.detach()
        for number in range(40):
            relay.cut()
            line, received = b"line %d\n" % number, b""
            near.write(line)
            while len(received) < len(line):
                received += next(process).data
            assert received == line
        near.close_stdin()
        result = process.wait()
    assert (result.exit_code, result.stdout, result.truncated) == (0, b"", False)
    assert relay.connections > 40


@pytest.mark.needs("streaming")
def test_a_long_silent_command_survives_a_path_that_drops_idle_connections(server, box):
    # At the small size the path gives up sooner than any heartbeat comes, so the stream must be resumed.
    silence, idle = (420, 60) if FULL_SIZE else (2.5, 0.6)
    with Relay(server, idle_seconds=idle) as relay, Client(relay.address, connect_timeout=60) as far:
        result = far.get(box.id).exec(f"sleep {silence}; echo woke", timeout=600)
    assert (result.stdout, result.exit_code) == (b"woke\n", 0)
    assert bool(relay.idle_drops) != FULL_SIZE


@pytest.mark.parametrize("call", ["exec", "run"])
def test_a_command_whose_reply_is_lost_runs_once(server, box, call):
    with Relay(server) as relay, Client(relay.address) as far, ThreadPoolExecutor(1) as pool:
        distant = far.get(box.id)
        relay.swallowing = True
        pending = pool.submit(getattr(distant, call), "echo x >>once; echo done")
        try:
            wait_until(lambda: box.exec("test -s once").ok, 60, "the command to run")
        finally:
            relay.cut()
        result = pending.result(60)
    assert (result.stdout, result.exit_code) == (b"done\n", 0)
    assert box.exec("cat once").stdout == b"x\n"


def test_a_create_whose_reply_is_lost_makes_one_sandbox(server, yard, create):
    labels = {"attempt": random.randbytes(8).hex()}
    with Relay(server) as relay, Client(relay.address) as far, ThreadPoolExecutor(1) as pool:
        far.count()
        relay.swallowing = True
        pending = pool.submit(create, on=far, labels=labels)
        try:
            wait_until(lambda: yard.count(labels, states=["running"]), 120, "the sandbox")
        finally:
            relay.cut()
        with pending.result(60) as made:
            assert [found.id for found in yard.list(labels)] == [made.id]


@pytest.mark.needs("streaming", "stdin")
def test_input_and_output_both_resume_at_the_right_byte(server, box):
    data = random.Random(1).randbytes(6 << 20)
    with Relay(server) as relay, Client(relay.address) as far:

        def cut_while_sending():
            for start in range(0, len(data), 1 << 20):
                (timer := threading.Timer(0.003, relay.cut)).start()
                yield data[start : start + (1 << 20)]
                timer.join()

        result = far.get(box.id).exec(["cat"], stdin=cut_while_sending())
    assert (result.exit_code, hashlib.sha256(result.stdout).digest()) == (0, hashlib.sha256(data).digest())
    assert relay.connections > 1
