"""Which addresses the server never connects to on a caller's word. Nothing here does I/O."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

#: Where a sandbox finds its proxy: above the kernel's ephemeral ports, and no program's default.
PROXY_INSIDE = ("127.0.0.1", 61128)

# Spelled out, because `is_global` differs between Python's patch releases.
_RANGES = {
    "a loopback address": ["127.0.0.0/8", "::1/128"],
    "an unspecified address": ["0.0.0.0/8", "::/128"],
    "a private address": ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"],
    "a link-local address": ["169.254.0.0/16", "fe80::/10"],
    "a cloud host's service address": ["168.63.129.16/32"],
    "a multicast address": ["224.0.0.0/4", "ff00::/8"],
    "a reserved address": [
        *("192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "198.18.0.0/15", "198.51.100.0/24"),
        *("203.0.113.0/24", "240.0.0.0/4", "2001::/23", "2001:db8::/32", "3fff::/20"),
    ],
}
_CLOSED = [(ip_network(text), kind) for kind, ranges in _RANGES.items() for text in ranges]
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_ISATAP_MARKS = (0x0000_5EFE, 0x0200_5EFE)


def parse_address(text: str) -> Address | None:
    """Reads a literal, with or without brackets. An IPv4-mapped one comes back as IPv4; a name as None."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    try:
        return _unmapped(ip_address(text))
    except ValueError:
        return None


def why_closed(address: Address, opened: Sequence[Network] = ()) -> str | None:
    """Says what kind of closed address this is, such as "a private address". None means that it is open.

    `opened` holds the ranges that the operator allows. An IPv6 address that leads to an IPv4 one
    (NAT64, 6to4, ISATAP) is as closed as that one.
    """
    address = _unmapped(address)
    if any(address in network for network in opened):
        return None
    for network, kind in _CLOSED:
        if address in network:
            return kind
    if isinstance(address, IPv4Address):
        return None
    last_word = IPv4Address(int(address) & 0xFFFF_FFFF)
    if address in _NAT64:
        return why_closed(last_word, opened)
    if address not in _GLOBAL_UNICAST:
        return "a reserved address"
    if address.sixtofour and (closed := why_closed(address.sixtofour, opened)):
        return closed
    if (int(address) >> 32) & 0xFFFF_FFFF in _ISATAP_MARKS:
        return why_closed(last_word, opened)
    return None


def _unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
