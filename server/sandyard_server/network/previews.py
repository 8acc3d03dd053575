"""Serves an exposed port under `/p/TOKEN/`, for a program inside that believes it is at `/`."""

import re
from functools import partial
from urllib.parse import urlsplit

from aiohttp import web

from sandyard.errors import NotFound
from sandyard_server.network.forward import forward
from sandyard_server.network.http1 import Headers, with_header
from sandyard_server.network.ports import PREFIX, Ports

_TOKEN = rf"/{PREFIX}/([a-z2-7]{{32}})"
_PATH = re.compile(rf"{_TOKEN}([/?].*)?", re.DOTALL)
_COOKIE_SCOPE = re.compile(rb";\s*(path|domain)\s*=\s*([^;]*)", re.IGNORECASE)


async def serve(ports: Ports, request: web.BaseRequest) -> web.StreamResponse:
    base = urlsplit(await ports.ingress.start()).path
    match = _PATH.fullmatch(request.raw_path)
    if match is None:
        # A page asked for an absolute path such as /app.js, and the page's own URL says whose it is.
        referrer = re.search(rf"{_TOKEN}/", request.headers.get("Referer", ""))
        if referrer and ports.find(referrer[1]) and request.raw_path.startswith("/"):
            return _redirect(f"{base}/{PREFIX}/{referrer[1]}{request.raw_path}")
    if match is None or (port := ports.find(match[1])) is None:
        raise NotFound("nothing is served at this URL; it may have expired or been revoked")
    token, target = match[1], match[2] or ""
    root = f"{base}/{PREFIX}/{token}"
    if not target.startswith("/"):
        return _redirect(f"{root}/{target}")
    number = port.exposure.port
    async with ports.connect(port) as streams:
        # Pages put their own address into links, as in `?next=`.
        target = re.sub(rf"(/|%2[Ff]){PREFIX}(/|%2[Ff]){token}|{token}", "", target)
        target = target if target.startswith("/") else f"/{target}"
        adjust = partial(_under_root, root.encode(), number)
        return await forward(request, streams, target=target, port=number, hide=token, adjust=adjust)
    raise ConnectionAbortedError


def _redirect(location: str) -> web.Response:
    return web.Response(status=307, headers={"Location": location, "Cache-Control": "no-store"})


def _under_root(root: bytes, port: int, headers: Headers) -> Headers:
    """Keeps redirects and cookies within the exposure, and its URL from the sites that a page links to."""
    own_origin = re.compile(rb"http://(localhost|127\.0\.0\.1):%d(?=/|$)" % port)
    result = []
    for name, value in headers:
        if name.lower() == b"location":
            value = own_origin.sub(b"", value, 1) or b"/" if own_origin.match(value) else value
            if value.startswith(b"/") and not value.startswith(b"//"):
                value = root + value
        elif name.lower() == b"set-cookie":
            paths = [path for key, path in _COOKIE_SCOPE.findall(value) if key.lower() == b"path"]
            value = _COOKIE_SCOPE.sub(b"", value)
            if paths and paths[-1].startswith(b"/"):
                value += b"; Path=" + root + paths[-1]
        result.append((name, value))
    return with_header(result, b"Referrer-Policy", b"same-origin")
