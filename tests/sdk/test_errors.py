"""Mistakes give a typed error that says what to do."""

import datetime
import pickle
import socket

import pytest

import sandyard
from sandyard import TLS, AsyncClient, Client, InvalidArgument
from sandyard.locations import default_address, default_state_dir


@pytest.fixture
def absent(tmp_path):
    return default_address(tmp_path)


def test_an_absent_server_says_how_to_start_one(absent):
    with Client(absent) as yard, pytest.raises(sandyard.Unavailable, match="sandyard serve") as caught:
        yard.create()
    assert absent in caught.value.message


async def test_a_closed_port_is_unavailable():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        async with AsyncClient(f"127.0.0.1:{reserved.getsockname()[1]}") as yard:
            with pytest.raises(sandyard.Unavailable, match=r"refused.*sandyard serve"):
                await yard.list()


def test_a_wrong_token_says_where_to_put_the_right_one(server):
    with pytest.raises(sandyard.Unauthenticated, match="SANDYARD_TOKEN") as caught:
        server.client("not-a-real-token").list()
    assert "not-a-real-token" not in str(caught.value)


def test_errors_keep_their_class_and_details(yard, box):
    with pytest.raises(sandyard.NotFound, match="no-such-box"):
        yard.get("no-such-box")
    with pytest.raises(sandyard.FileNotFound) as caught:
        box.read_file("missing")
    assert pickle.loads(pickle.dumps(caught.value)).details["errno"] == "ENOENT"
    box.stop()
    with pytest.raises(sandyard.SandboxNotRunning) as caught:
        box.exec("true")
    assert caught.value.details["state"] == "stopped"


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"memory_mib": -1}, "memory_mib"),
        ({"memory_mib": 1 << 40}, "memory_mib"),
        ({"ttl": float("nan")}, "ttl"),
        ({"ttl": "10m"}, "ttl"),
        ({"ttl": datetime.timedelta(seconds=-1)}, "ttl"),
        ({"env": {"A": 1}}, "env"),
        ({"name": "\udce9"}, "name"),
        ({"require": ["teleport"]}, "require"),
        ({"main": 7}, "command"),
    ],
)
def test_a_value_that_cannot_be_sent_names_its_field(absent, options, field):
    with Client(absent) as yard, pytest.raises(InvalidArgument) as caught:
        yard.create(**options)
    assert caught.value.details["field"] == field


def test_a_request_past_the_message_limit_is_bad_input(yard):
    with pytest.raises(InvalidArgument):
        yard.create(env={"A": "x" * (20 << 20)})


def test_a_misspelt_option_is_not_ignored(absent):
    with Client(absent) as yard, pytest.raises(TypeError, match=r"'memory'.*memory_mib"):
        yard.create(memory=512)


@pytest.mark.parametrize(
    "address", ["localhost", "localhost:0", "localhost:99999", "ftp://localhost:1", "unix://"]
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InvalidArgument, match="address"):
        Client(address)


def test_malformed_credentials_are_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="token"):
        Client("localhost:1", "two\nlines")
    with pytest.raises(InvalidArgument, match=r"tls\.ca"):
        Client("localhost:1", tls=TLS(ca=tmp_path / "missing.pem"))
    with pytest.raises(InvalidArgument, match="go together"):
        Client("localhost:1", tls=TLS(certificate=b"-----BEGIN CERTIFICATE-----"))


def test_a_closed_client_says_so(server, box):
    with server.client() as own:
        handle = own.get(box.id)
    with pytest.raises(sandyard.FailedPrecondition, match="closed"):
        handle.exec("true")


def test_the_default_socket_always_fits_and_is_stable(tmp_path, monkeypatch):
    monkeypatch.delenv("SANDYARD_STATE_DIR", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", "/srv/state")
    assert default_address(default_state_dir()) == "unix:///srv/state/sandyard/sandyard.sock"
    deep = tmp_path / ("d" * 120)
    assert default_address(deep) == default_address(deep / "x" / "..") != default_address(deep / "x")
    assert len(default_address(deep)) < 100
