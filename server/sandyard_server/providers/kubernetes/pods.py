"""Makes, reaches and removes pods."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

from sandyard.errors import GuestError, ProviderError, ResourceExhausted, SandyardError
from sandyard.v1.sandbox_pb2 import END_REASON_NODE_LOST
from sandyard_server.providers.guest import GuestConnection, RelayConnection, tcp_dialer
from sandyard_server.providers.kubernetes import states
from sandyard_server.providers.kubernetes.api import Api, Json, Refused, tolerating
from sandyard_server.providers.kubernetes.manifests import (
    DESCRIBER,
    GUEST,
    OWNER_LABEL,
    RELAY_ADDRESS,
    Manifests,
    Shape,
)
from sandyard_server.providers.kubernetes.options import Options
from sandyard_server.providers.kubernetes.watcher import Watcher
from sandyard_server.providers.provider import Launch
from sandyard_server.tasks import Tasks, wait_for_result

_GUEST_TIMEOUT = 60.0
_UNSEEN_TIMEOUT = 5.0
_FAREWELL_TIMEOUT = 3.0
#: How long a delete waits for a kubelet to confirm it, before it takes the node to be gone.
_KUBELET_TIMEOUT = 20.0


class Pods:
    def __init__(
        self, api: Api, options: Options, manifests: Manifests, changed: Callable[[Json, bool], None]
    ) -> None:
        self.watcher = Watcher(api, f"{OWNER_LABEL}={manifests.owner}", changed)
        self._api = api
        self._options = options
        self._manifests = manifests
        self._tasks = Tasks()
        self._posting: dict[str, asyncio.Task[Json]] = {}
        #: By pod name. A guest that is told to exit is quicker than a kubelet.
        self._tokens: dict[str, bytes] = {}

    async def close(self) -> None:
        await self.watcher.close()
        await self._tasks.close()

    async def is_direct(self) -> bool:
        reach = self._options.reach
        return reach == "direct" or (reach == "auto" and (await self._api.credentials()).in_cluster)

    async def start(self, launch: Launch, shape: Shape) -> tuple[Json, GuestConnection]:
        """Returns once the guest answers."""
        await self.watcher.start()
        name = self._manifests.pod_name(launch.sandbox.id)
        # If the caller is cancelled, `remove` must not overtake this.
        self._posting[name] = self._tasks.spawn(
            self._post(self._manifests.pod(launch, shape)), f"create {name}"
        )
        made = await wait_for_result(self._posting[name])
        del self._posting[name]
        pod = await self._await_running(made, shape, launch.report)
        connection = await self.connect(name, launch.token)
        try:
            await self._await_guest(name, connection)
        except BaseException:
            await connection.close()
            raise
        return pod, connection

    async def connect(self, name: str, token: bytes) -> GuestConnection:
        await self.watcher.start()
        self._tokens[name] = token
        pod = self.watcher.pods.get(name)
        ports = [] if pod is None else _main(pod).get("ports", [])
        port = next((each["containerPort"] for each in ports), None)
        if port and await self.is_direct():
            return GuestConnection(lambda: self._dial(name, port), token)
        argv = [GUEST, "relay", f"tcp:{port}" if port else RELAY_ADDRESS]
        return RelayConnection(lambda: self._api.exec(name, states.MAIN, argv), token)

    async def remove(self, name: str) -> None:
        """Returns once the pod's processes have ended and it has left the API."""
        if posting := self._posting.pop(name, None):
            await asyncio.wait([posting])
        await self.watcher.start()
        pod = self.watcher.pods.get(name)
        if pod is not None and not await self._end_guest(pod):
            with tolerating(404):
                await self._api.call("DELETE", f"pods/{name}")
                await self._await_removal(name)
        with tolerating(404):
            await self._api.call("DELETE", f"pods/{name}", gracePeriodSeconds=0)
        self._tokens.pop(name, None)

    async def _post(self, manifest: Json) -> Json:
        name = manifest["metadata"]["name"]
        try:
            return await self._api.call("POST", "pods", manifest)
        except Refused as error:
            if error.status != 409:
                raise
        # An attempt whose answer was lost did arrive, or else a quota's bookkeeping had a conflict.
        return await self._api.find(f"pods/{name}") or await self._api.call("POST", "pods", manifest)

    async def _await_running(self, pod: Json, shape: Shape, report: Callable[[str], None]) -> Json:
        options, began = self._options, time.monotonic()
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        seen, told = False, ""
        with self.watcher.following(name) as changed:
            while True:
                changed.clear()
                if (latest := self.watcher.pods.get(name)) and latest["metadata"]["uid"] == uid:
                    pod, seen = latest, True
                elif seen:
                    raise ProviderError(f"pod {name} was deleted while it started")
                if failure := states.start_failure(pod):
                    raise failure
                described = "terminated" in states.container(pod, DESCRIBER)["state"]
                if seen and states.is_running(pod) and (described or not shape.describes_image):
                    return pod
                rejected = states.condition(pod, "PodScheduled").get("status") == "False"
                if (rejected or "nodeName" in pod["spec"]) and told != states.progress(pod):
                    report(told := states.progress(pod))
                left = (
                    began
                    + (options.schedule_seconds if rejected else options.start_seconds)
                    - time.monotonic()
                )
                if left <= 0 and rejected:
                    raise ResourceExhausted(
                        f"no node can run the sandbox: {told}", end_reason="unschedulable"
                    )
                if left <= 0:
                    self.watcher.check()
                    raise ProviderError(f"pod {name} did not start in {options.start_seconds} s: {told}")
                try:
                    await asyncio.wait_for(changed.wait(), left if seen else min(left, _UNSEEN_TIMEOUT))
                except TimeoutError:
                    # It can come and go between two looks, or while the watch is broken.
                    seen = seen or await self._api.find(f"pods/{name}") is None

    async def _await_guest(self, name: str, connection: GuestConnection) -> None:
        give_up, pause = time.monotonic() + _GUEST_TIMEOUT, 0.02
        while True:
            try:
                async with asyncio.timeout(_GUEST_TIMEOUT / 2):
                    return await connection.ping()
            except TimeoutError:
                raise GuestError(f"pod {name} runs, but its guest does not answer; check `reach`") from None
            except GuestError as error:
                if (pod := self.watcher.pods.get(name)) is None:
                    raise ProviderError(f"pod {name} was deleted while it started") from None
                if failure := states.start_failure(pod):
                    raise failure from None
                if time.monotonic() > give_up or "pods/exec" in error.message:
                    raise
            await asyncio.sleep(pause := min(pause * 2, 1))

    async def _dial(self, name: str, port: int) -> socket.socket:
        # The address of a pod that has ended may be another's by now, and the token must not go there.
        pod = self.watcher.pods.get(name)
        if pod is None or states.ending_of(pod) or not states.is_running(pod):
            raise GuestError(f"pod {name} does not run")
        return await tcp_dialer(pod["status"]["podIP"], port)()

    async def _end_guest(self, pod: Json) -> bool:
        """Says whether there is nothing to wait for."""
        name, ending = pod["metadata"]["name"], states.ending_of(pod)
        if not states.is_running(pod) or (ending and ending.reason == END_REASON_NODE_LOST):
            return True
        if ending is None and name in self._tokens:
            connection = await self.connect(name, self._tokens[name])
            try:
                await asyncio.wait_for(connection.set_deadline(0.05), _FAREWELL_TIMEOUT)
                await asyncio.sleep(0.05)
                return True
            except (SandyardError, TimeoutError):
                pass
            finally:
                await connection.close()
        return False

    async def _await_removal(self, name: str) -> None:
        with self.watcher.following(name) as changed, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KUBELET_TIMEOUT):
                while (pod := self.watcher.pods.get(name)) and states.is_running(pod):
                    await changed.wait()
                    changed.clear()


def _main(pod: Json) -> Json:
    containers: list[Json] = pod["spec"]["containers"]
    return next(each for each in containers if each["name"] == states.MAIN)
