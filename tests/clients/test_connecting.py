"""TLS, tokens, and what each mistake says."""

import socket

import pytest

from harness import Server
from harness.certificates import Authority

TOKEN = "a-token-that-is-long-enough-for-any-server"


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """The settings that reach a server which needs mutual TLS and a token."""
    authority = Authority(tmp_path_factory.mktemp("tls"))
    (certificate, key), client = authority.issue("server"), authority.issue("client")
    tls = {"certificate": certificate, "key": key, "client_ca": authority.certificate}
    with Server({"tls": tls, "token": TOKEN}, args=["--listen", "127.0.0.1:0"]) as server:
        port = next(a for a in server.addresses if not a.startswith("unix")).rpartition(":")[2]
        yield {
            "address": f"tls://127.0.0.1:{port}",
            "token": TOKEN,
            "tls_ca": authority.certificate,
            "tls_certificate": client[0],
            "tls_key": client[1],
        }


def refusal(project, **settings):
    return ": ".join(project.drive("get", "no-such-box", **settings)["error"])


def test_an_unknown_sandbox_is_named_over_mutual_tls(project, secure):
    error = refusal(project, **secure)
    assert error.startswith("NOT_FOUND") and "no-such-box" in error


def test_a_wrong_token_says_where_to_put_the_right_one(project, secure):
    error = refusal(project, **secure | {"token": "not-a-real-token"})
    assert error.startswith("UNAUTHENTICATED") and "SANDYARD_TOKEN" in error
    assert "not-a-real-token" not in error


def test_a_tls_mistake_says_what_to_check(project, secure, tmp_path):
    for settings, advice in (
        (secure | {"tls_ca": Authority(tmp_path, "other").certificate}, "Check the CA"),
        (secure | {"tls_server_name": "other.test"}, "server's name"),
        ({"address": secure["address"].removeprefix("tls://")}, "write tls://"),
    ):
        error = refusal(project, **settings)
        assert error.startswith("UNAVAILABLE") and advice in error


def test_an_absent_server_says_how_to_start_one(project, tmp_path):
    error = refusal(project, address=f"unix://{tmp_path}/s")
    assert error.startswith("UNAVAILABLE") and "sandyard serve" in error


def test_a_listener_that_never_answers_is_given_up(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        error = refusal(project, address=f"127.0.0.1:{silent.getsockname()[1]}")
    assert error.startswith("UNAVAILABLE: no Sandyard server answers")


def test_malformed_settings_are_named(project, secure, tmp_path):
    for change, field in (
        ({"address": "ftp://127.0.0.1:99999"}, "address"),
        ({"token": "two\nlines"}, "token"),
        ({"tls_ca": tmp_path / "missing.pem"}, "tls.ca"),
        ({"tls_key": ""}, "tls"),
    ):
        assert refusal(project, **secure | change).startswith(f"INVALID_ARGUMENT: {field}: ")


@pytest.mark.parametrize("language", ["typescript"])
def test_a_misspelt_field_is_refused(project, server):
    error = project.drive("create", '{"limits": {"memoryMB": 64}}', address=server.address)["error"]
    assert error == ["INVALID_ARGUMENT", "spec.limits.memoryMB: Limits has no such field"]
