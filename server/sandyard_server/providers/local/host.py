"""What the provider finds out and sets up once on its host."""

import os
from dataclasses import dataclass
from pathlib import Path

from sandyard.errors import FailedPrecondition
from sandyard_server.providers.guest import guest_binary
from sandyard_server.providers.local.cgroups import Cgroups, find_cgroups
from sandyard_server.providers.local.identity import Identity, load_identity
from sandyard_server.providers.local.roots import HostRoot, make_frame, make_host_root
from sandyard_server.providers.local.seccomp import compile_filters

SANDBOXES, SNAPSHOTS, LAYERS, SEEDS = "sandboxes", "snapshots", "layers", "seeds"


@dataclass(frozen=True)
class Host:
    identity: Identity
    cgroups: Cgroups
    root: HostRoot
    guest: Path
    seccomp: tuple[bytes, bytes]


def set_up_host(state: Path, private: Path, cgroup_name: str, cgroup_below: str | None) -> Host:
    """`private` is the server's whole state folder. This blocks."""
    guest, seccomp = guest_binary(), compile_filters()
    # The files below carry a sandbox's set-id bits, so no other user of the host may reach them.
    state.chmod(0o700)
    identity = load_identity(state / "identity")
    if (identity.kind == "range") != (os.geteuid() == 0) and identity.kind != "single":
        raise FailedPrecondition(f"{state} holds the ids of another user's server; use a new state folder")
    if identity.is_outer_root():
        raise FailedPrecondition(
            "sandbox root would be the host's root, since the server has no other id to give it; "
            "run the server outside its user namespace, on a new state folder"
        )
    for name in (SANDBOXES, SNAPSHOTS, LAYERS, SEEDS, "roots", "stage/root"):
        (state / name).mkdir(parents=True, exist_ok=True)
    # Each sandbox mounts its root here, in its own namespace, when it is no longer the server's user.
    for name in ("stage", "stage/root"):
        (state / name).chmod(0o755)
    make_frame(state, identity.root)
    root = make_host_root(state, identity.root, private)
    return Host(identity, find_cgroups(cgroup_name, cgroup_below), root, guest, seccomp)
