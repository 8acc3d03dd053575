"""What the provider reads and arranges inside a pod, through its guest."""

import posixpath
from contextlib import aclosing

from sandyard.errors import FailedPrecondition, FileNotFound, PermissionDenied, Unsupported
from sandyard.v1.sandbox_pb2 import ImageConfig, SandboxSpec, SandboxStats
from sandyard_server.providers.connection import Attributes, Connection, FileAccess
from sandyard_server.providers.kubernetes.manifests import RUN_DIR
from sandyard_server.providers.provider import WORKSPACE

_ROOT = FileAccess()
_CGROUP = "/sys/fs/cgroup"
_MAX_FILE = 2 << 20


async def read(connection: Connection, path: str) -> str:
    """Empty if it cannot be read."""
    try:
        async with aclosing(connection.read_file(_ROOT, path.encode(), length=_MAX_FILE)) as parts:
            return b"".join([part async for part in parts if isinstance(part, bytes)]).decode(
                errors="replace"
            )
    except (FileNotFound, PermissionDenied, FailedPrecondition):
        return ""


async def arrange(connection: Connection, spec: SandboxSpec, image: ImageConfig) -> None:
    """The guest cannot do this as it starts, because only then is an image's user known."""
    owned = Attributes(owner=spec.user or image.user or None)
    # The kubelet leaves its volumes open to all.
    await connection.set_attributes(_ROOT, RUN_DIR.encode(), Attributes(0o755))
    if spec.read_only_root:
        await connection.set_attributes(_ROOT, b"/tmp", Attributes(0o1777))
        await connection.set_attributes(_ROOT, WORKSPACE.encode(), Attributes(0o755))
    for folder in dict.fromkeys([WORKSPACE, posixpath.normpath(spec.cwd or image.cwd or WORKSPACE)]):
        if folder == WORKSPACE or not await _exists(connection, folder):
            await connection.make_dir(_ROOT, folder.encode(), Attributes(), parents=True)
            if owned.owner:
                await connection.set_attributes(_ROOT, folder.encode(), owned)


async def _exists(connection: Connection, path: str) -> bool:
    try:
        await connection.stat(_ROOT, path.encode(), follow=True)
    except FileNotFound:
        return False
    return True


async def survives_memory_limit(connection: Connection) -> bool:
    """With cgroup v2 the kubelet has the kernel kill a container as a whole, unless it is told not to."""
    if whole := await read(connection, f"{_CGROUP}/memory.oom.group"):
        return whole.strip() == "0"
    return "oom_kill " in await read(connection, f"{_CGROUP}/memory/memory.oom_control")


async def measure(connection: Connection) -> SandboxStats:
    """Reads the container's own cgroup, so the cluster needs no metrics server."""

    async def number(name: str, key: str | None = None) -> int | None:
        words = (await read(connection, f"{_CGROUP}/{name}")).split()
        value = dict(zip(words[::2], words[1::2], strict=False)).get(key, "") if key else "".join(words)
        return int(value) if value.isdecimal() and len(value) < 19 else None

    if (memory := await number("memory.current")) is not None:
        idle = await number("memory.stat", "inactive_file")
        cpu_ns = (await number("cpu.stat", "usage_usec") or 0) * 1000
        processes = await number("pids.current")
    elif (memory := await number("memory/memory.usage_in_bytes")) is not None:
        idle = await number("memory/memory.stat", "total_inactive_file")
        cpu_ns = await number("cpuacct/cpuacct.usage") or 0
        processes = await number("pids/pids.current")
    else:
        raise Unsupported("the pod's runtime does not show it its own cgroup")
    stats = SandboxStats(
        memory_bytes=max(memory - (idle or 0), 0), processes=processes and processes % (1 << 32)
    )
    stats.cpu_time.FromNanoseconds(cpu_ns)
    stats.time.GetCurrentTime()
    return stats
