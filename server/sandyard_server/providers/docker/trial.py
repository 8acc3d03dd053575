"""Finds out what a daemon and its runtime do, by running containers that hold only the guest."""

import asyncio
import contextlib
import os
import secrets
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from sandyard.errors import FileNotFound, ProviderError, ResourceExhausted, SandyardError
from sandyard.v1 import provider_pb2 as pb
from sandyard.v1.sandbox_pb2 import ImageConfig, Limits, Sandbox
from sandyard_server.checks import MIB
from sandyard_server.providers.connection import Attributes, Connection, FileAccess
from sandyard_server.providers.docker import engine, names
from sandyard_server.providers.docker.containers import Containers
from sandyard_server.providers.docker.daemon import Daemon, Json, to_the_end
from sandyard_server.providers.docker.kit import GUEST_IN_IMAGE, Kit
from sandyard_server.providers.docker.names import Names
from sandyard_server.providers.docker.options import Options
from sandyard_server.providers.docker.sockets import state_writes
from sandyard_server.providers.provider import WORKSPACE, Bind, Launch

_MIN_API = (1, 41)
_PROCESSES = 777
_DISK_MIB = 16
_ROOT = FileAccess()


@dataclass
class Findings:
    kit: Kit
    #: The daemon's own description.
    info: Json
    #: The server can open a guest's socket.
    direct: bool = False
    #: Why each missing capability is missing.
    gaps: dict[pb.Capability.ValueType, str] = field(default_factory=dict)

    @property
    def shares_files(self) -> bool:
        return pb.CAPABILITY_HOST_MOUNTS not in self.gaps

    def lack(self, advice: str, *capabilities: pb.Capability.ValueType) -> None:
        for capability in capabilities:
            self.gaps.setdefault(capability, advice)


@dataclass(frozen=True)
class Trial:
    daemon: Daemon
    names: Names
    containers: Containers
    options: Options
    folder: Path

    async def run(self) -> Findings:
        version, info = await asyncio.gather(
            self.daemon.call("GET", "version"), self.daemon.call("GET", "info")
        )
        self._refuse_unfit(version, info)
        await self.containers.remove(names.TRIAL)
        findings = Findings(await Kit.deliver(self.daemon, self.names, version["Arch"]), info | version)
        for flag, capabilities in {
            "MemoryLimit": [
                pb.CAPABILITY_MEMORY_LIMIT,
                pb.CAPABILITY_OUT_OF_MEMORY_REPORT,
                pb.CAPABILITY_STATS,
            ],
            "CpuCfsQuota": [pb.CAPABILITY_CPU_LIMIT],
            "PidsLimit": [pb.CAPABILITY_PROCESS_LIMIT],
        }.items():
            if not info.get(flag) or info.get("CgroupDriver") == "none":
                findings.lack(
                    "the daemon lacks the cgroup controller; delegate cgroup v2 to it", *capabilities
                )
        try:
            await self._try_ways_in(findings)
        except SandyardError:
            # The guest may have been cut short by a full disk.
            await findings.kit.withdraw()
            raise
        await self._try_disk_limit(findings)
        return findings

    async def try_engine(self, findings: Findings, engines: engine.Engines, image_id: str) -> None:
        """Raises unless an engine starts and runs a container."""
        launch = _launch()
        launch.sandbox.spec.docker_engine = True
        docker = f"docker -H unix://{engine.SOCKET}"
        script = f"tar -cC {WORKSPACE} g | {docker} import - trial; {docker} run --rm trial /g install /dev"
        async with self._running(launch, findings, direct=findings.direct) as connection:
            guest = await _read(connection, GUEST_IN_IMAGE)
            await connection.write_file(_ROOT, f"{WORKSPACE}/g".encode(), _chunks(guest), Attributes(0o755))
            await engines.start(
                names.TRIAL, await self.containers.inspect(names.TRIAL) or {}, image_id, Limits()
            )
            argv = ["sh", "-ec", script]
            code, output = await self.daemon.run(self.names.engine(names.TRIAL), argv, engine.USER)
            if code:
                raise ProviderError(f"the engine starts, but cannot run a container: {output}")

    def _refuse_unfit(self, version: Json, info: Json) -> None:
        if version["Os"] != "linux":
            raise ProviderError(f"the daemon runs {version['Os']} containers; switch it to Linux ones")
        if tuple(map(int, version["ApiVersion"].split("."))) < _MIN_API:
            raise ProviderError(f"Docker {version['Version']} is too old; 20.10 or later is needed")
        runtime = self.options.runtime
        # A name with dots is a containerd shim, which the daemon does not list.
        if runtime and "." not in runtime and runtime not in info["Runtimes"]:
            raise ProviderError(
                f"the daemon has no runtime {runtime}; it has {', '.join(sorted(info['Runtimes']))}"
            )

    async def _try_ways_in(self, findings: Findings) -> None:
        """From the fastest to the one that needs nothing shared."""
        mark = secrets.token_bytes(16)
        with state_writes():
            await asyncio.to_thread(_write_mark, self.folder, mark)
        bind = Bind(self.folder.absolute(), "/shared", read_only=True)
        ways = [(True, [bind])] if self.options.isolation == "container" else []
        try:
            for direct, binds in [*ways, (False, [bind]), (False, [])]:
                launch = _launch()
                launch.binds = binds
                if pb.CAPABILITY_PROCESS_LIMIT not in findings.gaps:
                    launch.sandbox.enforced.limits.processes = _PROCESSES
                try:
                    async with self._running(launch, findings, direct=direct) as connection:
                        if await _read(connection, "/shared/mark") != mark:
                            advice = "the daemon does not see the server's files; run both on one host"
                            findings.lack(advice, pb.CAPABILITY_HOST_MOUNTS)
                        await self._look_around(connection, findings)
                except SandyardError:
                    if not binds:
                        raise
                else:
                    findings.direct = direct
                    return
        finally:
            await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    async def _look_around(self, connection: Connection, findings: Findings) -> None:
        limits = [await _read(connection, f"/sys/fs/cgroup/{name}") for name in ("pids.max", "pids/pids.max")]
        if f"{_PROCESSES}\n".encode() not in limits:
            advice = "the runtime has its own kernel, whose processes the host's limit does not count"
            findings.lack(advice, pb.CAPABILITY_PROCESS_LIMIT)
        counters = ("memory.events", "memory/memory.oom_control")
        if not any([b"oom_kill " in await _read(connection, f"/sys/fs/cgroup/{name}") for name in counters]):
            advice = "under this runtime the memory limit ends the whole sandbox"
            findings.lack(advice, pb.CAPABILITY_OUT_OF_MEMORY_REPORT)
        await connection.write_file(_ROOT, b"/written", _chunks(b"1"), Attributes())
        if await self.daemon.stat(self.names.container(names.TRIAL), "/written") is None:
            advice = "the runtime hides changed files from Docker; give runsc the argument --overlay2=none"
            findings.lack(advice, pb.CAPABILITY_STOP_START, pb.CAPABILITY_FILESYSTEM_SNAPSHOTS)

    async def _try_disk_limit(self, findings: Findings) -> None:
        launch = _launch()
        launch.sandbox.enforced.limits.disk_mib = _DISK_MIB
        problem = "the daemon accepts a size, but does not hold to it"
        try:
            async with self._running(launch, findings, direct=findings.direct) as connection:
                try:
                    filler = _chunks(*[os.urandom(MIB)] * _DISK_MIB * 2)
                    await connection.write_file(_ROOT, b"/filler", filler, Attributes())
                except ResourceExhausted:
                    return
        except SandyardError as error:
            problem = error.message
        advice = f"use overlay2 on XFS with pquota, btrfs or ZFS ({problem})"
        findings.lack(advice, pb.CAPABILITY_DISK_LIMIT)

    @contextlib.asynccontextmanager
    async def _running(
        self, launch: Launch, findings: Findings, *, direct: bool
    ) -> AsyncIterator[Connection]:
        kit = findings.kit
        try:
            await self.containers.create(launch, kit, {"Id": kit.image}, ImageConfig(), direct=direct)
            connection = await self.containers.start(launch, direct=direct, fresh=True)
            try:
                # In case this server is killed before it removes the container.
                await connection.set_deadline(600)
                yield connection
            finally:
                await connection.close()
        finally:
            await to_the_end(self.containers.remove(names.TRIAL))


def _launch() -> Launch:
    return Launch(Sandbox(id=names.TRIAL), secrets.token_bytes(32), lambda _: None)


def _write_mark(folder: Path, mark: bytes) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "mark").write_bytes(mark)
    (folder / "mark").chmod(0o644)


async def _read(connection: Connection, path: str) -> bytes:
    """Empty if there is no such file."""
    try:
        return b"".join(
            [part async for part in connection.read_file(_ROOT, path.encode()) if isinstance(part, bytes)]
        )
    except FileNotFound:
        return b""


async def _chunks(*chunks: bytes) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
