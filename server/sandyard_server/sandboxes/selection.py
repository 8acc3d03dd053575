"""Chooses the provider for a spec, or says what each one lacks."""

from collections.abc import Iterable, Iterator

from sandyard.errors import InvalidArgument, ProviderError, Unsupported
from sandyard.v1 import network_pb2, provider_pb2
from sandyard.v1.provider_pb2 import Capability, IsolationClass, ProviderInfo
from sandyard.v1.sandbox_pb2 import IDLE_ACTION_STOP, Enforcement, SandboxSpec
from sandyard_server.enums import word
from sandyard_server.providers.connection import is_root
from sandyard_server.providers.registry import Providers
from sandyard_server.sandboxes.settings import SandboxSettings

LIMIT_CAPABILITIES = {
    "cpus": provider_pb2.CAPABILITY_CPU_LIMIT,
    "memory_mib": provider_pb2.CAPABILITY_MEMORY_LIMIT,
    "processes": provider_pb2.CAPABILITY_PROCESS_LIMIT,
    "disk_mib": provider_pb2.CAPABILITY_DISK_LIMIT,
}


class Selector:
    def __init__(self, providers: Providers, settings: SandboxSettings) -> None:
        self._providers = providers
        self._settings = settings
        self._minimum = IsolationClass.Value(f"ISOLATION_CLASS_{settings.minimum_isolation.upper()}")
        self._order = self._known("sandboxes.prefer", [*settings.prefer, *providers])

    async def describe(self) -> list[ProviderInfo]:
        infos = await self._providers.describe_all()
        return sorted(infos, key=lambda info: self._order.index(info.name))

    async def choose(
        self, spec: SandboxSpec, needs: Iterable[Capability.ValueType]
    ) -> tuple[str, Enforcement]:
        """`needs` are implied by the request, so a waiver covers them, unlike those that it states."""
        implied = {*needs, *_implied(spec)}
        if spec.provider:
            candidates = self._known("spec.provider", [spec.provider])
        else:
            preferred = [name for name in spec.selection.prefer if name in self._providers]
            candidates = list(dict.fromkeys([*preferred, *self._order]))
        refusals = []
        all_down = bool(candidates)
        for name in candidates:
            info = await self._providers.describe(name)
            problem = self._problem(spec, info, implied) if info.healthy else f"is unhealthy: {info.problem}"
            if not problem:
                return name, self._enforcement(spec, info)
            all_down &= not info.healthy
            refusals.append(f"{name} {problem}")
        message = "no provider can run this sandbox: " + ("; ".join(refusals) or "none is enabled")
        raise ProviderError(message) if all_down else Unsupported(message)

    def _known(self, field: str, names: list[str]) -> list[str]:
        for name in names:
            if name not in self._providers:
                enabled = ", ".join(self._providers) or "none"
                raise InvalidArgument.at(
                    field, f"provider `{name}` is not enabled; the server has: {enabled}"
                )
        return list(dict.fromkeys(names))

    def _problem(self, spec: SandboxSpec, info: ProviderInfo, implied: set[Capability.ValueType]) -> str:
        problems = []
        accepted = spec.selection.isolation
        isolation = word(IsolationClass, info.isolation)
        if info.isolation < self._minimum:
            problems.append(f"has isolation {isolation}, below this server's minimum")
        elif accepted and info.isolation not in accepted:
            problems.append(f"has isolation {isolation}, which the request does not accept")
        elif info.isolation == provider_pb2.ISOLATION_CLASS_HOST_PROCESS and not (accepted or spec.provider):
            problems.append("has no isolation, and the request names neither it nor its class")
        required = implied.difference(info.waived).union(spec.selection.require)
        if missing := sorted(required.difference(info.capabilities)):
            advice = {gap.capability: f" ({gap.advice})" for gap in info.gaps}
            problems.append("lacks " + ", ".join(word(Capability, c) + advice.get(c, "") for c in missing))
        if problem := self._providers[info.name].check(spec):
            problems.append(f"refuses it: {problem}")
        return ", and ".join(problems)

    def _enforcement(self, spec: SandboxSpec, info: ProviderInfo) -> Enforcement:
        enforced = Enforcement(isolation=info.isolation, capabilities=info.capabilities)
        for name, capability in LIMIT_CAPABILITIES.items():
            value = getattr(spec.limits, name) or getattr(self._settings.default_limits, name)
            if value and capability in info.capabilities:
                setattr(enforced.limits, name, value)
        enforced.network = network_in_force(spec, enforced)
        return enforced


def network_capability(spec: SandboxSpec) -> Capability.ValueType | None:
    """What it takes to enforce a spec's canonical network policy."""
    if spec.network.mode == network_pb2.NETWORK_MODE_OPEN:
        return None
    return (
        provider_pb2.CAPABILITY_EGRESS_ALLOWLIST if spec.network.allow else provider_pb2.CAPABILITY_NO_NETWORK
    )


def network_in_force(spec: SandboxSpec, enforced: Enforcement) -> network_pb2.NetworkMode.ValueType:
    if network_capability(spec) not in enforced.capabilities:
        return network_pb2.NETWORK_MODE_OPEN
    return network_pb2.NETWORK_MODE_ALLOWLIST if spec.network.allow else network_pb2.NETWORK_MODE_NONE


def _implied(spec: SandboxSpec) -> Iterator[Capability.ValueType]:
    yield from (LIMIT_CAPABILITIES[field.name] for field, _ in spec.limits.ListFields())
    conditions = {
        network_capability(spec): True,
        provider_pb2.CAPABILITY_IMAGES: spec.image,
        provider_pb2.CAPABILITY_READ_ONLY_ROOT: spec.read_only_root,
        provider_pb2.CAPABILITY_MULTIPLE_USERS: not (is_root(spec.user) and is_root(spec.main.user)),
        provider_pb2.CAPABILITY_STREAMING: spec.HasField("main") or spec.use_entrypoint,
        provider_pb2.CAPABILITY_PROCESS_TIMEOUT: spec.main.HasField("timeout"),
        provider_pb2.CAPABILITY_PTY: spec.main.HasField("terminal"),
        provider_pb2.CAPABILITY_STOP_START: spec.idle_action == IDLE_ACTION_STOP,
        provider_pb2.CAPABILITY_DOCKER_ENGINE: spec.docker_engine,
    }
    yield from (capability for capability, implied in conditions.items() if capability and implied)
