"""Runs a command as an ordinary user who exists only in a private mount namespace.

Usage, as root under `unshare --mount`: as_user.py subordinate|single [CGROUP...] -- COMMAND...
The working folder is given to that user.
"""

import os
import stat
import subprocess
import sys
from pathlib import Path

UID = 61_234
FIRST_SUBORDINATE = 900_000


def mount(*arguments):
    subprocess.run(["mount", "--no-canonicalize", *map(str, arguments)], check=True, close_fds=False)


def add_user(with_subordinate_ids):
    etc = Path.cwd() / "etc"
    etc.mkdir(exist_ok=True)
    passwd = Path("/etc/passwd").read_text()
    (etc / "passwd").write_text(f"{passwd}tester:x:{UID}:{UID}::/nonexistent:/bin/sh\n")
    for name in ("subuid", "subgid"):
        (etc / name).write_text(f"tester:{FIRST_SUBORDINATE}:65536\n" if with_subordinate_ids else "")
    mount("-t", "overlay", "-o", f"lowerdir={etc}:/etc", "overlay", "/etc")


def open_the_way(folders):
    """Python or the checkout may lie in root's home, which is then replaced by just those."""
    handles = {folder: os.open(folder, os.O_PATH) for folder in sorted(folders)}
    for folder, handle in handles.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", parent)
        if not folder.exists():
            folder.mkdir(parents=True)
            mount("--rbind", f"/proc/{os.getpid()}/fd/{handle}", folder)


def main():
    split = sys.argv.index("--")
    (kind, *cgroups), command = sys.argv[1:split], sys.argv[split + 1 :]
    os.umask(0o022)
    add_user(kind == "subordinate")
    open_the_way({Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])})
    for cgroup in cgroups:
        Path(cgroup, "cgroup.procs").write_text("0")
    os.chown(".", UID, UID)
    os.setgroups([])
    os.setresgid(UID, UID, UID)
    os.setresuid(UID, UID, UID)
    os.execve(command[0], command, {**os.environ, "HOME": os.getcwd()})


if __name__ == "__main__":
    main()
