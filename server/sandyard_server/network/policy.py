"""What a network policy allows. Nothing here does I/O."""

import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Flag, auto
from ipaddress import ip_network

from sandyard.errors import InvalidArgument
from sandyard.v1.network_pb2 import (
    NETWORK_MODE_ALLOWLIST,
    NETWORK_MODE_NONE,
    NETWORK_MODE_OPEN,
    NetworkMode,
    NetworkPolicy,
)
from sandyard_server import checks, hostnames
from sandyard_server.addresses import Network, parse_address

_RANGE = re.compile(r"\[?([0-9.]+|[0-9a-fA-F.]*:[0-9a-fA-F:.]*)\]?/([0-9.]+)")


class Protocol(Flag):
    TLS = auto()
    HTTP = auto()
    OTHER = auto()
    ANY = TLS | HTTP | OTHER


NOTHING = Protocol(0)
_SCHEMES = {"https": (443, Protocol.TLS), "http": (80, Protocol.HTTP)}
_SYNONYMS = {"wss": "https", "ws": "http"}


@dataclass(frozen=True, slots=True)
class Destination:
    #: In canonical form.
    host: str
    port: int
    #: ANY until the connection's first bytes have been seen.
    protocol: Protocol = Protocol.ANY

    def __str__(self) -> str:
        return hostnames.join_authority(self.host, self.port)


class Policy:
    """A canonical NetworkPolicy, ready for look-ups."""

    def __init__(self, policy: NetworkPolicy) -> None:
        self.open = policy.mode == NETWORK_MODE_OPEN
        #: By host or `*.domain`, then by port.
        self.hosts: dict[str, dict[int, Protocol]] = defaultdict(dict)
        self.ranges: list[Network] = []
        for entry in policy.allow:
            if _RANGE.fullmatch(entry):
                self.ranges.append(ip_network(entry))
                continue
            pattern = hostnames.parse_pattern(entry)
            ports = self.hosts[pattern.host]
            for port, protocol in _ports(pattern):
                ports[port] = ports.get(port, NOTHING) | protocol

    def protocols(self, host: str, port: int) -> Protocol:
        """What may be spoken there. A range never admits a name: looking one up would already leak it."""
        if self.open:
            return Protocol.ANY
        names = [host]
        if (address := parse_address(host)) is None:
            names += ["*" + host[dot:] for dot, letter in enumerate(host) if letter == "."]
        elif any(address in network for network in self.ranges):
            return Protocol.ANY
        allowed = NOTHING
        for name in names:
            allowed |= self.hosts.get(name, {}).get(port, NOTHING)
        return allowed

    def allows(self, destination: Destination) -> bool:
        return bool(self.protocols(destination.host, destination.port) & destination.protocol)


def canonicalize(field: str, policy: NetworkPolicy) -> None:
    """Validates a policy, and rewrites it in place."""
    checks.enum(f"{field}.mode", policy.mode, NetworkMode)
    checks.count(f"{field}.allow", policy.allow, 1024, "entries")
    entries = set()
    for index, entry in enumerate(policy.allow):
        checks.text(f"{field}.allow[{index}]", entry, 512)
        try:
            entries.add(canonical_entry(entry))
        except ValueError as error:
            raise InvalidArgument.at(f"{field}.allow[{index}]", str(error)) from None
    if entries and policy.mode == NETWORK_MODE_NONE:
        raise InvalidArgument.at(f"{field}.allow", "must be empty when the mode is NONE; use ALLOWLIST")
    policy.allow[:] = sorted(entries)
    if policy.mode != NETWORK_MODE_OPEN:
        policy.mode = NETWORK_MODE_ALLOWLIST if entries else NETWORK_MODE_NONE


def canonical_entry(text: str) -> str:
    """Raises ValueError, saying what to write."""
    if match := _RANGE.fullmatch(text.strip()):
        try:
            return str(ip_network(f"{match[1]}/{match[2]}", strict=False))
        except ValueError:
            raise ValueError("is not a valid CIDR range; write one such as 192.0.2.0/24") from None
    pattern = hostnames.parse_pattern(text)
    scheme, port = _SYNONYMS.get(pattern.scheme, pattern.scheme), pattern.port
    if scheme in _SCHEMES:
        port = None if port == _SCHEMES[scheme][0] else port
        return f"{scheme}://{hostnames.join_authority(pattern.host, port)}"
    if scheme == "udp":
        raise ValueError("asks for UDP, but only TCP leaves a sandbox")
    if scheme and port is None:
        raise ValueError(f"needs a port, as the scheme is neither https nor http; write {pattern.host}:PORT")
    return hostnames.join_authority(pattern.host, port)


def within(inner: NetworkPolicy, outer: NetworkPolicy) -> bool:
    """Whether `outer` allows all that `inner` does. Both must be canonical."""
    narrow, wide = Policy(inner), Policy(outer)
    if wide.open or narrow.open:
        return wide.open
    return all(
        protocol in wide.protocols(host, port)
        for host, ports in narrow.hosts.items()
        for port, protocol in ports.items()
    ) and all(any(part[0] in whole and part[-1] in whole for whole in wide.ranges) for part in narrow.ranges)


def _ports(pattern: hostnames.Pattern) -> list[tuple[int, Protocol]]:
    if pattern.scheme:
        default, protocol = _SCHEMES[pattern.scheme]
        return [(pattern.port or default, protocol)]
    return [(pattern.port, Protocol.ANY)] if pattern.port else list(_SCHEMES.values())
