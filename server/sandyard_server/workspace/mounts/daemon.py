"""A mount program, which outlives the server and so is tied to none of its pipes."""

import asyncio
import fcntl
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_OUTPUT_BYTES = 64 << 10


@contextmanager
def memory_file(content: bytes) -> Iterator[int]:
    """A descriptor for a file that is on no disk and cannot grow."""
    descriptor = os.memfd_create("sandyard", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.pwrite(descriptor, content, 0)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        yield descriptor
    finally:
        os.close(descriptor)


class Daemon:
    """Its first output is kept in memory, because a failed request's URL can hold a credential."""

    def __init__(self, process: subprocess.Popen[bytes], output: int) -> None:
        self.process = process
        self._output = output

    def output(self) -> bytes:
        return os.pread(self._output, _OUTPUT_BYTES, 0).rstrip(b"\0")


@contextmanager
def launched(
    argv: Sequence[str], env: Mapping[str, str], cwd: Path, pass_fds: Sequence[int] = ()
) -> Iterator[Daemon]:
    """The program goes on after the block, unless that raises."""
    with memory_file(bytes(_OUTPUT_BYTES)) as output:
        # asyncio would kill its own kind of subprocess when the loop closes.
        process = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        try:
            yield Daemon(process, output)
        except BaseException:
            if process.poll() is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            raise


async def ended(process: subprocess.Popen[bytes]) -> int:
    while (code := process.poll()) is None:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return code
