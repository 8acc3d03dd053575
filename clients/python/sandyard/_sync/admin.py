# Generated from ../_async/admin.py by `make generate`. Do not edit.
"""The operator's calls. Each needs the admin role."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing

from sandyard._fields import Seconds, build, duration, enum_value, new_id
from sandyard._paths import LocalPath
from sandyard._sources import Progress
from sandyard._sync.archives import archive_pieces, save
from sandyard._sync.transport import Transport
from sandyard.v1 import admin_service_pb2 as service
from sandyard.v1 import admin_service_pb2_grpc as stubs


class Admin:
    def __init__(self, rpc: Transport) -> None:
        self._rpc = rpc
        self._stub: stubs.AdminServiceStub = rpc.stub(stubs.AdminServiceStub)

    def create_token(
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
        return self._rpc.call(self._stub.CreateToken, request)

    def tokens(self, tenant: str | None = None) -> list[service.Token]:
        request = build(service.ListTokensRequest, tenant=tenant, page_size=1000)
        return [token for page in self._rpc.pages(self._stub.ListTokens, request) for token in page.tokens]

    def revoke_token(self, token_id: str) -> service.Token:
        return (self._rpc.call(self._stub.RevokeToken, build(service.RevokeTokenRequest, id=token_id))).token

    def audit(self, tenant: str | None = None) -> Generator[service.AuditEntry, None, None]:
        """Who changed what, newest first. Pages are fetched as the iteration reaches them."""
        request = build(service.ListAuditEntriesRequest, tenant=tenant, page_size=500)
        with closing(self._rpc.pages(self._stub.ListAuditEntries, request)) as pages:
            for page in pages:
                yield from page.entries

    def set_pool(self, profile: str, size: int, *, tenant: str | None = None) -> service.Pool:
        """Keeps sandboxes of a profile ready. A size of zero removes the pool."""
        request = build(service.SetPoolRequest, profile=profile, size=size, tenant=tenant)
        return (self._rpc.call(self._stub.SetPool, request)).pool

    def pools(self) -> list[service.Pool]:
        return list((self._rpc.call(self._stub.ListPools, service.ListPoolsRequest())).pools)

    def preview_reap(self, within: Seconds | None = None) -> service.PreviewReapResponse:
        """What the reaper would end or remove, now or `within` some time."""
        request = service.PreviewReapRequest(within=duration(within, "within"))
        return self._rpc.call(self._stub.PreviewReap, request)

    def backup(
        self, local: LocalPath, *, include_secret_key: bool = False, progress: Progress | None = None
    ) -> None:
        """Writes the server's state to a file, which appears only once it is whole."""
        save(self.stream_backup(include_secret_key=include_secret_key), local, progress=progress)

    def stream_backup(self, *, include_secret_key: bool = False) -> Generator[bytes, None, None]:
        request = service.BackupRequest(include_secret_key=include_secret_key)
        return archive_pieces(self._rpc, self._stub.Backup, request)
