"""Host names as people type them, and their one canonical form. Bad text raises ValueError."""

import re
from dataclasses import dataclass

from sandyard_server.addresses import parse_address

_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
#: Resolvers read `127.1` and `0x7f000001` as addresses.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,15})://")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([^:]*))?")


@dataclass(frozen=True, slots=True)
class Pattern:
    """`[scheme://]host[:port]`, where the host may be `*.domain`."""

    scheme: str
    host: str
    port: int | None


def canonical_host(text: str) -> str:
    """A name in lower-case ASCII with no final dot, or an address with no brackets."""
    if ":" in text or text[-1:].isdigit():
        address = parse_address(text)
        if address is not None and "%" not in text:
            return str(address)
    if not text.isascii():
        import idna

        try:
            text = idna.encode(text, uts46=True).decode()
        except UnicodeError:
            raise ValueError("is not a valid international host name") from None
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError(
            "is not a host name: write labels of up to 63 letters, digits and inner '-', joined by dots"
        )
    if _NUMBER.fullmatch(labels[-1]):
        raise ValueError("is not a valid address: write four numbers from 0 to 255, as in 192.0.2.7")
    return name


def split_authority(text: str) -> tuple[str, int | None]:
    """Splits `host[:port]`, and leaves the host as it is."""
    match = _AUTHORITY.fullmatch(text)
    if match is None:
        if parse_address(text) is None:
            raise ValueError("must be host[:port]; put an IPv6 address in brackets")
        return text, None
    host, port = match.groups()
    if port is None:
        return host, None
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ValueError("must have one port, from 1 to 65535")
    return host, int(port)


def join_authority(host: str, port: int | None) -> str:
    text = f"[{host}]" if ":" in host else host
    return text if port is None else f"{text}:{port}"


def parse_pattern(text: str) -> Pattern:
    """Messages never quote a user, password, path or query, since those may hold a credential."""
    text = text.strip()
    scheme = ""
    if match := _SCHEME.match(text):
        scheme, text = match[1].lower(), text[match.end() :]
    if not text:
        raise ValueError("has no host; write one such as example.com")
    if "@" in text:
        raise ValueError("holds a user or password; write only the host")
    if "," in text or len(text.split()) > 1:
        raise ValueError("holds a space or a comma; give each host an entry of its own")
    authority, *rest = re.split(r"[/?#]", text.removesuffix("/"), maxsplit=1)
    host, port = split_authority(authority)
    if host.rstrip(".") == "*":
        raise ValueError("is a bare '*'; write *.example.com, or for every host use the open network mode")
    wildcard = host.startswith("*.")
    host = host.removeprefix("*.")
    if "*" in host or host.startswith("."):
        raise ValueError("has a misplaced '*' or dot; write *.example.com for every name below a domain")
    host = canonical_host(host)
    if wildcard and parse_address(host) is not None:
        raise ValueError("puts '*' before an address; write a CIDR range such as 192.0.2.0/24")
    host = f"*.{host}" if wildcard else host
    if rest:
        bare = (f"{scheme}://" if scheme else "") + join_authority(host, port)
        raise ValueError(f"has a path, but only whole hosts can be named; write {bare}")
    return Pattern(scheme, host, port)


def matches(pattern: str, host: str) -> bool:
    """`*.example.com` matches names at any depth below it, and not `example.com` itself."""
    return host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
