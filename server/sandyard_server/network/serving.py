"""aiohttp's server, set up the one way that Sandyard uses it."""

import asyncio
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


class WebServer(web.Server):
    """A protocol factory. The service's errors become HTTP statuses, and a client that leaves cancels.

    Anybody may connect, so of the connections with no request under way only the newest `max_idle` stay.
    """

    def __init__(
        self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], max_idle: int
    ) -> None:
        super().__init__(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=MAX_HEAD // 2,
            max_field_size=MAX_HEAD // 2,
            access_log=None,
            logger=_silent,
        )
        self._handler = handler
        self._max_idle = max_idle
        #: Oldest first.
        self._idle: dict[web.RequestHandler, None] = {}

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._rest(handler)

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._idle.pop(handler, None)

    def _rest(self, connection: web.RequestHandler) -> None:
        self._idle[connection] = None
        if len(self._idle) > self._max_idle:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.force_close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._idle.pop(request.protocol, None)
        try:
            return await self._handler(request)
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
        finally:
            if request.transport is not None:
                self._rest(request.protocol)
