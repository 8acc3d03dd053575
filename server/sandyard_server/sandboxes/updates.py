"""What an update does to a record."""

import time
from collections.abc import Sequence

from sandyard.v1.network_pb2 import NETWORK_MODE_OPEN, NetworkMode
from sandyard.v1.provider_pb2 import CAPABILITY_EGRESS_ALLOWLIST
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxSpec
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest, UpdateSandboxRequest
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.enums import word
from sandyard_server.sandboxes.features import Feature
from sandyard_server.sandboxes.selection import network_in_force
from sandyard_server.sandboxes.starts import require


async def admit(
    caller: Caller, request: UpdateSandboxRequest, features: Sequence[Feature], max_ttl: float
) -> None:
    """Validates the request, and makes its network policy canonical in place."""
    checks.labels("set_labels", request.set_labels)
    checks.count("remove_labels", request.remove_labels, 1024)
    if request.HasField("ttl"):
        checks.seconds("ttl", request.ttl, max_ttl)
    if request.HasField("network"):
        trial = CreateSandboxRequest(spec=SandboxSpec(network=request.network))
        for feature in features:
            await feature.admit(caller, trial)
        request.network.CopyFrom(trial.spec.network)


def apply(sandbox: Sandbox, request: UpdateSandboxRequest) -> tuple[Sandbox, str]:
    """Changes `sandbox`, and says how for its log."""
    changes = []
    spec = sandbox.spec
    if request.set_labels or request.remove_labels:
        for key in request.remove_labels:
            spec.labels.pop(key, None)
        spec.labels.update(request.set_labels)
        checks.count("set_labels", spec.labels, 64, "labels with the existing ones")
        changes.append("labels changed")
    if request.HasField("ttl"):
        spec.ttl.CopyFrom(request.ttl)
        sandbox.expire_time.FromNanoseconds(time.time_ns() + request.ttl.ToNanoseconds())
        changes.append(f"expires at {sandbox.expire_time.ToJsonString()}")
    if request.HasField("network"):
        # Only a policy that the server's proxy enforces can change under a running sandbox.
        if not sandbox.enforced.network == request.network.mode == NETWORK_MODE_OPEN:
            require(sandbox, CAPABILITY_EGRESS_ALLOWLIST)
        spec.network.CopyFrom(request.network)
        sandbox.enforced.network = network_in_force(spec, sandbox.enforced)
        changes.append(f"network is {word(NetworkMode, sandbox.enforced.network)}")
    return sandbox, "; ".join(changes) or "nothing changed"
