"""A Docker daemon of the tests' own, with a private data root, socket and network namespace.

`shared()` gives the one that a test run reuses. Make a `Dockerd` to stop or restart one.
"""

import atexit
import contextlib
import ctypes
import functools
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

CLONE_NEWNET = 0x40000000
CGROUPS = Path("/sys/fs/cgroup")
PATH = os.pathsep.join(["/usr/sbin", "/usr/bin", "/sbin", "/bin", os.environ.get("PATH", "")])


class Dockerd:
    """With `remote`, the daemon sees an empty temporary folder, as if the tests' files were elsewhere."""

    def __init__(self, *, remote=False, settings=None):
        self.remote = remote
        self.settings = settings or {}
        self._namespaces = ["--net", "--mount"] if remote else ["--net"]
        self._process = None
        self._forwarded = {}

    def __enter__(self):
        # Socket paths hold 107 bytes, and containerd's are long.
        # The name is also containerd's namespace, which mkdtemp's underscores can make invalid.
        self.root = Path(f"/var/tmp/yard-dockerd-{secrets.token_hex(4)}")
        self.root.mkdir(mode=0o700)
        self.socket = self.root / "docker.sock"
        self.url = f"unix://{self.socket}"
        transport = httpx.HTTPTransport(
            uds=str(self.socket), limits=httpx.Limits(max_keepalive_connections=0)
        )
        #: The daemon's API.
        self.api = httpx.Client(transport=transport, base_url="http://docker", timeout=120)
        self._holder = subprocess.Popen(
            [
                "unshare",
                *self._namespaces,
                "sh",
                "-ec",
                self._set_up(),
                "sh",
                tempfile.gettempdir(),
                self.root,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
        )
        try:
            assert self._holder.stdout.readline() == b"ready\n", "could not make the daemon's namespaces"
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def _set_up(self):
        # The folder becomes a shared mount, as / is under systemd. Otherwise dockerd binds its data root
        # over itself at each start, which hides any mount that it leaked, and leaves that busy for good.
        hide = 'mount -t tmpfs none "$1"; mkdir -p "$2"; ' if self.remote else ""
        share = 'mount --no-canonicalize --bind . "$2"; mount --make-shared "$2"'
        return f'ip link set lo up; cd "$2"; {hide}{share}; cd /; echo ready; exec cat'

    @property
    def enter(self):
        """Put this before a command to run it in the daemon's namespaces."""
        return ["nsenter", f"--target={self._holder.pid}", *self._namespaces]

    def start(self):
        settings = {
            "data-root": str(self.root / "data"),
            "exec-root": str(self.root / "run"),
            "pidfile": str(self.root / "pid"),
            "hosts": [self.url],
            "bridge": "none",
            "iptables": False,
            "ip-forward": False,
            "ip-masq": False,
            "cgroup-parent": f"/{self.root.name}",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "containerd-namespace": self.root.name,
            "containerd-plugins-namespace": f"{self.root.name}-plugins",
            "shutdown-timeout": 2,
        }
        if runsc := shutil.which("runsc", path=PATH):
            # Debian's runsc mistakes any network namespace of a recent kernel for the host's.
            settings["runtimes"] = {"runsc": {"path": runsc, "runtimeArgs": ["--network=none"]}}
        (self.root / "daemon.json").write_text(json.dumps(settings | self.settings))
        with (self.root / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self.enter, "dockerd", "--config-file", str(self.root / "daemon.json")],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"PATH": PATH},
                start_new_session=True,
            )
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.api.get("/_ping").is_success:
                    return
            time.sleep(0.05)
        raise RuntimeError(f"dockerd did not start:\n{(self.root / 'log').read_text()[-3000:]}")

    def stop(self):
        """Shuts the daemon down, which ends its containers unless `live-restore` is set."""
        if self._process is not None:
            self._process.terminate()
            try:
                self._process.wait(60)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
            self._process = None

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        with contextlib.suppress(httpx.HTTPError, RuntimeError):
            if self._process is None and self.settings.get("live-restore"):
                self.start()
            for container in self.containers():
                self.api.delete(f"/containers/{container['Id']}", params={"force": 1, "v": 1})
        self.stop()
        for listener in self._forwarded.values():
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        self.api.close()
        self._holder.communicate()
        self._end_strays()
        mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
        for mount in sorted((m for m in mounts if f"{m}/".startswith(f"{self.root}/")), reverse=True):
            subprocess.run(["umount", "--lazy", mount], check=False)
        shutil.rmtree(self.root, ignore_errors=True)
        for group in [CGROUPS / self.root.name, *CGROUPS.glob(f"*/{self.root.name}")]:
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def _end_strays(self):
        """A start that fails can leave the daemon's shims and runtimes, which name its folder."""
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                program, _, arguments = (process / "cmdline").read_bytes().partition(b"\0")
                if f"{self.root}/run/".encode() in arguments and re.search(b"containerd|runs?c", program):
                    os.kill(int(process.name), signal.SIGKILL)

    def containers(self, *labels):
        """Running or not. Each label is `key` or `key=value`."""
        params = {"all": 1, "filters": json.dumps({"label": labels})}
        return self.api.get("/containers/json", params=params).raise_for_status().json()

    def volumes(self):
        return self.api.get("/volumes").raise_for_status().json()["Volumes"] or []

    def images(self):
        return self.api.get("/images/json").raise_for_status().json()

    def has_image(self, name):
        return self.api.get(f"/images/{name}/json").is_success

    def load(self, archive):
        """Loads a `docker save` archive."""
        with open(archive, "rb") as content:
            reply = self.api.post("/images/load", content=content).raise_for_status()
        assert '"error"' not in reply.text, reply.text

    def import_root(self, archive, name, *changes):
        """Makes an image from a tar of a root file system. `changes` are lines of a Dockerfile."""
        params = {"fromSrc": "-", "repo": name, "changes": list(changes)}
        with open(archive, "rb") as content:
            reply = self.api.post("/images/create", params=params, content=content).raise_for_status()
        assert '"error"' not in reply.text, reply.text

    def forward(self, port):
        """Lets the daemon reach a test's server, such as a registry, at the same 127.0.0.1:PORT."""
        if port not in self._forwarded:
            with ThreadPoolExecutor(1) as thread:
                self._forwarded[port] = listener = thread.submit(self._listen_inside, port).result()
            threading.Thread(target=_accept, args=(listener, port), daemon=True).start()

    def _listen_inside(self, port):
        # Only this short-lived thread enters the namespace, and the socket stays in it.
        with open(f"/proc/{self._holder.pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")
        return socket.create_server(("127.0.0.1", port))


def _accept(listener, port):
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_relay, args=(listener.accept()[0], port), daemon=True).start()


def _relay(inside, port):
    with inside, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as outside:
        upload = threading.Thread(target=_copy, args=(inside, outside), daemon=True)
        upload.start()
        _copy(outside, inside)
        upload.join()


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


@functools.cache
def _shared(remote):
    daemon = Dockerd(remote=remote).__enter__()
    atexit.register(daemon.close)
    return daemon


def shared(*, remote=False):
    """The daemon that this process's tests share. It ends with the process; do not stop it."""
    return _shared(remote)
