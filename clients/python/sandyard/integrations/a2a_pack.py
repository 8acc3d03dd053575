"""A `SandboxClient` for a2a-pack: `agent.local_invoke("skill", sandbox=SandyardClient())`."""

import builtins
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from a2a_pack.sandbox import ExecResult, SandboxClient, SandboxHandle, SandboxRuntimeError, SandboxSpec

from sandyard._async.sandbox import AsyncSandbox
from sandyard._command import CommandLine
from sandyard._run import python_command
from sandyard.errors import NotFound, SandyardError
from sandyard.integrations._clients import FRAMEWORK_LABEL, Clients
from sandyard.integrations._output import as_a_shell
from sandyard.integrations._settings import SandboxSettings

__all__ = ["SandboxSettings", "SandyardClient", "SandyardHandle"]

_FRAMEWORK = "a2a-pack"
_MAX_OUTPUT_BYTES = 10 << 20


class SandyardHandle(SandboxHandle):
    def __init__(self, box: AsyncSandbox, address: str, timeout: float) -> None:
        self.box = box
        self.name = box.name
        self._address = address
        self._timeout = timeout

    async def exec(
        self, cmd: str, args: Sequence[str] | None = None, *, timeout: float | None = None
    ) -> ExecResult:
        return await self._run([cmd, *(args or ())], timeout)

    async def shell(self, script: str, *, timeout: float | None = None) -> ExecResult:
        return await self._run(script, timeout)

    async def stop(self) -> None:
        """Ends every process. The files and the name stay until `remove`."""
        with _packs_errors("stop", self._address, self.name):
            await self.box.stop()

    async def kill(self) -> None:
        with _packs_errors("kill", self._address, self.name):
            await self.box.stop(grace=0)

    async def logs(self, *, tail: int | None = None) -> str:
        """The sandbox's events, such as refused connections, and the output of its main command."""
        lines: deque[str] = deque(maxlen=tail)
        with _packs_errors("logs", self._address, self.name):
            async for entry in self.box.logs():
                if entry.HasField("event"):
                    lines.append(f"{entry.event.kind}: {entry.event.message}\n")
                lines.extend(entry.output.data.decode(errors="replace").splitlines(keepends=True))
        return "".join(lines)

    async def _run(self, command: CommandLine, timeout: float | None, stdin: bytes = b"") -> ExecResult:
        with _packs_errors("exec", self._address, self.name):
            result = await self.box.exec(
                command, stdin=stdin, timeout=timeout or self._timeout, max_output_bytes=_MAX_OUTPUT_BYTES
            )
            code, stderr = as_a_shell(result)
        return ExecResult(result.stdout_text, stderr.decode(errors="replace"), code, result.truncated)


class SandyardClient(SandboxClient):
    """`settings` lie under every spec. `timeout` is for commands that name none."""

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        settings: SandboxSettings | None = None,
        timeout: float = 1200,
    ) -> None:
        self._clients = Clients(address, token)
        self._settings = settings or SandboxSettings()
        self._timeout = timeout

    async def create(self, spec: SandboxSpec) -> SandyardHandle:
        options = self._settings.options(
            name=spec.name,
            image=spec.image,
            memory_mib=spec.memory_mib,
            cpus=spec.cpus,
            workspace=spec.workspace,
            secrets=spec.secrets,
            network="allowlist" if spec.egress else "none",
            allow=spec.egress,
            labels={**spec.labels, FRAMEWORK_LABEL: _FRAMEWORK},
        )
        options.setdefault("cwd", "/workspace")
        yard = self._clients.current
        with _packs_errors("create", yard.address, spec.name):
            return SandyardHandle(await yard.create(**options), yard.address, self._timeout)

    async def get(self, name: str) -> SandyardHandle:
        address = self._clients.current.address
        with _packs_errors("get", address, name):
            if (box := await self._clients.find(name, _FRAMEWORK)) is None:
                raise NotFound(f"a2a-pack has no sandbox {name!r}; `list` gives those that it has")
        return SandyardHandle(box, address, self._timeout)

    async def list(self) -> builtins.list[str]:
        yard = self._clients.current
        with _packs_errors("list", yard.address):
            return [box.name for box in await yard.list({FRAMEWORK_LABEL: _FRAMEWORK})]

    async def remove(self, name: str) -> None:
        with _packs_errors("delete", self._clients.current.address, name):
            if box := await self._clients.find(name, _FRAMEWORK):
                await box.delete()

    async def run_python(self, code: str, *, image: str = SandboxSpec.image, **kwargs: Any) -> ExecResult:
        return await self._run_once(*python_command(code, None), image=image, **kwargs)

    async def run_shell(self, script: str, *, image: str = SandboxSpec.image, **kwargs: Any) -> ExecResult:
        return await self._run_once(script, b"", image=image, **kwargs)

    async def close(self) -> None:
        await self._clients.close()

    async def _run_once(
        self, command: CommandLine, stdin: bytes, /, timeout_seconds: float | None = None, **fields: Any
    ) -> ExecResult:
        handle = await self.create(SandboxSpec(name=f"once-{uuid.uuid4().hex}", **fields))
        async with handle.box:
            return await handle._run(command, timeout_seconds, stdin)


@contextmanager
def _packs_errors(operation: str, address: str, name: str | None = None) -> Iterator[None]:
    try:
        yield
    except SandyardError as error:
        raise SandboxRuntimeError(
            operation,
            "gRPC",
            address,
            cause_type=type(error).__name__,
            cause_message=error.message,
            sandbox_name=name,
        ) from error
