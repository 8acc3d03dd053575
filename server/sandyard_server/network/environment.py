"""The variables and files by which ordinary programs find the proxy and trust its certificates."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import aclosing, suppress

from sandyard.errors import FailedPrecondition, NotFound, PermissionDenied
from sandyard_server.checks import MIB
from sandyard_server.network.trust import Roots
from sandyard_server.providers.connection import Attributes, Connection, FileAccess
from sandyard_server.secrets import RUNTIME_FOLDER
from sandyard_server.secrets.delivery import put_file

_BUNDLE = f"{RUNTIME_FOLDER}/ca-certificates.crt"
_APT_CONFIG = f"{RUNTIME_FOLDER}/apt.conf"
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "DENO_CERT", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO"),
    *("npm_config_cafile", "CONDA_SSL_VERIFY", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
_IMAGE_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_HOSTS = "/etc/hosts"
_MARK = "# sandyard egress"
_MARKED_LINE = re.compile(rf"^[^\n]*{_MARK}(\n|\Z)".encode(), re.MULTILINE)
_MAX_FILE = 4 * MIB


def proxy_variables(url: str, bypass: str) -> dict[str, str]:
    """Some programs read only the lower-case names, and some only the upper-case ones."""
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": bypass}
    return variables | {name.upper(): value for name, value in variables.items()}


def bundle_variables(path: str) -> dict[str, str]:
    return dict.fromkeys(_BUNDLE_VARIABLES, path)


async def install_certificates(connection: Connection, roots: Roots, added: bytes) -> dict[str, str]:
    """Writes a bundle of the image's CAs, or else the server's, and `added`. Returns the variables for it."""
    for path in _IMAGE_BUNDLES:
        with suppress(NotFound, FailedPrecondition, PermissionDenied):
            if base := await _read(connection, path):
                break
    else:
        base = await asyncio.to_thread(lambda: roots.public)
    readable = Attributes(mode=0o644)
    await put_file(connection, _BUNDLE, base + b"\n" + added, readable)
    await put_file(connection, _APT_CONFIG, f'Acquire::https::CaInfo "{_BUNDLE}";\n'.encode(), readable)
    return bundle_variables(_BUNDLE) | {"APT_CONFIG": _APT_CONFIG}


async def install_hosts(connection: Connection, addresses: Mapping[str, str]) -> None:
    """Replaces the lines that an earlier call wrote, and keeps all others."""
    try:
        before = await _read(connection, _HOSTS)
    except NotFound:
        before = b"127.0.0.1 localhost\n"
    kept = _MARKED_LINE.sub(b"", before)
    if kept and not kept.endswith(b"\n"):
        kept += b"\n"
    after = kept + "".join(f"{address} {host} {_MARK}\n" for host, address in addresses.items()).encode()
    if after != before:
        await put_file(connection, _HOSTS, after, Attributes(mode=0o644))


async def _read(connection: Connection, path: str) -> bytes:
    content = bytearray()
    async with aclosing(connection.read_file(FileAccess(), path.encode(), length=_MAX_FILE + 1)) as pieces:
        async for piece in pieces:
            if isinstance(piece, bytes):
                content += piece
            if len(content) > _MAX_FILE:
                raise FailedPrecondition(f"{path} is larger than {_MAX_FILE:,} bytes")
    return bytes(content)
