"""What the server asks of the launcher. A relative path starts at the provider's state folder.

A request is a parcel of `(job, arguments)`, with a pipe for the reply.
A reply is OK followed by a marshalled result, if any, or else the text of a failure.
"""

from typing import TypedDict

OK = b"\n"


class Refusal(Exception):
    """The request is at fault. The arguments are the field and the problem."""


class Setup(TypedDict):
    """Holds for the launcher's whole life."""

    #: The sandboxes' maps, as the launcher's own user namespace sees them.
    uid_map: str
    gid_map: str
    #: Sandbox root, likewise.
    owner: tuple[int, int]
    guest: str
    #: The launcher loads the first filter, which is slow to load, once. Each sandbox adds the short second.
    seccomp: tuple[bytes, bytes]


class Tree(TypedDict):
    """A folder or file of the host, and where it shows."""

    source: str
    target: str
    read_only: bool
    #: A caller asked for it, so its owner's files should belong to the sandbox's user.
    requested: bool
    #: The server made it, so it may change owner.
    managed: bool


class Cgroups(TypedDict):
    folders: list[str]
    #: Files, their values, and the number of an error that does no harm, or zero.
    settings: list[tuple[str, str, int]]
    #: Version 2: the guest's folder.
    start_in: str
    #: Version 1: the guest's `tasks` files.
    join: list[str]
    #: What the guest writes to, to put a command into the workload's cgroups.
    workload: list[str]
    oom_events: str
    #: The workload's folders, and where each shows below /sys/fs.
    shown: list[tuple[str, str]]


class Plan(TypedDict):
    """One launch."""

    folder: str
    #: Where the sandbox's writable folders are.
    data: str
    generation: int
    #: Set on a create: the text of the `origin` file.
    origin: str
    #: Topmost first.
    layers: list[str]
    #: A folder to fill a new workspace from, in place of the layers' own `/workspace`.
    seed: str
    trees: list[Tree]
    #: Folders that a tree would otherwise show.
    hidden: list[str]
    read_only: bool
    volatile: bool
    user: str
    cwd: str
    shm_bytes: int
    cgroups: Cgroups
    guest_arguments: list[str]


def has_requested_trees(plan: Plan) -> bool:
    return any(tree["requested"] for tree in plan["trees"])
