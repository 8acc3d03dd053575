"""Decides whether, and when, a failed call is tried again."""

import random
import time
from dataclasses import dataclass

from sandyard import _status
from sandyard._endpoint import Endpoint
from sandyard._grpc import grpc
from sandyard.errors import GuestError, Unavailable

# A stream that was answered and lasted this long counts as progress, even if it had nothing to say.
_HEALTHY_SECONDS = 0.5


@dataclass(frozen=True)
class Patience:
    #: Seconds to keep trying while the server has not got the call.
    connect: float
    #: Seconds to keep trying, without progress, once it may have.
    reconnect: float


class Allowance:
    """The retries of one call or stream."""

    def __init__(self, endpoint: Endpoint, patience: Patience, *, repeatable: bool = True) -> None:
        self._endpoint = endpoint
        self._patience = patience
        self._repeatable = repeatable
        #: Whether an earlier attempt may have reached the server.
        self.maybe_delivered = False
        self.retried = False
        self._answered_at: float | None = None
        self._streaming = False
        self.progress()

    def progress(self) -> None:
        """Restores the whole allowance."""
        self._failing_since: float | None = None
        self._pause = 0.01
        self._guest_failed = False

    def answered(self) -> None:
        """Notes that this attempt has opened a stream."""
        self._answered_at = self._answered_at or time.monotonic()
        self._streaming = self.maybe_delivered = True

    def pause_after(self, failure: grpc.RpcError) -> float:
        """Returns how long to wait before the next attempt, or raises the error to report."""
        now = time.monotonic()
        if self._answered_at and now - self._answered_at > _HEALTHY_SECONDS:
            self._failing_since, self._pause = None, 0.01
        self._answered_at = None
        self._failing_since = self._failing_since or now
        retry = self._is_worth_retrying(failure)
        limit = self._patience.reconnect if self.maybe_delivered else self._patience.connect
        if not retry or now - self._failing_since >= limit:
            raise _status.translate(failure, self._endpoint) from None
        self.retried = True
        self._pause = min(self._pause * 2, 0.5)
        return self._pause * random.uniform(0.5, 1)

    def _is_worth_retrying(self, failure: grpc.RpcError) -> bool:
        error = _status.sent_by_server(failure)
        if isinstance(error, GuestError) and self._streaming and not self._guest_failed:
            # Either the way into the sandbox broke, or the sandbox died. Asking once more tells which.
            self._guest_failed = True
            return self._repeatable
        if error:
            # The server ends its streams so when it shuts down.
            return self._repeatable and self._streaming and type(error) is Unavailable
        if _status.was_never_sent(failure):
            return True
        if _status.is_dropped(failure):
            self.maybe_delivered = True
            return self._repeatable
        return False
