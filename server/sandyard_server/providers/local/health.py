"""Turns what a trial launch showed into capabilities, causes and fixes."""

import os
import re
import sys
from pathlib import Path

from sandyard.errors import SandyardError
from sandyard.v1 import provider_pb2 as pb
from sandyard.v1.provider_pb2 import ProviderInfo
from sandyard_server.providers.guest import GUEST_CAPABILITIES
from sandyard_server.providers.local.cgroups import Cgroups
from sandyard_server.providers.local.disks import disk_problem
from sandyard_server.providers.local.identity import Identity

_ALWAYS = (
    *GUEST_CAPABILITIES,
    pb.CAPABILITY_READ_ONLY_ROOT,
    pb.CAPABILITY_NO_NETWORK,
    pb.CAPABILITY_EGRESS_ALLOWLIST,
    pb.CAPABILITY_CLEANUP,
    pb.CAPABILITY_IMAGES,
    pb.CAPABILITY_STOP_START,
    pb.CAPABILITY_FILESYSTEM_SNAPSHOTS,
    pb.CAPABILITY_HOST_MOUNTS,
)
_CONTROLLERS = {
    pb.CAPABILITY_MEMORY_LIMIT: ("memory",),
    pb.CAPABILITY_OUT_OF_MEMORY_REPORT: ("memory",),
    pb.CAPABILITY_CPU_LIMIT: ("cpu",),
    pb.CAPABILITY_PROCESS_LIMIT: ("pids",),
    pb.CAPABILITY_STATS: ("memory", "cpuacct"),
}
_SINGLE_UID = (
    "the server has only its own uid; install newuidmap (package uidmap or shadow-utils), give its user "
    "a range in /etc/subuid and /etc/subgid, and start it on a new state folder"
)


def unsuitable_host() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux; use the docker provider here"
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < (5, 12):
        return f"it needs Linux 5.12 or later, and this is {release}; use the docker provider here"
    return None


def add_capabilities(info: ProviderInfo, identity: Identity, cgroups: Cgroups) -> None:
    problems: dict[pb.Capability.ValueType, str | None] = dict.fromkeys(_ALWAYS)
    for capability, controllers in _CONTROLLERS.items():
        missing = [each for each in controllers if each not in cgroups.parents]
        problems[capability] = _cgroup_advice(cgroups, missing[0]) if missing else None
    problems[pb.CAPABILITY_MULTIPLE_USERS] = _SINGLE_UID if identity.count == 1 else None
    problems[pb.CAPABILITY_DISK_LIMIT] = disk_problem()
    for capability, problem in sorted(problems.items()):
        if problem is None:
            info.capabilities.append(capability)
        else:
            info.gaps.add(capability=capability, advice=problem)


def _cgroup_advice(cgroups: Cgroups, controller: str) -> str:
    if cgroups.version == 1:
        return f"the server may not write to its `{controller}` cgroup (version 1); run it as root"
    scope = "systemd-run --scope" if os.geteuid() == 0 else "systemd-run --user --scope"
    return (
        f"the server has no cgroup of its own with the `{controller}` controller; start it with "
        f"`{scope} -p Delegate=yes sandyard serve`, or as the service in deploy/systemd"
    )


def explain(error: SandyardError | OSError, state: Path) -> str:
    """Adds the likely cause and its fix to the failure of a trial launch."""
    failure = str(error)
    if "mounting overlay" in failure and not _denied_by_apparmor():
        return (
            f"{failure}. {state} must be on a local file system that has user extended attributes and is not "
            "itself an overlay, such as ext4, XFS or Btrfs; choose another with --state-dir, or use a volume"
        )
    if "mounting proc" in failure and not _denied_by_apparmor():
        return f"{failure}. A container masks parts of /proc; give it --security-opt systempaths=unconfined"
    if _setting("user/max_user_namespaces") == "0":
        return f"{failure}. User namespaces are turned off; run `sysctl -w user.max_user_namespaces=65536`"
    if os.geteuid() and _setting("kernel/unprivileged_userns_clone") == "0":
        return f"{failure}. Only root may do that; run `sysctl -w kernel.unprivileged_userns_clone=1`"
    if _denied_by_apparmor():
        return (
            f"{failure}. AppArmor keeps user namespaces from ordinary programs; install the profile in "
            "deploy/apparmor, or run `sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`"
        )
    if "making namespaces" in failure and "Seccomp:\t2" in Path("/proc/self/status").read_text():
        return (
            f"{failure}. A seccomp filter forbids namespaces, as Docker's default does; give the container "
            "--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt "
            "systempaths=unconfined, or use the docker provider"
        )
    return failure


def _denied_by_apparmor() -> bool:
    return os.geteuid() != 0 and _setting("kernel/apparmor_restrict_unprivileged_userns") == "1"


def _setting(name: str) -> str | None:
    try:
        return Path("/proc/sys", name).read_text().strip()
    except OSError:
        return None
