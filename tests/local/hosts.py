"""Servers that run as root, and as an ordinary user with and without subordinate ids."""

import contextlib
import os
import secrets
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import Server, require, require_root
from local import as_user
from sandyard import Client
from sandyard.v1.provider_pb2 import Capability

#: In the server's environment, where no sandbox may find it.
CANARY = "canary-4f1d9c"
#: `own` is whoever runs the tests. Only `subordinate` is given cgroups.
KINDS = ("own", "subordinate", "single")


@dataclass
class Host:
    kind: str
    server: Server
    yard: Client
    #: Callers may mount what is in here.
    shared: Path
    uid: int

    @property
    def info(self):
        (info,) = self.yard.providers()
        assert info.healthy, info.problem
        return info

    def can(self, capability):
        return Capability.Value(f"CAPABILITY_{capability.upper()}") in self.info.capabilities

    def folder(self, mode=0o755):
        """A new one that belongs to the server's user."""
        path = Path(tempfile.mkdtemp(dir=self.shared))
        path.chmod(mode)
        return self.own(path)

    def own(self, path):
        if self.uid != os.geteuid():
            os.chown(path, self.uid, self.uid)
        return path


@contextlib.contextmanager
def start_host(kind):
    with contextlib.ExitStack() as stack:
        shared = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="shared-", ignore_cleanup_errors=True))
        )
        shared.chmod(0o755)
        prefix = []
        if kind != "own":
            require_root("to start a server as another user")
            require("newuidmap")
            cgroups = _delegate(stack) if kind == "subordinate" else []
            prefix = [require("unshare"), "--mount", sys.executable, as_user.__file__, kind, *cgroups, "--"]
        config = {"workspace": {"host_roots": [shared]}}
        server = stack.enter_context(Server(config, prefix=prefix, env={"SERVER_ONLY": CANARY}))
        yield Host(kind, server, server.client(), shared, as_user.UID if prefix else os.geteuid())


def _delegate(stack):
    """Gives the user a cgroup in each hierarchy that the provider uses, as an init system would."""
    rows = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    wanted = {"memory", "pids", "cpu", "cpuacct", "freezer"}
    homes = [Path("/sys/fs/cgroup", names, path[1:]) for names, path in rows if wanted & {*names.split(",")}]
    name = f"delegated-{secrets.token_hex(4)}"
    folders = [home / name for home in homes or [Path("/sys/fs/cgroup")]]
    for folder in folders:
        folder.mkdir()
        stack.callback(_remove_cgroup, folder)
        for file in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads", "tasks"):
            with contextlib.suppress(FileNotFoundError):
                os.chown(folder / file, as_user.UID, as_user.UID)
    return list(map(str, folders))


def _remove_cgroup(folder):
    with contextlib.suppress(FileNotFoundError):
        (folder / "server").rmdir()
    folder.rmdir()
