"""AdminService's backup."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandyard.v1.admin_service_pb2 import BackupRequest, BackupResponse
from sandyard_server.caller import Caller, Role
from sandyard_server.operations.backup import Backups
from sandyard_server.rpc.handler import rpc


class BackupHandlers:
    def __init__(self, backups: Backups) -> None:
        self._backups = backups

    @rpc(Role.ADMIN, heartbeat=BackupResponse())
    async def Backup(self, request: BackupRequest, caller: Caller) -> AsyncGenerator[BackupResponse, None]:
        async with aclosing(self._backups.stream(include_key=request.include_secret_key)) as pieces:
            async for piece in pieces:
                yield BackupResponse(data=piece)
