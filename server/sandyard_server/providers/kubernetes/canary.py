"""Finds out what a cluster really does, with three short-lived pods of our own.

Any cluster accepts a NetworkPolicy, but only some enforce it. One pod listens. A control that no policy
selects must reach it, and a pod that is confined as sandboxes are must not.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable

from sandyard.errors import ProviderError, SandyardError, Unsupported
from sandyard.v1 import provider_pb2 as pb
from sandyard.v1.process_pb2 import Command
from sandyard.v1.sandbox_pb2 import Enforcement, Limits, Sandbox
from sandyard_server.providers.connection import Connection, Reading, Start
from sandyard_server.providers.kubernetes import interior
from sandyard_server.providers.kubernetes.api import Json
from sandyard_server.providers.kubernetes.manifests import GUEST, Manifests, Shape
from sandyard_server.providers.kubernetes.options import Options
from sandyard_server.providers.kubernetes.pods import Pods
from sandyard_server.providers.provider import Launch

NETWORK = (pb.CAPABILITY_NO_NETWORK, pb.CAPABILITY_EGRESS_ALLOWLIST)
_LIFETIME = 300

Gaps = dict[pb.Capability.ValueType, str]
Learn = Callable[[Json, Connection], Awaitable[object]]


class Canary:
    def __init__(self, pods: Pods, manifests: Manifests, options: Options) -> None:
        self._pods = pods
        self._manifests = manifests
        self._options = options
        #: The ids in use. Any other such pod was left by a server that was killed.
        self.flying: set[str] = set()

    async def run(self, learn: Learn) -> Gaps:
        """`learn` is shown a pod that describes the default image."""
        direct = await self._pods.is_direct()
        shapes = {
            "listener": Shape(listens=True, confined=False),
            "control": Shape(listens=direct, confined=False, describes_image=True),
            "confined": Shape(listens=direct),
        }
        self.flying = set(ids := [f"canary-{role}-{secrets.token_hex(3)}" for role in shapes])
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    async with asyncio.TaskGroup() as group:
                        starts = [
                            group.create_task(self._start(stack, name, shape))
                            for name, shape in zip(ids, shapes.values(), strict=True)
                        ]
                except ExceptionGroup as failures:
                    raise failures.exceptions[0] from None
                (listener, _), control, (_, confined) = (start.result() for start in starts)
                await learn(*control)
                return await self._judge(listener["status"]["podIP"], control[1], confined)
        finally:
            await asyncio.gather(*map(self._remove, ids))
            self.flying = set()

    async def _start(
        self, stack: contextlib.AsyncExitStack, name: str, shape: Shape
    ) -> tuple[Json, Connection]:
        sandbox = Sandbox(id=name, enforced=Enforcement(limits=Limits(cpus=1, memory_mib=128)))
        pod, connection = await self._pods.start(
            Launch(sandbox, secrets.token_bytes(32), lambda _: None), shape
        )
        stack.push_async_callback(connection.close)
        await connection.set_deadline(_LIFETIME)
        return pod, connection

    async def _remove(self, name: str) -> None:
        # What stays is removed as an orphan.
        with contextlib.suppress(SandyardError):
            await self._pods.remove(self._manifests.pod_name(name))

    async def _judge(self, address: str, control: Connection, confined: Connection) -> Gaps:
        gaps: Gaps = {}
        advice = "or set trusted_network to run sandboxes without"
        if await self._reaches(confined, address):
            problem = "this cluster does not enforce NetworkPolicy; install a network plug-in that does"
            gaps |= dict.fromkeys(NETWORK, f"{problem}, {advice}")
        elif not (await self._reaches(control, address) or await self._reaches(control, address)):
            problem = "NetworkPolicy cannot be verified, since no pod reaches another; let those labelled"
            gaps |= dict.fromkeys(NETWORK, f"{problem} sandyard.network=open do so, {advice}")
        elif await self._reaches(confined, address):
            # The first failure may only have been a route that was not yet there.
            gaps |= dict.fromkeys(
                NETWORK, f"NetworkPolicy holds only at times in this cluster; mend that, {advice}"
            )
        if not await interior.survives_memory_limit(confined):
            problem = "the whole sandbox ends at its memory limit; see the kubelet's singleProcessOOMKill"
            gaps[pb.CAPABILITY_OUT_OF_MEMORY_REPORT] = problem
        try:
            await interior.measure(confined)
        except Unsupported as error:
            gaps[pb.CAPABILITY_STATS] = error.message
        return gaps

    async def _reaches(self, connection: Connection, address: str) -> bool:
        command = Command(argv=[GUEST, "reach", address, str(self._options.guest_port)], cwd="/")
        start = Start(secrets.token_hex(8), command, secrets.token_bytes(16))
        result = [event async for event in connection.exec(start, Reading())][-1].result
        if not result.HasField("exited") or result.exited.code > 1:
            raise ProviderError("the guest could not test the network; guest_image must be of this version")
        return result.exited.code == 0
