"""A real Kubernetes of two nodes, which shares no network, mount or process with this machine.

`shared()` gives the one that a test run reuses. It has no cluster DNS, Services or storage classes.
"""

import atexit
import contextlib
import functools
import json
import secrets
import shutil
import ssl
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from harness import images, require, require_root, wait_until
from harness.bridges import Bridge
from harness.nodes import PAUSE_IMAGE, Node

API_PORT = 6443
_CONTROL_PLANE = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet")
_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2")


class Cluster:
    def __enter__(self):
        require_root()
        for program in ("containerd", "ctr", "runc", "nft", "openssl", "/usr/lib/cni/bridge"):
            require(program)
        self._programs = {name: require(name) for name in _CONTROL_PLANE}
        with contextlib.ExitStack() as self._stack:
            # Socket paths hold 107 bytes.
            self.root = Path(tempfile.mkdtemp(prefix="yard-kube-", dir="/var/tmp"))
            self._stack.callback(shutil.rmtree, self.root)
            self.nodes = [Node(self.root, 1), Node(self.root, 2)]
            for node in self.nodes:
                self._stack.callback(node.halt)
            self._loaded = set()
            try:
                self._start()
            except AssertionError as failure:
                for log in self.root.glob("*/*.log"):
                    failure.add_note(f"{log}:\n{log.read_text(errors='replace')[-1500:]}")
                raise
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        first, second = self.nodes
        self._make_credentials()
        first.boot()
        first.run(
            "ip link add nodes address 02:00:00:00:02:13 type bridge",
            f"ip address add {first.address}/24 dev nodes; ip link set nodes up",
            f"ip route add {second.pod_network} via {second.address}",
        )
        first.start(self._programs["etcd"], data_dir="/run/etcd")
        self.start_api_server()
        self.entrance = self.new_entrance()
        #: For an admin, from this machine's own network.
        self.kubeconfig = self.write_kubeconfig("admin")
        tls = ssl.create_default_context(cafile=self.root / "ca.crt")
        tls.load_cert_chain(*self._pair("admin"))
        url = f"https://127.0.0.1:{self.entrance.port}"
        self.api = self._stack.enter_context(
            httpx.Client(base_url=url, verify=tls, timeout=60, trust_env=False)
        )
        self._connect(second)
        for node in self.nodes:
            self._start_containerd(node)
        self.load(images.derive(images.busybox(), PAUSE_IMAGE, Cmd=["sleep", "infinity"]))
        self.load(images.busybox())
        self.await_api_server()
        alone = {
            "kubeconfig": self.write_kubeconfig("admin", inside=True),
            "leader_elect": "false",
            "secure_port": 0,
        }
        first.start(self._programs["kube-scheduler"], **alone)
        first.start(
            self._programs["kube-controller-manager"],
            **alone,
            root_ca_file=self.root / "ca.crt",
            service_account_private_key_file=self.root / "api.key",
            flex_volume_plugin_dir="/run/flex",
            node_monitor_period="1s",
            node_monitor_grace_period="12s",
        )
        for node in self.nodes:
            self._start_kubelet(node)
        self.await_nodes()

    def _make_credentials(self):
        def make(name, subject, *more):
            command = ["openssl", "req", "-x509", *_NEW_KEY, "-subj", subject, *more]
            files = ["-out", f"{name}.crt", "-keyout", f"{name}.key"]
            subprocess.run(command + files, cwd=self.root, check=True, capture_output=True)

        def issue(name, subject, address):
            names = f"subjectAltName=IP:127.0.0.1,IP:{address}"
            signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
            make(name, subject, *signed, "-addext", names)

        make("ca", "/CN=cluster", "-addext", "keyUsage=critical,keyCertSign")
        issue("api", "/CN=api", self.nodes[0].address)
        issue("admin", "/O=system:masters/CN=admin", self.nodes[0].address)
        for node in self.nodes:
            issue(node.name, f"/O=system:nodes/CN=system:node:{node.name}", node.address)

    def _pair(self, name):
        return str(self.root / f"{name}.crt"), str(self.root / f"{name}.key")

    def write_kubeconfig(self, user, *, inside=False, port=None):
        """`user` is a certificate's name, or a kubeconfig's user. `inside` is the nodes' network."""
        if isinstance(user, str):
            user = dict(zip(("client-certificate", "client-key"), self._pair(user), strict=True))
        host = f"{self.nodes[0].address}:{API_PORT}" if inside else f"127.0.0.1:{port or self.entrance.port}"
        cluster = {"server": f"https://{host}", "certificate-authority": str(self.root / "ca.crt")}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (path := self.root / f"kubeconfig-{secrets.token_hex(4)}").write_text(json.dumps(content))
        path.chmod(0o600)
        return path

    def new_entrance(self, address=("127.0.0.1", API_PORT)):
        """A port on this machine's loopback that leads into the cluster, by default to its API server."""
        return self._stack.enter_context(contextlib.closing(Bridge(None, self.nodes[0].pid, address)))

    def forward(self, port):
        """Lets the nodes reach a test's server, such as a registry, at the same 127.0.0.1:PORT."""
        for node in self.nodes:
            self._stack.callback(Bridge(node.pid, None, ("127.0.0.1", port), port).close)

    def start_api_server(self):
        (certificate, key), (admin, admin_key) = self._pair("api"), self._pair("admin")
        self.nodes[0].start(
            self._programs["kube-apiserver"],
            etcd_servers="http://127.0.0.1:2379",
            advertise_address=self.nodes[0].address,
            service_cluster_ip_range="10.215.0.0/24",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            client_ca_file=self.root / "ca.crt",
            authorization_mode="Node,RBAC",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=certificate,
            service_account_signing_key_file=key,
            kubelet_preferred_address_types="InternalIP",
            kubelet_certificate_authority=self.root / "ca.crt",
            kubelet_client_certificate=admin,
            kubelet_client_key=admin_key,
            # This etcd cannot report a watch's progress, which the estimate needs.
            feature_gates="SizeBasedListCostEstimate=false",
        )

    def await_api_server(self):
        def ready():
            with contextlib.suppress(httpx.TransportError):
                return self.api.get("/readyz").is_success

        wait_until(ready, 240, "the API server")

    def await_nodes(self):
        def schedulable(node):
            conditions = {each["type"]: each["status"] for each in node["status"].get("conditions", [])}
            return conditions.get("Ready") == "True" and not node["spec"].get("taints")

        wait_until(lambda: sum(map(schedulable, self.get("/api/v1/nodes")["items"])) == 2, 240, "both nodes")

    def _connect(self, second):
        first, link = self.nodes[0], f"wire{secrets.token_hex(2)}"
        second.boot()
        wire = f"link add {link} master nodes up type veth peer name eth0 netns {second.pid}"
        subprocess.run([*first.in_network, require("ip"), *wire.split()], check=True)
        second.run(
            f"ip link set eth0 address 02:00:00:00:02:14 up; ip address add {second.address}/24 dev eth0",
            f"ip route add {first.pod_network} via {first.address}",
        )

    def _start_containerd(self, node):
        certificate, key = self._pair("admin")
        api = {"server": f"{self.nodes[0].address}:{API_PORT}", "authority": str(self.root / "ca.crt")}
        node.start_containerd(api | {"certificate": certificate, "key": key})

    def _start_kubelet(self, node):
        kubeconfig = self.write_kubeconfig(node.name, inside=True)
        node.start_kubelet(
            self._programs["kubelet"], kubeconfig, self.root / "ca.crt", *self._pair(node.name)
        )

    def revive_second_node(self):
        self._connect(second := self.nodes[1])
        self._start_containerd(second)
        self._start_kubelet(second)
        self.await_nodes()

    def load(self, image):
        if image not in self._loaded:
            self.load_archive(image.archive)
            self._loaded.add(image)

    def load_archive(self, archive):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda node: node.load(archive), self.nodes))

    def get(self, path, **params):
        return self.api.get(path, params=params).raise_for_status().json()

    def post(self, path, body):
        reply = self.api.post(path, json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def new_namespace(self, prefix):
        """NetworkPolicies take effect only if `prefix` starts with `enforced`."""
        name = f"{prefix}-{secrets.token_hex(3)}"
        labels = {"pod-security.kubernetes.io/enforce": "baseline"}
        self.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        wait_until(lambda: self.api.get(f"/api/v1/namespaces/{name}/serviceaccounts/default").is_success, 120)
        return name

    def server_config(self, namespace, **options):
        """For a server whose only provider is this cluster, and which asks no registry but the tests' own."""
        table = {
            "kubeconfig": self.kubeconfig,
            "namespace": namespace,
            "default_image": images.busybox().tag,
            "allow_unlisted": False,
            "request_cpus": 0.01,
        }
        return {"providers": {"local": {"enabled": False}, "kubernetes": table | options}}

    def pods(self, namespace, labels=""):
        return self.get(f"/api/v1/namespaces/{namespace}/pods", labelSelector=labels)["items"]

    def pod_of(self, box):
        return self.get("/api/v1/namespaces/{}/pods/{}".format(*box.info.provider_ref.split("/")))

    def remove_pod(self, namespace, name):
        self.api.delete(f"/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0").raise_for_status()


@functools.cache
def shared():
    """It ends with the process. A test that breaks it must mend it."""
    cluster = Cluster().__enter__()
    atexit.register(cluster.__exit__)
    return cluster
