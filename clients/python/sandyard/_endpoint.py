"""Turns an address, a token and TLS options into what gRPC needs."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from sandyard._grpc import grpc
from sandyard.errors import InvalidArgument
from sandyard.locations import MAX_SOCKET_PATH_BYTES, default_address

Pem = str | os.PathLike[str] | bytes

_TCP = re.compile(r"(?:(?P<scheme>[a-z]+)://)?(?P<host>\[[0-9a-f:.]+\]|[\w.-]+)(?::(?P<port>\d+))?/?", re.I)
_SCHEME_USES_TLS = {"": False, "tcp": False, "http": False, "tls": True, "https": True}
_OPTIONS: dict[str, int | str] = {
    # A silent peer is noticed within 35 seconds, and an idle connection never looks dead.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 15_000,
    "grpc.http2.ping_timeout_ms": 15_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1_000,
    # Despite its name, this is how long one attempt to connect may take.
    "grpc.min_reconnect_backoff_ms": 5_000,
    # Each channel has a connection, and a back-off, of its own.
    "grpc.use_local_subchannel_pool": 1,
    # The client knows which calls are safe to repeat; gRPC does not.
    "grpc.enable_retries": 0,
    "grpc.max_receive_message_length": 16 << 20,
    # A synchronous stream is read by the calling thread, with no hand-over.
    "SingleThreadedUnaryStream": 1,
}


@dataclass(frozen=True, kw_only=True)
class TLS:
    """How to secure a TCP connection. Each PEM is the path of a file, or its content as bytes."""

    #: The authority that signed the server's certificate. None trusts the public ones.
    ca: Pem | None = None
    #: The client's certificate, for mutual TLS.
    certificate: Pem | None = None
    key: Pem | None = field(default=None, repr=False)
    #: The name to expect in the server's certificate, if it is not the address's host.
    server_name: str | None = None


@dataclass(frozen=True)
class Endpoint:
    address: str
    target: str
    options: list[tuple[str, int | str]]
    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str], ...] = field(repr=False)


def resolve(address: str | None, token: str | None, tls: TLS | bool | None) -> Endpoint:
    """What is None comes from the environment."""
    address = (address or os.environ.get("SANDYARD_ADDRESS") or default_address()).strip()
    metadata = _authorization(os.environ.get("SANDYARD_TOKEN", "") if token is None else token)
    options = dict(_OPTIONS)
    if address.startswith(("unix:", "/")):
        options |= {"grpc.default_authority": "localhost", "grpc.enable_http_proxy": 0}
        return Endpoint(address, _socket_target(address), list(options.items()), None, metadata)

    match = _TCP.fullmatch(address)
    secure = _SCHEME_USES_TLS.get((match["scheme"] or "").lower()) if match else None
    port = int((match["port"] or "")[:6] or (443 if secure else 0)) if match else 0
    if not match or secure is None or not 0 < port < 65536:
        raise InvalidArgument.at("address", f"{address!r} is not unix:///PATH, HOST:PORT or tls://HOST:PORT")
    if _is_loopback(match["host"]):
        options["grpc.enable_http_proxy"] = 0
    chosen = _choose_tls(tls, secure)
    if chosen and chosen.server_name:
        options["grpc.ssl_target_name_override"] = chosen.server_name
    credentials = _credentials(chosen) if chosen else None
    return Endpoint(address, f"dns:///{match['host']}:{port}", list(options.items()), credentials, metadata)


def _authorization(token: str) -> tuple[tuple[str, str], ...]:
    token = token.strip()
    if not (token.isascii() and token.isprintable() and len(token) <= 4096):
        raise InvalidArgument.at("token", "must be at most 4,096 printable ASCII characters")
    return (("authorization", f"Bearer {token}"),) if token else ()


def _socket_target(address: str) -> str:
    path = address.removeprefix("unix:").removeprefix("//")
    if not path or len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES + 4:
        raise InvalidArgument.at("address", "a socket's path must hold 1 to 107 bytes")
    return f"unix:{quote(os.fsencode(path))}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def _choose_tls(tls: TLS | bool | None, secure_scheme: bool) -> TLS | None:
    if isinstance(tls, TLS):
        return tls
    if tls is False and not secure_scheme:
        return None
    found = TLS(
        ca=os.environ.get("SANDYARD_TLS_CA") or None,
        certificate=os.environ.get("SANDYARD_TLS_CERTIFICATE") or None,
        key=os.environ.get("SANDYARD_TLS_KEY") or None,
        server_name=os.environ.get("SANDYARD_TLS_SERVER_NAME") or None,
    )
    return found if tls or secure_scheme or found != TLS() else None


def _credentials(tls: TLS) -> grpc.ChannelCredentials:
    if (tls.certificate is None) != (tls.key is None):
        raise InvalidArgument.at("tls", "a client certificate and its key go together; one is missing")
    return grpc.ssl_channel_credentials(
        _read_pem(tls.ca, "tls.ca"),
        _read_pem(tls.key, "tls.key"),
        _read_pem(tls.certificate, "tls.certificate"),
    )


def _read_pem(source: Pem | None, name: str) -> bytes | None:
    if source is None:
        return None
    if isinstance(source, str) and "-----BEGIN " in source:
        source = source.encode()
    try:
        content = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    except OSError as error:
        raise InvalidArgument.at(name, f"cannot read {error.filename}: {error.strerror}") from None
    if b"-----BEGIN " not in content:
        raise InvalidArgument.at(name, "is not in PEM format")
    return content.removeprefix(b"\xef\xbb\xbf")
