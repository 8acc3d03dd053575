"""Ports, snapshots, secrets, workspaces and the operator's calls, through both clients."""

import asyncio
import socket
import uuid

import pytest

import sandyard
from harness import wait_until
from sandyard import AsyncClient

# Answers only once its caller has finished, so a lost half-close would hang.
REVERSER = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
print("ready", flush=True)
while True:
    with server.accept()[0] as caller:
        caller.sendall(caller.makefile("rb").read()[::-1])
"""


@pytest.fixture
def serving(box):
    next(box.spawn(["python3", "-c", REVERSER]))
    return box


def ask(port, data):
    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_a_tunnel_carries_a_half_close(handle, serving):
    with handle.connect(8000) as tunnel:
        tunnel.send(b"abc")
        tunnel.send_eof()
        assert b"".join(iter(tunnel.receive, b"")) == b"cba"
    with pytest.raises(sandyard.SandyardError, match="8001"):
        handle.connect(8001)


def test_a_forward_serves_until_it_is_closed(serving):
    data, failures = bytes(range(256)) * 20_000, []
    with serving.forward(8000) as forward, serving.forward(8001, on_error=failures.append) as dead:
        assert ask(forward.port, data) == data[::-1]
        assert ask(dead.port, b"") == b""
        wait_until(lambda: failures, 30, "the failure")
        idle = socket.create_connection(("127.0.0.1", forward.port), 60)
    idle.close()
    with pytest.raises(ConnectionRefusedError):
        ask(forward.port, b"")


async def test_a_forward_on_the_event_loop(server, serving):
    async with (
        AsyncClient(server.address) as yard,
        await (await yard.get(serving.id)).forward(8000) as forward,
    ):
        assert await asyncio.to_thread(ask, forward.port, b"ab" * 500_000) == b"ba" * 500_000
        _, idle = await asyncio.open_connection("127.0.0.1", forward.port)
    idle.close()
    assert not [task for task in asyncio.all_tasks() if "AsyncForward" in repr(task)]


def test_exposures_are_listed_and_revoked(handle, serving):
    exposure = handle.expose(8000, "tcp", ttl=600)
    assert ask(int(exposure.address.rpartition(":")[2]), b"abc") == b"cba"
    assert [found.id for found in handle.exposures()] == [exposure.id]
    handle.revoke(exposure.id)
    assert handle.exposures() == []


def test_snapshots_travel_as_files(either, handle, tmp_path):
    handle.write_file("note", "saved")
    saved = handle.snapshot(scope="workspace")
    assert [found.id for found in either.snapshots.list(sandbox=handle.id)] == [saved.id]
    either.snapshots.export(saved.id, tmp_path / "export")
    either.snapshots.delete(saved.id)
    with pytest.raises(sandyard.NotFound):
        either.snapshots.export(saved.id, tmp_path / "second")
    assert [path.name for path in tmp_path.iterdir()] == ["export"]
    with either.create(snapshot=either.snapshots.load(tmp_path / "export").id) as restored:
        assert restored.read_file("note") == b"saved"


def test_forks_are_handles_of_their_own(handle):
    handle.write_file("note", "parent")
    first, second = handle.fork(2)
    with first, second:
        first.write_file("note", "first")
        assert second.read_file("note") == b"parent"
    assert first.state == "deleted"
    assert handle.fork(0) == []


def test_secrets_and_named_workspaces(either):
    name = f"N{uuid.uuid4().hex}"
    either.secrets.put(name, "a-plain-value")
    with either.create(secrets=[name], workspace=name) as made:
        assert made.exec(f'test "${name}" = a-plain-value').ok
    for store in (either.secrets, either.workspaces):
        assert name in [found.name for found in store.list()]
        store.delete(name)
        store.delete(name, missing_ok=True)
        assert name not in [found.name for found in store.list()]


def test_tokens_carry_their_role_until_revoked(either, connect, server):
    tenant = uuid.uuid4().hex
    made = either.admin.create_token(tenant, "read-only")
    reader = connect(server.address, made.secret)
    assert reader.list() == []
    with pytest.raises(sandyard.PermissionDenied):
        reader.create()
    for _ in range(5):
        with pytest.raises(sandyard.PermissionDenied):
            reader.images.load(bytes(8 << 20))
    either.admin.revoke_token(made.token.id)
    with pytest.raises(sandyard.Unauthenticated):
        reader.list()
    assert either.admin.tokens(tenant)[0].HasField("revoke_time")
    assert any(entry.method.endswith("RevokeToken") for entry in either.admin.audit())
