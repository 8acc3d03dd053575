"""The folder on the server's host that one bucket or mount command has."""

import asyncio
import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandyard.errors import ProviderError, Unsupported
from sandyard_server.workspace import programs

_MOUNTS = Path("/proc/self/mountinfo")


@dataclass(frozen=True, slots=True)
class Place:
    folder: Path

    @property
    def mountpoint(self) -> Path:
        return self.folder / "mnt"

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    async def make(self) -> None:
        if sys.platform != "linux":
            raise Unsupported("buckets and mount commands need a server on Linux")
        self.cache.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.mountpoint.mkdir()

    async def is_mounted(self) -> bool:
        """Asks the kernel's table, since a look at a broken mount can hang."""
        if not self.folder.exists():
            return False
        escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], os.fsencode(self.mountpoint))
        table = await asyncio.to_thread(_MOUNTS.read_bytes)
        return any(line.split(b" ", 5)[4] == escaped for line in table.split(b"\n") if line)

    async def detach(self) -> None:
        """Unmounts at once, whether or not the file system answers."""
        errors = b"there is no umount or fusermount3"
        for name, *flags in (("fusermount3", "-uz"), ("umount", "-l")):
            if not await self.is_mounted():
                return
            if program := shutil.which(name):
                with suppress(TimeoutError):
                    async with asyncio.timeout(30):
                        argv = [program, *flags, str(self.mountpoint)]
                        async with programs.running(
                            argv, programs.bare_environment(self.folder), self.folder
                        ) as run:
                            _, errors = await run.finish()
        if await self.is_mounted():
            raise ProviderError(f"cannot unmount {self.mountpoint}: {programs.complaint(errors)}")

    async def remove(self) -> None:
        """`rmdir` comes first and fails on a mount, so that nothing is ever removed through one."""
        await self.detach()
        with suppress(FileNotFoundError):
            self.mountpoint.rmdir()
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()
