"""Runs programs on the server's host, with none of the server's environment."""

import asyncio
import os
import shutil
import signal
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from sandyard.errors import Unsupported


def locate(program: str, purpose: str) -> str:
    found = shutil.which(program)
    if found is None:
        raise Unsupported(f"{purpose} needs the program {program} on the server's host, which lacks it")
    return found


def bare_environment(home: Path) -> dict[str, str]:
    return {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(home), "LC_ALL": "C"}


def complaint(output: bytes, hidden: Iterable[str] = ()) -> str:
    """The end of a program's error output, with secrets masked."""
    text = output.decode(errors="replace")
    for value in sorted(hidden, key=len, reverse=True):
        text = text.replace(value, "***")
    return " ".join(" ".join(text.strip().splitlines()[-3:]).split())[-600:]


class Running:
    def __init__(self, process: asyncio.subprocess.Process, errors: asyncio.Task[bytes]) -> None:
        assert process.stdout is not None
        self.output = process.stdout
        self._process = process
        self._errors = errors

    async def finish(self) -> tuple[int, bytes]:
        """Returns the exit code and the end of stderr."""
        return await self._process.wait(), await self._errors


@asynccontextmanager
async def running(
    argv: Sequence[str], env: Mapping[str, str], cwd: Path, pass_fds: Sequence[int] = ()
) -> AsyncIterator[Running]:
    """Whatever is left of the program's process group is killed at the end."""
    process = await asyncio.create_subprocess_exec(
        *argv,
        env=env,
        cwd=cwd,
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=PIPE,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    assert process.stdout is not None and process.stderr is not None
    errors = asyncio.create_task(_tail(process.stderr))
    try:
        yield Running(process, errors)
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        errors.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                await _tail(process.stdout)
                await process.wait()


async def _tail(stream: asyncio.StreamReader) -> bytes:
    tail = b""
    while piece := await stream.read(1 << 16):
        tail = (tail + piece)[-(1 << 17) :]
    return tail
