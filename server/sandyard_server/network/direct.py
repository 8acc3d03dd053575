"""Gives exact hosts loopback addresses inside a sandbox, for programs that ignore proxy variables."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from ipaddress import IPv4Address

from sandyard_server.addresses import parse_address
from sandyard_server.network.policy import Policy, Protocol

#: Each listener costs the sandbox processes and descriptors.
MAX_LISTENERS = 32
#: Hosts that speak only TLS and HTTP share this one, since their connections name them.
_SHARED = IPv4Address("127.96.0.1")
_OWN_ADDRESSES = 1 << 20


@dataclass(frozen=True, slots=True)
class Door:
    """A listener inside."""

    address: str
    port: int
    #: None on the shared address.
    host: str | None


@dataclass
class Plan:
    doors: set[Door] = field(default_factory=set)
    #: By host.
    addresses: dict[str, str] = field(default_factory=dict)
    #: Hosts for which no listener was left.
    left_out: list[str] = field(default_factory=list)


def plan(policy: Policy, services: Iterable[str]) -> Plan:
    """An address follows from its host's name, so it stays the same across updates and restarts."""
    hosts = {host: {80: Protocol.HTTP} for host in sorted(services)}
    hosts |= {host: ports for host, ports in sorted(policy.hosts.items()) if _is_remote_name(host)}
    result = Plan()
    for host, ports in hosts.items():
        shared = Protocol.ANY not in ports.values()
        address = str(_SHARED) if shared else _own_address(host, result.addresses.values())
        doors = result.doors | {Door(address, port, None if shared else host) for port in ports}
        if len(doors) > MAX_LISTENERS:
            result.left_out.append(host)
        else:
            result.doors = doors
            result.addresses[host] = address
    return result


def _is_remote_name(host: str) -> bool:
    local = host == "localhost" or host.endswith(".localhost")
    return not local and not host.startswith("*") and parse_address(host) is None


def _own_address(host: str, taken: Iterable[str]) -> str:
    used = set(taken)
    address = _SHARED + 1 + zlib.crc32(host.encode()) % _OWN_ADDRESSES
    while str(address) in used:
        address += 1
    return str(address)
