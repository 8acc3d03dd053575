"""Limits, measurements and freezing. A sandbox has two sibling cgroups below the server's own.

The limits are on the workload's, so that the guest outlives whatever the workload does.
"""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from errno import EINVAL, ENOENT
from pathlib import Path

from sandyard.errors import ProviderError
from sandyard.v1.sandbox_pb2 import Limits, SandboxStats
from sandyard_server.providers.local.launcher import linux
from sandyard_server.providers.local.launcher.plan import Cgroups as CgroupPlan

_PERIOD_MICROSECONDS = 100_000
#: A backstop for the guest's own helpers, of which there is about one for each open call.
_GUEST_PROCESSES = 16384
#: Where the server moves itself on version 2, which allows no process in a cgroup that hands down limits.
_SERVER_LEAF = "server"


class Cgroups:
    """The cgroups of one provider."""

    def __init__(self, version: int, parents: dict[str, str]) -> None:
        self.version = version
        #: For each usable controller, by its version 1 name, the folder that holds the sandboxes' cgroups.
        self.parents = parents

    def folders(self, sandbox_id: str) -> list[str]:
        guests = [name for name in self.parents if name == "pids" or self.version == 2]
        paths = [self._path(name, sandbox_id) for name in self.parents]
        return list(dict.fromkeys(paths + [self._path(name, sandbox_id, "guest") for name in guests]))

    def plan(self, sandbox_id: str, limits: Limits) -> CgroupPlan:
        folders = self.folders(sandbox_id)
        guests = [folder for folder in folders if folder.endswith(".guest")]
        # A thread that moves itself through `tasks` skips the kernel's wait for every other CPU.
        members = "tasks" if self.version == 1 else "cgroup.procs"
        events = "memory.oom_control" if self.version == 1 else "memory.events"
        return CgroupPlan(
            folders=folders,
            settings=self._settings(sandbox_id, limits),
            start_in=guests[0] if guests and self.version == 2 else "",
            join=[f"{folder}/tasks" for folder in guests if self.version == 1],
            workload=[f"{folder}/{members}" for folder in folders if folder not in guests],
            shown=self._shown(sandbox_id),
            oom_events=self._file(sandbox_id, events) if "memory" in self.parents else "",
        )

    def _shown(self, sandbox_id: str) -> list[tuple[str, str]]:
        """Runtimes size their heaps and thread pools by what they find in /sys/fs/cgroup."""
        if self.version == 1:
            names = [name for name in self.parents if name != "freezer"]
            return [(self._path(name, sandbox_id), f"cgroup/{name}") for name in names]
        # /proc/self/cgroup says `/../ID.workload`, which some runtimes add to /sys/fs/cgroup.
        folders = [self._path(name, sandbox_id) for name in self.parents][:1]
        return [(folder, name) for folder in folders for name in ("cgroup", os.path.basename(folder))]

    def _settings(self, sandbox_id: str, limits: Limits) -> list[tuple[str, str, int]]:
        values: list[tuple[str, int, int]] = []
        if limits.HasField("memory_mib"):
            # The files for swap are missing where the kernel does not count it.
            size = limits.memory_mib << 20
            if self.version == 1:
                values += [("memory.limit_in_bytes", size, 0), ("memory.memsw.limit_in_bytes", size, ENOENT)]
            else:
                values += [("memory.max", size, 0), ("memory.swap.max", 0, ENOENT)]
        if limits.HasField("cpus"):
            # Version 1 refuses a quota above the server's own, and that tighter one then holds.
            quota = round(limits.cpus * _PERIOD_MICROSECONDS)
            values.append(("cpu.cfs_quota_us", quota, EINVAL) if self.version == 1 else ("cpu.max", quota, 0))
        if limits.HasField("processes"):
            values.append(("pids.max", limits.processes, 0))
        settings = [(self._file(sandbox_id, name), str(value), harmless) for name, value, harmless in values]
        if "pids" in self.parents:
            settings.append((f"{self._path('pids', sandbox_id, 'guest')}/pids.max", str(_GUEST_PROCESSES), 0))
        return settings

    def stats(self, sandbox_id: str) -> SandboxStats:
        """Memory leaves out the page cache that the kernel would drop first, as Docker's figure does."""
        stats = SandboxStats()
        memory = self._table(self._file(sandbox_id, "memory.stat"))
        if self.version == 1:
            stats.cpu_time.FromNanoseconds(int(linux.read(self._file(sandbox_id, "cpuacct.usage"))))
            used = int(linux.read(self._file(sandbox_id, "memory.usage_in_bytes")))
        else:
            cpu = self._table(f"{self._path('cpuacct', sandbox_id)}/cpu.stat")
            stats.cpu_time.FromMicroseconds(cpu["usage_usec"])
            used = int(linux.read(self._file(sandbox_id, "memory.current")))
        stats.memory_bytes = max(0, used - memory["inactive_file"])
        if "pids" in self.parents:
            stats.processes = int(linux.read(self._file(sandbox_id, "pids.current")))
        stats.time.GetCurrentTime()
        return stats

    @asynccontextmanager
    async def frozen(self, sandbox_id: str) -> AsyncIterator[None]:
        """Holds the workload still, if it runs and the host has a freezer."""
        folder = self._path("freezer", sandbox_id) if "freezer" in self.parents else ""
        if not os.path.isdir(folder):  # noqa: ASYNC240
            yield
            return
        control, value, state, reached = (
            ("freezer.state", "FROZEN", "freezer.state", b"FROZEN")
            if self.version == 1
            else ("cgroup.freeze", "1", "cgroup.events", b"frozen 1")
        )
        try:
            deadline, pause = time.monotonic() + 30, 0.001
            # Version 1 can miss a process that forks meanwhile, so it is asked again.
            while True:
                linux.write(f"{folder}/{control}", value)
                if reached in linux.read(f"{folder}/{state}"):
                    break
                if time.monotonic() > deadline:
                    raise ProviderError(
                        "the sandbox's processes did not pause in 30 s; one may wait on a mount"
                    )
                await asyncio.sleep(pause := min(pause * 2, 0.1))
            yield
        finally:
            self.thaw(sandbox_id)

    def thaw(self, sandbox_id: str) -> None:
        if "freezer" in self.parents:
            control, value = ("freezer.state", "THAWED") if self.version == 1 else ("cgroup.freeze", "0")
            with suppress(OSError):
                linux.write(f"{self._path('freezer', sandbox_id)}/{control}", value)

    def unthrottle(self, sandbox_id: str) -> None:
        """Even a killed process needs CPU time to end."""
        if "cpu" in self.parents:
            control, value = ("cpu.cfs_quota_us", "-1") if self.version == 1 else ("cpu.max", "max")
            with suppress(OSError):
                linux.write(self._file(sandbox_id, control), value)

    def remove_parents(self) -> None:
        """Leaves those that still hold a sandbox."""
        for parent in set(self.parents.values()):
            with suppress(OSError):
                os.rmdir(parent)

    def _path(self, controller: str, sandbox_id: str, part: str = "workload") -> str:
        return f"{self.parents[controller]}/{sandbox_id}.{part}"

    def _file(self, sandbox_id: str, name: str) -> str:
        return f"{self._path(name.partition('.')[0], sandbox_id)}/{name}"

    @staticmethod
    def _table(path: str) -> dict[str, int]:
        return {key: int(value) for key, value in map(str.split, linux.read(path).decode().splitlines())}


def find_cgroups(name: str, below: str | None) -> Cgroups:
    """Makes the cgroup `name` wherever this process may: below its own cgroup, or else below `below`."""
    own = _own_folders(below)
    if "memory" in own:
        wanted = [each for each in ("memory", "pids", "cpu", "cpuacct", "freezer") if each in own]
        parents: dict[str, str] = {each: str(own[each] / name) for each in wanted if _make(own[each] / name)}
        if "cpu" in parents and not Path(parents["cpu"], "cpu.cfs_quota_us").exists():
            del parents["cpu"]
        return Cgroups(1, parents)
    if "" not in own:
        return Cgroups(2, {})
    home = own[""].parent if own[""].name == _SERVER_LEAF and below is None else own[""]
    parent = home / name
    if not os.access(home / "cgroup.procs", os.W_OK) or not _make(parent):
        return Cgroups(2, {})
    _step_aside(home)
    controllers = [
        each for each in ("memory", "pids", "cpu") if _enable(home, each) and _enable(parent, each)
    ]
    return Cgroups(2, dict.fromkeys([*controllers, "cpuacct", "freezer"], str(parent)))


def _own_folders(below: str | None) -> dict[str, Path]:
    """By controller. Version 2 has the empty name."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {controller: Path(below or path) for _, names, path in rows for controller in names.split(",")}
    folders = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split(" ")
        root, mount_point = (
            re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), each) for each in fields[3:5]
        )
        for controller in {"cgroup": fields[-1].split(","), "cgroup2": [""]}.get(fields[-3], []):
            if controller in paths and paths[controller].is_relative_to(root):
                folders[controller] = Path(mount_point, paths[controller].relative_to(root))
    return folders


def _make(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
    return os.access(folder, os.W_OK)


def _step_aside(home: Path) -> None:
    """Moves the server into a leaf, if the cgroup is its alone. Nobody else's process is ever moved."""
    is_root = not (home / "cgroup.type").exists()
    if not is_root and (home / "cgroup.procs").read_text().split() == [str(os.getpid())]:
        with suppress(OSError):
            (home / _SERVER_LEAF).mkdir(exist_ok=True)
            linux.write(str(home / _SERVER_LEAF / "cgroup.procs"), "0")


def _enable(folder: Path, controller: str) -> bool:
    # With processes in it, the kernel would accept `pids` and `cpu` by making the subtree a threaded one.
    if (folder / "cgroup.type").exists() and (folder / "cgroup.procs").read_text():
        return False
    with suppress(OSError):
        linux.write(str(folder / "cgroup.subtree_control"), f"+{controller}")
    return controller in (folder / "cgroup.subtree_control").read_text().split()
