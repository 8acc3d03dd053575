"""One sample's sandbox."""

import asyncio
import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeAlias, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from sandyard._async.sandbox import AsyncSandbox
from sandyard.errors import (
    InvalidArgument,
    NotFound,
    SandboxNotRunning,
    SandyardError,
    Unavailable,
    Unsupported,
)
from sandyard.integrations._clients import FRAMEWORK_LABEL, Clients
from sandyard.integrations._output import COULD_NOT_START, as_a_shell
from sandyard.integrations._settings import SandboxSettings
from sandyard.integrations.inspect_ai._config import CONFIG_FILES, read_config
from sandyard.v1.process_pb2 import ProcessResult

Config: TypeAlias = SandboxEnvironmentConfigType | None

_FRAMEWORK = "inspect-ai"
# Samples may run for hours. This only reclaims those of an evaluation that was killed.
_LIFETIME_SECONDS = 24 * 3600

_clients = Clients()
#: The sandboxes that no sample has cleaned up yet, with their config.
_live: dict[AsyncSandbox, Config] = {}


@sandboxenv(name="sandyard")
class SandyardEnvironment(SandboxEnvironment):
    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        #: For what Inspect has no word for, such as `snapshot` and `fork`.
        self.box = box

    @classmethod
    def config_files(cls) -> list[str]:
        return CONFIG_FILES

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxSettings:
        return SandboxSettings.parse(config, "config")

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """Fails once for a bad config or an absent server, and not in every sample."""
        await asyncio.to_thread(read_config, config)
        await _clients.current.count()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings = await asyncio.to_thread(read_config, config)
        options = settings.options(labels={FRAMEWORK_LABEL: _FRAMEWORK, "task": task_name})
        if settings.profile is None:
            options.setdefault("ttl", _LIFETIME_SECONDS)
        box = await _clients.current.create(**options)
        _live[box] = config
        return {"default": cls(box)}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await _delete(environment.as_type(cls).box)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        for box in [box for box, made_from in _live.items() if made_from == config]:
            if cleanup:
                await _delete(box)
            else:
                del _live[box]
                print(f"Kept {box.id}. Remove it with: inspect sandbox cleanup sandyard {box.id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        boxes = await _clients.current.list({FRAMEWORK_LABEL: _FRAMEWORK})
        if id and not (boxes := [box for box in boxes if box.id == id]):
            raise NotFound(f"Inspect has no sandbox {id}; see `sandyard ls`")
        for box in boxes:
            await _delete(box)
            print(f"Removed {box.id}")

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with _inspects_errors(user):
            try:
                result = await self.box.exec(
                    cmd,
                    stdin=input,
                    cwd=cwd,
                    env=env,
                    user=user,
                    timeout=timeout or None,
                    max_output_bytes=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                )
            except InvalidArgument as error:
                # A model's overlong command fails as a command, and its sample goes on.
                if error.details.get("field") != "command.argv" or "NUL byte" in error.message:
                    raise
                return ExecResult(False, COULD_NOT_START, "", f"sandyard: {error.message}\n")
            code, stderr = as_a_shell(result)
        if result.timed_out:
            so_far = result.stdout_text + result.stderr_text
            raise SandboxTimeoutError(
                f"Command timed out after {timeout} seconds", so_far or None, reason="command"
            )
        if result.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.stdout_text + result.stderr_text
            )
        match result.info.failed_to_start.cause:
            case ProcessResult.FailedToStart.CAUSE_NOT_EXECUTABLE:
                raise PermissionError(errno.EACCES, result.message, cmd[0])
            case ProcessResult.FailedToStart.CAUSE_BAD_USER:
                raise SandboxUserUnsupportedError(result.message)
        return ExecResult(code == 0, code, result.stdout_text, stderr.decode(errors="replace"))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _inspects_errors(user, file):
            await self.box.write_file(file, contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _inspects_errors(user, file):
            content = await self.box.read_file(file, length=limit + 1, user=user)
        if len(content) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        await self.box.refresh()
        if self.box.state != "running":
            raise ConnectionError(f"sandbox {self.box.id} is {self.box.state}")
        words = ["sandyard", "--address", _clients.current.address, "exec", "-it"]
        words += [*(("--user", user) if user else ()), self.box.id, "--", "bash", "-l"]
        return SandboxConnection(type="sandyard", command=shlex.join(words), container=self.box.id)


async def _delete(box: AsyncSandbox) -> None:
    with anyio.CancelScope(shield=True), suppress(NotFound):
        await box.delete()
    _live.pop(box, None)


@contextmanager
def _inspects_errors(user: str | None, file: str | None = None) -> Iterator[None]:
    """Raises the errors that Inspect shows to the model, where others would end the sample."""
    if user == "":
        raise SandboxUserUnsupportedError("The user must not be empty.")
    try:
        yield
    except SandyardError as error:
        about_user = error.details.get("field", "").endswith("user")
        if user and (about_user or isinstance(error, Unsupported)):
            raise SandboxUserUnsupportedError(error.message) from error
        if isinstance(error, InvalidArgument) and "NUL byte" in error.message:
            # Inspect looks for these words, which are Python's own.
            raise ValueError("embedded null byte") from error
        if number := getattr(errno, error.details.get("errno", ""), None):
            kind = PermissionError if number == errno.EROFS else OSError
            raise kind(number, os.strerror(number), file) from error
        if isinstance(error, SandboxNotRunning | Unavailable | NotFound):
            raise SandboxUnavailableError(error.message) from error
        raise
