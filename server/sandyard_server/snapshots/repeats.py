"""Makes a repeat of a request wait for the first one."""

import asyncio
import hmac
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from sandyard.errors import AlreadyExists
from sandyard_server import checks
from sandyard_server.tasks import Tasks, wait_for_result

T = TypeVar("T")


def fingerprint(key: bytes, request: Message) -> bytes:
    content = request.DESCRIPTOR.full_name.encode() + b"\0" + request.SerializeToString(deterministic=True)
    return hmac.digest(key, content, "sha256")


def check_same(earlier: bytes, now: bytes) -> None:
    if earlier != now:
        raise AlreadyExists("request_id: it was used before for a different request", field="request_id")


class Repeats(Generic[T]):
    def __init__(self, tasks: Tasks, name: str) -> None:
        self._tasks = tasks
        self._name = name
        self._running: dict[tuple[str, str], tuple[bytes, asyncio.Task[T]]] = {}

    async def run(
        self, tenant: str, request_id: str, mark: bytes, work: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        """The work goes on if the caller is cancelled. It must itself look for a repeat that has finished."""
        checks.text("request_id", request_id, 128)
        if not request_id:
            return await self._tasks.run(work(), self._name)
        key = (tenant, request_id)
        if key not in self._running:
            task = self._tasks.spawn(work(), self._name)
            task.add_done_callback(lambda _: self._running.pop(key))
            self._running[key] = (mark, task)
        earlier, task = self._running[key]
        check_same(earlier, mark)
        return await wait_for_result(task)
