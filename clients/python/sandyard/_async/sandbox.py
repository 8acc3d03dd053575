"""A handle on one sandbox."""

import warnings
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Self

from sandyard._async.commands import AsyncCommands
from sandyard._async.edits import AsyncEdits
from sandyard._async.ports import AsyncPorts
from sandyard._async.transfers import AsyncTransfers
from sandyard._fields import Seconds, build, duration, enum_value, new_id, several
from sandyard._spec import make_network
from sandyard.errors import NotFound
from sandyard.v1 import sandbox_pb2
from sandyard.v1 import sandbox_service_pb2 as service
from sandyard.v1 import snapshot_service_pb2 as snapshots
from sandyard.v1 import snapshot_service_pb2_grpc as snapshot_stubs
from sandyard.v1.network_pb2 import NetworkPolicy


class AsyncSandbox(AsyncCommands, AsyncTransfers, AsyncEdits, AsyncPorts):
    """A sandbox. Leaving a `with` block deletes it only if this handle made it."""

    async def update(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        remove_labels: Iterable[str] | None = None,
        ttl: Seconds | None = None,
        network: str | int | NetworkPolicy | None = None,
        allow: Iterable[str] | None = None,
    ) -> None:
        """Adds and removes labels, sets the lifetime from now, or replaces the network policy."""
        request = build(
            service.UpdateSandboxRequest,
            sandbox=self.id,
            set_labels=labels,
            remove_labels=several(remove_labels),
            ttl=duration(ttl, "ttl"),
            network=make_network(network, allow),
        )
        self.info = (await self._rpc.call(self._rpc.sandboxes.UpdateSandbox, request)).sandbox

    async def stop(self, grace: Seconds | None = None) -> None:
        """Ends every process and keeps the files. The main command has `grace` after SIGTERM."""
        request = service.StopSandboxRequest(sandbox=self.id, grace=duration(grace, "grace"))
        self.info = (await self._rpc.call(self._rpc.urgent.StopSandbox, request)).sandbox

    async def start(self) -> None:
        request = service.StartSandboxRequest(sandbox=self.id)
        self.info = (await self._rpc.call(self._rpc.sandboxes.StartSandbox, request)).sandbox

    async def delete(self, *, force: bool = False) -> None:
        """Ends every process and removes the files. `force` gives up writes that cannot reach a bucket."""
        request = service.DeleteSandboxRequest(sandbox=self.id, force=force)
        self.info = (await self._rpc.call(self._rpc.urgent.DeleteSandbox, request)).sandbox

    async def snapshot(
        self,
        *,
        scope: str | int | None = None,
        labels: Mapping[str, str] | None = None,
        request_id: str | None = None,
    ) -> snapshots.Snapshot:
        """Saves the files, and warns of any that it cannot. `scope` is `workspace` or `filesystem`."""
        request = build(
            snapshots.CreateSnapshotRequest,
            sandbox=self.id,
            scope=enum_value(snapshots.SnapshotScope, scope, "scope"),
            labels=labels,
            request_id=request_id or new_id(),
        )
        saved = (await self._rpc.call(self._snapshots.CreateSnapshot, request)).snapshot
        _warn_of_skipped(saved.skipped, saved.skipped_count)
        return saved

    async def fork(
        self,
        count: int = 1,
        *,
        scope: str | int | None = None,
        labels: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
        share_mounts: bool = False,
        request_id: str | None = None,
    ) -> list[Self]:
        """Makes independent copies of the files as they are now, each in a running sandbox."""
        if count == 0:
            return []  # The protocol takes zero for one.
        request = build(
            snapshots.ForkSandboxRequest,
            sandbox=self.id,
            count=count,
            scope=enum_value(snapshots.SnapshotScope, scope, "scope"),
            labels=labels,
            ttl=duration(ttl, "ttl"),
            share_mounts=share_mounts,
            request_id=request_id or new_id(),
        )
        reply = await self._rpc.call(self._snapshots.ForkSandbox, request)
        _warn_of_skipped(reply.skipped, len(reply.skipped))
        return [type(self)(self._rpc, info, owned=True) for info in reply.sandboxes]

    @property
    def _snapshots(self) -> "snapshot_stubs.SnapshotServiceAsyncStub":
        stub: snapshot_stubs.SnapshotServiceAsyncStub = self._rpc.stub(snapshot_stubs.SnapshotServiceStub)
        return stub

    async def stats(self) -> sandbox_pb2.SandboxStats:
        request = service.GetSandboxStatsRequest(sandbox=self.id)
        return (await self._rpc.call(self._rpc.sandboxes.GetSandboxStats, request)).stats

    async def logs(
        self, *, tail: int | None = None, follow: bool = False, after_sequence: int = 0
    ) -> AsyncGenerator[sandbox_pb2.LogEntry, None]:
        """Lifecycle events and the main command's output. `follow` goes on until the sandbox ends."""
        request = build(
            service.StreamLogsRequest,
            sandbox=self.id,
            tail=tail,
            follow=follow,
            after_sequence=after_sequence,
        )
        async with aclosing(self._rpc.stream(self._rpc.sandboxes.StreamLogs, request)) as replies:
            async for reply in replies:
                if reply.HasField("entry"):
                    request.after_sequence = reply.entry.sequence
                    yield reply.entry

    async def watch(self) -> AsyncGenerator[sandbox_pb2.Sandbox, None]:
        """Yields the record now and at every change, until the sandbox is deleted."""
        request = service.WatchSandboxesRequest(sandbox=self.id)
        seen = None
        async with aclosing(self._rpc.stream(self._rpc.sandboxes.WatchSandboxes, request)) as replies:
            async for reply in replies:
                if reply.HasField("sandbox") and reply.sandbox != seen:
                    seen = self.info = reply.sandbox
                    yield reply.sandbox

    async def wait(self) -> sandbox_pb2.Ending:
        """Waits until the sandbox is stopped, failed or deleted, and says why."""
        async with aclosing(self.watch()) as changes:
            async for _ in changes:
                if self.state in ("stopped", "failed", "deleted"):
                    break
        return self.info.ending

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *failure: object) -> None:
        if not self.owned or self.state == "deleted":
            return
        if kind is None:
            with suppress(NotFound):
                await self.delete()
        else:
            await self._rpc.clean_up(
                self._rpc.urgent.DeleteSandbox, service.DeleteSandboxRequest(sandbox=self.id)
            )


def _warn_of_skipped(skipped: Sequence[str], count: int) -> None:
    if skipped:
        more = [f"and {count - len(skipped)} more"] if count > len(skipped) else []
        warnings.warn(
            "\n  ".join(["these could not be saved:", *skipped, *more]), RuntimeWarning, stacklevel=3
        )
