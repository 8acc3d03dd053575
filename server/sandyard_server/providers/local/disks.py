"""Disk limits: the sandbox writes to a sparse ext4 image of that size. Only the host's root can mount one."""

import asyncio
import fcntl
import os
from pathlib import Path

from sandyard.errors import InvalidArgument, ProviderError
from sandyard_server.providers.local.programs import find_program, run_program

_GET_FREE_LOOP = 0x4C82
_SYS_ADMIN = 21


def disk_problem() -> str | None:
    """Says why this server cannot limit disk use, if it cannot."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    is_host = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    if os.geteuid() or not is_host or not int(status["CapEff"], 16) >> _SYS_ADMIN & 1:
        return "a disk limit mounts an image on a loop device, which only the host's root may do"
    if not all(map(find_program, ("mkfs.ext4", "mount", "umount"))):
        return "install e2fsprogs and util-linux, for mkfs.ext4 and mount"
    try:
        with open("/dev/loop-control", "rb") as control:
            fcntl.ioctl(control, _GET_FREE_LOOP)
    except OSError as error:
        return f"loop devices are unavailable ({error.strerror}); run `modprobe loop`"
    return None


async def make_disk(folder: Path, size_mib: int) -> None:
    def allocate() -> None:
        (folder / "disk").mkdir(parents=True, mode=0o700)
        (folder / "disk.img").touch(0o600)
        try:
            os.truncate(folder / "disk.img", size_mib << 20)
        except OSError as error:
            problem = f"the host's file system cannot hold a file that large: {error.strerror}"
            raise InvalidArgument.at("spec.limits.disk_mib", problem) from None

    await asyncio.to_thread(allocate)
    await run_program(
        *("mkfs.ext4", "-qF", "-m", "0", "-b", "4096", "-i", "8192", "-I", "256"),
        *(("-O", "^has_journal") if size_mib < 128 else ()),
        *("-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard", str(folder / "disk.img")),
    )
    await mount_disk(folder)


async def mount_disk(folder: Path) -> None:
    """It stays mounted until the sandbox is deleted or the host restarts."""
    if not await asyncio.to_thread(os.path.ismount, folder / "disk"):
        # `mount` reuses the loop device that has the image already, and frees it after the last unmount.
        options = "loop,nosuid,nodev,discard,noinit_itable"
        await run_program(
            "mount", "-t", "ext4", "-o", options, str(folder / "disk.img"), str(folder / "disk")
        )


async def unmount_disk(folder: Path) -> None:
    if await asyncio.to_thread(os.path.ismount, folder / "disk"):
        try:
            await run_program("umount", "--lazy", str(folder / "disk"))
        except ProviderError:
            if await asyncio.to_thread(os.path.ismount, folder / "disk"):
                raise
