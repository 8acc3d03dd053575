"""Each sandbox's process 1, held by a pidfd: no polling, and no signal ever goes to a reused id."""

import asyncio
import errno
import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress

from sandyard_server.providers.local.launcher import linux


class GuestProcess:
    def __init__(self, pid: int, generation: int, pidfd: int) -> None:
        self.pid = pid
        self.generation = generation
        #: Runs if it ends without `kill`.
        self.on_end: Callable[[], None] | None = None
        self._pidfd: int | None = pidfd
        self._ended = asyncio.Event()
        asyncio.get_running_loop().add_reader(pidfd, self._finish)

    @classmethod
    def find(cls, record: str) -> "GuestProcess | None":
        """Reads the file that the launcher wrote. None means that the process is gone."""
        try:
            _version, generation, pid, birth = linux.read(record).decode().split()
            pidfd = os.pidfd_open(int(pid))
        except (FileNotFoundError, ProcessLookupError, ValueError):
            return None
        except OSError as error:
            # The id now belongs to a thread.
            if error.errno == errno.EINVAL:
                return None
            raise
        # The pidfd is taken first, so a match proves that it holds the recorded process.
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if linux.birth(int(pid)) == birth and not _has_ended(pidfd):
                return cls(int(pid), int(generation), pidfd)
        os.close(pidfd)
        return None

    @property
    def alive(self) -> bool:
        return self._pidfd is not None and not _has_ended(self._pidfd)

    def kill(self) -> None:
        """The kernel then ends every other process of the sandbox."""
        self.on_end = None
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    async def wait(self, seconds: float) -> bool:
        """Returns whether it has ended, which it does last of all the sandbox's processes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ended.wait()
        return self._ended.is_set()

    def release(self) -> None:
        if self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None

    def _finish(self) -> None:
        self.release()
        self._ended.set()
        if self.on_end is not None:
            self.on_end()


def _has_ended(pidfd: int) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(0))
