# Generated from ../_async/sandbox.py by `make generate`. Do not edit.
# ruff: noqa: C4, SIM, UP028, RUF100
"""A handle on one sandbox."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from typing import Self

from sandyard._fields import Seconds, build, duration, several
from sandyard._spec import make_network
from sandyard._sync.commands import Commands
from sandyard._sync.edits import Edits
from sandyard._sync.ports import Ports
from sandyard._sync.transfers import Transfers
from sandyard.errors import NotFound
from sandyard.v1 import sandbox_pb2
from sandyard.v1 import sandbox_service_pb2 as service
from sandyard.v1.network_pb2 import NetworkPolicy


class Sandbox(Commands, Transfers, Edits, Ports):
    """A sandbox. Leaving a `with` block deletes it only if this handle made it."""

    def update(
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
        self.info = (self._rpc.call(self._rpc.sandboxes.UpdateSandbox, request)).sandbox

    def stop(self, grace: Seconds | None = None) -> None:
        """Ends every process and keeps the files. The main command has `grace` after SIGTERM."""
        request = service.StopSandboxRequest(sandbox=self.id, grace=duration(grace, "grace"))
        self.info = (self._rpc.call(self._rpc.urgent.StopSandbox, request)).sandbox

    def start(self) -> None:
        request = service.StartSandboxRequest(sandbox=self.id)
        self.info = (self._rpc.call(self._rpc.sandboxes.StartSandbox, request)).sandbox

    def delete(self, *, force: bool = False) -> None:
        """Ends every process and removes the files. `force` gives up writes that cannot reach a bucket."""
        request = service.DeleteSandboxRequest(sandbox=self.id, force=force)
        self.info = (self._rpc.call(self._rpc.urgent.DeleteSandbox, request)).sandbox

    def stats(self) -> sandbox_pb2.SandboxStats:
        request = service.GetSandboxStatsRequest(sandbox=self.id)
        return (self._rpc.call(self._rpc.sandboxes.GetSandboxStats, request)).stats

    def logs(
        self, *, tail: int | None = None, follow: bool = False, after_sequence: int = 0
    ) -> Generator[sandbox_pb2.LogEntry, None, None]:
        """Lifecycle events and the main command's output. `follow` goes on until the sandbox ends."""
        request = build(
            service.StreamLogsRequest,
            sandbox=self.id,
            tail=tail,
            follow=follow,
            after_sequence=after_sequence,
        )
        with closing(self._rpc.stream(self._rpc.sandboxes.StreamLogs, request)) as replies:
            for reply in replies:
                if reply.HasField("entry"):
                    request.after_sequence = reply.entry.sequence
                    yield reply.entry

    def watch(self) -> Generator[sandbox_pb2.Sandbox, None, None]:
        """Yields the record now and at every change, until the sandbox is deleted."""
        request = service.WatchSandboxesRequest(sandbox=self.id)
        seen = None
        with closing(self._rpc.stream(self._rpc.sandboxes.WatchSandboxes, request)) as replies:
            for reply in replies:
                if reply.HasField("sandbox") and reply.sandbox != seen:
                    seen = self.info = reply.sandbox
                    yield reply.sandbox

    def wait(self) -> sandbox_pb2.Ending:
        """Waits until the sandbox is stopped, failed or deleted, and says why."""
        with closing(self.watch()) as changes:
            for _ in changes:
                if self.state in ("stopped", "failed", "deleted"):
                    break
        return self.info.ending

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *failure: object) -> None:
        if not self.owned or self.state == "deleted":
            return
        if kind is None:
            with suppress(NotFound):
                self.delete()
        else:
            self._rpc.clean_up(self._rpc.urgent.DeleteSandbox, service.DeleteSandboxRequest(sandbox=self.id))
