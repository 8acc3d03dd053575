"""Builds a sandbox's file system, from inside its new namespaces."""

import os
import stat
from contextlib import suppress

from . import linux
from .linux import BIND, NODEV, NOEXEC, NOSUID, RDONLY
from .plan import Plan

_HOSTS = b"127.0.0.1\tlocalhost sandbox\n::1\tlocalhost ip6-localhost ip6-loopback\n"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
# Docker's lists. What is missing from this kernel is dropped once, at start.
_READ_ONLY = [
    f"proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger") if os.path.exists(f"/proc/{name}")
]
_MASKED = {
    path: stat.S_ISDIR(os.stat(f"/{path}").st_mode)
    for path in (
        *("proc/acpi", "proc/asound", "proc/interrupts", "proc/kcore", "proc/keys", "proc/latency_stats"),
        *("proc/sched_debug", "proc/scsi", "proc/timer_list", "proc/timer_stats"),
        *("sys/firmware", "sys/devices/virtual/powercap"),
    )
    if os.path.exists(f"/{path}")
}


def mount_overlay(plan: Plan, layers: list[int], upper: int, work: int, target: int) -> None:
    """Layers go by descriptor, which keeps the options short and the host's paths out of them."""
    os.chdir("/proc/self/fd")
    options = f"lowerdir={':'.join(map(str, layers))},upperdir={upper},workdir={work},userxattr"
    linux.mount("overlay", str(target), "overlay", NODEV, options + (",volatile" if plan["volatile"] else ""))


def mount_kernel_folders(plan: Plan, cgroups: list[tuple[int, str]]) -> None:
    """Fills /proc, /sys, /dev and /run/sandyard below the working folder, which are never links."""
    inert = NOSUID | NODEV | NOEXEC
    linux.mount("proc", "proc", "proc", inert)
    # A host that hides part of its own /sys, as a container does, allows no new one.
    try:
        linux.mount("sysfs", "sys", "sysfs", inert | RDONLY)
    except PermissionError:
        hide("sys")
    else:
        _show_cgroups(cgroups)

    linux.mount("tmpfs", "dev", "tmpfs", NOSUID | NOEXEC, "mode=755,size=64k,nr_inodes=256")
    for name in _DEVICES:
        os.mknod(f"dev/{name}")
        linux.mount(f"/dev/{name}", f"dev/{name}", flags=BIND)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"dev/{name}")
    for name in ("pts", "shm"):
        os.mkdir(f"dev/{name}")
    linux.mount("devpts", "dev/pts", "devpts", NOSUID | NOEXEC, "newinstance,ptmxmode=0666,mode=0620,max=256")
    linux.mount("shm", "dev/shm", "tmpfs", NOSUID | NODEV, f"mode=1777,size={plan['shm_bytes']}")
    # For what must not reach a disk or a snapshot, and stays writable in a read-only root.
    linux.mount("tmpfs", "run/sandyard", "tmpfs", NOSUID | NODEV, "mode=755,size=32m,nr_inodes=4096")
    with open("run/sandyard/hosts", "wb", buffering=0) as hosts:
        hosts.write(_HOSTS)

    for path in _READ_ONLY:
        linux.mount(path, path, flags=BIND)
        linux.restrict(linux.AT_CWD, RDONLY, path)
    for path, is_folder in _MASKED.items():
        with suppress(FileNotFoundError):
            if is_folder:
                hide(path)
            else:
                linux.mount("dev/null", path, flags=BIND)


def _show_cgroups(folders: list[tuple[int, str]]) -> None:
    if folders:
        linux.mount("tmpfs", "sys/fs", "tmpfs", NOSUID | NODEV | NOEXEC, "mode=755")
        os.mkdir("sys/fs/cgroup")
        for folder, name in folders:
            if name != "cgroup":
                os.mkdir(f"sys/fs/{name}")
            linux.mount(f"/proc/self/fd/{folder}", f"sys/fs/{name}", flags=BIND)
        linux.restrict(linux.AT_CWD, RDONLY, "sys/fs")


def hide(folder: str) -> None:
    linux.mount("tmpfs", folder, "tmpfs", RDONLY | NOSUID | NODEV | NOEXEC, "mode=755")


def freeze_root() -> None:
    """Runs after the pivot. /tmp stays writable by being a mount of its own."""
    linux.restrict(linux.AT_CWD, RDONLY, "/", recursive=False)
    linux.restrict(linux.AT_CWD, RDONLY, "/dev", recursive=False)
