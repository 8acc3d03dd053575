"""A sandbox's own Docker engine: rootless, in a sidecar that has the sandbox's network and no other."""

import asyncio

from sandyard.errors import ProviderError
from sandyard.v1.sandbox_pb2 import Limits
from sandyard_server.addresses import PROXY_INSIDE
from sandyard_server.providers.docker.blueprint import DROPPED_CAPABILITIES, ENGINE_DIR, SMALL_LOG, resources
from sandyard_server.providers.docker.daemon import Daemon, Json, Refusal, ignoring, to_the_end
from sandyard_server.providers.docker.names import Names
from sandyard_server.providers.provider import WORKSPACE

SOCKET = f"{ENGINE_DIR}/docker.sock"
USER = "rootless"
_DATA = "/var/lib/sandyard-engine"
_RUNTIME_DIR = "/run/sandyard-runtime"
#: slirp4netns shows the sandbox's 127.0.0.1 at this address.
_PROXY = f"http://10.0.2.2:{PROXY_INSIDE[1]}"
_READY_TIMEOUT = 90.0

# Root only hands over the folders and its own copy of the tun device. The engine never runs as root.
_SCRIPT = f"""
chmod 666 /dev/net/tun
chown {USER} {ENGINE_DIR} {_DATA} {_RUNTIME_DIR}
rm -f {SOCKET}
echo "127.0.0.1 localhost $(cat /proc/sys/kernel/hostname)" >>/etc/hosts
exec su {USER} -s /bin/sh -c 'exec env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
  HOME={_DATA} XDG_RUNTIME_DIR={_RUNTIME_DIR} HTTP_PROXY={_PROXY} HTTPS_PROXY={_PROXY} \
  rootlesskit --net=slirp4netns --mtu=65520 --port-driver=builtin --copy-up=/etc --copy-up=/run \
  dockerd --host=unix://{SOCKET} --data-root={_DATA}/data'
"""


class Engines:
    def __init__(self, daemon: Daemon, owner: Names, runtime: str) -> None:
        self._daemon = daemon
        self._names = owner
        self._runtime = runtime

    async def start(self, sandbox_id: str, container: Json, image_id: str, limits: Limits) -> None:
        """Returns once the engine answers. One that has run before keeps its images."""
        name = self._names.engine(sandbox_id)
        await self.stop(sandbox_id)
        if await self._daemon.find(f"containers/{name}/json") is None:
            body = self._body(sandbox_id, container, image_id, limits)
            await to_the_end(self._daemon.call("POST", "containers/create", body, name=name))
        await to_the_end(self._daemon.call("POST", f"containers/{name}/start"))
        ready = (
            f"until docker -H unix://{SOCKET} version >/dev/null 2>&1; do sleep 0.1; done; chmod 666 {SOCKET}"
        )
        try:
            async with asyncio.timeout(_READY_TIMEOUT):
                code, _ = await self._daemon.run(name, ["sh", "-c", ready], USER)
        except (Refusal, TimeoutError):
            code = 1
        if code:
            raise ProviderError(
                f"the sandbox's Docker engine did not start: {await self._daemon.last_words(name)}"
            )

    async def stop(self, sandbox_id: str) -> None:
        with ignoring(404):
            await self._daemon.call("POST", f"containers/{self._names.engine(sandbox_id)}/stop", t=0)

    def _body(self, sandbox_id: str, container: Json, image_id: str, limits: Limits) -> Json:
        shared = [
            {
                "Type": mount["Type"],
                "Source": mount["Name"] if mount["Type"] == "volume" else mount["Source"],
                "Target": mount["Destination"],
                "ReadOnly": not mount["RW"],
            }
            | ({"BindOptions": {"NonRecursive": True}} if mount["Type"] == "bind" else {})
            for mount in container["Mounts"]
            if mount["Destination"] in (WORKSPACE, ENGINE_DIR)
        ]
        return {
            "Image": image_id,
            "Entrypoint": ["sh", "-ec", _SCRIPT],
            "Cmd": [],
            "User": "0:0",
            "Labels": self._names.labels(sandbox_id),
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": {
                "Runtime": self._runtime,
                "NetworkMode": f"container:{container['Id']}",
                # What making user namespaces and mounting /proc in them takes. No capability is added.
                "SecurityOpt": ["seccomp=unconfined", "apparmor=unconfined"],
                "MaskedPaths": [],
                "ReadonlyPaths": [],
                "CapDrop": DROPPED_CAPABILITIES,
                "Devices": [
                    {
                        "PathOnHost": "/dev/net/tun",
                        "PathInContainer": "/dev/net/tun",
                        "CgroupPermissions": "rw",
                    }
                ],
                "LogConfig": SMALL_LOG,
                "Mounts": [
                    *shared,
                    {"Type": "volume", "Target": _DATA},
                    {"Type": "tmpfs", "Target": _RUNTIME_DIR},
                ],
                **resources(limits),
            },
        }
