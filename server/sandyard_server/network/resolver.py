"""Names to addresses, by the host's resolver or the operator's DNS server."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from sandyard.errors import Unavailable
from sandyard_server import hostnames
from sandyard_server.addresses import Address, parse_address

if TYPE_CHECKING:
    import dns.asyncresolver

_MAX_ADDRESSES = 16
_CACHE_SECONDS = 30
_CACHE_SIZE = 4096


class Resolver:
    def __init__(self, server: str | None) -> None:
        self._server = server
        self._client: dns.asyncresolver.Resolver | None = None
        self._cache: dict[str, tuple[float, list[Address]]] = {}
        # The loop's own few threads also serve the rest of the server, and a slow name would hold them.
        self._threads = ThreadPoolExecutor(64, thread_name_prefix="resolver")

    async def lookup(self, name: str) -> list[Address]:
        expiry, addresses = self._cache.get(name, (0, []))
        if expiry > time.time():
            return addresses
        if self._server is None:
            return _parsed(await self._ask_host(name))
        expiry, texts = await self._ask_server(self._server, name)
        if len(self._cache) >= _CACHE_SIZE:
            self._cache.clear()
        self._cache[name] = min(expiry, time.time() + _CACHE_SECONDS), _parsed(texts)
        return self._cache[name][1]

    def forget(self, name: str) -> None:
        self._cache.pop(name, None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _ask_host(self, name: str) -> list[str]:
        try:
            found = await asyncio.get_running_loop().run_in_executor(
                self._threads, socket.getaddrinfo, name.encode(), None, 0, socket.SOCK_STREAM
            )
        except OSError as error:
            raise Unavailable(f"cannot resolve {name}: {error.strerror}") from error
        return [str(entry[4][0]) for entry in found]

    async def _ask_server(self, server: str, name: str) -> tuple[float, list[str]]:
        import dns.asyncresolver
        import dns.exception
        import dns.resolver

        if self._client is None:
            host, port = hostnames.split_authority(server)
            self._client = dns.asyncresolver.Resolver(configure=False)
            self._client.port = port or 53
            self._client.nameservers = [host.strip("[]")]
        try:
            answers = await self._client.resolve_name(f"{name}.")
        except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer) as error:
            raise Unavailable(f"cannot resolve {name}: it has no address") from error
        except dns.exception.DNSException as error:
            raise Unavailable(f"cannot resolve {name}: the resolver gave no usable answer") from error
        return min(answer.expiration for answer in answers.values()), list(answers.addresses())


def _parsed(texts: list[str]) -> list[Address]:
    addresses = [address for address in map(parse_address, dict.fromkeys(texts)) if address is not None]
    return [
        address
        for version in (4, 6)
        for address in [each for each in addresses if each.version == version][:_MAX_ADDRESSES]
    ]
