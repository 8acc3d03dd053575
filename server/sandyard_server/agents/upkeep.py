"""Ends instances whose time is up, stops idle ones, and drops those whose sandbox has gone."""

import asyncio
import time

import structlog

from sandyard.errors import NotFound, SandyardError
from sandyard.v1.agent_pb2 import AGENT_STATE_DEPLOYING
from sandyard_server.agents.a2a.client import RUNNING
from sandyard_server.agents.instance import Instance
from sandyard_server.agents.supervisor import Supervisor
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.tasks import Tasks

log = structlog.get_logger()

TICK_SECONDS = 0.5
_RETRY_SECONDS = 5


class Upkeep:
    def __init__(self, supervisor: Supervisor, sandboxes: Sandboxes, tasks: Tasks) -> None:
        self._supervisor = supervisor
        self._sandboxes = sandboxes
        self._tasks = tasks
        self._working_on: set[str] = set()

    async def tick(self) -> None:
        for instance in self._supervisor.instances:
            if instance.id not in self._working_on and (self._is_over(instance) or _looks_idle(instance)):
                self._working_on.add(instance.id)
                self._tasks.spawn(self._tend(instance), f"tend {instance.id}")

    def _is_over(self, instance: Instance) -> bool:
        if instance.info.state == AGENT_STATE_DEPLOYING:
            # Its deploy was cut off by a server restart, or could not be undone.
            return instance.abandoned
        return instance.expired or self._sandboxes.roster.get(instance.info.sandbox_id) is None

    async def _tend(self, instance: Instance) -> None:
        try:
            if self._is_over(instance):
                await self._supervisor.remove(instance)
                return
            since = instance.active_at
            if await _has_running_task(instance):
                instance.active_at = time.monotonic()
            else:
                seconds = instance.info.idle_timeout.ToNanoseconds() / 1e9
                await self._supervisor.stop(
                    instance, f"it was idle for {seconds:g} seconds", if_idle_since=since
                )
        except SandyardError as error:
            log.warning("cannot end an agent instance yet", instance=instance.id, error=error.message)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._working_on.discard(instance.id)


def _looks_idle(instance: Instance) -> bool:
    if instance.run is None or instance.open_calls or not instance.info.HasField("idle_timeout"):
        return False
    return time.monotonic() - instance.active_at >= instance.info.idle_timeout.ToNanoseconds() / 1e9


async def _has_running_task(instance: Instance) -> bool:
    """A task that has just been found to have ended counts too, so its caller has time to fetch it."""
    had_tasks = bool(instance.open_tasks)
    for task_id in list(instance.open_tasks):
        try:
            if instance.run and (await instance.run.client.get(task_id, 0)).state in RUNNING:
                return True
        except NotFound:
            pass
        except SandyardError as error:
            log.debug("cannot tell whether a task runs", instance=instance.id, error=error.message)
        instance.open_tasks.discard(task_id)
    return had_tasks
