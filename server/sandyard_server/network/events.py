"""Puts a sandbox's network events into its log without letting it flood the log."""

import asyncio
import time
from collections.abc import Callable

_WINDOW_SECONDS = 10
_EVENTS_PER_WINDOW = 20


class EventLimiter:
    """In each window a message appears once, and there are only so many. The rest are counted."""

    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self._window_end = 0.0
        self._seen: set[str] = set()
        self._skipped = 0
        self._summary: asyncio.TimerHandle | None = None

    def __call__(self, kind: str, message: str) -> None:
        now = time.monotonic()
        if now >= self._window_end:
            self._window_end = now + _WINDOW_SECONDS
            self._seen.clear()
        if message not in self._seen and len(self._seen) < _EVENTS_PER_WINDOW:
            self._seen.add(message)
            self._report(kind, message)
            return
        self._skipped += 1
        if self._summary is None:
            self._summary = asyncio.get_running_loop().call_later(self._window_end - now, self.flush)

    def flush(self) -> None:
        if self._summary is not None:
            self._summary.cancel()
            self._report("egress_omitted", f"{self._skipped:,} more connections were denied or failed")
        self._summary, self._skipped = None, 0
