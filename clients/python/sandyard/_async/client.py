"""The way in to a server."""

import builtins
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Self, Unpack

from sandyard._async import primitives
from sandyard._async.admin import AsyncAdmin
from sandyard._async.agents import AsyncAgents
from sandyard._async.edits import ManifestSource, stage_manifest
from sandyard._async.images import AsyncImages
from sandyard._async.sandbox import AsyncSandbox
from sandyard._async.secrets import AsyncSecrets
from sandyard._async.snapshots import AsyncSnapshots
from sandyard._async.transport import AsyncTransport
from sandyard._async.workspaces import AsyncWorkspaces
from sandyard._command import CommandLine
from sandyard._endpoint import TLS, resolve
from sandyard._fields import Seconds, build, enum_values, enum_word, new_id, seconds
from sandyard._results import Result
from sandyard._run import make_run, python_command, result_of_run
from sandyard._spec import SandboxOptions, make_spec
from sandyard.errors import SandboxNotRunning, SandyardError
from sandyard.v1 import sandbox_service_pb2 as service
from sandyard.v1.provider_pb2 import ProviderInfo
from sandyard.v1.sandbox_pb2 import EndReason, SandboxState


class AsyncClient:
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
        self.rpc = AsyncTransport(
            resolve(address, token, tls),
            None if connect_timeout is None else seconds(connect_timeout, "connect_timeout"),
            seconds(reconnect_timeout, "reconnect_timeout"),
        )

    @property
    def address(self) -> str:
        return self.rpc.endpoint.address

    @property
    def admin(self) -> AsyncAdmin:
        return AsyncAdmin(self.rpc)

    @property
    def agents(self) -> AsyncAgents:
        return AsyncAgents(self.rpc)

    @property
    def snapshots(self) -> AsyncSnapshots:
        return AsyncSnapshots(self.rpc)

    @property
    def images(self) -> AsyncImages:
        return AsyncImages(self.rpc)

    @property
    def secrets(self) -> AsyncSecrets:
        return AsyncSecrets(self.rpc)

    @property
    def workspaces(self) -> AsyncWorkspaces:
        return AsyncWorkspaces(self.rpc)

    async def create(
        self,
        *,
        request_id: str | None = None,
        manifest: ManifestSource | None = None,
        **options: Unpack[SandboxOptions],
    ) -> AsyncSandbox:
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
            request.manifest.CopyFrom(await stage_manifest(self.rpc, manifest))
        try:
            reply = await self.rpc.call(self.rpc.sandboxes.CreateSandbox, request)
        except SandyardError:
            raise
        except BaseException:
            # The caller's own id may name a sandbox that is in use, or that it means to ask for again.
            if not request_id:
                await self._undo_create(request.request_id)
            raise
        box = AsyncSandbox(self.rpc, reply.sandbox, owned=True)
        if not request_id and box.state in ("deleting", "deleted"):
            # A retry found that the attempt whose reply was lost had failed.
            raise SandboxNotRunning(
                f"sandbox {box.id} could not be made: {box.info.ending.message}",
                state=box.state,
                end_reason=enum_word(EndReason, box.info.ending.reason),
            )
        return box

    async def get(self, sandbox: str) -> AsyncSandbox:
        """Attaches to a sandbox by id or name."""
        request = build(service.GetSandboxRequest, sandbox=sandbox)
        return AsyncSandbox(self.rpc, (await self.rpc.call(self.rpc.sandboxes.GetSandbox, request)).sandbox)

    async def list(
        self, labels: Mapping[str, str] | None = None, *, states: Iterable[str | int] | None = None
    ) -> builtins.list[AsyncSandbox]:
        """The sandboxes that have all these labels, newest first. Deleted ones only if `states` asks."""
        wanted = enum_values(SandboxState, states, "states")
        request = build(service.ListSandboxesRequest, labels=labels, states=wanted, page_size=1000)
        pages = self.rpc.pages(self.rpc.sandboxes.ListSandboxes, request)
        return [AsyncSandbox(self.rpc, info) async for page in pages for info in page.sandboxes]

    async def count(
        self, labels: Mapping[str, str] | None = None, *, states: Iterable[str | int] | None = None
    ) -> int:
        wanted = enum_values(SandboxState, states, "states")
        request = build(service.CountSandboxesRequest, labels=labels, states=wanted)
        return (await self.rpc.call(self.rpc.sandboxes.CountSandboxes, request)).count

    async def watch(self, labels: Mapping[str, str] | None = None) -> AsyncGenerator[AsyncSandbox, None]:
        """Yields each matching sandbox now and at every change. After a drop it lists them all again."""
        request = build(service.WatchSandboxesRequest, labels=labels)
        async with aclosing(self.rpc.stream(self.rpc.sandboxes.WatchSandboxes, request)) as replies:
            async for reply in replies:
                if reply.HasField("sandbox"):
                    yield AsyncSandbox(self.rpc, reply.sandbox)

    async def providers(self) -> builtins.list[ProviderInfo]:
        """What each provider enforces on the server's host, in order of preference."""
        reply = await self.rpc.call(self.rpc.sandboxes.ListProviders, service.ListProvidersRequest())
        return list(reply.providers)

    async def run(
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
            return result_of_run(await self.rpc.call(self.rpc.sandboxes.Run, request))
        except SandyardError:
            raise
        except BaseException:
            await self._undo_create(request.process_id)
            raise

    async def run_shell(
        self,
        script: str,
        *,
        stdin: bytes | str | None = None,
        timeout: Seconds | None = None,
        max_output_bytes: int | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Result:
        """`run` for a script under `sh -c`."""
        return await self.run(
            script, stdin=stdin, timeout=timeout, max_output_bytes=max_output_bytes, **options
        )

    async def run_python(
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
        return await self.run(
            command, stdin=stdin, timeout=timeout, max_output_bytes=max_output_bytes, **options
        )

    async def close(self) -> None:
        await self.rpc.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.address}>"

    async def _undo_create(self, request_id: str) -> None:
        request = service.DeleteSandboxRequest(create_request_id=request_id)
        if not await self.rpc.clean_up(self.rpc.urgent.DeleteSandbox, request):
            # The delete travels on another connection, and may have overtaken the create.
            await primitives.sleep(0.25)
            await self.rpc.clean_up(self.rpc.urgent.DeleteSandbox, request)
