"""Ownership of background work."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import structlog

from sandyard.errors import Unavailable
from sandyard_server.exhaustion import expected

log = structlog.get_logger()
T = TypeVar("T")


class Tasks:
    """Owns tasks that outlive their callers. Unlike a TaskGroup, one failure cancels nothing else."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Starts `work`. A failure that is not one of the service's errors is logged."""
        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def run(self, work: Coroutine[Any, Any, T], name: str) -> T:
        """Waits for `work`, which goes on if the caller is cancelled."""
        return await wait_for_result(self.spawn(work, name))

    def every(self, seconds: float, work: Callable[[], Awaitable[object]], name: str) -> asyncio.Task[None]:
        """Repeats `work` with a pause before each round. A failed round is logged."""

        async def repeat() -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    await work()
                except Exception as error:
                    report(error, name)

        return self.spawn(repeat(), name)

    async def close(self) -> None:
        """Cancels every task and waits for it."""
        while self._running:
            tasks = list(self._running)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not expected(error):
            report(error, task.get_name())


def report(error: BaseException, work: str) -> str:
    """Logs a failure that no caller hears of, with a traceback only for a bug. Returns its text."""
    if known := expected(error):
        log.warning("work failed", task=work, error=known.message)
        return known.message
    log.error("work failed", task=work, exc_info=error)
    return "the server failed unexpectedly; its log has the cause"


async def wait_for_result(task: asyncio.Future[T]) -> T:
    """Waits for another owner's task. Its cancellation becomes an error, so a caller gets a status."""
    if not task.done():
        await asyncio.wait([task])
    if task.cancelled():
        raise Unavailable("the work was interrupted, as when the server shuts down; try again")
    return task.result()
