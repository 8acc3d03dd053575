"""The addresses that the server listens on, and their TLS."""

import ipaddress
import os
import socket
import stat
from pathlib import Path

import grpc

from sandyard.errors import FailedPrecondition, InvalidArgument
from sandyard_server.settings import Section

_MAX_SOCKET_PATH = 107


class TlsSettings(Section):
    """With a certificate and key, every TCP address speaks TLS."""

    certificate: Path | None = None
    key: Path | None = None
    #: Callers must then also show a certificate that this CA signed.
    client_ca: Path | None = None


def listen(server: grpc.aio.Server, address: str, tls: TlsSettings, insecure: bool) -> str:
    """Returns the address as clients write it, with the port that was chosen for port 0."""
    if address.startswith(("unix:", "/")):
        return _listen_unix(server, Path(address.removeprefix("unix://").removeprefix("unix:")).absolute())
    host, _, port = address.split("://")[-1].rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise InvalidArgument.at("listen", f"`{address}` must be `host:port` or `unix:///path`")
    host = host or "[::]"
    credentials = _credentials(tls)
    if credentials is None and address.startswith(("tls://", "https://", "grpcs://")):
        raise InvalidArgument.at("listen", f"`{address}` needs `tls.certificate` and `tls.key`")
    if credentials is None and not insecure and not _is_loopback(host):
        raise InvalidArgument.at(
            "listen",
            f"on `{address}` tokens would cross the network in clear; set `tls.certificate` and `tls.key`, "
            "or pass --insecure",
        )
    try:
        target = f"{host}:{port}"
        bound = (
            server.add_secure_port(target, credentials) if credentials else server.add_insecure_port(target)
        )
    except RuntimeError:
        tls_hint = ", or the TLS certificate and key are unusable" if credentials else ""
        raise FailedPrecondition(
            f"cannot listen on {address}: it is in use or not this host's{tls_hint}"
        ) from None
    return f"{host}:{bound}"


def _listen_unix(server: grpc.aio.Server, path: Path) -> str:
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise InvalidArgument.at("listen", f"a socket's path holds at most {_MAX_SOCKET_PATH} bytes: {path}")
    if path.exists():
        # gRPC would silently replace it.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if not stat.S_ISSOCK(path.stat().st_mode) or probe.connect_ex(str(path)) == 0:
                raise FailedPrecondition(f"cannot listen on {path}: something else is there")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Binding goes through a mask, so that the socket is never open to others, not even briefly.
        mask = os.umask(0o077)
        try:
            server.add_insecure_port(f"unix:{path}")
        finally:
            os.umask(mask)
        path.chmod(0o600)
    except (OSError, RuntimeError) as error:
        raise FailedPrecondition(f"cannot listen on {path}: {error}") from None
    return f"unix://{path}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _credentials(tls: TlsSettings) -> grpc.ServerCredentials | None:
    if tls == TlsSettings():
        return None
    if not (tls.certificate and tls.key):
        raise InvalidArgument.at("tls", "needs both `certificate` and `key`")
    try:
        pair = (tls.key.read_bytes(), tls.certificate.read_bytes())
        client_ca = tls.client_ca.read_bytes() if tls.client_ca else None
    except OSError as error:
        raise InvalidArgument.at("tls", f"cannot read {error.filename}: {error.strerror}") from None
    return grpc.ssl_server_credentials([pair], client_ca, require_client_auth=client_ca is not None)
