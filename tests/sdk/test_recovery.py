"""What the clients do when the server or the network goes away."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandyard
from harness import wait_until
from sandyard_conformance.relay import Relay


def test_commands_and_logs_ride_out_a_crash_and_a_shutdown(new_server):
    server = new_server()
    box = server.client().create(main="echo one; until [ -e end ]; do sleep 0.1; done; echo two")
    process = box.spawn("echo x >>runs; cat", keep_stdin_open=True)
    with ThreadPoolExecutor() as pool:
        logs = pool.submit(lambda: list(box.logs(follow=True)))
        result = pool.submit(process.wait)
        process.write("a")
        for end, text in ((server.kill, "b"), (server.stop, "c")):
            end()
            writing = pool.submit(process.write, text)
            server.start()
            writing.result(60)
        process.close_stdin()
        assert (result.result(60).stdout, result.result().exit_code) == (b"abc", 0)
        assert box.read_file("runs") == b"x\n"
        box.write_file("end", b"")
        entries = logs.result(60)
    assert b"".join(entry.output.data for entry in entries) == b"one\ntwo\n"
    assert [entry.sequence for entry in entries] == list(range(1, len(entries) + 1))


def test_the_allowance_starts_again_after_progress(connect, server, box):
    with Relay(server) as relay:
        process = connect(relay.address, reconnect_timeout=0.5).get(box.id).spawn("cat", keep_stdin_open=True)
        near = box.attach(process.id)
        for _ in range(2):
            relay.cut()
            near.write("x")
            assert next(process).data == b"x"
            began = time.monotonic()
            relay.cut()
            # Output keeps the stream alive while more time passes than one allowance holds.
            while time.monotonic() - began < 0.8:
                near.write("y")
                assert next(process).data == b"y"
                time.sleep(0.1)


def test_a_server_that_stays_away_ends_the_wait_and_the_command_can_be_resumed(connect, server, box):
    with Relay(server) as relay:
        far = connect(relay.address, reconnect_timeout=0.3, connect_timeout=20)
        process = far.get(box.id).spawn("echo before; read line; echo after", keep_stdin_open=True)
        assert next(process).data == b"before\n"
        relay.refusing = True
        relay.cut()
        with pytest.raises(sandyard.Unavailable, match=relay.address):
            process.wait()
        box.attach(process.id).close_stdin()
        relay.refusing = False
        far.count()
        assert process.wait().stdout == b"after\n"


def test_a_call_that_is_not_safe_to_repeat_reports_an_unknown_outcome(connect, server, box):
    with Relay(server) as relay:
        distant = connect(relay.address).get(box.id)
        relay.swallowing = True

        def cut_once_written():
            wait_until(lambda: box.exists("log"), 60, "the append")
            relay.cut()

        threading.Thread(target=cut_once_written).start()
        with pytest.raises(sandyard.Unavailable, match="may have happened"):
            distant.write_file("log", "x", append=True)
    assert box.read_file("log") == b"x"


def test_transfers_survive_a_cut(connect, server, box, tmp_path):
    data = random.Random(2).randbytes(24 << 20)
    (tmp_path / "up").write_bytes(data)
    with Relay(server) as relay:
        distant = connect(relay.address).get(box.id)

        def cutting_once():
            cuts = [relay.cut]
            return lambda done, total: cuts and done > 2 << 20 and cuts.pop()()

        distant.upload_file(tmp_path / "up", "big", progress=cutting_once())
        assert relay.connections == 2
        distant.download_file("big", tmp_path / "down", progress=cutting_once())
    assert (tmp_path / "down").read_bytes() == data


def test_a_file_that_changes_during_a_cut_is_not_spliced(connect, server, box, tmp_path):
    box.exec("head -c 30000000 /dev/zero >big")
    (tmp_path / "copy").write_text("old")
    with Relay(server, bytes_per_second=8 << 20) as relay:

        def change(done, total):
            if relay.connections == 1:
                box.exec("echo more >>big")
                relay.cut()

        with pytest.raises(sandyard.Aborted, match="changed"):
            connect(relay.address).get(box.id).download_file("big", tmp_path / "copy", progress=change)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("copy", "old")]
