"""The `[network]` and `[ingress]` tables of the config file."""

from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sandyard_server import hostnames
from sandyard_server.addresses import Network, parse_address
from sandyard_server.settings import Section


def _range(text: object) -> Network:
    return ip_network(str(text).strip(), strict=False)


def _resolver(text: str) -> str:
    if parse_address(hostnames.split_authority(text.strip())[0]) is None:
        raise ValueError("must be an address and not a name, as in 192.0.2.53 or 192.0.2.53:5353")
    return text.strip()


def _web_url(text: str) -> str:
    url = urlsplit(text.strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.query or url.fragment:
        raise ValueError("must be http://HOST[:PORT] or https://HOST[:PORT], with no query")
    hostnames.canonical_host(url.hostname)
    hostnames.split_authority(url.netloc.rpartition("@")[2])
    return url.geturl().rstrip("/")


def _proxy_url(text: str) -> str:
    return _web_url(text if "://" in text else f"http://{text.strip()}")


def _host_pattern(text: str) -> str:
    text = text.strip()
    if "/" in text:
        raise ValueError("takes hosts and *.domain, not ranges or URLs")
    return hostnames.parse_pattern(f"*{text}" if text.startswith(".") else text).host


def _listen_address(text: str) -> str:
    host, _, port = text.strip().rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host
    if parse_address(host) is None or not (port.isascii() and port.isdigit() and int(port) < 65536):
        raise ValueError("must be ADDRESS:PORT, as in 127.0.0.1:8700 or [::]:8700")
    return f"{host}:{port}"


class NetworkSettings(Section):
    #: Closed addresses that a policy may allow after all.
    open_ranges: list[Annotated[Network, BeforeValidator(_range)]] = Field(default_factory=list)
    #: A DNS server to ask in place of the host's resolver.
    resolver: Annotated[str, AfterValidator(_resolver)] | None = None
    #: A company proxy for every outgoing connection.
    proxy: Annotated[str, AfterValidator(_proxy_url)] | None = Field(None, repr=False)
    #: Hands the proxy names, not checked addresses, and so trusts it to keep private ones closed.
    proxy_resolves_names: bool = False
    #: Hosts that are reached without the proxy.
    no_proxy: list[Annotated[str, AfterValidator(_host_pattern)]] = Field(default_factory=list)
    #: PEM files of CAs that the server and every sandbox trust.
    extra_ca_files: list[Annotated[Path, AfterValidator(Path.expanduser)]] = Field(default_factory=list)
    #: For each sandbox.
    max_connections: int = Field(256, ge=1, le=65536)
    #: Seconds to send a request's head or a TLS hello.
    header_timeout: float = Field(30, gt=0, le=3600)
    #: Seconds to resolve a name and connect.
    connect_timeout: float = Field(20, gt=0, le=3600)


class IngressSettings(Section):
    #: With port 0, a free one is chosen once and kept.
    listen: Annotated[str, AfterValidator(_listen_address)] = "127.0.0.1:0"
    #: Where callers reach the ingress, if not at `listen`.
    public_url: Annotated[str, AfterValidator(_web_url)] | None = None
    tls_certificate: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    tls_key: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    #: Allows listening beyond loopback without TLS.
    allow_plaintext: bool = False
    #: For each exposure.
    max_connections: int = Field(256, ge=1, le=65536)
    #: With no request under way, from anybody. Past it the oldest is closed.
    max_idle_connections: int = Field(2048, ge=1, le=65536)

    @property
    def host(self) -> str:
        return self.listen.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.listen.rpartition(":")[2])

    @model_validator(mode="after")
    def _check(self) -> Self:
        address = parse_address(self.host)
        assert address is not None
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise ValueError("tls_certificate and tls_key go together")
        if not (address.is_loopback or self.tls_certificate or self.allow_plaintext):
            raise ValueError("listening beyond loopback needs tls_certificate, or allow_plaintext = true")
        if address.is_unspecified and not self.public_url:
            raise ValueError("listening on every address needs public_url, to say which one callers use")
        return self
