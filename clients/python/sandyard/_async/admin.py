"""The operator's calls. Each needs the admin role."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandyard._async.archives import archive_pieces, save
from sandyard._async.transport import AsyncTransport
from sandyard._fields import Seconds, build, duration, enum_value, new_id
from sandyard._paths import LocalPath
from sandyard._sources import Progress
from sandyard.v1 import admin_service_pb2 as service
from sandyard.v1 import admin_service_pb2_grpc as stubs


class AsyncAdmin:
    def __init__(self, rpc: AsyncTransport) -> None:
        self._rpc = rpc
        self._stub: stubs.AdminServiceAsyncStub = rpc.stub(stubs.AdminServiceStub)

    async def create_token(
        self,
        tenant: str | None = None,
        role: str | int = "normal",
        *,
        description: str | None = None,
        ttl: Seconds | None = None,
    ) -> service.CreateTokenResponse:
        """`role` is `read_only`, `normal` or `admin`. The reply's `secret` cannot be read again."""
        request = build(
            service.CreateTokenRequest,
            tenant=tenant,
            role=enum_value(service.Role, role, "role"),
            description=description,
            ttl=duration(ttl, "ttl"),
            request_id=new_id(),
        )
        return await self._rpc.call(self._stub.CreateToken, request)

    async def tokens(self, tenant: str | None = None) -> list[service.Token]:
        request = build(service.ListTokensRequest, tenant=tenant, page_size=1000)
        return [
            token async for page in self._rpc.pages(self._stub.ListTokens, request) for token in page.tokens
        ]

    async def revoke_token(self, token_id: str) -> service.Token:
        return (
            await self._rpc.call(self._stub.RevokeToken, build(service.RevokeTokenRequest, id=token_id))
        ).token

    async def audit(self, tenant: str | None = None) -> AsyncGenerator[service.AuditEntry, None]:
        """Who changed what, newest first. Pages are fetched as the iteration reaches them."""
        request = build(service.ListAuditEntriesRequest, tenant=tenant, page_size=500)
        async with aclosing(self._rpc.pages(self._stub.ListAuditEntries, request)) as pages:
            async for page in pages:
                for entry in page.entries:
                    yield entry

    async def set_pool(self, profile: str, size: int, *, tenant: str | None = None) -> service.Pool:
        """Keeps sandboxes of a profile ready. A size of zero removes the pool."""
        request = build(service.SetPoolRequest, profile=profile, size=size, tenant=tenant)
        return (await self._rpc.call(self._stub.SetPool, request)).pool

    async def pools(self) -> list[service.Pool]:
        return list((await self._rpc.call(self._stub.ListPools, service.ListPoolsRequest())).pools)

    async def preview_reap(self, within: Seconds | None = None) -> service.PreviewReapResponse:
        """What the reaper would end or remove, now or `within` some time."""
        request = service.PreviewReapRequest(within=duration(within, "within"))
        return await self._rpc.call(self._stub.PreviewReap, request)

    async def backup(
        self, local: LocalPath, *, include_secret_key: bool = False, progress: Progress | None = None
    ) -> None:
        """Writes the server's state to a file, which appears only once it is whole."""
        await save(self.stream_backup(include_secret_key=include_secret_key), local, progress=progress)

    def stream_backup(self, *, include_secret_key: bool = False) -> AsyncGenerator[bytes, None]:
        request = service.BackupRequest(include_secret_key=include_secret_key)
        return archive_pieces(self._rpc, self._stub.Backup, request)
