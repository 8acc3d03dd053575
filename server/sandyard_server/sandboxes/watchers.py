"""Hands each change of a sandbox to those who watch it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from sandyard.errors import Aborted
from sandyard.v1.sandbox_pb2 import Sandbox

_MAX_BACKLOG = 4096


class Watcher:
    def __init__(self, wants: Callable[[Sandbox], bool]) -> None:
        self.wants = wants
        self._backlog: deque[Sandbox] = deque()
        self._overflowed = False
        self._changed = asyncio.Event()

    def offer(self, sandbox: Sandbox) -> None:
        self._overflowed |= len(self._backlog) >= _MAX_BACKLOG
        if not self._overflowed:
            self._backlog.append(sandbox)
            self._changed.set()

    async def next(self) -> Sandbox:
        while not self._backlog:
            if self._overflowed:
                raise Aborted(f"the watch fell {_MAX_BACKLOG:,} changes behind; watch anew")
            self._changed.clear()
            await self._changed.wait()
        return self._backlog.popleft()


class Watchers:
    def __init__(self) -> None:
        self._watchers: set[Watcher] = set()

    def publish(self, sandbox: Sandbox) -> None:
        for watcher in self._watchers:
            if watcher.wants(sandbox):
                watcher.offer(sandbox)

    @contextlib.contextmanager
    def watch(self, wants: Callable[[Sandbox], bool]) -> Iterator[Watcher]:
        self._watchers.add(watcher := Watcher(wants))
        try:
            yield watcher
        finally:
            self._watchers.discard(watcher)
