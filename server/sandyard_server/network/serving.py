"""aiohttp's server, set up the one way that Sandyard uses it."""

import logging
from collections.abc import Awaitable, Callable

import structlog
from aiohttp import web

from sandyard.errors import SandboxNotRunning, SandyardError
from sandyard_server.network.http1 import MAX_HEAD

log = structlog.get_logger()

_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "FAILED_PRECONDITION": 409,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 502,
    "DEADLINE_EXCEEDED": 504,
}
_IDLE_SECONDS = 75

# aiohttp logs a malformed request with its text, and a URL can hold a token.
_silent = logging.Logger("sandyard.ingress", logging.CRITICAL + 1)


def web_server(handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> web.Server:
    """A protocol factory. The service's errors become HTTP statuses, and a client that leaves cancels."""

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await handler(request)
        except SandyardError as error:
            if request.writer.output_size:
                raise ConnectionAbortedError from error
            status = 503 if isinstance(error, SandboxNotRunning) else _STATUSES.get(error.code, 500)
            return web.Response(status=status, text=f"sandyard: {error.message}\n")
        except (web.HTTPException, ConnectionError):
            raise
        except Exception:
            log.exception("an HTTP request failed")
            raise

    return web.Server(
        handle,
        handler_cancellation=True,
        auto_decompress=False,
        keepalive_timeout=_IDLE_SECONDS,
        max_line_size=MAX_HEAD // 2,
        max_field_size=MAX_HEAD // 2,
        access_log=None,
        logger=_silent,
    )
