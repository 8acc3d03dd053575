"""Starts, watches and ends the sandboxes of one provider."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from sandyard.errors import ProviderError
from sandyard.v1.sandbox_pb2 import END_REASON_LOST, END_REASON_STOPPED, Ending
from sandyard_server.images import ImageStore
from sandyard_server.providers.guest import token_hash
from sandyard_server.providers.local.host import SANDBOXES, Host
from sandyard_server.providers.local.launcher.plan import Plan, Tree
from sandyard_server.providers.local.launcher_client import LauncherClient, LauncherDied
from sandyard_server.providers.local.options import LocalOptions
from sandyard_server.providers.local.origins import Origin
from sandyard_server.providers.local.processes import GuestProcess
from sandyard_server.providers.local.storage import Storage, data_path, seed_path
from sandyard_server.providers.provider import Launch, Placement, ProviderContext

#: Begins the ids of health checks' sandboxes, which the rest of the server never hears of.
TRIAL = "trial-"
_DEFAULT_SHM_MIB = 1024


class Runtime:
    def __init__(
        self, context: ProviderContext, options: LocalOptions, state: Path, host: Host, images: ImageStore
    ) -> None:
        self.host = host
        self.launcher = LauncherClient(state, host.identity, host.guest, host.seccomp)
        self.storage = Storage(state, host, self.launcher, images)
        self._context = context
        self._options = options
        self._state = state
        self._sandboxes = f"{state}/{SANDBOXES}"
        self._running: dict[str, GuestProcess] = {}

    async def open(self) -> None:
        leftovers = await self.storage.open()
        names = await asyncio.to_thread(os.listdir, self._sandboxes)
        for sandbox_id in names:
            if self._watch(sandbox_id):
                # The last server may have been killed in the middle of a snapshot.
                self.host.cgroups.thaw(sandbox_id)
        if not self._running:
            old_roots = await asyncio.to_thread(lambda: list(self._state.glob("roots/host-*")))
            leftovers += {f"roots/{root.name}" for root in old_roots} - {self.host.root.layer}
        trials = [name for name in names if name.startswith(TRIAL)]
        self._context.tasks.spawn(self._sweep(leftovers, trials), "sweep local leftovers")

    async def _sweep(self, paths: list[str], trials: list[str]) -> None:
        for path in paths:
            await self.launcher.remove(path)
        for sandbox_id in trials:
            await self.delete(sandbox_id)

    async def close(self) -> None:
        for process in self._running.values():
            process.release()
        self._running.clear()
        await self.launcher.close()
        await asyncio.to_thread(self.host.cgroups.remove_parents)

    async def launch(self, launch: Launch, origin: Origin, *, fresh: bool) -> Placement:
        sandbox = launch.sandbox
        layers, config = self.storage.root_of(sandbox.id, origin)
        limits = sandbox.enforced.limits
        binds = [
            Tree(
                source=str(bind.source),
                target=bind.target,
                read_only=bind.read_only,
                requested=True,
                managed=bind.managed,
            )
            for bind in sorted(launch.binds, key=lambda bind: bind.target.count("/"))
        ]
        plan = Plan(
            folder=f"{SANDBOXES}/{sandbox.id}",
            data=data_path(sandbox.id, origin),
            generation=sandbox.generation,
            origin=origin.text() if fresh else "",
            layers=layers,
            seed=seed_path(launch.snapshot_id) if fresh and launch.snapshot_id else "",
            trees=binds if origin.image else self.host.root.trees + binds,
            hidden=[] if origin.image else self.host.root.hidden,
            read_only=sandbox.spec.read_only_root,
            volatile=not self._options.durable_root,
            user=sandbox.spec.user or config.user,
            cwd=sandbox.spec.cwd or config.cwd,
            # Its pages count as the workload's memory, and no kill frees them, so they must not be all of it.
            shm_bytes=(limits.memory_mib // 2 or _DEFAULT_SHM_MIB) << 20,
            cgroups=self.host.cgroups.plan(sandbox.id, limits),
            guest_arguments=["--token-hash", token_hash(launch.token)],
        )
        try:
            await self.launcher.launch(plan)
        except LauncherDied:
            await self.kill(sandbox.id)
            await self.launcher.launch(plan)
        process = self._watch(sandbox.id)
        if process is None:
            raise ProviderError("the sandbox's process 1 ended as soon as it had started")
        return Placement(str(process.pid), config)

    async def kill(self, sandbox_id: str) -> None:
        """Returns when no process of the sandbox is left."""
        process = self._running.get(sandbox_id) or self._watch(sandbox_id)
        if process is None:
            return
        process.kill()
        if not await process.wait(0.25):
            self.host.cgroups.thaw(sandbox_id)
            self.host.cgroups.unthrottle(sandbox_id)
            if not await process.wait(60):
                raise ProviderError("a killed process has not ended in 60 s; it may be waiting on a mount")
        self._running.pop(sandbox_id, None)

    async def stop(self, sandbox_id: str) -> None:
        await self.kill(sandbox_id)
        await self.launcher.remove(self._record(sandbox_id), cgroups=self.host.cgroups.folders(sandbox_id))

    async def delete(self, sandbox_id: str) -> None:
        await self.kill(sandbox_id)
        await self.storage.discard(sandbox_id, self.host.cgroups.folders(sandbox_id))

    def socket_path(self, sandbox_id: str) -> str:
        return f"{self._sandboxes}/{sandbox_id}/socket"

    async def list_ids(self) -> list[str]:
        names = await asyncio.to_thread(os.listdir, self._sandboxes)
        # One whose folder was removed by hand still has to be ended.
        return [name for name in {*names, *self._running} if not name.startswith(TRIAL)]

    def ending(self, sandbox_id: str) -> Ending | None:
        """None while it runs."""
        if sandbox_id in self._running and self._running[sandbox_id].alive:
            return None
        with suppress(FileNotFoundError):
            os.stat(f"{self._sandboxes}/{sandbox_id}")
            if not os.access(self._record(sandbox_id), os.F_OK):
                return Ending(reason=END_REASON_STOPPED, message="it was stopped")
        return _lost()

    def _record(self, sandbox_id: str) -> str:
        return f"{self._sandboxes}/{sandbox_id}/process"

    def _watch(self, sandbox_id: str) -> GuestProcess | None:
        process = GuestProcess.find(self._record(sandbox_id))
        if process is not None:
            process.on_end = partial(self._ended, sandbox_id, process.generation)
            self._running[sandbox_id] = process
        return process

    def _ended(self, sandbox_id: str, generation: int) -> None:
        self._running.pop(sandbox_id, None)
        if not sandbox_id.startswith(TRIAL):
            self._context.ended(sandbox_id, generation, _lost())


def _lost() -> Ending:
    ending = Ending(reason=END_REASON_LOST, message="its process 1 was killed, or the host restarted")
    ending.time.GetCurrentTime()
    return ending
