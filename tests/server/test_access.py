"""Tokens, roles, TLS, quotas and the audit log."""

import grpc
import pytest

import sandyard
from harness import Server, wait_until
from harness.admin import admin
from harness.certificates import Authority
from sandyard import TLS, Client
from sandyard.v1.sandbox_service_pb2 import WatchSandboxesRequest
from sandyard_conformance.probes import plain_stub

CONFIGURED = "a-token-from-the-config-file"


@pytest.fixture(scope="module")
def shared():
    config = {"listen": "127.0.0.1:0", "token": CONFIGURED, "quotas": {"small": {"sandboxes": 2}}}
    with Server(config) as server:
        yield server


def test_tcp_needs_a_token(shared):
    with Client(shared.addresses[1]) as anonymous, pytest.raises(sandyard.Unauthenticated):
        anonymous.list()
    with Client(shared.addresses[1], CONFIGURED) as yard:
        assert admin(yard, "ListTokens") is not None
        assert yard.run_shell("echo hi").stdout == b"hi\n"


def test_tokens_are_stored_hashed_and_outlast_the_server(shared):
    secret = shared.token("lasting")
    stored = b"".join(path.read_bytes() for path in shared.state_dir.glob("sandyard.db*"))
    assert b"lasting" in stored and secret.encode() not in stored
    shared.restart()
    assert shared.client(secret).create().info.tenant == "lasting"
    assert secret not in shared.log


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_a_token_that_ends_takes_its_open_streams_along(shared, how):
    owner = shared.client()
    made = admin(
        owner, "CreateToken", **({"ttl": {"seconds": 3}} if how == "expired" else {}), tenant="brief"
    )
    with plain_stub(shared) as stub:
        watch = stub.WatchSandboxes(
            WatchSandboxesRequest(), metadata=[("authorization", f"Bearer {made.secret}")]
        )
        next(watch)
        if how == "revoked":
            admin(owner, "RevokeToken", id=made.token.id)
        with pytest.raises(grpc.RpcError, match=how) as error:
            list(watch)
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(sandyard.Unauthenticated):
        wait_until(lambda: shared.client(made.secret).list() and False)


def test_a_repeated_token_request_leaves_one_working_secret(shared):
    first, second = (admin(shared.client(), "CreateToken", request_id="again") for _ in range(2))
    assert first.token.id == second.token.id
    assert shared.client(second.secret).providers()
    with pytest.raises(sandyard.Unauthenticated):
        shared.client(first.secret).providers()


def test_roles_limit_what_a_token_does(shared):
    writer, reader = (
        shared.client(shared.token("team")),
        shared.client(shared.token("team", "ROLE_READ_ONLY")),
    )
    box = reader.get(writer.create().id)
    assert list(box.logs())
    for forbidden in (
        lambda: box.exec("true"),
        box.delete,
        reader.create,
        lambda: admin(writer, "CreateToken"),
    ):
        with pytest.raises(sandyard.PermissionDenied):
            forbidden()


def test_tenants_have_names_and_request_ids_of_their_own(shared):
    boxes = [
        shared.client(shared.token(name)).create(name="same", request_id="same") for name in ("one", "two")
    ]
    assert boxes[0].id != boxes[1].id


def test_a_quota_on_count_covers_stopped_sandboxes(shared):
    yard = shared.client(shared.token("small"))
    first, _ = yard.create(), yard.create()
    first.stop()
    with pytest.raises(sandyard.ResourceExhausted, match="quota of 2 sandboxes"):
        yard.create()
    first.delete()
    yard.create()


@pytest.mark.needs("memory_limit", "cpu_limit")
def test_quotas_on_memory_and_cpu_cover_what_runs(new_server):
    yard = new_server({"quotas": {"*": {"cpus": 1, "memory_mib": 256}}}).client()
    first = yard.create(cpus=0.5, memory_mib=200)
    for options, unit in (
        ({"cpus": 0.5, "memory_mib": 64}, "memory_mib"),
        ({"cpus": 0.6, "memory_mib": 32}, "cpus"),
    ):
        with pytest.raises(sandyard.ResourceExhausted, match=unit):
            yard.create(**options)
    first.stop()
    yard.create(cpus=1, memory_mib=256)
    with pytest.raises(sandyard.ResourceExhausted):
        first.start()


def test_the_audit_log_says_who_changed_what_and_holds_no_content(shared):
    yard = shared.client(shared.token("audited"))
    box = yard.create(env={"KEY": "private-value"})
    box.exec("echo private-command", process_id="p1")
    yard.list()
    box.delete()
    with pytest.raises(sandyard.NotFound):
        yard.rpc.call(
            yard.rpc.sandboxes.StartSandbox, sandyard.v1.sandbox_service_pb2.StartSandboxRequest(sandbox="x")
        )
    (token,) = admin(shared.client(), "ListTokens", tenant="audited").tokens
    entries = admin(shared.client(), "ListAuditEntries", tenant="audited").entries
    assert sorted(
        (entry.method.split("/")[1], entry.targets["sandbox"], entry.code) for entry in entries
    ) == [
        ("CreateSandbox", box.id, "OK"),
        ("DeleteSandbox", box.id, "OK"),
        ("Exec", box.id, "OK"),
        ("StartSandbox", "x", "NOT_FOUND"),
    ]
    assert {entry.identity for entry in entries} == {token.id}
    assert "private" not in str(entries)


def test_mutual_tls_admits_only_certificates_of_its_authority(tmp_path):
    authority, other = Authority(tmp_path), Authority(tmp_path, "other")
    certificate, key = authority.issue("server")
    tls = {"certificate": certificate, "key": key, "client_ca": authority.certificate}
    with Server({"listen": "127.0.0.1:0", "token": CONFIGURED, "tls": tls}) as server:

        def providers(tls, token=CONFIGURED):
            with Client(server.addresses[1], token, tls=tls, connect_timeout=1) as yard:
                return yard.providers()

        def showing(certificate=None, key=None):
            return TLS(ca=authority.certificate, certificate=certificate, key=key)

        trusted = showing(*authority.issue("client"))
        assert providers(trusted)
        with pytest.raises(sandyard.Unauthenticated):
            providers(trusted, "wrong")
        for refused in (
            False,
            showing(),
            showing(*other.issue("stranger")),
        ):
            with pytest.raises(sandyard.Unavailable):
                providers(refused)
