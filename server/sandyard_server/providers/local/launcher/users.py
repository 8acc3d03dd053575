"""User namespaces, and the users of a sandbox."""

import os
import signal
import stat

from . import linux
from .plan import Refusal


def write_maps(pid: int, uid_map: str, gid_map: str) -> None:
    linux.write(f"/proc/{pid}/uid_map", uid_map)
    linux.write(f"/proc/{pid}/gid_map", gid_map)


def new_namespace(uid_map: str, gid_map: str) -> int:
    """Returns a descriptor of a user namespace that no process is in."""
    gate, keeper = os.pipe()
    pid = linux.clone(linux.NEWUSER)
    if pid == 0:
        os.close(keeper)
        os.read(gate, 1)
        os._exit(0)
    try:
        write_maps(pid, uid_map, gid_map)
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.close(gate)
        os.close(keeper)


def become_root() -> None:
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def resolve(root: int, user: str) -> tuple[int, int]:
    """Looks up `user[:group]` in the sandbox's own files. A number need not be listed."""
    if not user:
        return 0, 0
    name, _, group = user.partition(":")
    entry = _find(root, "etc/passwd", name, 2 if name.isdigit() else 0)
    if entry is None and not name.isdigit() and name != "root":
        raise Refusal("user", f"the sandbox's /etc/passwd has no user {name}")
    uid = int(entry[2]) if entry else int(name) if name.isdigit() else 0
    if not group:
        return uid, int(entry[3]) if entry and entry[3].isdigit() else 0
    if group.isdigit():
        return uid, int(group)
    entry = _find(root, "etc/group", group, 0)
    if entry is None:
        raise Refusal("user", f"the sandbox's /etc/group has no group {group}")
    return uid, int(entry[2])


def _find(root: int, path: str, key: str, column: int) -> list[bytes] | None:
    try:
        file = linux.open_path(root, path, linux.IN_ROOT | linux.NO_MAGICLINKS, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    text = os.read(file, 8 << 20) if stat.S_ISREG(os.fstat(file).st_mode) else b""
    os.close(file)
    for line in text.splitlines():
        fields = line.split(b":")
        if len(fields) >= 4 and fields[2].isdigit() and fields[column] == key.encode():
            return fields
    return None
