"""Handles, listings, logs and cancelled creates."""

import asyncio
import uuid
from datetime import timedelta

import pytest

import sandyard
from harness import wait_until
from sandyard import AsyncClient, Client
from sandyard.v1.sandbox_service_pb2 import CountSandboxesRequest
from sandyard_conformance.relay import Relay


@pytest.fixture
def labels():
    return {"test": uuid.uuid4().hex}


def test_only_the_handle_that_made_a_sandbox_deletes_it(either, labels):
    with either.create(labels=labels, ttl=timedelta(minutes=5)) as made:
        with either.get(made.id), either.list(labels)[0]:
            pass
        assert made.exec("echo alive").stdout == b"alive\n"
    assert either.count(labels) == 0
    assert [found.id for found in either.list(labels, states=["deleted"])] == [made.id]


def test_a_failing_block_deletes_the_sandbox_and_keeps_its_error(either, labels):
    with pytest.raises(ZeroDivisionError), either.create(labels=labels):
        raise ZeroDivisionError
    assert either.count(labels) == 0


def test_updates_show_in_the_handle(handle, labels):
    before = handle.info.expire_time.seconds
    handle.update(labels={**labels, "gone": "soon"}, ttl=7200)
    handle.update(remove_labels="gone")
    assert handle.labels == labels
    assert handle.info.expire_time.seconds > before + 3000


def test_a_handle_keeps_working_after_another_restarts_the_sandbox(either, box):
    first, second = either.get(box.id), either.get(box.id)
    box.stop()
    box.start()
    assert first.exec("echo x >>count").ok
    assert second.run("cat count").stdout == b"x\n"


def test_logs_and_wait_follow_the_main_command(either):
    with either.create(main="echo out; exit 4") as made:
        entries = list(made.logs(follow=True))
        assert made.wait().main_result.exited.code == 4
    assert b"".join(entry.output.data for entry in entries) == b"out\n"
    assert "running" in [entry.event.kind for entry in entries]


def test_watch_reports_changes(either, create, labels):
    made = create(labels=labels)
    changes = either.watch(labels)
    assert next(changes).state == "running"
    made.delete()
    assert any(change.state == "deleted" for change in changes)


def test_a_repeated_request_id_gives_the_same_sandbox(either, labels):
    with either.create(request_id=labels["test"]) as made:
        assert either.create(request_id=labels["test"]).id == made.id
        with pytest.raises(sandyard.AlreadyExists):
            either.create(request_id=labels["test"], env={"OTHER": "1"})


async def test_a_cancelled_create_deletes_what_it_made(server, yard, labels):
    with Relay(server) as relay:
        async with AsyncClient(relay.address) as far:
            await far.count()
            relay.swallowing = True
            creating = asyncio.create_task(far.create(labels=labels))
            await asyncio.to_thread(wait_until, lambda: yard.count(labels, states=["running"]), 60, "it")
            creating.cancel()
            relay.cut()
            with pytest.raises(asyncio.CancelledError):
                await creating
    assert yard.count(labels) == 0


def test_the_environment_names_the_server(server, box, monkeypatch):
    monkeypatch.delenv("SANDYARD_ADDRESS", raising=False)
    monkeypatch.setenv("SANDYARD_STATE_DIR", str(server.state_dir))
    with Client() as yard:
        assert yard.get(box.id).id == box.id


def test_a_proxy_variable_does_not_divert_loopback(server, box, monkeypatch):
    with Relay(server) as relay, Relay(server) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://{proxy.address}")
        monkeypatch.delenv("no_proxy", raising=False)
        with Client(relay.address) as yard:
            assert yard.get(box.id).id == box.id
    assert proxy.connections == 0


def test_raw_stubs_work(yard, create, labels):
    create(labels=labels)
    request = CountSandboxesRequest(labels=labels)
    assert yard.rpc.sandboxes.CountSandboxes(request, metadata=yard.rpc.metadata).count == 1
