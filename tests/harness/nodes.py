"""A machine of the test cluster: a shell that is process 1 of its own namespaces and cgroups.

The shell reads its commands from a pipe. When that closes, even because the tests were killed, it exits and
takes every process, mount and link of the node along.
"""

import contextlib
import json
import os
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness import wait_until

CGROUPS = Path("/sys/fs/cgroup")
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
PAUSE_IMAGE = "sandyard.test/pause:1"
#: The kubelet would set these for the whole machine, so it is shown files that hold them already.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def hierarchies():
    """Yields the name, the mount arguments and our own cgroup, for each hierarchy."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    if len(lines) == 1:
        pytest.skip("the test cluster needs cgroup v1 or a hybrid host")
    for _, controllers, path in lines:
        name = controllers.removeprefix("name=") or "unified"
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        if (CGROUPS / name).is_dir():
            mount = f"-t cgroup -o {options}" if controllers else "-t cgroup2"
            yield name, mount, CGROUPS / name / path.lstrip("/")


class Node:
    def __init__(self, root, number):
        self.number = number
        self.name = f"node-{number}"
        self.address = f"10.213.0.{number}"
        self.pod_network = f"10.214.{number}.0/24"
        self.folder = root / self.name
        self.pid = None
        self._group = f"{root.name}-{number}"
        self._shell = None
        for name in ("lib", "log", "cni"):
            (self.folder / name).mkdir(parents=True)

    def boot(self):
        joins = []
        for name, _, own in hierarchies():
            (group := own / self._group).mkdir()
            if name == "cpuset":
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (group / setting).write_text((own / setting).read_text())
            if (group / "cpu.shares").exists():
                # Otherwise all of a node's daemons together weigh as much as one process outside.
                (group / "cpu.shares").write_text("4096")
            joins.append(f"echo $$ >{shlex.quote(str(group))}/cgroup.procs")
        unshare = "exec unshare --net --mount --pid --uts --ipc --cgroup --kill-child --mount-proc bash -e"
        self._shell = subprocess.Popen(
            ["sh", "-ec", "\n".join([*joins, unshare])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            env={"PATH": PATH},
            start_new_session=True,
        )
        self.run(*self._set_up())
        self.pid = int(Path(f"/proc/{self._shell.pid}/task/{self._shell.pid}/children").read_text())

    def _set_up(self):
        yield f"hostname {self.name}; ip link set lo up"
        yield f"umount -R /sys; mount -t sysfs none /sys; mount -t tmpfs none {CGROUPS}"
        for name, mount, _ in hierarchies():
            yield f"mkdir {CGROUPS / name}; mount {mount} none {CGROUPS / name}"
        yield "mount -t tmpfs none /run; mount --bind lib /var/lib; mount --bind log /var/log"
        for area in ("vm", "kernel"):
            yield f"mount --bind -o ro /proc/sys/{area} /proc/sys/{area}"
        for index, (name, value) in enumerate(_KERNEL_SETTINGS.items()):
            yield f"echo {value} >/run/setting-{index}; mount --bind /run/setting-{index} /proc/sys/{name}"
        yield "mount --make-rshared /"

    def run(self, *lines):
        """A line that fails ends the node."""
        self._shell.stdin.write("\n".join([*lines, "echo done\n"]))
        self._shell.stdin.flush()
        assert self._shell.stdout.readline() == "done\n", f"{self.name} failed at one of {lines}"

    def start(self, program, *arguments, **flags):
        name = Path(program).name
        words = [program, *arguments, *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items())]
        self.run(f"{shlex.join(map(str, words))} </dev/null &>>{name}.log & echo $! >{name}.pid; disown")

    def kill(self, name):
        self.run(f"p=$(<{name}.pid); kill -9 $p; while kill -0 $p 2>/dev/null; do sleep 0.05; done")

    @property
    def in_network(self):
        """Put this before a command to run it in the node's network."""
        return ["nsenter", f"--target={self.pid}", "--net"]

    def ctr(self, *arguments, **options):
        enter = [*self.in_network, "--mount", "--pid"]
        command = [*enter, "ctr", "-a", self.folder / "containerd.sock", "-n", "k8s.io", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def processes(self):
        command = ["nsenter", f"--target={self.pid}", "--mount", "--pid", "busybox", "ps", "-o", "args"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def load(self, archive):
        with open(archive, "rb") as content:
            self.ctr("images", "import", "-", stdin=content)

    def start_containerd(self, api):
        """`api` tells the policy plug-in how to ask the API server."""
        plugins = self.folder / "plugins"
        if not plugins.exists():
            plugins.mkdir()
            for name in ("bridge", "host-local", "loopback"):
                (plugins / name).symlink_to(f"/usr/lib/cni/{name}")
            source = Path(__file__).with_name("policy_plugin.py").read_text()
            (plugins / "policy").write_text(f"#!{os.path.realpath(sys.executable)} -S\n{source}")
            (plugins / "policy").chmod(0o755)
        addresses = {"type": "host-local", "subnet": self.pod_network, "routes": [{"dst": "0.0.0.0/0"}]}
        chain = [{"type": "bridge", "isGateway": True, "ipam": addresses}, {"type": "policy", **api}]
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": chain}
        (self.folder / "cni/pods.conflist").write_text(json.dumps(network))
        (self.folder / "containerd.toml").write_text(f"""
            version = 2
            root = "{self.folder}/containerd"
            grpc.address = "{self.folder}/containerd.sock"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE_IMAGE}"
            restrict_oom_score_adj = true
            cni = {{ bin_dir = "{plugins}", conf_dir = "{self.folder}/cni" }}
        """)
        (self.folder / "containerd.sock").unlink(missing_ok=True)
        self.start("containerd", config="containerd.toml")
        wait_until((self.folder / "containerd.sock").exists, 120, "containerd")

    def start_kubelet(self, program, kubeconfig, authority, certificate, key):
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": self.address,
            "containerRuntimeEndpoint": f"unix://{self.folder}/containerd.sock",
            "authentication": {"x509": {"clientCAFile": str(authority)}},
            "tlsCertFile": str(certificate),
            "tlsPrivateKeyFile": str(key),
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            "resolvConf": "",
            "makeIPTablesUtilChains": False,
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            # The defaults of these two need CAP_SYS_RESOURCE.
            "oomScoreAdj": 0,
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            # A full disk must not cost images that cannot be pulled again.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "50Mi"},
            "serializeImagePulls": False,
            "nodeLeaseDurationSeconds": 8,
        }
        (self.folder / "kubelet.json").write_text(json.dumps(settings))
        self.start(program, config="kubelet.json", kubeconfig=kubeconfig, node_ip=self.address)

    def halt(self):
        """As when the power fails: the files stay."""
        if self._shell is not None:
            with contextlib.suppress(BrokenPipeError):
                self._shell.communicate("exit\n", timeout=120)
            self._shell = self.pid = None
        for _, _, own in hierarchies():
            wait_until(lambda own=own: _remove_cgroup(own / self._group), 60, "a node's cgroups to empty")


def _remove_cgroup(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not group.exists()
