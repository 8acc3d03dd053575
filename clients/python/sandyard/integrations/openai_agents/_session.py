"""One session's commands, files and ports."""

import asyncio
import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager, suppress
from pathlib import Path
from typing import IO, Literal, TypeAlias, cast

from agents.sandbox import errors
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from sandyard._async.sandbox import AsyncSandbox
from sandyard._async.tunnel import AsyncForward
from sandyard.errors import FileNotFound, NotFound, SandyardError
from sandyard.integrations._output import as_a_shell
from sandyard.integrations._settings import SandboxSettings
from sandyard.integrations.openai_agents._terminals import Terminals
from sandyard.v1.provider_pb2 import CAPABILITY_PTY

Who: TypeAlias = str | User | None

_MAX_OUTPUT_BYTES = 64 << 20


class SandyardSessionState(SandboxSessionState):
    type: Literal["sandyard"] = "sandyard"
    sandbox_id: str = ""
    settings: SandboxSettings = SandboxSettings()


class SandyardSession(BaseSandboxSession):
    state: SandyardSessionState

    def __init__(self, state: SandyardSessionState, box: AsyncSandbox) -> None:
        self.state = state
        self.box = box
        self._terminals = Terminals()
        self._forwards: dict[int, AsyncForward] = {}
        self._forwarding = asyncio.Lock()
        self._variables: dict[str, str] | None = None

    async def running(self) -> bool:
        try:
            await self.box.refresh()
        except NotFound:
            return False
        return self.box.state == "running"

    async def delete(self) -> None:
        await self._disconnect()
        with suppress(NotFound):
            await self.box.delete()

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: Who = None,
    ) -> ExecResult:
        # The base class would change user with sudo, which few images have.
        words = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*words, timeout=timeout, user=user)

    def supports_pty(self) -> bool:
        return CAPABILITY_PTY in self.box.info.enforced.capabilities

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: Who = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        """As in the SDK's own backends, the command is not ended by `timeout`."""
        words = self._prepare_exec_command(*command, shell=shell, user=None)
        with _transport_errors(command):
            process = await self.box.spawn(
                words, env=await self._env(), user=_name(user), terminal=tty, keep_stdin_open=tty
            )
            wait_ms = 10_000 if yield_time_s is None else int(yield_time_s * 1000)
            return await self._terminals.add(process, tty, wait_ms, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        with _transport_errors(["write_stdin"]):
            wait_ms = 250 if yield_time_s is None else int(yield_time_s * 1000)
            return await self._terminals.write(session_id, chars, wait_ms, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._terminals.close()

    async def read(self, path: Path, *, user: Who = None) -> io.IOBase:
        return io.BytesIO(await self._read(path, None, user))

    async def write(self, path: Path, data: io.IOBase, *, user: Who = None) -> None:
        target = await self._validate_path_access(path, for_write=True)
        content = data.read() if isinstance(data, io.BytesIO | io.TextIOBase) else cast(IO[bytes], data)
        with _write_errors(target):
            await self.box.write_file(target.as_posix(), content, user=_name(user))

    async def persist_workspace(self) -> io.IOBase:
        root = self._workspace_root_path()
        skipped = [path.as_posix() for path in self._persist_workspace_skip_relpaths()]
        with ExitStack() as on_failure, _read_errors(root):
            archive = on_failure.enter_context(tempfile.TemporaryFile())
            async with aclosing(self.box.stream_tar(root.as_posix(), exclude=skipped)) as pieces:
                async for piece in pieces:
                    await asyncio.to_thread(archive.write, piece)
            archive.seek(0)
            on_failure.pop_all()
        return cast(io.IOBase, archive)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root, manifest = self._workspace_root_path(), self.state.manifest
        has_accounts = bool(manifest.users or manifest.groups)
        with _write_errors(root):
            await self.box.write_tar(root.as_posix(), cast(IO[bytes], data), keep_owners=has_accounts)

    async def _ensure_backend_started(self) -> None:
        if not await self.running():
            await self.box.start()

    async def _shutdown_backend(self) -> None:
        """Keeps the files, for a resume. The client's `delete` removes them."""
        await self._disconnect()
        if await self.running():
            await self.box.stop()

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: Who = None
    ) -> ExecResult:
        with _transport_errors(command):
            result = await self.box.exec(
                command,
                env=await self._env(),
                user=_name(user),
                timeout=timeout,
                max_output_bytes=_MAX_OUTPUT_BYTES,
            )
            code, stderr = as_a_shell(result)
        if result.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        return ExecResult(stdout=result.stdout, stderr=stderr, exit_code=code)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """Follows links inside the sandbox, where the base class looks only at the text."""
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        return await self._read(path, max_bytes, None)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        """A tunnel from this machine's loopback, which works with a remote server too."""
        async with self._forwarding:
            if port not in self._forwards:
                self._forwards[port] = await self.box.forward(port)
        return ExposedPortEndpoint(host="127.0.0.1", port=self._forwards[port].port)

    async def _read(self, path: Path, length: int | None, user: Who) -> bytes:
        source = await self._validate_path_access(path)
        with _read_errors(path):
            return await self.box.read_file(source.as_posix(), length=length, user=_name(user))

    async def _env(self) -> dict[str, str]:
        """Goes with each command, so that resolved values stay out of the sandbox's record."""
        if self._variables is None:
            self._variables = await self.state.manifest.environment.resolve()
        return self._variables

    async def _disconnect(self) -> None:
        await self._terminals.close()
        while self._forwards:
            await self._forwards.popitem()[1].close()


def _name(user: Who) -> str | None:
    return user.name if isinstance(user, User) else user


@contextmanager
def _transport_errors(command: Sequence[str | Path]) -> Iterator[None]:
    try:
        yield
    except SandyardError as error:
        raise errors.ExecTransportError(command=command, cause=error, message=error.message) from error


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFound as error:
        raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
    except SandyardError as error:
        raise errors.WorkspaceArchiveReadError(
            path=path, context={"reason": error.message}, cause=error
        ) from error


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except SandyardError as error:
        raise errors.WorkspaceArchiveWriteError(path=path, cause=error, message=error.message) from error
