"""The objects that the provider makes. Their names and labels are a stored format: pods outlive upgrades."""

import base64
import hashlib
from dataclasses import dataclass

from sandyard.v1 import sandbox_pb2 as pb
from sandyard_server.providers.guest import token_hash
from sandyard_server.providers.kubernetes.api import Json
from sandyard_server.providers.kubernetes.options import Options
from sandyard_server.providers.kubernetes.states import MAIN
from sandyard_server.providers.provider import WORKSPACE, Launch

#: Under /dev, which the runtime makes anew, so that no image has a say in the path.
GUEST_DIR = "/dev/sandyard"
GUEST = f"{GUEST_DIR}/sandyard-guest"
#: Where `guest_image` has the guest.
GUEST_IN_IMAGE = "/usr/local/bin/sandyard-guest"
RELAY_ADDRESS = "@sandyard-guest"
RUN_DIR = "/run/sandyard"
#: The container that shows which user and folder an image asks for.
DESCRIBER = "describe-image"

OWNER_LABEL = "sandyard.owner"
SANDBOX_LABEL = "sandyard.sandbox"
NETWORK_LABEL = "sandyard.network"
GENERATION_LABEL = "sandyard.generation"

#: Until the server sets the real deadline, which it does once the workspace is filled.
_SET_UP_SECONDS = 3600
_PULL_POLICIES = {pb.PULL_POLICY_ALWAYS: "Always", pb.PULL_POLICY_NEVER: "Never"}
_NODE_TROUBLES = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_HELPER = {
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    "terminationMessagePolicy": "FallbackToLogsOnError",
    "resources": {"requests": {"cpu": "1m", "memory": "1Mi"}, "limits": {"cpu": "500m", "memory": "32Mi"}},
}


@dataclass(frozen=True)
class Shape:
    """How one pod differs from another with the same launch."""

    #: The guest listens on a TCP port, and not only for a relay.
    listens: bool
    describes_image: bool = False
    confined: bool = True


class Manifests:
    def __init__(self, options: Options, server_id: str, provider: str) -> None:
        self._options = options
        self.owner = hashlib.sha256(f"{server_id}/{provider}".encode()).hexdigest()[:12]
        #: Without a guest image: the ConfigMap that holds the guest, and the architecture that it is for.
        self._guest_map = self._architecture = ""

    def pod_name(self, sandbox_id: str) -> str:
        return f"{sandbox_id}-{self.owner}"

    def guest_map(self, program: bytes, architecture: str) -> Json:
        """Pods that are made afterwards use it."""
        self._guest_map = f"sandyard-guest-{hashlib.sha256(program).hexdigest()[:16]}"
        self._architecture = architecture
        return {
            "metadata": {"name": self._guest_map, "labels": {"app.kubernetes.io/managed-by": "sandyard"}},
            "immutable": True,
            "binaryData": {"sandyard-guest": base64.b64encode(program).decode()},
        }

    def network_policy(self, *, direct: bool) -> Json:
        options = self._options
        spec: Json = {
            "podSelector": {"matchLabels": {OWNER_LABEL: self.owner, NETWORK_LABEL: "confined"}},
            "policyTypes": ["Ingress", "Egress"],
        }
        if direct:
            peers = {"from": options.server_peers} if options.server_peers else {}
            spec["ingress"] = [{"ports": [{"protocol": "TCP", "port": options.guest_port}], **peers}]
        return {"metadata": {"name": f"sandyard-{self.owner}", "labels": self._labels()}, "spec": spec}

    def pod(self, launch: Launch, shape: Shape) -> Json:
        options, sandbox = self._options, launch.sandbox
        image = {
            "image": sandbox.spec.image or options.default_image,
            "imagePullPolicy": _PULL_POLICIES.get(sandbox.spec.pull_policy, "IfNotPresent"),
        }
        folders = {"run": RUN_DIR} | (
            {"workspace": WORKSPACE, "tmp": "/tmp"} if sandbox.spec.read_only_root else {}
        )
        guest = {"name": "guest", "mountPath": GUEST_DIR, "readOnly": True}
        mounts = [guest, *({"name": name, "mountPath": path} for name, path in folders.items())]
        containers = [self._main(launch, shape) | image | {"volumeMounts": mounts}]
        if shape.describes_image:
            command = [GUEST, "describe", "/dev/termination-log"]
            containers.append(
                {"name": DESCRIBER, "command": command, "volumeMounts": [guest], **image, **_HELPER}
            )
        in_memory = {"medium": "Memory", "sizeLimit": "64Mi"}
        volumes = [{"name": name, "emptyDir": in_memory if name == "run" else {}} for name in folders]
        labels = {
            SANDBOX_LABEL: sandbox.id,
            GENERATION_LABEL: str(sandbox.generation),
            NETWORK_LABEL: "confined" if shape.confined else "open",
        }
        return {
            "metadata": {
                "name": self.pod_name(sandbox.id),
                "labels": options.labels | self._labels() | labels,
                "annotations": options.annotations,
            },
            "spec": {
                "containers": containers,
                "hostname": sandbox.id,
                "restartPolicy": "Never",
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "terminationGracePeriodSeconds": 1,
                "activeDeadlineSeconds": options.max_pod_seconds,
                "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
                # Names are resolved by the server. A lookup inside fails at once, and does not hang.
                "dnsPolicy": "None",
                "dnsConfig": {"nameservers": ["127.0.0.1"]},
                "imagePullSecrets": [{"name": name} for name in options.pull_secrets],
                "runtimeClassName": options.runtime_class,
                "priorityClassName": options.priority_class,
                **self._placement(),
                **self._delivery(volumes),
            },
        }

    def _labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/managed-by": "sandyard", "sandyard.format": "1", OWNER_LABEL: self.owner}

    def _main(self, launch: Launch, shape: Shape) -> Json:
        spec, port = launch.sandbox.spec, self._options.guest_port
        arguments = [
            *("--token-hash", token_hash(launch.token)),
            *("--listen", f"tcp:{port}" if shape.listens else RELAY_ADDRESS),
            *("--spool", "/tmp" if spec.read_only_root else "/"),
            *("--deadline", str(spec.ttl.seconds + _SET_UP_SECONDS)),
        ]
        return {
            "name": MAIN,
            "command": [GUEST, "serve", "--make-tmp", *arguments],
            # The runtime makes this folder, which the guest cannot do in a read-only root.
            "workingDir": _outside_volumes(spec.cwd) if spec.read_only_root else "/",
            "ports": [{"name": "guest", "containerPort": port}] if shape.listens else [],
            "resources": self._resources(launch.sandbox.enforced.limits),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "runAsUser": 0,
                "runAsGroup": 0,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": spec.read_only_root,
                "capabilities": {"drop": ["MKNOD", "NET_RAW"]},
            },
        }

    def _resources(self, wanted: pb.Limits) -> Json:
        options = self._options
        cpus, memory = options.request_cpus, options.request_memory_mib
        limits = {}
        if wanted.cpus:
            cpus, limits["cpu"] = min(cpus, wanted.cpus), f"{round(wanted.cpus * 1000)}m"
        if wanted.memory_mib:
            memory, limits["memory"] = min(memory, wanted.memory_mib), f"{wanted.memory_mib}Mi"
        requests = {"cpu": f"{round(cpus * 1000)}m", "memory": f"{memory}Mi"}
        if options.storage_mib:
            limits["ephemeral-storage"] = f"{options.storage_mib}Mi"
            requests["ephemeral-storage"] = "1Mi"
        return {"requests": requests, "limits": limits}

    def _placement(self) -> Json:
        options = self._options
        selector = {"kubernetes.io/os": "linux"}
        if self._architecture:
            selector["kubernetes.io/arch"] = self._architecture
        wait = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": options.node_lost_seconds}
        return {
            "nodeSelector": selector | options.node_selector,
            "tolerations": [*({"key": key, **wait} for key in _NODE_TROUBLES), *options.tolerations],
        }

    def _delivery(self, volumes: list[Json]) -> Json:
        if not self._options.guest_image:
            guest = {"name": "guest", "configMap": {"name": self._guest_map, "defaultMode": 0o555}}
            return {"volumes": [guest, *volumes]}
        installer = {
            "name": "install-guest",
            "image": self._options.guest_image,
            "imagePullPolicy": "IfNotPresent",
            "command": [GUEST_IN_IMAGE, "install", GUEST_DIR],
            "volumeMounts": [{"name": "guest", "mountPath": GUEST_DIR}],
        }
        return {
            "volumes": [{"name": "guest", "emptyDir": {}}, *volumes],
            "initContainers": [installer | _HELPER],
        }


def _outside_volumes(folder: str) -> str:
    return "/" if f"{folder}/".startswith((f"{WORKSPACE}/", "/tmp/")) else folder
