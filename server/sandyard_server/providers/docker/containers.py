"""Makes, starts, reaches and removes a sandbox's container."""

import asyncio
import time
from collections.abc import AsyncIterator

from sandyard.errors import FailedPrecondition, GuestError, InvalidArgument, ProviderError, Unsupported
from sandyard.v1.sandbox_pb2 import ImageConfig
from sandyard_server.providers.connection import Attributes, FileAccess
from sandyard_server.providers.docker import names
from sandyard_server.providers.docker.blueprint import ENGINE_DIR, Blueprint, is_within, mount_targets
from sandyard_server.providers.docker.daemon import Daemon, Json, ignoring, to_the_end
from sandyard_server.providers.docker.images import settings_of
from sandyard_server.providers.docker.kit import Kit
from sandyard_server.providers.docker.names import Names
from sandyard_server.providers.docker.sockets import Sockets
from sandyard_server.providers.guest import GuestConnection, RelayConnection, unix_dialer
from sandyard_server.providers.provider import Launch

UNCOVERED = "a disk limit would not cover the volumes of a read-only root, an engine or an image's VOLUME"
_READY_TIMEOUT = 60.0
_STOP_GRACE = 5


class Containers:
    def __init__(self, daemon: Daemon, owner: Names, sockets: Sockets, runtime: str) -> None:
        self._daemon = daemon
        self._names = owner
        self._sockets = sockets
        self._runtime = runtime

    async def inspect(self, sandbox_id: str) -> Json | None:
        return await self._daemon.find(f"containers/{self._names.container(sandbox_id)}/json")

    async def create(
        self, launch: Launch, kit: Kit, image: Json, config: ImageConfig, *, direct: bool
    ) -> str:
        """Returns the container's id. With `direct`, its guest listens on a shared socket."""
        sandbox = launch.sandbox
        _refuse_reserved(launch, self._names)
        volumes = (
            sandbox.spec.read_only_root or sandbox.spec.docker_engine or settings_of(image).get("Volumes")
        )
        if volumes and sandbox.enforced.limits.HasField("disk_mib"):
            raise Unsupported(UNCOVERED)
        if direct:
            self._sockets.prepare(sandbox.id)
        blueprint = Blueprint(
            launch,
            image["Id"],
            config,
            self._names.labels(sandbox.id),
            self._runtime,
            kit.volume,
            self._sockets.folder(sandbox.id) if direct else None,
            await kit.hosts_file(sandbox.id) if sandbox.spec.read_only_root else "",
        )
        name = self._names.container(sandbox.id)
        made = await to_the_end(self._daemon.call("POST", "containers/create", blueprint.body(), name=name))
        return str(made["Id"])

    async def start(self, launch: Launch, *, direct: bool, fresh: bool) -> GuestConnection:
        """Returns once the guest answers. `fresh` is False for a container that has run before."""
        sandbox_id = launch.sandbox.id
        name = self._names.container(sandbox_id)
        if direct and not fresh:
            self._sockets.prepare(sandbox_id)
        if launch.snapshot_id or not fresh:
            await self._refuse_links_into_dev(name, mount_targets(launch))
        await to_the_end(self._daemon.call("POST", f"containers/{name}/start"))
        connection = await self._await_guest(sandbox_id, launch.token, direct)
        try:
            if fresh:
                await connection.write_file(
                    FileAccess(), b"/etc/hosts", _hosts(sandbox_id), Attributes(0o644)
                )
        except BaseException:
            await connection.close()
            raise
        return connection

    def connect(self, sandbox_id: str, token: bytes) -> GuestConnection:
        if self._sockets.folder(sandbox_id).exists():
            return GuestConnection(unix_dialer(self._sockets.path(sandbox_id)), token)
        return self._relay(sandbox_id, token, names.RELAY_ADDRESS)

    def _relay(self, sandbox_id: str, token: bytes, address: str) -> GuestConnection:
        argv = [names.GUEST, "relay", address]
        return RelayConnection(lambda: self._daemon.exec(self._names.container(sandbox_id), argv), token)

    async def stop(self, sandbox_id: str) -> None:
        with ignoring(404):
            await self._daemon.call(
                "POST", f"containers/{self._names.container(sandbox_id)}/stop", t=_STOP_GRACE
            )
        self._sockets.forget(sandbox_id)

    async def remove(self, sandbox_id: str) -> None:
        # The engine goes first, because it holds the container's volumes.
        for name in (self._names.engine, self._names.filler, self._names.container):
            await self._daemon.remove_container(name(sandbox_id))
        with ignoring(404):
            await self._daemon.call("DELETE", f"volumes/{self._names.hosts_volume(sandbox_id)}")
        self._sockets.remove(sandbox_id)

    async def _await_guest(self, sandbox_id: str, token: bytes, direct: bool) -> GuestConnection:
        connection = self.connect(sandbox_id, token)
        began, pause = time.monotonic(), 0.001
        try:
            while True:
                problem = "its socket did not appear"
                if not direct or self._sockets.take(sandbox_id):
                    try:
                        await connection.ping()
                        return connection
                    except (GuestError, ProviderError) as error:
                        problem = error.message
                if pause > 0.02:
                    await self._raise_if_ended(sandbox_id)
                    if direct and sandbox_id == names.TRIAL:
                        await self._raise_if_out_of_reach(token)
                if time.monotonic() - began > _READY_TIMEOUT:
                    raise GuestError(f"the guest did not answer within {_READY_TIMEOUT:g} s: {problem}")
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 0.25)
        except BaseException:
            await connection.close()
            raise

    async def _raise_if_ended(self, sandbox_id: str) -> None:
        found = await self.inspect(sandbox_id)
        if found is None:
            raise ProviderError("the container was removed while it started")
        state = found["State"]
        if not state["Running"]:
            said = "out of memory" if state["OOMKilled"] else await self._daemon.last_words(found["Id"])
            raise FailedPrecondition(
                f"the sandbox ended as it started, with code {state['ExitCode']}: {said}"
            )

    async def _raise_if_out_of_reach(self, token: bytes) -> None:
        """Tells a slow guest from one whose socket does not cross a virtual machine's file sharing."""
        address = f"{names.SOCKET_DIR}/{names.SOCKET_NAME}"
        relay = self._relay(names.TRIAL, token, address)
        try:
            await relay.ping()
        except GuestError:
            return
        finally:
            await relay.close()
        self._sockets.take(names.TRIAL)
        await self.connect(names.TRIAL, token).ping()

    async def _refuse_links_into_dev(self, container: str, targets: list[str]) -> None:
        """A workload could leave a symlink that steers a mount, at the next start, over the guest."""
        for target in targets:
            if _is_reserved(await self._daemon.resolve(container, target)):
                raise FailedPrecondition(f"a symlink in the sandbox leads the mount {target} over /dev")


def _is_reserved(path: str) -> bool:
    return path == "/" or is_within(path, "/dev")


def _refuse_reserved(launch: Launch, owner: Names) -> None:
    for target in mount_targets(launch):
        # The engine's sidecar takes over its folder as root, so that must never be one of the host's.
        if _is_reserved(target) or is_within(target, ENGINE_DIR):
            raise InvalidArgument.at("mounts", f"nothing can be mounted at {target}")
    for volume in launch.volumes:
        if volume.name.startswith((names.GUEST_VOLUME_PREFIX, owner.container(""))):
            raise InvalidArgument.at("mounts", f"the volume name {volume.name} is reserved")


async def _hosts(hostname: str) -> AsyncIterator[bytes]:
    yield f"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n127.0.1.1\t{hostname}\n".encode()
