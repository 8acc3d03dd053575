"""Outgoing connections under the operator's rules. Failures are PermissionDenied or Unavailable."""

import asyncio
import os
import socket
import ssl
from base64 import b64encode
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from sandyard.errors import PermissionDenied, Unavailable
from sandyard_server import hostnames
from sandyard_server.addresses import Address, parse_address, why_closed
from sandyard_server.network.http1 import Headers, Peer
from sandyard_server.network.resolver import Resolver
from sandyard_server.network.settings import NetworkSettings
from sandyard_server.network.streams import CHUNK, SocketStream, Stream, TlsStream
from sandyard_server.network.trust import Roots
from sandyard_server.secrets.masking import Needle


class Dialer:
    def __init__(self, settings: NetworkSettings, roots: Roots) -> None:
        self.settings = settings
        self.roots = roots
        #: How many attempts to get out were `allowed` or `denied`, or `failed`.
        self.tally: Counter[str] = Counter()
        self._resolver = Resolver(settings.resolver)
        self._proxy = urlsplit(settings.proxy or "")
        #: What a request to the company proxy must carry.
        self.proxy_headers: Headers = []
        #: What to mask in its answers: TRACE and error pages quote the request.
        self.proxy_login: list[Needle] = []
        if self._proxy.username:
            login = b64encode(unquote_to_bytes(f"{self._proxy.username}:{self._proxy.password or ''}"))
            self.proxy_headers.append((b"Proxy-Authorization", b"Basic " + login))
            self.proxy_login.append(Needle(login.rstrip(b"=")))

    def close(self) -> None:
        self._resolver.close()

    async def resolve(self, host: str) -> list[Address]:
        """Returns the host's addresses that are open. Connect to these, and never look the name up again."""
        try:
            host = hostnames.canonical_host(host)
        except ValueError as error:
            raise Unavailable(f"the host {error}") from None
        addresses = await self._lookup(host)
        problems = [why_closed(address, self.settings.open_ranges) for address in addresses]
        if all(problems):
            verb = "resolves to" if parse_address(host) is None else "is"
            raise PermissionDenied(
                f"{host} {verb} {problems[0]}, which is closed unless the operator lists it in"
                " network.open_ranges"
            )
        return [address for address, problem in zip(addresses, problems, strict=True) if not problem]

    async def connect(
        self, host: str, port: int, *, lookups: asyncio.Semaphore | None = None, trusted: bool = False
    ) -> Stream:
        """`lookups` is one caller's share of the resolver. A host that the operator named is `trusted`."""
        async with self._attempt(hostnames.join_authority(host, port)):
            if self.proxy_takes_name(host):
                return await self._tunnel(host, port)
            async with lookups or nullcontext():
                addresses = await (self._lookup(host) if trusted else self.resolve(host))
            try:
                if self._uses_proxy(host) and not (trusted and addresses[0].is_loopback):
                    return await self._tunnel(str(addresses[0]), port)
                return await _open(addresses, port)
            except (OSError, Unavailable):
                self._resolver.forget(host)
                raise

    async def secure(self, stream: Stream, host: str) -> Stream:
        """Starts TLS, and verifies that the other side is `host`."""
        async with self._attempt(host):
            return await TlsStream.start(stream, await self.roots.client_context(), host)

    def proxy_takes_name(self, host: str) -> bool:
        literal = parse_address(host) is not None
        local = host == "localhost" or host.endswith(".localhost")
        return self.settings.proxy_resolves_names and self._uses_proxy(host) and not literal and not local

    async def connect_to_proxy(self) -> Stream:
        host = hostnames.canonical_host(self._proxy.hostname or "")
        tls = self._proxy.scheme == "https"
        async with self._attempt("the company proxy"):
            stream = await _open(await self._lookup(host), self._proxy.port or (443 if tls else 80))
            return await self.secure(stream, host) if tls else stream

    def _uses_proxy(self, host: str) -> bool:
        return bool(self.settings.proxy) and not any(
            hostnames.matches(pattern, host) for pattern in self.settings.no_proxy
        )

    async def _lookup(self, host: str) -> list[Address]:
        address = parse_address(host)
        return await self._resolver.lookup(host) if address is None else [address]

    async def _tunnel(self, host: str, port: int) -> Stream:
        target = hostnames.join_authority(host, port).encode()
        proxy = Peer(await self.connect_to_proxy(), h11.CLIENT)
        try:
            headers = [(b"Host", target), *self.proxy_headers]
            await proxy.send(h11.Request(method="CONNECT", target=target, headers=headers))
            await proxy.send(h11.EndOfMessage())
            while not isinstance(answer := await proxy.receive(), h11.Response):
                pass
            if answer.status_code >= 300:
                raise Unavailable(f"the company proxy answered {answer.status_code} for {target.decode()}")
        except BaseException:
            proxy.stream.close()
            raise
        return proxy.detach()

    @asynccontextmanager
    async def _attempt(self, target: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.settings.connect_timeout):
                yield
        except TimeoutError as error:
            raise Unavailable(f"cannot reach {target}: it timed out") from error
        except ssl.SSLCertVerificationError as error:
            raise Unavailable(
                f"the certificate of {target} is not trusted: {error.verify_message}"
            ) from error
        except ssl.SSLError as error:
            raise Unavailable(f"TLS with {target} failed: {error.reason}") from error
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else "the connection failed"
            raise Unavailable(f"cannot reach {target}: {cause}") from error
        except h11.ProtocolError:
            raise Unavailable(f"cannot reach {target}: the company proxy's answer is not HTTP") from None


async def _open(addresses: Sequence[Address], port: int) -> Stream:
    if len(addresses) == 1:
        streams = await asyncio.open_connection(str(addresses[0]), port, limit=CHUNK)
    else:
        streams = await asyncio.open_connection(sock=await _race(addresses, port), limit=CHUNK)
    if not streams[1].is_closing():
        streams[1].get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return SocketStream(streams)


async def _race(addresses: Sequence[Address], port: int) -> socket.socket:
    import aiohappyeyeballs

    families = {4: socket.AF_INET, 6: socket.AF_INET6}
    candidates = [
        (families[each.version], socket.SOCK_STREAM, 0, "", (str(each), port)) for each in addresses
    ]
    return await aiohappyeyeballs.start_connection(candidates, happy_eyeballs_delay=0.25)
