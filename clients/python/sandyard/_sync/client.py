# Generated from ../_async/client.py by `make generate`. Do not edit.
"""The way in to a server."""

import builtins
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Self, Unpack

from sandyard._command import CommandLine
from sandyard._endpoint import TLS, resolve
from sandyard._fields import Seconds, build, enum_values, enum_word, new_id, seconds
from sandyard._results import Result
from sandyard._run import make_run, python_command, result_of_run
from sandyard._spec import SandboxOptions, make_spec
from sandyard._sync import primitives
from sandyard._sync.admin import Admin
from sandyard._sync.agents import Agents
from sandyard._sync.edits import ManifestSource, stage_manifest
from sandyard._sync.images import Images
from sandyard._sync.sandbox import Sandbox
from sandyard._sync.secrets import Secrets
from sandyard._sync.snapshots import Snapshots
from sandyard._sync.transport import Transport
from sandyard._sync.workspaces import Workspaces
from sandyard.errors import SandboxNotRunning, SandyardError
from sandyard.v1 import sandbox_service_pb2 as service
from sandyard.v1.provider_pb2 import ProviderInfo
from sandyard.v1.sandbox_pb2 import EndReason, SandboxState


class Client:
    """A client of one server. It connects at its first call, and closing it leaves sandboxes running.

    `address` is `unix:///PATH`, `HOST:PORT` or `tls://HOST:PORT`. What is None comes from
    SANDYARD_ADDRESS, SANDYARD_TOKEN and SANDYARD_TLS_*. A new call waits `connect_timeout` for an absent
    server; work that is under way waits `reconnect_timeout` after its last progress.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        tls: TLS | bool | None = None,
        connect_timeout: Seconds | None = None,
        reconnect_timeout: Seconds = 60,
    ) -> None:
        #: The channel, its metadata and the generated stubs, for calls that have no method here.
        self.rpc = Transport(
            resolve(address, token, tls),
            None if connect_timeout is None else seconds(connect_timeout, "connect_timeout"),
            seconds(reconnect_timeout, "reconnect_timeout"),
        )

    @property
    def address(self) -> str:
        return self.rpc.endpoint.address

    @property
    def admin(self) -> Admin:
        return Admin(self.rpc)

    @property
    def agents(self) -> Agents:
        return Agents(self.rpc)

    @property
    def snapshots(self) -> Snapshots:
        return Snapshots(self.rpc)

    @property
    def images(self) -> Images:
        return Images(self.rpc)

    @property
    def secrets(self) -> Secrets:
        return Secrets(self.rpc)

    @property
    def workspaces(self) -> Workspaces:
        return Workspaces(self.rpc)

    def create(
        self,
        *,
        request_id: str | None = None,
        manifest: ManifestSource | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Sandbox:
        """Makes a sandbox and returns once it is ready.

        A repeat with the same `request_id` returns the same sandbox. Without one, cancelling or
        interrupting the call deletes what it made.
        """
        request = build(
            service.CreateSandboxRequest,
            spec=make_spec(options),
            request_id=request_id or new_id(),
        )
        if manifest is not None:
            request.manifest.CopyFrom(stage_manifest(self.rpc, manifest))
        try:
            reply = self.rpc.call(self.rpc.sandboxes.CreateSandbox, request)
        except SandyardError:
            raise
        except BaseException:
            # The caller's own id may name a sandbox that is in use, or that it means to ask for again.
            if not request_id:
                self._undo_create(request.request_id)
            raise
        box = Sandbox(self.rpc, reply.sandbox, owned=True)
        if not request_id and box.state in ("deleting", "deleted"):
            # A retry found that the attempt whose reply was lost had failed.
            raise SandboxNotRunning(
                f"sandbox {box.id} could not be made: {box.info.ending.message}",
                state=box.state,
                end_reason=enum_word(EndReason, box.info.ending.reason),
            )
        return box

    def get(self, sandbox: str) -> Sandbox:
        """Attaches to a sandbox by id or name."""
        request = build(service.GetSandboxRequest, sandbox=sandbox)
        return Sandbox(self.rpc, (self.rpc.call(self.rpc.sandboxes.GetSandbox, request)).sandbox)

    def list(
        self, labels: Mapping[str, str] | None = None, *, states: Iterable[str | int] | None = None
    ) -> builtins.list[Sandbox]:
        """The sandboxes that have all these labels, newest first. Deleted ones only if `states` asks."""
        wanted = enum_values(SandboxState, states, "states")
        request = build(service.ListSandboxesRequest, labels=labels, states=wanted, page_size=1000)
        pages = self.rpc.pages(self.rpc.sandboxes.ListSandboxes, request)
        return [Sandbox(self.rpc, info) for page in pages for info in page.sandboxes]

    def count(
        self, labels: Mapping[str, str] | None = None, *, states: Iterable[str | int] | None = None
    ) -> int:
        wanted = enum_values(SandboxState, states, "states")
        request = build(service.CountSandboxesRequest, labels=labels, states=wanted)
        return (self.rpc.call(self.rpc.sandboxes.CountSandboxes, request)).count

    def watch(self, labels: Mapping[str, str] | None = None) -> Generator[Sandbox, None, None]:
        """Yields each matching sandbox now and at every change. After a drop it lists them all again."""
        request = build(service.WatchSandboxesRequest, labels=labels)
        with closing(self.rpc.stream(self.rpc.sandboxes.WatchSandboxes, request)) as replies:
            for reply in replies:
                if reply.HasField("sandbox"):
                    yield Sandbox(self.rpc, reply.sandbox)

    def providers(self) -> builtins.list[ProviderInfo]:
        """What each provider enforces on the server's host, in order of preference."""
        reply = self.rpc.call(self.rpc.sandboxes.ListProviders, service.ListProvidersRequest())
        return list(reply.providers)

    def run(
        self,
        command: CommandLine,
        *,
        stdin: bytes | str | None = None,
        timeout: Seconds | None = None,
        max_output_bytes: int | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Result:
        """Runs a command in a throw-away sandbox. Each stream is cut at 1 MiB by default."""
        request = make_run(
            command, {"stdin": stdin, "timeout": timeout, "max_output_bytes": max_output_bytes}
        )
        request.spec.CopyFrom(make_spec(options))
        try:
            return result_of_run(self.rpc.call(self.rpc.sandboxes.Run, request))
        except SandyardError:
            raise
        except BaseException:
            self._undo_create(request.process_id)
            raise

    def run_shell(
        self,
        script: str,
        *,
        stdin: bytes | str | None = None,
        timeout: Seconds | None = None,
        max_output_bytes: int | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Result:
        """`run` for a script under `sh -c`."""
        return self.run(script, stdin=stdin, timeout=timeout, max_output_bytes=max_output_bytes, **options)

    def run_python(
        self,
        code: str,
        *,
        stdin: bytes | str | None = None,
        timeout: Seconds | None = None,
        max_output_bytes: int | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Result:
        """`run` for a program under the sandbox's `python3`."""
        command, stdin = python_command(code, stdin)
        return self.run(command, stdin=stdin, timeout=timeout, max_output_bytes=max_output_bytes, **options)

    def close(self) -> None:
        self.rpc.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.address}>"

    def _undo_create(self, request_id: str) -> None:
        request = service.DeleteSandboxRequest(create_request_id=request_id)
        if not self.rpc.clean_up(self.rpc.urgent.DeleteSandbox, request):
            # The delete travels on another connection, and may have overtaken the create.
            primitives.sleep(0.25)
            self.rpc.clean_up(self.rpc.urgent.DeleteSandbox, request)
