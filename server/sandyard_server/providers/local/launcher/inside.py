"""The first moments of a sandbox's process 1, from the clone until it becomes the guest."""

import errno
import fcntl
import os
import resource
import signal
import socket
import struct
from contextlib import suppress
from typing import NamedTuple, NoReturn

from . import binds, linux, rootfs, trees, users
from .plan import Plan, Refusal, Setup, has_requested_trees

HOSTNAME = "sandbox"
# Docker's default, less MKNOD: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP,
# NET_BIND_SERVICE, NET_RAW, SYS_CHROOT, AUDIT_WRITE and SETFCAP.
_KEPT = (0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29, 31)
_KEPT_MASK = sum(1 << capability for capability in _KEPT)
_DROPPED = [each for each in range(int(linux.read("/proc/sys/kernel/cap_last_cap")) + 1) if each not in _KEPT]
_CAPBSET_DROP = 24
_SET_INTERFACE_FLAGS = 0x8914
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Handles(NamedTuple):
    """What the launcher opened for process 1. Every descriptor closes on exec unless it is handed on."""

    guest: int
    null: int
    reply: int
    #: Says when the trees' owners are mapped. Closed early, it means that the launch is off.
    gate: int
    cgroups: list[int]
    #: The trees, if the launcher was able to detach them itself.
    copies: list[int]
    #: The guest's options that take a descriptor.
    handed_on: list[tuple[str, int]]


def prepare() -> None:
    """The steps that are the same for every sandbox."""
    os.setsid()
    socket.sethostname(HOSTNAME)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as control:
        up = 1
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", up))
    for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # A core dump would be handed to a program on the host.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for capability in _DROPPED:
        linux.prctl(_CAPBSET_DROP, capability)


def run(setup: Setup, plan: Plan, handles: Handles) -> NoReturn:
    linux.unshare(linux.NEWNS)
    linux.mount("", "/", flags=linux.REC | linux.PRIVATE)
    _build_root(plan, handles)
    for tasks in handles.cgroups:
        os.write(tasks, b"0")
    linux.unshare(linux.NEWCGROUP)
    arguments = _hand_over(handles)
    linux.set_capabilities(_KEPT_MASK)
    linux.load_seccomp(setup["seccomp"][1])
    os.execve(handles.guest, ["sandyard-guest", "serve", *plan["guest_arguments"], *arguments], {})


def _build_root(plan: Plan, handles: Handles) -> None:
    # Opened first, while this process still has the server's uid and so may enter the state folder.
    copies = handles.copies or [binds.detach(tree) for tree in plan["trees"]]
    layers = [os.open(layer, os.O_PATH) for layer in plan["layers"]]
    upper, work, workspace = (
        os.open(f"{plan['data']}/{name}", _FOLDER) for name in ("upper", "work", "workspace")
    )
    seed = os.open(plan["seed"], _FOLDER) if plan["seed"] else None
    cgroups = [(os.open(folder, os.O_PATH), name) for folder, name in plan["cgroups"]["shown"]]
    stage = os.open("stage", os.O_PATH)
    users.become_root()

    rootfs.mount_overlay(plan, layers, upper, work, os.open("root", os.O_PATH, dir_fd=stage))
    root = os.open("root", os.O_PATH, dir_fd=stage)
    os.fchdir(root)
    owner = users.resolve(root, plan["user"])
    if not any(tree["target"] == "/workspace" for tree in plan["trees"]):
        if plan["origin"]:
            trees.fill(
                os.open("workspace", _FOLDER) if seed is None else seed, workspace, owner, seed is None
            )
        linux.mount(f"/proc/self/fd/{workspace}", "workspace", flags=linux.BIND)
    _check_mapped(owner)
    if plan["read_only"]:
        linux.mount("tmp", "tmp", flags=linux.BIND)
    _tune_kernel()
    rootfs.mount_kernel_folders(plan, cgroups)

    if handles.copies and has_requested_trees(plan):
        os.write(handles.gate, b"%d %d" % owner)
        if not os.read(handles.gate, 1):
            os._exit(1)
    for tree, copy in zip(plan["trees"], copies, strict=True):
        if tree["managed"] and not tree["read_only"] and os.fstat(copy).st_uid == 0 != owner[0]:
            with suppress(OSError):
                os.chown(f"/proc/self/fd/{copy}", *owner)
        binds.attach(root, tree, copy, owner)
    if plan["cwd"]:
        _make_cwd(root, plan["cwd"], owner)

    linux.pivot_here()
    for folder in plan["hidden"]:
        with suppress(FileNotFoundError, PermissionError):
            rootfs.hide(folder)
    if plan["read_only"]:
        rootfs.freeze_root()


def _check_mapped(owner: tuple[int, int]) -> None:
    if owner != (0, 0):
        count = sum(map(int, linux.read("/proc/self/uid_map").split()[2::3]))
        if max(owner) >= count:
            raise Refusal("user", f"is {owner[0]}:{owner[1]}, but ids on this server go up to {count - 1}")


def _make_cwd(root: int, path: str, owner: tuple[int, int]) -> None:
    try:
        if not os.path.isdir(binds.make_path(root, path, owner)):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    except OSError as error:
        raise Refusal("cwd", f"cannot make {path}: {error.strerror}") from None


def _tune_kernel() -> None:
    """These settings belong to the sandbox's own namespaces."""
    for name, value in (("net/ipv4/ip_unprivileged_port_start", "0"), ("user/max_user_namespaces", "0")):
        # /proc/sys is read-only in a container. The seccomp filter forbids user namespaces anyway.
        with suppress(OSError):
            linux.write(f"/proc/sys/{name}", value)


def _hand_over(handles: Handles) -> list[str]:
    os.dup2(handles.null, 1)
    os.dup2(handles.reply, 2)
    arguments = []
    for option, descriptor in (*handles.handed_on, ("--ready-fd", handles.reply)):
        os.set_inheritable(descriptor, True)
        arguments += [option, str(descriptor)]
    return arguments
