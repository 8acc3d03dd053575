"""The lifecycle of sandboxes in a Kubernetes namespace."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial

from sandyard.errors import FailedPrecondition, InvalidArgument, ProviderError, SandyardError
from sandyard.v1 import provider_pb2 as pb
from sandyard.v1.sandbox_pb2 import Ending, Sandbox, SandboxSpec, SandboxStats
from sandyard_server.images import reference
from sandyard_server.providers.connection import Connection
from sandyard_server.providers.guest import GUEST_CAPABILITIES
from sandyard_server.providers.kubernetes import canary, interior, states
from sandyard_server.providers.kubernetes.api import Api, Json
from sandyard_server.providers.kubernetes.fixtures import Fixtures
from sandyard_server.providers.kubernetes.images import Images
from sandyard_server.providers.kubernetes.manifests import GENERATION_LABEL, SANDBOX_LABEL, Manifests, Shape
from sandyard_server.providers.kubernetes.options import Options
from sandyard_server.providers.kubernetes.pods import Pods
from sandyard_server.providers.provider import BackingGone, Launch, Placement, Provider, ProviderContext
from sandyard_server.settings import parse_table

#: What the provider offers where the canary finds no gap.
_CAPABILITIES = (
    *GUEST_CAPABILITIES,
    pb.CAPABILITY_NO_NETWORK,
    pb.CAPABILITY_EGRESS_ALLOWLIST,
    pb.CAPABILITY_READ_ONLY_ROOT,
    pb.CAPABILITY_MEMORY_LIMIT,
    pb.CAPABILITY_CPU_LIMIT,
    pb.CAPABILITY_OUT_OF_MEMORY_REPORT,
    pb.CAPABILITY_IMAGES,
    pb.CAPABILITY_STOP_START,
    pb.CAPABILITY_CLEANUP,
    pb.CAPABILITY_STATS,
    pb.CAPABILITY_MULTIPLE_USERS,
)


class KubernetesProvider(Provider):
    keeps_files = False

    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        self._options = options = parse_table(f"providers.{context.name}", Options, context.options)
        if options.isolation != "container" and not options.runtime_class:
            raise InvalidArgument.at(f"providers.{context.name}.isolation", "needs a runtime_class")
        self._api = Api(options)
        self._manifests = Manifests(options, context.server_id, context.name)
        self._fixtures = Fixtures(self._api, self._manifests, options)
        self._pods = Pods(self._api, options, self._manifests, self._changed)
        self._images = Images(options)
        self._canary = canary.Canary(self._pods, self._manifests, options)
        self._gaps: canary.Gaps | None = None
        self._trying = asyncio.Lock()
        #: The server's connections, by sandbox: those whose end it wants to hear of.
        self._connected: dict[str, tuple[int, Connection]] = {}
        #: Connections that a create has opened, until `connect` hands them over.
        self._opened: dict[str, Connection] = {}

    async def close(self) -> None:
        for connection in self._opened.values():
            await connection.close()
        await self._pods.close()
        await self._api.close()

    async def describe(self) -> pb.ProviderInfo:
        isolation = pb.IsolationClass.Value(f"ISOLATION_CLASS_{self._options.isolation.upper()}")
        info = pb.ProviderInfo(name=self.context.name, isolation=isolation)
        try:
            await self._pods.watcher.start()
            await self._fixtures.ensure_policy(direct=await self._pods.is_direct())
            await self._fixtures.ensure_guest()
            async with self._trying:
                if self._gaps is None:
                    self._pods.watcher.check()
                    self._gaps = await self._canary.run(partial(self._images.learn, SandboxSpec()))
        except SandyardError as error:
            info.problem = error.message
            return info
        info.healthy = True
        info.capabilities.extend(each for each in _CAPABILITIES if each not in self._gaps)
        info.gaps.extend(pb.ProviderInfo.Gap(capability=key, advice=text) for key, text in self._gaps.items())
        if self._options.trusted_network:
            info.waived.extend(each for each in canary.NETWORK if each in self._gaps)
        return info

    def check(self, spec: SandboxSpec) -> str | None:
        if spec.ttl.seconds > self._options.max_pod_seconds:
            return f"its pods last at most {self._options.max_pod_seconds:,} seconds (max_pod_seconds)"
        return None

    async def create(self, launch: Launch) -> Placement:
        sandbox, spec = launch.sandbox, launch.sandbox.spec
        if spec.image:
            reference.parse(spec.image, field="spec.image")
        direct = await self._pods.is_direct()
        for describes in (not self._images.knows(spec), True):
            pod, connection = await self._pods.start(launch, Shape(direct, describes_image=describes))
            self._opened[sandbox.id] = connection
            if known := await self._images.learn(spec, pod, connection):
                config = await self._images.complete(spec, known)
                await interior.arrange(connection, spec, config)
                return Placement(f"{pod['metadata']['namespace']}/{pod['metadata']['name']}", config)
            launch.report("the image has changed, so its pod is made again")
            await self.delete(sandbox.id)
        raise ProviderError("the pod did not describe its image")

    async def start(self, launch: Launch) -> Placement:
        # After a restart of the server, nothing else may have asked yet.
        if self._gaps is None and not (info := await self.describe()).healthy:
            raise ProviderError(info.problem)
        lost = set(launch.sandbox.enforced.capabilities).intersection(self._gaps or (), canary.NETWORK)
        if lost:
            raise FailedPrecondition("the cluster no longer enforces the network that this sandbox was given")
        raise BackingGone("its pod is gone")

    async def stop(self, sandbox: Sandbox) -> None:
        await self.delete(sandbox.id)

    async def delete(self, sandbox_id: str) -> None:
        self._connected.pop(sandbox_id, None)
        if connection := self._opened.pop(sandbox_id, None):
            await connection.close()
        await self._pods.remove(self._manifests.pod_name(sandbox_id))

    async def connect(self, sandbox: Sandbox, token: bytes) -> Connection:
        name = self._manifests.pod_name(sandbox.id)
        connection = self._opened.pop(sandbox.id, None) or await self._pods.connect(name, token)
        self._connected[sandbox.id] = sandbox.generation, connection
        return connection

    async def survey(self) -> Mapping[str, Ending | None]:
        watcher = self._pods.watcher
        await watcher.start()
        if watcher.pods or self._gaps is not None:
            with contextlib.suppress(SandyardError):
                await self._fixtures.ensure_policy(direct=await self._pods.is_direct())
        watcher.check()
        found = {pod["metadata"]["labels"].get(SANDBOX_LABEL, ""): pod for pod in watcher.pods.values()}
        return {name: states.ending_of(pod) for name, pod in found.items() if name not in self._canary.flying}

    async def inspect(self, sandbox: Sandbox) -> Ending | None:
        # A caller is waiting for its error, and must not wait for an API server that is away too.
        self._pods.watcher.check()
        pod = await self._api.find(f"pods/{self._manifests.pod_name(sandbox.id)}")
        return states.ending_of(pod) if pod else self.vanished()

    async def stats(self, sandbox: Sandbox) -> SandboxStats:
        if sandbox.id not in self._connected:
            raise FailedPrecondition(f"sandbox {sandbox.id} is not connected")
        return await interior.measure(self._connected[sandbox.id][1])

    def _changed(self, pod: Json, deleted: bool) -> None:
        labels = pod["metadata"]["labels"]
        sandbox_id = labels.get(SANDBOX_LABEL)
        if sandbox_id in self._connected and (ending := states.ending_of(pod, deleted=deleted)):
            generation, _ = self._connected[sandbox_id]
            if labels.get(GENERATION_LABEL) == str(generation):
                del self._connected[sandbox_id]
                self.context.ended(sandbox_id, generation, ending)
