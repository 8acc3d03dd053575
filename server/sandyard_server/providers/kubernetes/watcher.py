"""One watch that follows all of this server's pods."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

import structlog

from sandyard.errors import SandyardError
from sandyard_server.providers.kubernetes.api import Api, Json, Refused
from sandyard_server.tasks import Tasks, report

log = structlog.get_logger()

_PAGE = 500
_LONGEST_PAUSE = 3.0


class Watcher:
    """`changed(pod, deleted)` hears of every change, also of those that a broken watch missed."""

    def __init__(self, api: Api, selector: str, changed: Callable[[Json, bool], None]) -> None:
        #: By name. It keeps what it last knew while the API server is away.
        self.pods: dict[str, Json] = {}
        self._api = api
        self._selector = selector
        self._changed = changed
        self._waiters: dict[str, set[asyncio.Event]] = {}
        self._version = ""
        self._listing = asyncio.Lock()
        self._tasks = Tasks()
        self._started = False
        self._problem: SandyardError | None = None

    async def start(self) -> None:
        """Returns once `pods` has been filled for the first time."""
        async with self._listing:
            if not self._started:
                await self._list()
                self._started = True
                self._tasks.spawn(self._follow(), "watch pods")

    async def close(self) -> None:
        await self._tasks.close()

    def check(self) -> None:
        """Raises why `pods` may be out of date."""
        if self._problem:
            raise self._problem.with_traceback(None)

    @contextlib.contextmanager
    def following(self, name: str) -> Iterator[asyncio.Event]:
        """The event is set whenever that pod changes."""
        self._waiters.setdefault(name, set()).add(event := asyncio.Event())
        try:
            yield event
        finally:
            self._waiters[name].remove(event)
            if not self._waiters[name]:
                del self._waiters[name]

    async def _follow(self) -> None:
        pause = 0.1
        while True:
            try:
                if not self._version:
                    await self._list()
                await self._watch()
                pause = 0.1
            except SandyardError as error:
                if isinstance(error, Refused) and error.status == 410:
                    log.info("the watch's resource version has expired; listing pods again")
                    self._version = ""
                else:
                    if self._problem is None:
                        log.warning("the watch on pods broke", error=error.message)
                    self._problem = error
                    if isinstance(error, Refused):
                        # As after a restore of etcd, the version may be one that the cluster never had.
                        self._version = ""
                    pause = min(pause * 2, _LONGEST_PAUSE)
            except Exception as error:
                report(error, "watch pods")
                self._version, pause = "", _LONGEST_PAUSE
            await asyncio.sleep(pause)

    async def _watch(self) -> None:
        async with self._api.watch(
            "pods", labelSelector=self._selector, resourceVersion=self._version
        ) as events:
            self._problem = None
            async for event in events:
                self._version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._record(event["object"], deleted=event["type"] == "DELETED")

    async def _list(self) -> None:
        found: dict[str, Json] = {}
        more: dict[str, str] = {}
        while True:
            page = await self._api.call(
                "GET", "pods", None, labelSelector=self._selector, limit=_PAGE, **more
            )
            found |= {pod["metadata"]["uid"]: pod for pod in page["items"]}
            if not page["metadata"].get("continue"):
                break
            more = {"continue": page["metadata"]["continue"]}
        for pod in [pod for pod in self.pods.values() if pod["metadata"]["uid"] not in found]:
            self._record(pod, deleted=True)
        for pod in found.values():
            self._record(pod, deleted=False)
        self._version = page["metadata"]["resourceVersion"]

    def _record(self, pod: Json, *, deleted: bool) -> None:
        name = pod["metadata"]["name"]
        pod["metadata"].pop("managedFields", None)
        if deleted:
            self.pods.pop(name, None)
        else:
            self.pods[name] = pod
        self._changed(pod, deleted)
        for event in self._waiters.get(name, ()):
            event.set()
