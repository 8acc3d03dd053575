"""System calls that Python lacks. Those made by number have the same one on every architecture."""

import ctypes
import errno
import os
import signal
import struct
import sys
import time

NEWNS, NEWCGROUP, NEWUTS, NEWIPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
NEWUSER, NEWPID, NEWNET = 0x10000000, 0x20000000, 0x40000000
_CLONE_INTO_CGROUP = 1 << 33

# The first four are the same for `mount` and `mount_setattr`.
RDONLY, NOSUID, NODEV, NOEXEC = 1, 2, 4, 8
BIND, REC, PRIVATE = 0x1000, 0x4000, 0x40000
IDMAP = 0x100000

NO_MAGICLINKS, NO_SYMLINKS, IN_ROOT = 0x2, 0x4, 0x10

AT_CWD = -100
_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_OPEN_TREE, _MOVE_MOUNT, _CLONE3, _OPENAT2, _MOUNT_SETATTR = 428, 429, 435, 437, 442
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41, "riscv64": 41}

# The server imports this on any system, if only to say that `local` needs Linux.
if sys.platform == "linux":
    # PyDLL keeps the interpreter's lock during a call, so a clone's child wakes up holding it.
    _libc = ctypes.PyDLL(None, use_errno=True)
    _syscall, _mount, _umount, _prctl = _libc.syscall, _libc.mount, _libc.umount2, _libc.prctl
    _unshare, _setns, _capset = _libc.unshare, _libc.setns, _libc.capset
    _syscall.restype = _long = ctypes.c_long
    _mount.argtypes = [ctypes.c_char_p] * 3 + [ctypes.c_ulong, ctypes.c_char_p]
    _prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4


def _checked(result: int, action: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), action)
    return result


def _call(action: str, *arguments: int | bytes) -> int:
    return _checked(_syscall(*[_long(each) if isinstance(each, int) else each for each in arguments]), action)


def clone(flags: int, cgroup: str = "") -> int:
    """Like `os.fork`, into new namespaces. Starting in a cgroup avoids the kernel's slow way of moving."""
    folder = os.open(cgroup, os.O_PATH) if cgroup else 0
    flags |= _CLONE_INTO_CGROUP if cgroup else 0
    arguments = struct.pack("11Q", flags, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, 0, 0, folder)
    try:
        return _call("making namespaces", _CLONE3, arguments, len(arguments))
    finally:
        if cgroup:
            os.close(folder)


def unshare(flags: int) -> None:
    _checked(_unshare(flags), "making namespaces")


def setns(namespace: int) -> None:
    _checked(_setns(namespace, 0), "entering a namespace")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _mount(source.encode(), target.encode(), kind.encode(), flags, options.encode())
    _checked(result, f"mounting {kind or target}")


def open_path(folder: int, path: str, resolve: int, flags: int | None = None) -> int:
    how = struct.pack("3Q", (os.O_PATH if flags is None else flags) | os.O_CLOEXEC, 0, resolve)
    while True:
        try:
            return _call(path, _OPENAT2, folder, os.fsencode(path), how, len(how))
        except BlockingIOError:
            pass  # A rename or mount anywhere on the host interrupts a confined walk through `..`.


def clone_tree(source: int) -> int:
    """Returns a detached copy of the mounts at and below `source`."""
    return _call(
        "copying a mount", _OPEN_TREE, source, b"", 1 | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
    )


def attach_tree(tree: int, target: int) -> None:
    both_paths_empty = 0x4 | 0x40
    _call("attaching a mount", _MOVE_MOUNT, tree, b"", target, b"", both_paths_empty)


def restrict(tree: int, attributes: int, path: str = "", *, recursive: bool = True, idmap: int = 0) -> None:
    """Sets attributes of a mount, and cuts it off from the mounts that it was copied from."""
    change = struct.pack("4Q", attributes, 0, PRIVATE, idmap)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    _call("mount_setattr", _MOUNT_SETATTR, tree, path.encode(), flags, change, len(change))


def pivot_here() -> None:
    """Makes the working folder the root, and lets go of the old one."""
    _call("pivot_root", _PIVOT_ROOT[os.uname().machine], b".", b".")
    lazily = 2
    _checked(_umount(b".", lazily), "detaching the host's root")
    os.chdir("/")


def sync_file_system() -> None:
    """The one that holds the working folder."""
    _checked(_libc.syncfs(os.open(".", os.O_DIRECTORY)), "syncing to disk")


def prctl(option: int, first: int, second: int = 0) -> None:
    _checked(_prctl(option, first, second, 0, 0), f"prctl {option}")


def die_with_parent() -> None:
    set_parent_death_signal = 1
    prctl(set_parent_death_signal, signal.SIGKILL)


def set_capabilities(mask: int) -> None:
    version_3 = 0x20080522
    header = ctypes.create_string_buffer(struct.pack("Ii", version_3, 0))
    _checked(_capset(header, struct.pack("6I", mask, mask, 0, 0, 0, 0)), "dropping capabilities")


def load_seccomp(program: bytes) -> None:
    set_seccomp, filter_mode = 22, 2
    code = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    _checked(_prctl(set_seccomp, filter_mode, ctypes.addressof(header), 0, 0), "loading the seccomp filter")


def write(path: str, text: str, flags: int = 0) -> None:
    file = os.open(path, os.O_WRONLY | flags, 0o600)
    try:
        os.write(file, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(file)


def read(path: str) -> bytes:
    """For the kernel's own small files."""
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, 1 << 16)
    finally:
        os.close(file)


def remove_cgroup(folder: str) -> None:
    """A process that has ended can stay in its cgroup for a moment."""
    for pause in (0.001, 0.004, 0.02, 0.1, 0.5, 2, None):
        try:
            return os.rmdir(folder)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno != errno.EBUSY or pause is None:
                raise
            time.sleep(pause)
    return None


BOOT_ID = "/proc/sys/kernel/random/boot_id"


def birth(pid: int) -> str:
    """Tells a process from every other that has had or will have its id."""
    ticks = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[19]
    return (read(BOOT_ID).strip() + b"/" + ticks).decode()
