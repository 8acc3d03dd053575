"""The `local` provider, as the rest of the server sees it."""

import asyncio
import secrets
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypeVar

from sandyard.errors import ProviderError, ResourceExhausted, SandyardError
from sandyard.v1.provider_pb2 import ISOLATION_CLASS_SANDBOX, ProviderInfo
from sandyard.v1.sandbox_pb2 import Ending, Sandbox, SandboxStats
from sandyard_server.images import ImageStore
from sandyard_server.providers.connection import Connection
from sandyard_server.providers.guest import GuestConnection, unix_dialer
from sandyard_server.providers.local import health
from sandyard_server.providers.local.host import SANDBOXES, set_up_host
from sandyard_server.providers.local.identity import Identity
from sandyard_server.providers.local.options import LocalOptions
from sandyard_server.providers.local.runtime import TRIAL, Runtime
from sandyard_server.providers.provider import Launch, Placement, Provider, ProviderContext
from sandyard_server.settings import parse_table
from sandyard_server.tasks import wait_for_result

T = TypeVar("T")


class LocalProvider(Provider):
    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        self._options = parse_table(f"providers.{context.name}", LocalOptions, context.options)
        self._state = context.state_dir.resolve()
        self.images = ImageStore(self._state / "images", self._options.images, context.tasks, self._map_ids)
        self._opened: Runtime | None = None
        self._problem = "it has not been opened"
        #: Work that goes on in the launcher whether or not anybody waits, by sandbox or snapshot.
        self._unfinished: dict[str, asyncio.Task[Any]] = {}

    @property
    def _runtime(self) -> Runtime:
        if self._opened is None:
            raise ProviderError(f"provider {self.context.name} is unusable: {self._problem}")
        return self._opened

    async def open(self) -> None:
        if problem := health.unsuitable_host():
            self._problem = problem
            return
        context = self.context
        cgroup = f"sandyard-{context.server_id}-{context.name}"
        try:
            host = await asyncio.to_thread(
                lambda: set_up_host(
                    self._state, context.store.path.parent.resolve(), cgroup, self._options.cgroup
                )
            )
        except (SandyardError, OSError) as error:
            self._problem = str(error)
            return
        self._opened = Runtime(context, self._options, self._state, host, self.images)
        await self.images.open()
        await self._opened.open()

    async def close(self) -> None:
        if self._opened is not None:
            await self.images.close()
            await self._opened.close()

    async def describe(self) -> ProviderInfo:
        info = ProviderInfo(name=self.context.name, isolation=ISOLATION_CLASS_SANDBOX)
        if self._opened is None:
            info.problem = self._problem
            return info
        host = self._opened.host
        await asyncio.to_thread(health.add_capabilities, info, host.identity, host.cgroups)
        try:
            await self._trial()
        except (SandyardError, OSError) as error:
            info.problem = (
                f"a trial launch failed: {await asyncio.to_thread(health.explain, error, self._state)}"
            )
        info.healthy = not info.problem
        return info

    async def _trial(self) -> None:
        sandbox = Sandbox(id=TRIAL + secrets.token_hex(6), generation=1)
        controllers = self._runtime.host.cgroups.parents
        if "memory" in controllers:
            sandbox.enforced.limits.memory_mib = 64
        if "pids" in controllers:
            sandbox.enforced.limits.processes = 64
        token = secrets.token_bytes(32)
        try:
            await self.create(Launch(sandbox, token, lambda _: None))
            await self._guest(sandbox.id, token).ping()
        finally:
            await self.delete(sandbox.id)

    async def create(self, launch: Launch) -> Placement:
        runtime, sandbox_id = self._runtime, launch.sandbox.id
        origin = await runtime.storage.provide(launch)
        placement = await self._to_the_end(sandbox_id, runtime.launch(launch, origin, fresh=True))
        await runtime.storage.release_seed(sandbox_id)
        return placement

    async def start(self, launch: Launch) -> Placement:
        runtime, sandbox_id = self._runtime, launch.sandbox.id
        await self._settle(sandbox_id)
        await runtime.kill(sandbox_id)
        origin = await runtime.storage.reopen(sandbox_id)
        return await self._to_the_end(sandbox_id, runtime.launch(launch, origin, fresh=False))

    async def stop(self, sandbox: Sandbox) -> None:
        await self._settle(sandbox.id)
        await self._runtime.stop(sandbox.id)

    async def delete(self, sandbox_id: str) -> None:
        await self._settle(sandbox_id)
        await self._runtime.delete(sandbox_id)

    async def connect(self, sandbox: Sandbox, token: bytes) -> Connection:
        return self._guest(sandbox.id, token)

    async def survey(self) -> Mapping[str, Ending | None]:
        if self._opened is None and not (self._state / SANDBOXES).exists():
            return {}
        return {each: self._runtime.ending(each) for each in await self._runtime.list_ids()}

    async def inspect(self, sandbox: Sandbox) -> Ending | None:
        return self._runtime.ending(sandbox.id)

    async def stats(self, sandbox: Sandbox) -> SandboxStats:
        cgroups = self._runtime.host.cgroups
        if not {"memory", "cpuacct"} <= cgroups.parents.keys():
            return await super().stats(sandbox)
        try:
            return await asyncio.to_thread(cgroups.stats, sandbox.id)
        except OSError as error:
            raise ProviderError(f"the sandbox's cgroup cannot be read: {error.strerror}") from error

    async def snapshot(
        self, sandbox: Sandbox, snapshot_id: str, exclude: Sequence[str], *, for_fork: bool = False
    ) -> Sequence[str]:
        durable = self._options.durable_root or not for_fork
        try:
            return await self._to_the_end(
                snapshot_id, self._runtime.storage.save(sandbox.id, snapshot_id, exclude, durable=durable)
            )
        except OSError as error:
            raise ResourceExhausted(f"the snapshot cannot be written: {error.strerror}") from error

    async def delete_snapshot(self, snapshot_id: str) -> None:
        await self._settle(snapshot_id)
        await self._runtime.storage.forget(snapshot_id)

    async def remove_tree(self, path: Path) -> None:
        """Removes a folder that was bound into sandboxes, whichever of their users own its files."""
        await self._runtime.launcher.remove(str(path))

    @property
    def identity(self) -> Identity | None:
        """None if the provider could not be set up."""
        return self._opened.host.identity if self._opened else None

    def kept(self, snapshot_ids: Sequence[str]) -> AbstractAsyncContextManager[list[str]]:
        """For a backup: the paths in the state folder that hold the images and these snapshots."""
        return self._runtime.storage.kept(snapshot_ids)

    def _guest(self, sandbox_id: str, token: bytes) -> GuestConnection:
        return GuestConnection(unix_dialer(self._runtime.socket_path(sandbox_id)), token)

    async def _map_ids(self, pid: int) -> None:
        await self._runtime.host.identity.map_ids(pid)

    async def _to_the_end(self, key: str, work: Coroutine[Any, Any, T]) -> T:
        """Lets `work` outlive a cancelled caller, so that the clean-up that follows can wait for it."""
        task = self.context.tasks.spawn(work, f"local {key}")
        self._unfinished[key] = task
        task.add_done_callback(lambda _: self._unfinished.pop(key, None))
        return await wait_for_result(task)

    async def _settle(self, key: str) -> None:
        if task := self._unfinished.get(key):
            await asyncio.wait([task])
