"""Takes each instance from one state to the next: starts, restarts, stops and removes it."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import structlog

from sandyard.errors import (
    AgentError,
    DataLoss,
    FailedPrecondition,
    NotFound,
    ResourceExhausted,
    SandboxNotRunning,
    SandyardError,
    Unavailable,
)
from sandyard.v1 import agent_pb2 as pb
from sandyard.v1 import sandbox_pb2
from sandyard.v1.process_pb2 import Command
from sandyard.v1.sandbox_pb2 import Ending
from sandyard_server.agents.a2a.card import Card
from sandyard_server.agents.instance import SETUP_SUFFIX, Instance, Instances
from sandyard_server.agents.run import Run
from sandyard_server.agents.settings import AgentSettings
from sandyard_server.agents.wiring import Wiring
from sandyard_server.enums import word
from sandyard_server.providers.connection import FileAccess
from sandyard_server.sandboxes import Live, Sandboxes, starts
from sandyard_server.tasks import Tasks

log = structlog.get_logger()

_STOP_GRACE = 2.0
_ASKED_TO_END = (
    sandbox_pb2.END_REASON_STOPPED,
    sandbox_pb2.END_REASON_IDLE,
    sandbox_pb2.END_REASON_MAIN_ENDED,
)


class Supervisor:
    def __init__(
        self,
        instances: Instances,
        sandboxes: Sandboxes,
        wiring: Wiring,
        settings: AgentSettings,
        tasks: Tasks,
    ) -> None:
        self.instances = instances
        self._sandboxes = sandboxes
        self._wiring = wiring
        self._settings = settings
        self._tasks = tasks

    @contextlib.asynccontextmanager
    async def use(self, instance: Instance) -> AsyncIterator[Run]:
        """Gives a ready agent, which is not idle meanwhile. If it crashes, the error says how."""
        with instance.busy():
            run = instance.run or await self.ready(instance)
            try:
                yield run
            except (FailedPrecondition, Unavailable) as error:
                if isinstance(error, AgentError) and error.details["problem"] not in (
                    "connection_lost",
                    "broken_stream",
                ):
                    raise
                if type(error) is FailedPrecondition or isinstance(error, AgentError | Unavailable):
                    await asyncio.wait([run.ended], timeout=0.5)
                    if run.ended.done():
                        raise await run.crash("during the call") from error
                raise

    async def ready(self, instance: Instance, *, retry_failed: bool = False) -> Run:
        while instance.run is None:
            if instance.gone or (
                instance.starting is None and instance.info.state == pb.AGENT_STATE_DEPLOYING
            ):
                raise NotFound(f"agent instance {instance.id} has been deleted")
            if instance.starting is None:
                if instance.info.state == pb.AGENT_STATE_FAILED and not retry_failed:
                    raise AgentError(
                        f"instance {instance.id} has failed: {instance.info.state_message}", problem="failed"
                    )
                instance.crashes_in_a_row, retry_failed = 0, False
                self.begin(instance, self._keep_trying(instance, 0))
            starting = instance.starting
            assert starting
            await asyncio.wait([starting])
            if not starting.cancelled():
                starting.result()
        return instance.run

    def begin(self, instance: Instance, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            if instance.starting is task:
                instance.starting = None

        instance.starting = task = self._tasks.spawn(work, f"start {instance.id}")
        task.add_done_callback(finished)
        return task

    async def launch(self, instance: Instance, live: Live) -> Run:
        """Starts the process, waits for its card and applies its configuration. A failure ends it again."""
        if not instance.command.argv:
            raise DataLoss(f"the command of {instance.id} cannot be read; delete it and deploy again")
        await self._kill_leftovers(instance, live)
        instance.runtime.run += 1
        instance.runtime.generation = live.sandbox.generation
        await self.instances.save(instance)
        command = Command(env=await self._wiring.gateway_env(instance, live))
        command.MergeFrom(instance.command)
        try:
            await starts.start_in_background(live, starts.plan(live, instance.process_id, command))
        except BaseException:
            await asyncio.shield(self._kill_leftovers(instance, live))
            raise
        run = self._attach(instance, live)
        try:
            await run.wait_for_card(instance.runtime.ready_seconds)
            await self._wiring.replay(instance, run)
        except BaseException:
            await asyncio.shield(run.end(0))
            raise
        return run

    async def mark_ready(self, instance: Instance, run: Run) -> None:
        instance.open_tasks.clear()
        instance.active_at = time.monotonic()
        self._wiring.note_card(instance, run)
        try:
            await self._record(instance, pb.AGENT_STATE_READY)
        except BaseException:
            await asyncio.shield(run.end(0))
            raise
        self._watch(instance, run)

    def adopt(self, instance: Instance) -> None:
        """Takes over after a server restart."""
        if instance.info.state == pb.AGENT_STATE_DEPLOYING:
            instance.abandoned = True
        elif instance.info.state in (pb.AGENT_STATE_READY, pb.AGENT_STATE_STARTING):
            self.begin(instance, self._adopt(instance))

    async def close(self) -> None:
        """Leaves the agents running."""
        await self._tasks.close()
        for instance in self.instances:
            if instance.run:
                await instance.run.close()

    async def stop(self, instance: Instance, why: str, *, if_idle_since: float | None = None) -> None:
        if if_idle_since is None:
            await self._interrupt(instance)
        async with instance.lock:
            busy = instance.open_calls or instance.active_at != if_idle_since or instance.run is None
            if instance.gone or (if_idle_since is not None and busy):
                return
            run, instance.run = instance.run, None
            await self._record(instance, pb.AGENT_STATE_STOPPED, why)
            if run:
                await run.end(_STOP_GRACE)
            if instance.info.owns_sandbox:
                reason = (
                    sandbox_pb2.END_REASON_STOPPED if if_idle_since is None else sandbox_pb2.END_REASON_IDLE
                )
                # Where a sandbox cannot stop, it stays without its agent.
                with contextlib.suppress(FailedPrecondition):
                    ending = Ending(reason=reason, message=f"its agent stopped: {why}")
                    await self._sandboxes.stop(instance.caller, instance.info.sandbox_id, ending=ending)

    async def restart(self, instance: Instance) -> None:
        """Ends a ready agent, for the next request to start it again. The caller holds the lock."""
        run, instance.run = instance.run, None
        await self._record(instance, pb.AGENT_STATE_STARTING, "its configuration was replaced")
        if run:
            await run.end(_STOP_GRACE)

    async def remove(self, instance: Instance) -> None:
        await self._interrupt(instance)
        await self.discard(instance)

    async def discard(self, instance: Instance) -> None:
        """Removes an instance that nothing is starting."""
        async with instance.lock:
            if instance.gone:
                return
            run, instance.run = instance.run, None
            if run:
                await run.end(0)
            if instance.info.owns_sandbox and not instance.info.sandbox_id:
                with contextlib.suppress(NotFound):
                    await self._sandboxes.delete_by_request(instance.caller, instance.id + SETUP_SUFFIX)
            with contextlib.suppress(NotFound, SandboxNotRunning):
                if instance.info.owns_sandbox:
                    await self._sandboxes.delete_by_request(instance.caller, instance.id)
                elif instance.info.sandbox_id:
                    await self._leave_borrowed(instance)
            await self.instances.forget(instance)
        self._sandboxes.logs.wake(instance.info.sandbox_id)

    async def _leave_borrowed(self, instance: Instance) -> None:
        await self._wiring.withdraw(instance)
        async with self._sandboxes.use(instance.caller, instance.info.sandbox_id) as live:
            await self._kill_leftovers(instance, live)
            if instance.runtime.folder:
                with contextlib.suppress(NotFound):
                    await live.connection.remove(
                        FileAccess(), instance.runtime.folder.encode(), recursive=True
                    )

    async def _interrupt(self, instance: Instance) -> None:
        if starting := instance.starting:
            starting.cancel()
            await asyncio.wait([starting])

    async def _kill_leftovers(self, instance: Instance, live: Live) -> None:
        if instance.runtime.run and instance.runtime.generation == live.sandbox.generation:
            with contextlib.suppress(SandyardError):
                await live.connection.signal(instance.process_id, signal.SIGKILL)

    def _attach(self, instance: Instance, live: Live) -> Run:
        port, detached = instance.info.port, instance.runtime.detached
        return Run(self._sandboxes, self._tasks, live, instance.process_id, port, detached=detached)

    def _watch(self, instance: Instance, run: Run) -> None:
        def ended(_: object) -> None:
            if instance.run is run and not run.ended.cancelled():
                instance.run = None
                self.begin(instance, self._after_crash(instance, run))

        instance.run = run
        run.ended.add_done_callback(ended)

    async def _adopt(self, instance: Instance) -> None:
        if instance.info.state == pb.AGENT_STATE_READY:
            with contextlib.suppress(SandyardError):
                async with self._sandboxes.use(instance.caller, instance.info.sandbox_id) as live:
                    known = {process.id: process for process in await live.connection.list_processes()}
                if process := known.get(instance.process_id):
                    run = self._attach(instance, live)
                    run.use_card(Card.parse(instance.info.card_json.encode()))
                    if instance.runtime.detached or not process.HasField("result"):
                        self._watch(instance, run)
                    else:
                        await asyncio.wait([run.ended])
                        await self._after_crash(instance, run)
                    return
        await self._keep_trying(instance, 0)

    async def _after_crash(self, instance: Instance, run: Run) -> None:
        why = f"the agent {run.ended.result()}"
        await asyncio.shield(run.end(0))
        entry = self._sandboxes.roster.get(instance.info.sandbox_id)
        if entry is None or entry.state == sandbox_pb2.SANDBOX_STATE_DELETING:
            await self.discard(instance)
        elif entry.sandbox.ending.reason in _ASKED_TO_END:
            await self._record(
                instance, pb.AGENT_STATE_STOPPED, f"its sandbox stopped: {entry.sandbox.ending.message}"
            )
        else:
            if time.monotonic() - run.started_at >= self._settings.healthy_seconds:
                instance.crashes_in_a_row = 0
            await self._keep_trying(instance, await self._count_crash(instance, why))

    async def _count_crash(self, instance: Instance, why: str) -> float:
        """Returns the pause before the next start, or raises if there is to be none."""
        settings = self._settings
        if instance.crashes_in_a_row >= settings.max_restarts:
            await self._record(
                instance, pb.AGENT_STATE_FAILED, f"after {settings.max_restarts} restarts, {why}"
            )
            raise AgentError(
                f"instance {instance.id} has failed: {instance.info.state_message}", problem="failed"
            )
        doubled = settings.restart_delay_seconds * 2.0 ** min(instance.crashes_in_a_row, 30)
        pause = min(doubled, settings.max_restart_delay_seconds)
        instance.crashes_in_a_row += 1
        instance.info.restarts += 1
        await self._record(instance, pb.AGENT_STATE_STARTING, f"restarting in {pause:g} s, as {why}")
        return pause

    async def _keep_trying(self, instance: Instance, pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            try:
                async with instance.lock:
                    if instance.gone:
                        return
                    if instance.info.state != pb.AGENT_STATE_STARTING:
                        await self._record(instance, pb.AGENT_STATE_STARTING)
                    if instance.info.owns_sandbox:
                        await self._sandboxes.start(instance.caller, instance.info.sandbox_id)
                    async with self._sandboxes.use(instance.caller, instance.info.sandbox_id) as live:
                        run = await self.launch(instance, live)
                    await self.mark_ready(instance, run)
                    return
            except (SandboxNotRunning, ResourceExhausted, DataLoss) as error:
                # Trying again at once would not help; the next request does.
                await self._record(instance, pb.AGENT_STATE_STOPPED, error.message)
                raise
            except SandyardError as error:
                pause = await self._count_crash(instance, error.message)

    async def _record(self, instance: Instance, state: pb.AgentState.ValueType, why: str = "") -> None:
        instance.info.state = state
        if why:
            instance.info.state_message = why[:2000]
        kind = f"agent_{word(pb.AgentState, state)}"
        self._sandboxes.logs.note(
            instance.info.sandbox_id, kind, f"{instance.id}: {why}" if why else instance.id
        )
        log.info(kind.replace("_", " "), instance=instance.id, tenant=instance.info.tenant)
        await self.instances.save(instance)
