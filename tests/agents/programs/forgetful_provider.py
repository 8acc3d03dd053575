"""`local`, less its file-system snapshots, as a provider of another maker might be."""

from sandyard.v1.provider_pb2 import CAPABILITY_FILESYSTEM_SNAPSHOTS
from sandyard_server.providers.local import LocalProvider


class ForgetfulProvider(LocalProvider):
    async def describe(self):
        info = await super().describe()
        info.capabilities.remove(CAPABILITY_FILESYSTEM_SNAPSHOTS)
        return info
