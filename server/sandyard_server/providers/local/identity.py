"""The host's ids that stand for a sandbox's. A state folder keeps its first choice, as its files do."""

import asyncio
import json
import os
import pwd
import secrets
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from sandyard.errors import FailedPrecondition, ProviderError
from sandyard_server.providers.local.launcher import linux, users
from sandyard_server.providers.local.programs import run_program

COUNT = 65536
# Above what `useradd` gives out as subordinate ids, and inside what systemd sets aside for containers.
_FIRST_BLOCK, _LAST_BLOCK = 0x4000, 0x6FFF


@dataclass(frozen=True)
class Identity:
    #: `range`: ids that nobody uses. `subordinate`: the server's own for root, then its user's
    #: subordinate ones. `single`: the server's own and no other.
    kind: Literal["range", "subordinate", "single"]
    first_uid: int
    first_gid: int
    count: int
    version: int = 1

    @property
    def root(self) -> tuple[int, int]:
        """The host's uid and gid for sandbox root."""
        return (self.first_uid, self.first_gid) if self.kind == "range" else (os.geteuid(), os.getegid())

    def is_outer_root(self) -> bool:
        """Whether sandbox root would be root of the host, or of the namespace around the server's."""
        extents = (line.split() for line in Path("/proc/self/uid_map").read_text().splitlines())
        return any((int(inside), int(outside)) == (self.root[0], 0) for inside, outside, _ in extents)

    def host_maps(self) -> tuple[str, str]:
        if self.kind == "range":
            return f"0 {self.first_uid} {self.count}", f"0 {self.first_gid} {self.count}"
        uid, gid = self.root
        return self._own_map(uid, self.first_uid), self._own_map(gid, self.first_gid)

    def launcher_maps(self) -> tuple[str, str]:
        """Without root the launcher lives inside the mapping, so that no launch needs `newuidmap`."""
        return self.host_maps() if self.kind == "range" else (self._own_map(0, 1), self._own_map(0, 1))

    def _own_map(self, root: int, first: int) -> str:
        return f"0 {root} 1" + (f"\n1 {first} {self.count - 1}" if self.count > 1 else "")

    async def map_ids(self, pid: int) -> None:
        """Gives the sandboxes' ids to a process that has just made a user namespace."""
        uid_map, gid_map = self.host_maps()
        if self.kind == "subordinate":
            await asyncio.gather(
                run_program("newuidmap", str(pid), *uid_map.split()),
                run_program("newgidmap", str(pid), *gid_map.split()),
            )
            return
        try:
            if self.kind == "single":
                linux.write(f"/proc/{pid}/setgroups", "deny")
            users.write_maps(pid, uid_map, gid_map)
        except OSError as error:
            raise ProviderError(f"mapping ids: {error.strerror}") from error


def load_identity(file: Path) -> Identity:
    if file.exists():
        stored = json.loads(file.read_text())
        if stored["version"] != 1:
            raise FailedPrecondition(f"a newer Sandyard wrote {file}; upgrade this one")
        return Identity(**stored)
    identity = choose_identity()
    save_identity(file, identity)
    return identity


def choose_identity() -> Identity:
    return (_unused_range() if os.geteuid() == 0 else _subordinate_range()) or Identity("single", 0, 0, 1)


def save_identity(file: Path, identity: Identity) -> None:
    draft = file.with_suffix(".new")
    with draft.open("w") as stream:
        json.dump(asdict(identity), stream)
        stream.flush()
        os.fsync(stream.fileno())
    draft.rename(file)


def _unused_range() -> Identity | None:
    available = [_largest_extent(Path("/proc/self", name)) for name in ("uid_map", "gid_map")]
    if all(
        first + count > (_LAST_BLOCK + 1) * COUNT > _FIRST_BLOCK * COUNT > first for first, count in available
    ):
        taken = [(first, count) for name in ("subuid", "subgid") for _, first, count in _grants(name)]
        taken += [(number, 1) for user in pwd.getpwall() for number in (user.pw_uid, user.pw_gid)]
        for _ in range(1000):
            start = (_FIRST_BLOCK + secrets.randbelow(_LAST_BLOCK - _FIRST_BLOCK)) * COUNT
            if not any(first < start + COUNT and start < first + count for first, count in taken):
                return Identity("range", start, start, COUNT)
        raise FailedPrecondition("/etc/subuid and /etc/subgid leave no range of ids free for sandboxes")
    # This root is itself in a user namespace, as in a rootless container.
    (first_uid, uids), (first_gid, gids) = available
    count = min(uids, gids, COUNT)
    return Identity("range", first_uid + uids - count, first_gid + gids - count, count) if count else None


def _largest_extent(id_map: Path) -> tuple[int, int]:
    """The first id and the count, without id 0."""
    extents = [[int(word) for word in line.split()] for line in id_map.read_text().splitlines()]
    first, _, count = max(extents, key=lambda extent: extent[2])
    return (first, count) if first else (1, count - 1)


def _subordinate_range() -> Identity | None:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    (uids, first_uid), (gids, first_gid) = (
        max(((count, first) for owner, first, count in _grants(name) if owner in names), default=(0, 0))
        for name in ("subuid", "subgid")
    )
    may_gain_rights = "NoNewPrivs:\t1" not in Path("/proc/self/status").read_text()
    if not (uids and gids and may_gain_rights and shutil.which("newuidmap") and shutil.which("newgidmap")):
        return None
    return Identity("subordinate", first_uid, first_gid, min(uids + 1, gids + 1, COUNT))


def _grants(name: str) -> list[tuple[str, int, int]]:
    try:
        rows = [line.strip().split(":") for line in Path("/etc", name).read_text().splitlines()]
    except OSError:
        return []
    return [
        (row[0], int(row[1]), int(row[2])) for row in rows if len(row) == 3 and (row[1] + row[2]).isdigit()
    ]
