"""A sandbox's main command: its output goes to the log, and its end stops the sandbox."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from sandyard.errors import FailedPrecondition, NotFound, SandyardError
from sandyard.v1.process_pb2 import Command, ProcessResult
from sandyard.v1.sandbox_pb2 import END_REASON_MAIN_ENDED, SANDBOX_STATE_RUNNING, Ending, SandboxSpec
from sandyard_server.sandboxes import starts
from sandyard_server.sandboxes.capture import capture
from sandyard_server.sandboxes.endings import describe_result
from sandyard_server.sandboxes.features import Live
from sandyard_server.sandboxes.logs import Logs
from sandyard_server.sandboxes.roster import Entry
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

#: How long a sandbox that does not answer can hold up its own stop or delete, per step.
_PATIENCE = 5


class MainCommands:
    """Each method does nothing for a sandbox that has no main command."""

    def __init__(
        self,
        store: Store,
        logs: Logs,
        tasks: Tasks,
        on_ended: Callable[[str, int, Ending], Coroutine[Any, Any, None]],
    ) -> None:
        self._store = store
        self._logs = logs
        self._tasks = tasks
        self._on_ended = on_ended

    async def start(self, live: Live) -> None:
        spec, image = live.sandbox.spec, live.sandbox.image_config
        if not _has_main(spec):
            return
        command = Command()
        command.CopyFrom(spec.main)
        if spec.use_entrypoint:
            command.argv[:] = [*image.entrypoint, *(spec.main.argv or image.cmd)]
            if not command.argv:
                raise FailedPrecondition("spec.use_entrypoint: the image has neither ENTRYPOINT nor CMD")
        events = await starts.start_in_background(live, starts.plan(live, starts.MAIN, command))
        if events[-1].result.HasField("failed_to_start"):
            raise FailedPrecondition(f"the main command {describe_result(events[-1].result)}")

    def follow(self, entry: Entry, live: Live) -> None:
        if _has_main(live.sandbox.spec):
            entry.main = self._tasks.spawn(self._await_end(live), f"main of {live.sandbox.id}")

    async def end(self, entry: Entry, grace: float) -> None:
        """Gives it its chance to exit, and the log its last output."""
        steps = [(signal.SIGTERM, grace)] if grace else []
        for number, seconds in [*steps, (signal.SIGKILL, _PATIENCE)]:
            if entry.live is None or entry.main is None or entry.main.done():
                return
            try:
                async with asyncio.timeout(_PATIENCE):
                    await entry.live.connection.signal(starts.MAIN, number)
            except (SandyardError, TimeoutError):
                return
            await asyncio.wait([entry.main], timeout=seconds)

    async def _await_end(self, live: Live) -> None:
        result = None
        while result is None:
            try:
                result = await capture(self._store, self._logs, live, starts.MAIN)
            except NotFound:
                result = ProcessResult(lost=ProcessResult.Lost(message="the sandbox no longer knows it"))
            except SandyardError:
                if live.sandbox.state != SANDBOX_STATE_RUNNING:
                    return
                await asyncio.sleep(1)
        message = f"its main command {describe_result(result)}"
        ending = Ending(reason=END_REASON_MAIN_ENDED, message=message, main_result=result)
        sandbox = live.sandbox
        # In a task of its own, because a stop waits for this one.
        self._tasks.spawn(self._on_ended(sandbox.id, sandbox.generation, ending), f"stop {sandbox.id}")


def _has_main(spec: SandboxSpec) -> bool:
    return spec.HasField("main") or spec.use_entrypoint
