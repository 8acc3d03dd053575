"""SecretService."""

from sandyard.v1 import secret_service_pb2 as pb
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc
from sandyard_server.secrets import Secrets


class SecretHandlers:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    @rpc(Role.NORMAL)
    async def PutSecret(self, request: pb.PutSecretRequest, caller: Caller) -> pb.PutSecretResponse:
        return pb.PutSecretResponse(secret=await self._secrets.put(caller.tenant, request))

    @rpc(Role.READ_ONLY)
    async def ListSecrets(self, request: pb.ListSecretsRequest, caller: Caller) -> pb.ListSecretsResponse:
        return await self._secrets.list_page(caller.tenant, request)

    @rpc(Role.NORMAL)
    async def DeleteSecret(self, request: pb.DeleteSecretRequest, caller: Caller) -> pb.DeleteSecretResponse:
        await self._secrets.delete(caller.tenant, request)
        return pb.DeleteSecretResponse()
