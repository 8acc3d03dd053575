"""The host's side of a launch: folders, cgroups, the clone and its record."""

import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

from . import binds, inside, linux, trees, users
from .plan import Cgroups, Plan, Setup

_NAMESPACES = linux.NEWUSER | linux.NEWNS | linux.NEWPID | linux.NEWNET | linux.NEWIPC | linux.NEWUTS
_NEW_FILE = os.O_CREAT | os.O_TRUNC


class Launcher:
    def __init__(self, setup: Setup, finish: Callable[[int, Callable[[], object]], NoReturn]) -> None:
        self._setup = setup
        self._finish = finish
        self._guest = _sealed_copy(setup["guest"])
        self._null = os.open(os.devnull, os.O_RDWR)
        try:
            root = os.open("stage", os.O_PATH)
            os.close(linux.clone_tree(root))
            self._may_mount = True
        except OSError:
            self._may_mount = False

    def launch(self, plan: Plan, reply: int) -> None:
        """Process 1 sends the reply. It passes its gate only once it is on record, so none is lost."""
        with ExitStack() as opened:

            def own(descriptor: int) -> int:
                opened.callback(os.close, descriptor)
                return descriptor

            self._make_folders(plan)
            cgroups = plan["cgroups"]
            _make_cgroups(cgroups)
            handed_on = [
                ("--listen-fd", own(_listen(f"{plan['folder']}/socket"))),
                ("--spool-fd", own(os.open(f"{plan['folder']}/spool", os.O_PATH))),
                *(("--cgroup-fd", own(os.open(path, os.O_WRONLY))) for path in cgroups["workload"]),
            ]
            if cgroups["oom_events"]:
                handed_on.append(("--oom-fd", own(os.open(cgroups["oom_events"], os.O_RDONLY))))
            joined = [own(os.open(path, os.O_WRONLY)) for path in cgroups["join"]]
            start_in = own(os.open(cgroups["start_in"], os.O_PATH)) if cgroups["start_in"] else None
            copies = [own(binds.detach(tree)) for tree in plan["trees"]] if self._may_mount else None
            keeper, gate = map(opened.enter_context, socket.socketpair())
            # Where sandbox root is this process's own uid, it owns the copy and could change its mode.
            os.fchmod(self._guest, 0o555)

            pid = linux.clone(_NAMESPACES, start_in)
            if pid == 0:
                keeper.close()
                handles = inside.Handles(
                    self._guest, self._null, reply, gate.fileno(), joined, copies, handed_on
                )
                self._finish(reply, lambda: inside.run(self._setup, plan, handles))
            gate.close()
            users.write_maps(pid, self._setup["uid_map"], self._setup["gid_map"])
            record = f"1 {plan['generation']} {pid} {linux.birth(pid)}\n"
            linux.write(f"{plan['folder']}/process", record, _NEW_FILE)
            keeper.send(b"+")
            if copies and any(tree["requested"] for tree in plan["trees"]):
                self._map_owners(plan, copies, keeper)

    def _map_owners(self, plan: Plan, copies: list[int], keeper: socket.socket) -> None:
        """Only process 1 can look the user up, and only this side may map a mount's ids."""
        if user := keeper.recv(64):
            for tree, copy in zip(plan["trees"], copies, strict=True):
                if tree["requested"]:
                    binds.show_as(copy, self._setup, *map(int, user.split()))
            keeper.send(b"+")

    def _make_folders(self, plan: Plan) -> None:
        folder, data = plan["folder"], plan["data"]
        if plan["origin"]:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            linux.write(f"{folder}/origin", plan["origin"], _NEW_FILE)
            for path in (f"{data}/upper", f"{data}/work", f"{data}/workspace", f"{folder}/spool"):
                with suppress(FileExistsError):
                    os.mkdir(path, 0o755)
                os.chown(path, *self._setup["owner"])
        if os.access(f"{folder}/socket", os.F_OK):
            # A volatile overlay leaves a mark in here that forbids a second mount.
            trees.remove(f"{data}/work/work")
            os.unlink(f"{folder}/socket")


def _make_cgroups(cgroups: Cgroups) -> None:
    for folder in cgroups["folders"]:
        try:
            os.mkdir(folder)
        except FileExistsError:
            linux.remove_cgroup(folder)
            os.mkdir(folder)
        except FileNotFoundError:
            os.makedirs(folder)
    for path, value, harmless in cgroups["settings"]:
        try:
            linux.write(path, value)
        except OSError as error:
            if error.errno != harmless:
                raise


def _listen(path: str) -> int:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(4096)
        return listener.detach()


def _sealed_copy(path: str) -> int:
    """All sandboxes run one copy of the guest, which nobody can change."""
    copy = os.memfd_create("sandyard-guest", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    with open(path, "rb") as source, open(copy, "wb", closefd=False) as target:
        target.write(source.read())
    seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
    fcntl.fcntl(copy, fcntl.F_ADD_SEALS, seals)
    return copy
