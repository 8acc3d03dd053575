"""HTTP for one pull: it follows redirects itself, and connects only to addresses that it has checked."""

import asyncio
import socket
import ssl
import urllib.request
from contextlib import aclosing
from functools import lru_cache
from pathlib import Path

import httpx

from sandyard.errors import FailedPrecondition, ImageError, PermissionDenied, Unavailable
from sandyard_server.addresses import Address, parse_address, why_closed
from sandyard_server.images.settings import RegistrySettings

_MAX_REDIRECTS = 8
_MAX_ADDRESSES = 4
_TIMEOUT = httpx.Timeout(60, connect=10).as_dict()
_REDIRECTS = (301, 302, 303, 307, 308)
_INTERNAL = ("a loopback address", "a private address", "a reserved address")


def refusal(address: Address, listed: bool) -> str | None:
    """A listed registry, and what it points to, may be internal. Nothing may be a cloud host's metadata."""
    kind = why_closed(address)
    return None if listed and kind in _INTERNAL else kind


class Fetcher:
    def __init__(self, listed: RegistrySettings | None) -> None:
        self._listed = listed
        # One pool for each name, because a pool tells connections apart only by address.
        self._transports: dict[tuple[str, bytes], httpx.AsyncHTTPTransport] = {}

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    async def send(
        self, location: str, headers: dict[str, str], authorization: str, form: bytes | None = None
    ) -> tuple[httpx.Response, bool]:
        """Also says whether another host answered. Neither `authorization` nor `form` goes to one."""
        url = self._join(httpx.URL(), location)
        home, left_home = (url.scheme, url.netloc), False
        for _ in range(_MAX_REDIRECTS):
            left_home = left_home or (url.scheme, url.netloc) != home
            secret = {"authorization": authorization} if authorization and not left_home else {}
            response = await self._send_once(url, headers | secret, form)
            if response.status_code not in _REDIRECTS or form is not None:
                return response, left_home
            await response.aclose()
            url = self._join(url, response.headers.get("location", ""))
        raise ImageError("the registry redirects too many times")

    def _join(self, base: httpx.URL, location: str) -> httpx.URL:
        try:
            url = base.join(location)
            usable = url.host and url.scheme in ("http", "https") and 0 <= (url.port or 0) <= 65535
        except (httpx.InvalidURL, ValueError):
            usable = False
        if not usable:
            raise ImageError("the registry's address, or one that it points to, is malformed")
        if url.scheme == "http" and not (self._listed and self._listed.plain_http):
            raise PermissionDenied("the registry points to plain HTTP, which the operator has not allowed")
        return url

    async def _send_once(self, url: httpx.URL, headers: dict[str, str], form: bytes | None) -> httpx.Response:
        # Errors name only the host: the rest of a redirect's address is a signature.
        name, host = url.netloc.decode(), url.raw_host.decode()
        addresses = await self._resolve(host)
        proxy = None if any(address.is_loopback for address in addresses) else _proxy_for(url)
        # Behind a proxy, outside names often do not resolve here.
        targets = [url] if proxy else [url.copy_with(host=str(address)) for address in addresses]
        transport = await self._transport(url, proxy)
        headers = {"host": name, "user-agent": "sandyard", "accept-encoding": "identity"} | headers
        extensions = {"timeout": _TIMEOUT} | ({} if proxy else {"sni_hostname": host})
        problem = "its name does not resolve"
        for target in targets[:_MAX_ADDRESSES]:
            method = "GET" if form is None else "POST"
            request = httpx.Request(method, target, headers=headers, content=form, extensions=extensions)
            try:
                return await transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                problem = _explain(error)
            except (httpx.TransportError, ssl.SSLError) as error:
                problem = _explain(error)
                break
        raise Unavailable(f"{name} cannot be reached: {problem}")

    async def _resolve(self, host: str) -> list[Address]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        addresses = list(dict.fromkeys(filter(None, (parse_address(str(entry[4][0])) for entry in found))))
        for address in addresses:
            if kind := refusal(address, self._listed is not None):
                advice = (
                    "" if self._listed else "; the operator must list the registry in `images.registries`"
                )
                raise PermissionDenied(f"{host} is {kind}{advice}")
        # A host with broken IPv6 is far more common than one with no IPv4.
        return sorted(addresses, key=lambda address: address.version)

    async def _transport(self, url: httpx.URL, proxy: str | None) -> httpx.AsyncHTTPTransport:
        ca_file = self._listed.ca_file if self._listed else None
        trust = await asyncio.to_thread(_trust, ca_file) if url.scheme == "https" else False
        key = url.scheme, url.netloc
        if key not in self._transports:
            self._transports[key] = httpx.AsyncHTTPTransport(verify=trust, proxy=proxy)
        return self._transports[key]


async def read_body(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    try:
        async with aclosing(response):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > limit:
                    raise ImageError(f"the registry sent a document of more than {limit:,} bytes")
    except httpx.TransportError as error:
        raise Unavailable(f"the registry's reply broke off: {_explain(error)}") from None
    return bytes(body)


@lru_cache(maxsize=32)
def _trust(ca_file: Path | None) -> ssl.SSLContext:
    context = httpx.create_ssl_context()
    context.load_default_certs()
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise FailedPrecondition(f"the registry's ca_file is unusable: {error.strerror}") from None
    return context


def _proxy_for(url: httpx.URL) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _explain(error: Exception) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "it timed out"
    if "WRONG_VERSION_NUMBER" in str(error) or "record layer failure" in str(error):
        return "it does not speak TLS; the operator can set `plain_http` for it"
    return str(error)[:200] or "the connection was cut"
