"""What must exist in the namespace before a pod is made: the NetworkPolicy, and perhaps the guest."""

import asyncio

from sandyard.errors import ProviderError
from sandyard_server.providers.guest import guest_binary
from sandyard_server.providers.kubernetes.api import Api, Json, tolerating
from sandyard_server.providers.kubernetes.manifests import Manifests
from sandyard_server.providers.kubernetes.options import Options

_CONFIG_MAP_LIMIT = 1 << 20


class Fixtures:
    def __init__(self, api: Api, manifests: Manifests, options: Options) -> None:
        self._api = api
        self._manifests = manifests
        self._options = options

    async def ensure_policy(self, *, direct: bool) -> None:
        """Also puts back one that was deleted or changed."""
        wanted = self._manifests.network_policy(direct=direct)
        path = f"networkpolicies/{wanted['metadata']['name']}"
        if (found := await self._api.find(path)) is None:
            with tolerating(409):
                await self._api.call("POST", "networkpolicies", wanted)
        elif found["spec"] != wanted["spec"]:
            await self._api.call("PUT", path, wanted)

    async def ensure_guest(self) -> None:
        if self._options.guest_image:
            return
        wanted = await asyncio.to_thread(self._guest_map)
        name = wanted["metadata"]["name"]
        if (found := await self._api.find(f"configmaps/{name}")) is None:
            with tolerating(409):
                await self._api.call("POST", "configmaps", wanted)
        elif found.get("binaryData") != wanted["binaryData"]:
            raise ProviderError(f"the ConfigMap {name} does not hold the guest; delete it")

    def _guest_map(self) -> Json:
        path = guest_binary(self._options.node_selector.get("kubernetes.io/arch"))
        program = path.read_bytes()
        if len(program) > _CONFIG_MAP_LIMIT:
            raise ProviderError("this build of the guest is too large for a ConfigMap; set guest_image")
        return self._manifests.guest_map(program, path.name.rpartition("-")[2])
