"""Compares the records with what each provider really has."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

import structlog

from sandyard.errors import SandyardError
from sandyard.v1 import sandbox_pb2 as pb
from sandyard.v1.sandbox_pb2 import Ending
from sandyard_server.sandboxes.roster import ENDED, Entry
from sandyard_server.sandboxes.service import Sandboxes
from sandyard_server.tasks import Tasks, report

log = structlog.get_logger()

_AT_ONCE = 32
#: A delete that keeps failing, say to flush a bucket, is forced after this long.
_FORCE_AFTER = 3600


class Reconciler:
    """Adopts what lives, marks what died, and removes what is half made or has no record."""

    def __init__(self, sandboxes: Sandboxes, tasks: Tasks) -> None:
        self._sandboxes = sandboxes
        self._tasks = tasks
        sandboxes.providers.on_ended = self._on_ended

    async def reconcile(self, provider_name: str) -> None:
        roster = self._sandboxes.roster
        provider = self._sandboxes.providers[provider_name]
        # Only a sandbox that was running before the survey, and still is, can be judged by it.
        before = {e.sandbox.id: e.sandbox for e in roster if e.sandbox.provider == provider_name}
        try:
            found = await provider.survey()
        except SandyardError as error:
            log.warning("cannot list a provider's sandboxes", provider=provider_name, error=error.message)
            return
        work: list[Coroutine[Any, Any, object]] = []
        for sandbox_id, sandbox in before.items():
            entry = roster.get(sandbox_id)
            if entry is None or entry.lock.locked() or entry.sandbox is not sandbox or sandbox.state in ENDED:
                continue
            placed = sandbox.state == pb.SANDBOX_STATE_RUNNING or (entry.warm and entry.live)
            ending = found[sandbox_id] if sandbox_id in found else provider.vanished()
            if placed and ending:
                work.append(self._sandboxes.lifecycle.on_ended(sandbox_id, sandbox.generation, ending))
            elif not placed or entry.live is None:
                work.append(self._resume(entry))
        work += [
            provider.delete(orphan) for orphan in found if orphan not in before and not roster.get(orphan)
        ]
        turns = asyncio.Semaphore(_AT_ONCE)
        await asyncio.gather(*(_attempt(job, turns) for job in work))

    async def _resume(self, entry: Entry) -> None:
        async with entry.lock:
            if entry.state == pb.SANDBOX_STATE_RUNNING:
                await self._sandboxes.lifecycle.adopt(entry)
            else:
                overdue = 0 < entry.sandbox.ending.time.seconds < time.time() - _FORCE_AFTER
                await self._sandboxes.lifecycle.settle(entry, force=overdue)

    def _on_ended(self, sandbox_id: str, generation: int, ending: Ending) -> None:
        self._tasks.spawn(
            self._sandboxes.lifecycle.on_ended(sandbox_id, generation, ending), f"end {sandbox_id}"
        )


async def _attempt(job: Coroutine[Any, Any, object], turns: asyncio.Semaphore) -> None:
    try:
        async with turns:
            await job
    except Exception as error:
        report(error, "reconcile")
    finally:
        job.close()
