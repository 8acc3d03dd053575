"""AdminService: tokens and the audit log."""

from sandyard.v1 import admin_service_pb2 as pb
from sandyard_server.access.audit import Audit
from sandyard_server.access.tokens import Tokens
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc


class AccessHandlers:
    def __init__(self, tokens: Tokens, audit: Audit) -> None:
        self._tokens = tokens
        self._audit = audit

    @rpc(Role.ADMIN)
    async def CreateToken(self, request: pb.CreateTokenRequest, caller: Caller) -> pb.CreateTokenResponse:
        token, secret = await self._tokens.create(caller, request)
        return pb.CreateTokenResponse(token=token, secret=secret)

    @rpc(Role.ADMIN)
    async def ListTokens(self, request: pb.ListTokensRequest, caller: Caller) -> pb.ListTokensResponse:
        found, token = await self._tokens.page(request)
        return pb.ListTokensResponse(tokens=found, next_page_token=token)

    @rpc(Role.ADMIN)
    async def RevokeToken(self, request: pb.RevokeTokenRequest, caller: Caller) -> pb.RevokeTokenResponse:
        return pb.RevokeTokenResponse(token=await self._tokens.revoke(request.id))

    @rpc(Role.ADMIN)
    async def ListAuditEntries(
        self, request: pb.ListAuditEntriesRequest, caller: Caller
    ) -> pb.ListAuditEntriesResponse:
        found, token = await self._audit.page(request)
        return pb.ListAuditEntriesResponse(entries=found, next_page_token=token)
