"""The host's side of a launch: folders, cgroups, the clone and its record."""

import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from . import binds, inside, linux, parcels, trees, users
from .plan import Cgroups, Plan, Setup, has_requested_trees

# The mount namespace comes later, so that it is a copy of the host's at the time of the launch.
_NAMESPACES = linux.NEWUSER | linux.NEWPID | linux.NEWNET | linux.NEWIPC | linux.NEWUTS
_NEW_FILE = os.O_CREAT | os.O_TRUNC


class _Blank(NamedTuple):
    """A process 1 in new namespaces. It waits for its plan, and ends if `keeper` closes first."""

    pid: int
    birth: str
    keeper: socket.socket


class Launcher:
    def __init__(self, setup: Setup, finish: Callable[[int, Callable[[], object]], NoReturn]) -> None:
        self._setup = setup
        self._finish = finish
        self._guest = _sealed_copy(setup["guest"])
        self._null = os.open(os.devnull, os.O_RDWR)
        self._spare: _Blank | None = None
        #: The last launch was of a kind that a spare would have served.
        self.wants_spare = False
        try:
            root = os.open("stage", os.O_PATH)
            os.close(linux.clone_tree(root))
            self._may_mount = True
        except OSError:
            self._may_mount = False

    def make_spare(self) -> None:
        """Does the part of the next launch that needs no plan. If it fails, that launch will say why."""
        self.wants_spare = False
        with suppress(OSError):
            self._spare = self._clone("")

    def launch(self, plan: Plan, reply: int) -> None:
        """Process 1 sends the reply. It gets its plan only once it is on record, so none is lost."""
        self._make_folders(plan)
        cgroups = plan["cgroups"]
        _make_cgroups(cgroups)
        # A launch with a caller's mounts runs in a fork, whose use of the spare nobody else would see.
        usual = not (cgroups["start_in"] or has_requested_trees(plan))
        if usual and self._spare:
            blank, self._spare = self._spare, None
        else:
            blank = self._clone(cgroups["start_in"])
        self.wants_spare |= usual
        with blank.keeper, ExitStack() as opened:

            def own(descriptor: int) -> int:
                opened.callback(os.close, descriptor)
                return descriptor

            handed_on = [
                ("--listen-fd", own(_listen(f"{plan['folder']}/socket"))),
                ("--spool-fd", own(_nameless_file(f"{plan['folder']}/spool"))),
                *(("--cgroup-fd", own(os.open(path, os.O_WRONLY))) for path in cgroups["workload"]),
            ]
            if cgroups["oom_events"]:
                handed_on.append(("--oom-fd", own(os.open(cgroups["oom_events"], os.O_RDONLY))))
            joined = [own(os.open(path, os.O_WRONLY)) for path in cgroups["join"]]
            copies = [own(binds.detach(tree)) for tree in plan["trees"]] if self._may_mount else []
            # Where sandbox root is this process's own uid, it owns the copy and could change its mode.
            os.fchmod(self._guest, 0o555)
            record = f"1 {plan['generation']} {blank.pid} {blank.birth}\n"
            linux.write(f"{plan['folder']}/process", record, _NEW_FILE)

            options, descriptors = zip(*handed_on, strict=True)
            # If process 1 has been killed, the reply stays empty, and the server tries again.
            with suppress(ConnectionError):
                order = (plan, options, len(joined))
                parcels.send(blank.keeper, order, [reply, *descriptors, *joined, *copies])
                if copies and has_requested_trees(plan):
                    self._map_owners(plan, copies, blank.keeper)

    def _clone(self, cgroup: str) -> _Blank:
        keeper, gate = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with gate, ExitStack() as unless_made:
            unless_made.enter_context(keeper)
            pid = linux.clone(_NAMESPACES, cgroup)
            if pid == 0:
                try:
                    keeper.close()
                    self._become_process_1(gate)
                finally:
                    os._exit(1)
            users.write_maps(pid, self._setup["uid_map"], self._setup["gid_map"])
            blank = _Blank(pid, linux.birth(pid), keeper)
            unless_made.pop_all()
        return blank

    def _become_process_1(self, gate: socket.socket) -> NoReturn:
        # The server's socket goes first, or a launcher that has died would seem to be there.
        os.dup2(self._null, 0)
        failure = None
        try:
            inside.prepare()
        except OSError as error:
            failure = error
        (plan, options, join_count), (reply, *rest) = parcels.receive(gate)
        handed_on = list(zip(options, rest, strict=False))
        joined, copies = rest[len(options) :][:join_count], rest[len(options) + join_count :]
        handles = inside.Handles(self._guest, self._null, reply, gate.fileno(), joined, copies, handed_on)

        def work() -> None:
            if failure:
                raise failure
            inside.run(self._setup, plan, handles)

        self._finish(reply, work)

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
            for path in (f"{data}/upper", f"{data}/work", f"{data}/workspace"):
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


def _nameless_file(path: str) -> int:
    file = os.open(path, os.O_RDWR | _NEW_FILE, 0o600)
    os.unlink(path)
    return file


def _sealed_copy(path: str) -> int:
    """All sandboxes run one copy of the guest, which nobody can change."""
    copy = os.memfd_create("sandyard-guest", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    with open(path, "rb") as source, open(copy, "wb", closefd=False) as target:
        target.write(source.read())
    seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
    fcntl.fcntl(copy, fcntl.F_ADD_SEALS, seals)
    return copy
