"""Learns from the daemon's one event stream that a sandbox has ended by itself."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable

import structlog

from sandyard.errors import SandyardError
from sandyard.v1.sandbox_pb2 import END_REASON_EXPIRED, END_REASON_LOST, END_REASON_OUT_OF_MEMORY, Ending
from sandyard_server.providers.docker import names
from sandyard_server.providers.docker.daemon import Daemon, Json
from sandyard_server.providers.docker.names import Names
from sandyard_server.providers.guest import DEADLINE_EXIT_CODE
from sandyard_server.providers.provider import ProviderContext

log = structlog.get_logger()

_KILLED = 137
#: Seconds after which a silent stream is opened anew, in case its TCP connection died unnoticed.
_QUIET = 300.0


def ending_of(container: Json | None) -> Ending | None:
    """None for a container that runs."""
    if container is None:
        return Ending(reason=END_REASON_LOST, message="its container was removed")
    state = container["State"]
    if state["Running"]:
        return None
    code = state["ExitCode"]
    if state["OOMKilled"] and code not in (0, DEADLINE_EXIT_CODE):
        return Ending(reason=END_REASON_OUT_OF_MEMORY, message="its container was killed at the memory limit")
    if code == DEADLINE_EXIT_CODE:
        return Ending(reason=END_REASON_EXPIRED, message="its lifetime was over")
    how = {0: "was stopped outside Sandyard, or by a restart of Docker", _KILLED: "was killed"}
    message = "never started" if state["Status"] == "created" else how.get(code, f"ended with code {code}")
    return Ending(reason=END_REASON_LOST, message=f"its container {message}")


class Watcher:
    def __init__(
        self, daemon: Daemon, owner: Names, context: ProviderContext, tidy: Callable[[str], Awaitable[None]]
    ) -> None:
        self._daemon = daemon
        self._names = owner
        self._context = context
        self._tidy = tidy
        #: The generation of each sandbox that should be running.
        self._expected: dict[str, int] = {}
        self._task: asyncio.Task[None] | None = None
        self._pause = 0.0

    def expect(self, sandbox_id: str, generation: int) -> None:
        self._expected[sandbox_id] = generation
        if self._task is None:
            self._task = self._context.tasks.spawn(self._watch(), f"events of {self._context.name}")

    def forget(self, sandbox_id: str) -> None:
        self._expected.pop(sandbox_id, None)

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _watch(self) -> None:
        while True:
            try:
                await self._follow()
            except SandyardError as error:
                if not self._pause:
                    log.warning("lost Docker's events", provider=self._context.name, cause=error.message)
            self._pause = min(self._pause * 2 + 0.1, 2.0)
            await asyncio.sleep(self._pause)

    async def _follow(self) -> None:
        filters = {"type": ["container"], "event": ["die"], "label": self._names.label_filter}
        async with self._daemon.request("GET", "events", {"filters": filters}, timeout=None) as response:
            # The daemon forgets its events when it restarts, so ask what was missed.
            listed = await self._daemon.call("GET", "containers/json", filters={"label": filters["label"]})
            running = {name[1:] for container in listed for name in container["Names"]}
            for sandbox_id in list(self._expected):
                if self._names.container(sandbox_id) not in running:
                    await self._confirm(sandbox_id)
            self._pause = 0.0
            with contextlib.suppress(TimeoutError):
                while line := await asyncio.wait_for(response.content.readline(), _QUIET):
                    await self._confirm(json.loads(line)["Actor"]["Attributes"].get(names.SANDBOX_LABEL, ""))

    async def _confirm(self, sandbox_id: str) -> None:
        """An event may be about an earlier generation, so only the container's state counts."""
        generation = self._expected.get(sandbox_id)
        if generation is None:
            return
        ending = ending_of(await self._daemon.find(f"containers/{self._names.container(sandbox_id)}/json"))
        if ending is not None and self._expected.get(sandbox_id) == generation:
            await self._tidy(sandbox_id)
            if self._expected.get(sandbox_id) == generation:
                del self._expected[sandbox_id]
                self._context.ended(sandbox_id, generation, ending)
