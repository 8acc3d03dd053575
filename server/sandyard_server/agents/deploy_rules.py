"""What a deploy may ask for, and the sandbox that comes of it. Nothing here does I/O."""

from sandyard.errors import FailedPrecondition, InvalidArgument
from sandyard.v1.agent_pb2 import AgentSpec
from sandyard.v1.agent_service_pb2 import DeployAgentRequest
from sandyard.v1.network_pb2 import NETWORK_MODE_OPEN, NetworkPolicy
from sandyard.v1.sandbox_pb2 import Sandbox, SandboxSpec
from sandyard_server import checks
from sandyard_server.agents.agent_toml import MAX_READY_SECONDS
from sandyard_server.agents.instance import ID_PREFIX
from sandyard_server.network import canonicalize, within

_MERGED = ("labels", "attribution", "env", "limits")
_INSTANCE_ONLY = ("main", "use_entrypoint", "ttl", "idle_timeout", "idle_action")


def check_request(request: DeployAgentRequest, max_ttl: float) -> None:
    if request.WhichOneof("source") is None:
        raise InvalidArgument.at("source", "give one of `put`, `agent` and `install`")
    if request.version and not request.agent:
        raise InvalidArgument.at("version", "needs `agent`")
    if request.HasField("install") and not request.sandbox:
        raise InvalidArgument.at("install", "needs `sandbox`, the sandbox to install into")
    if request.install.container:
        checks.name("install.container", request.install.container)
    if request.name:
        checks.name("name", request.name)
        if request.name.startswith(ID_PREFIX):
            raise InvalidArgument.at("name", f"must not start with `{ID_PREFIX}`, which marks ids")
    checks.environment("env", request.env)
    checks.labels("labels", request.labels)
    checks.text("request_id", request.request_id, 128)
    for name, limit in (
        ("ttl", max_ttl),
        ("idle_timeout", checks.YEAR),
        ("ready_timeout", MAX_READY_SECONDS),
    ):
        if request.HasField(name):  # type: ignore[arg-type]
            checks.seconds(name, getattr(request, name), limit)
    for field, _ in request.spec.ListFields():
        if field.name in _INSTANCE_ONLY:
            raise InvalidArgument.at(f"spec.{field.name}", "cannot be set for an agent's sandbox")
        if request.sandbox and field.name != "network":
            raise InvalidArgument.at(f"spec.{field.name}", "cannot be changed on a borrowed sandbox")


def sandbox_spec(agent: AgentSpec, overlay: SandboxSpec) -> SandboxSpec:
    """The agent's own spec under the call's. Maps are merged, secrets add up, and the rest is replaced."""
    spec = SandboxSpec()
    spec.CopyFrom(agent.sandbox)
    if overlay.image or overlay.snapshot:
        spec.image = spec.snapshot = ""
    replaced = {use.env or use.file or use.name for use in overlay.secrets}
    kept = [use for use in agent.sandbox.secrets if (use.env or use.file or use.name) not in replaced]
    for field, _ in overlay.ListFields():
        if field.name not in _MERGED:
            spec.ClearField(field.name)  # type: ignore[arg-type]
    spec.MergeFrom(overlay)
    if overlay.secrets:
        spec.secrets.extend(kept)
    return spec


def check_disk(agent: AgentSpec, sandbox: Sandbox) -> None:
    if 0 < (limit := sandbox.enforced.limits.disk_mib) < agent.min_disk_mib:
        raise FailedPrecondition(
            f"the agent needs {agent.min_disk_mib:,} MiB of disk, and the limit is {limit:,}"
        )


def check_borrowed(agent: AgentSpec, spec: SandboxSpec, sandbox: Sandbox, *, runs_setup: bool) -> None:
    """A borrowed sandbox is never changed, so it must already be as the agent needs it."""
    actual = (
        NetworkPolicy(mode=NETWORK_MODE_OPEN)
        if sandbox.enforced.network == NETWORK_MODE_OPEN
        else sandbox.spec.network
    )
    stated = [("its", spec.network)] if spec.HasField("network") else []
    if runs_setup and agent.setup.HasField("network"):
        stated.append(("its set-up's", agent.setup.network))
    for whose, policy in stated:
        canonicalize("spec.network", policy)
        if not within(actual, policy):
            raise FailedPrecondition(
                f"{whose} network policy is stricter than that of sandbox {sandbox.id}, "
                "and cannot be put on a borrowed sandbox"
            )
    have = {(use.name, use.env or use.file or use.name): use for use in sandbox.spec.secrets}
    for use in (*spec.secrets, *(agent.setup.secrets if runs_setup else ())):
        found = have.get((use.name, use.env or use.file or use.name))
        if found is None or (use.bound and not found.bound):
            raise FailedPrecondition(
                f"sandbox {sandbox.id} lacks the secret {use.name} in the form that the agent needs"
            )
    if spec.docker_engine and not sandbox.spec.docker_engine:
        raise FailedPrecondition(f"the agent needs a Docker engine, and sandbox {sandbox.id} has none")
    for field, wanted in spec.limits.ListFields():
        if not 0 < getattr(sandbox.enforced.limits, field.name) <= wanted:
            raise FailedPrecondition(
                f"the agent's limit on {field.name} cannot be put on the borrowed sandbox {sandbox.id}"
            )
    check_disk(agent, sandbox)
