"""Turns a launch into the body of Docker's create call."""

import base64
import posixpath
from dataclasses import dataclass
from pathlib import Path

from sandyard.v1.sandbox_pb2 import ImageConfig, Limits
from sandyard_server.checks import MIB
from sandyard_server.providers.docker import names
from sandyard_server.providers.docker.daemon import Json
from sandyard_server.providers.guest import token_hash
from sandyard_server.providers.provider import WORKSPACE, Bind, Launch, Volume

#: In memory, for the files that egress and secrets put into a sandbox.
RUN_DIR = "/run/sandyard"
ENGINE_DIR = "/run/sandyard-engine"
#: Of Docker's default capabilities, those that a sandbox has no use for.
DROPPED_CAPABILITIES = ["MKNOD", "NET_RAW"]
#: Only the guest's own complaints go here.
SMALL_LOG = {"Type": "json-file", "Config": {"max-size": "256k"}}
_CPU_PERIOD = 100_000


@dataclass(frozen=True)
class Blueprint:
    launch: Launch
    image_id: str
    config: ImageConfig
    labels: dict[str, str]
    runtime: str
    guest_volume: str
    #: None where the server reaches the guest through a relay.
    socket_folder: Path | None
    #: With a read-only root: a file on the daemon's host to serve as a writable /etc/hosts.
    hosts_file: str = ""

    def body(self) -> Json:
        sandbox = self.launch.sandbox
        limits = sandbox.enforced.limits
        return {
            "Image": self.image_id,
            "Entrypoint": [names.GUEST],
            "Cmd": self._guest_arguments(),
            "User": "0:0",
            "Hostname": sandbox.id,
            # Docker makes this folder, which the guest cannot do in a read-only root.
            "WorkingDir": self._cwd if sandbox.spec.read_only_root and not self._cwd_is_mounted else "/",
            "Labels": self.labels
            | {names.CONFIG_LABEL: base64.b64encode(self.config.SerializeToString()).decode()},
            "Healthcheck": {"Test": ["NONE"]},
            "StopSignal": "SIGTERM",
            # The container still gets a namespace with loopback. This skips the network's start-up
            # hook, which is about half of the time that a start takes.
            "NetworkDisabled": True,
            "HostConfig": {
                "Runtime": self.runtime,
                "NetworkMode": "none",
                "IpcMode": "private",
                "Init": False,
                "ReadonlyRootfs": sandbox.spec.read_only_root,
                "SecurityOpt": ["no-new-privileges"],
                "CapDrop": DROPPED_CAPABILITIES,
                "LogConfig": SMALL_LOG,
                "Mounts": self._mounts(),
                "StorageOpt": {"size": f"{limits.disk_mib}M"} if limits.HasField("disk_mib") else None,
                **resources(limits),
            },
        }

    @property
    def _cwd(self) -> str:
        return posixpath.normpath(self.launch.sandbox.spec.cwd or self.config.cwd or WORKSPACE)

    @property
    def _cwd_is_mounted(self) -> bool:
        return any(is_within(self._cwd, mount["Target"]) for mount in self._mounts())

    def _guest_arguments(self) -> list[str]:
        launch = self.launch
        address = f"{names.SOCKET_DIR}/{names.SOCKET_NAME}" if self.socket_folder else names.RELAY_ADDRESS
        arguments = ["serve", "--token-hash", token_hash(launch.token), "--listen", address, "--make-tmp"]
        if user := launch.sandbox.spec.user or self.config.user:
            arguments += ["--owner", user]
        owned = [bind.target for bind in launch.binds if bind.managed and not bind.read_only]
        owned += [each.target for each in launch.volumes if each.target == WORKSPACE and not each.read_only]
        if WORKSPACE not in mount_targets(launch):
            owned.append(WORKSPACE)
        for folder in owned:
            arguments += ["--own-dir", folder]
        return [*arguments, "--make-dir", self._cwd, *self._spool_arguments()]

    def _spool_arguments(self) -> list[str]:
        """Spool files have no names, so all they need is a folder that the workload cannot remove."""
        sandbox = self.launch.sandbox
        limits = sandbox.enforced.limits
        if not limits.HasField("disk_mib"):
            return ["--spool", "/tmp" if sandbox.spec.read_only_root else "/"]
        # In memory, so that a command which fills the disk can still say so.
        total = min(64 * MIB, (limits.memory_mib or 512) * MIB // 8)
        return ["--spool-total-bytes", str(total), "--spool-stream-bytes", str(total // 4)]

    def _mounts(self) -> list[Json]:
        spec = self.launch.sandbox.spec
        mounts = [
            volume_mount(Volume(self.guest_volume, names.GUEST_DIR, read_only=True), copy=False),
            {"Type": "tmpfs", "Target": RUN_DIR, "TmpfsOptions": {"SizeBytes": 64 * MIB, "Mode": 0o755}},
            *map(bind_mount, self.launch.binds),
            *map(volume_mount, self.launch.volumes),
        ]
        if self.socket_folder:
            mounts.append({"Type": "bind", "Source": str(self.socket_folder), "Target": names.SOCKET_DIR})
        if self.hosts_file:
            mounts.append({"Type": "bind", "Source": self.hosts_file, "Target": "/etc/hosts"})
        # A volume with no name starts as a copy of the image's folder, and goes with its container.
        own = [WORKSPACE, "/tmp"] if spec.read_only_root else [WORKSPACE] if spec.docker_engine else []
        own += [ENGINE_DIR] if spec.docker_engine else []
        taken = mount_targets(self.launch)
        return mounts + [{"Type": "volume", "Target": target} for target in own if target not in taken]


def resources(limits: Limits) -> Json:
    settings: Json = {}
    if limits.HasField("memory_mib"):
        settings["Memory"] = settings["MemorySwap"] = limits.memory_mib * MIB
    if limits.HasField("cpus"):
        # Unlike NanoCpus, a quota may be more than the host has.
        settings |= {"CpuPeriod": _CPU_PERIOD, "CpuQuota": round(limits.cpus * _CPU_PERIOD)}
    if limits.HasField("processes"):
        settings["PidsLimit"] = limits.processes
    return settings


def bind_mount(bind: Bind) -> Json:
    return {
        "Type": "bind",
        "Source": str(bind.source),
        "Target": bind.target,
        "ReadOnly": bind.read_only,
        # Before Docker 25, mounts below a read-only bind stay writable.
        "BindOptions": {"NonRecursive": bind.read_only},
    }


def volume_mount(volume: Volume, *, copy: bool = True) -> Json:
    options: Json = {"NoCopy": not copy}
    if volume.driver or volume.options:
        options["DriverConfig"] = {"Name": volume.driver or "local", "Options": dict(volume.options)}
    return {
        "Type": "volume",
        "Source": volume.name,
        "Target": volume.target,
        "ReadOnly": volume.read_only,
        "VolumeOptions": options,
    }


def mount_targets(launch: Launch) -> list[str]:
    return [bind.target for bind in launch.binds] + [volume.target for volume in launch.volumes]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
