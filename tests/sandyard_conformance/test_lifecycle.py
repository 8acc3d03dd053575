"""Sandboxes from create to delete."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandyard
from sandyard.v1 import sandbox_pb2
from sandyard_conformance import FULL_SIZE, wait_until
from sandyard_conformance.probes import count_processes, log_events, log_text, shell, state, unique_sleep


def test_a_sandbox_is_found_by_name_and_labels_until_it_is_deleted(target, server, yard, create):
    name = f"named-{secrets.token_hex(4)}"
    box = create(name=name, labels={"suite": name}, attribution={"team": "evals"})
    assert yard.get(name).id == box.id
    assert [found.info.spec.attribution["team"] for found in yard.list({"suite": name})] == ["evals"]
    with pytest.raises(sandyard.AlreadyExists, match=name):
        create(name=name)

    box.delete()
    box.delete()
    assert (state(box), box.info.ending.reason) == ("deleted", sandbox_pb2.END_REASON_DELETED)
    assert yard.list({"suite": name}) == []
    wait_until(lambda: not target.leftovers(server, box.id))
    with pytest.raises(sandyard.SandboxNotRunning, match="deleted"):
        box.exec("true")
    assert create(name=name).id != box.id


def test_it_reports_what_is_in_force(box, capabilities):
    enforced = box.info.enforced
    assert enforced.isolation and len(enforced.capabilities) == len(capabilities)
    assert enforced.limits.HasField("memory_mib") == ("memory_limit" in capabilities)


@pytest.mark.parametrize(
    ("option", "value", "capability"),
    [("cpus", 0.5, "cpu_limit"), ("memory_mib", 256, "memory_limit"), ("disk_mib", 2048, "disk_limit")],
)
def test_a_limit_is_in_force_or_refused_by_name(create, capabilities, option, value, capability):
    if capability in capabilities:
        assert getattr(create(**{option: value}).info.enforced.limits, option) == value
    else:
        with pytest.raises(sandyard.Unsupported, match=capability):
            create(**{option: value})


@pytest.mark.needs("stop_start")
def test_a_stop_ends_processes_and_a_start_finds_the_files(box):
    sleep = unique_sleep()
    shell(box, f"echo kept >file; {sleep} >/dev/null 2>&1 &")
    box.stop()
    box.stop()
    assert (box.state, box.info.ending.reason) == ("stopped", sandbox_pb2.END_REASON_STOPPED)
    with pytest.raises(sandyard.SandboxNotRunning, match="stopped"):
        box.exec("true")
    box.start()
    box.start()
    assert (box.state, box.info.generation, box.info.HasField("ending")) == ("running", 2, False)
    assert shell(box, "cat file") == "kept\n"
    assert count_processes(box, sleep) == 0


@pytest.mark.needs("streaming")
def test_a_main_command_that_ends_stops_the_sandbox_and_its_log_remains(create):
    box = create(main="echo one; echo two; echo three; exit 6")
    assert log_text(box, follow=True) == b"one\ntwo\nthree\n"
    assert (state(box), box.info.ending.reason) == ("stopped", sandbox_pb2.END_REASON_MAIN_ENDED)
    assert box.info.ending.main_result.exited.code == 6
    box.delete()
    assert log_events(box) == ["creating", "running", "stopping", "stopped", "deleting", "deleted"]
    assert log_text(box, tail=6) == b"two\nthree\n"


@pytest.mark.needs("streaming", "stop_start")
def test_a_stop_lets_the_main_command_finish(create):
    box = create(main="trap 'echo bye; exit 0' TERM; echo ready; while :; do sleep 0.1 & wait; done")
    wait_until(lambda: log_text(box))
    box.stop(grace=60)
    assert log_text(box) == b"ready\nbye\n"


@pytest.mark.needs("streaming")
def test_a_main_command_that_cannot_start_fails_the_create(target, server, yard, create):
    labels = {"attempt": secrets.token_hex(4)}
    with pytest.raises(sandyard.FailedPrecondition, match="nope-17"):
        create(main=["nope-17"], labels=labels)
    (record,) = yard.list(labels, states=["deleted"])
    assert record.info.ending.reason == sandbox_pb2.END_REASON_START_FAILED
    wait_until(lambda: not target.leftovers(server, record.id))


@pytest.mark.needs("streaming")
def test_a_sandbox_that_dies_is_an_error_never_an_exit_code(target, server, box):
    process = box.spawn("echo up; sleep 300")
    next(process)
    target.destroy(server, box.info)
    with pytest.raises(sandyard.SandboxNotRunning):
        process.wait()
    with pytest.raises(sandyard.SandboxNotRunning):
        box.exec("true")
    wait_until(lambda: state(box) == "failed")
    assert box.info.ending.reason and box.info.ending.message
    assert log_events(box)[-1] == "failed"


def test_idle_sandboxes_go_and_a_busy_one_stays(target, server, yard, create):
    busy = create(idle_timeout=4)
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(shell, busy, "while [ ! -e done ]; do sleep 0.2; done")
        idle = [create(idle_timeout=1) for _ in range(19 if FULL_SIZE else 2)]
        wait_until(lambda: all(state(box) == "deleted" for box in idle))
        assert {box.info.ending.reason for box in idle} == {sandbox_pb2.END_REASON_IDLE}
        wait_until(lambda: not any(target.leftovers(server, box.id) for box in idle))
        wait_until(lambda: time.time() > busy.info.start_time.seconds + 6)
        shell(busy, "touch done")
        work.result()
    wait_until(lambda: state(busy) == "deleted")


def test_many_creates_with_one_request_id_make_one_sandbox(create):
    key = secrets.token_hex(8)
    with ThreadPoolExecutor(10) as pool:
        assert len({box.id for box in pool.map(lambda _: create(request_id=key), range(10))}) == 1
    with pytest.raises(sandyard.AlreadyExists, match="request_id"):
        create(request_id=key, env={"OTHER": "request"})


def test_a_killed_server_keeps_its_sandboxes_request_ids_and_deadlines(new_server, create, target):
    server = new_server()
    yard = server.client()
    kept = create(on=yard, request_id="key")
    shell(kept, "echo kept >file")
    renewed, doomed = create(on=yard), create(on=yard)
    renewed.update(ttl=3)
    renewed.update(ttl=600)
    doomed.update(ttl=3)
    server.restart()

    yard = server.client()
    assert create(on=yard, request_id="key").id == kept.id
    assert shell(yard.get(kept.id), "cat file") == "kept\n"
    assert yard.get(doomed.id).wait().reason == sandbox_pb2.END_REASON_EXPIRED
    wait_until(lambda: not target.leftovers(server, doomed.id))
    assert shell(yard.get(renewed.id), "echo alive") == "alive\n"


@pytest.mark.needs("streaming")
def test_a_killed_server_loses_no_command_output_or_timeout(new_server, create, target):
    server = new_server()
    count = "n=0; while [ $n -lt 40 ]; do n=$((n+1)); echo $n; sleep 0.05; done"
    numbers = "".join(f"{n}\n" for n in range(1, 41)).encode()
    dying = create(on=server.client())
    box = create(on=server.client(), main=f"{count}; sleep 300")
    job = box.spawn(f"{count}; exit 4")
    bounded = box.spawn("sleep 300", timeout=1)
    first = next(job).data
    server.kill()
    target.destroy(server, dying.info)
    server.start()

    result = job.wait()
    assert (first + result.stdout, result.exit_code) == (numbers, 4)
    assert bounded.wait().timed_out
    wait_until(lambda: log_text(box).endswith(b"\n40\n"))
    assert log_text(box) == numbers
    wait_until(lambda: state(dying) == "failed")
