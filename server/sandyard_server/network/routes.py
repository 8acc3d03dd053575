"""Where a request or connection wants to go, whether it may, and the connection to there."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import h11

from sandyard.errors import InvalidArgument, PermissionDenied
from sandyard_server import hostnames
from sandyard_server.network.dialer import Dialer
from sandyard_server.network.http1 import Headers, values, with_header
from sandyard_server.network.policy import Destination, Policy, Protocol
from sandyard_server.network.streams import Stream
from sandyard_server.secrets import Credential

_ABSOLUTE = re.compile(rb"(https?)://(?:[^/?#]*@)?([^/?#@]*)([/?].*)?", re.IGNORECASE)
_PROTOCOL_NAMES = {Protocol.TLS: "TLS", Protocol.HTTP: "plain HTTP", Protocol.OTHER: "anything but TLS"}


@dataclass(frozen=True, slots=True)
class Routed:
    """A request's head, as it should go out."""

    destination: Destination
    #: A path with its query, or `*`.
    target: bytes
    headers: Headers


class Service(ABC):
    """Something of the server's own that a sandbox reaches by plain HTTP under a reserved name."""

    credentials: Sequence[Credential] = ()

    @abstractmethod
    async def connect(self, sandbox_id: str) -> Stream: ...

    def rewrite(self, routed: Routed) -> Routed:
        return routed


@dataclass
class Routes:
    """One sandbox's view of the world."""

    dialer: Dialer
    policy: Policy
    sandbox_id: str = ""
    bound_secrets: Callable[[], Sequence[Credential]] = tuple
    #: By host name.
    services: dict[str, Service] = field(default_factory=dict)
    _lookups: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(8))

    def protocols(self, destination: Destination) -> Protocol:
        if self.service(destination):
            return Protocol.HTTP
        return self.policy.protocols(destination.host, destination.port)

    def allows(self, destination: Destination) -> bool:
        return bool(self.protocols(destination) & destination.protocol)

    def check(self, destination: Destination) -> None:
        if self.allows(destination):
            return
        if self.protocols(destination):
            spoken = _PROTOCOL_NAMES[destination.protocol]
            raise PermissionDenied(f"the network policy does not allow {spoken} to {destination}")
        raise PermissionDenied(f"the network policy does not allow {destination}")

    def service(self, destination: Destination) -> Service | None:
        return self.services.get(destination.host) if destination.port == 80 else None

    def credentials(self, destination: Destination) -> Sequence[Credential]:
        """The secrets that may go there. Apart from the server's own services, that takes TLS."""
        if service := self.service(destination):
            return service.credentials
        if Protocol.TLS not in destination.protocol:
            return ()
        return [
            each
            for each in self.bound_secrets()
            if each.secret.is_bound_to(destination.host, destination.port)
        ]

    async def connect(self, destination: Destination) -> Stream:
        if service := self.service(destination):
            return await service.connect(self.sandbox_id)
        return await self.dialer.connect(destination.host, destination.port, lookups=self._lookups)


def parse_destination(authority: bytes, default_port: int | None, protocol: Protocol) -> Destination:
    try:
        host, port = hostnames.split_authority(authority.decode("ascii"))
        port = port or default_port
        if port is None:
            raise ValueError("has no port")
        return Destination(hostnames.canonical_host(host), port, protocol)
    except UnicodeError:
        raise InvalidArgument("the request's host is not ASCII") from None
    except ValueError as error:
        raise InvalidArgument(f"the request's host {error}") from None


def by_url(request: h11.Request, headers: Headers) -> Routed:
    """For a client that knows that it talks to a proxy. The URL decides, whatever `Host` says."""
    match = _ABSOLUTE.fullmatch(request.target)
    if match is None:
        raise InvalidArgument("this is a proxy: send CONNECT, or a request for a whole http or https URL")
    scheme, authority, path = match.groups(b"")
    port, protocol = (443, Protocol.TLS) if scheme.lower() == b"https" else (80, Protocol.HTTP)
    destination = parse_destination(authority, port, protocol)
    target = path if path.startswith(b"/") else b"/" + path
    return Routed(destination, target, with_header(headers, b"Host", authority))


def by_host_header(
    request: h11.Request, headers: Headers, *, host: str | None, port: int, protocol: Protocol
) -> Routed:
    """For a client that takes the proxy for the server. A connection to `host` may ask for no other."""
    if request.method == b"CONNECT" or not (request.target.startswith(b"/") or request.target == b"*"):
        raise InvalidArgument("the request's target must be a path")
    named = values(headers, b"host")
    authority = named[0] if named else hostnames.join_authority(host or "", port).encode()
    asked = parse_destination(authority, port, protocol).host
    if host not in (None, asked):
        raise PermissionDenied(f"a connection to {host} asked for the host {asked}")
    return Routed(
        Destination(asked, port, protocol), request.target, with_header(headers, b"Host", authority)
    )
