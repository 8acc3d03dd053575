"""Receives an archive that the server makes as it goes, and that cannot be resumed."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, TypeVar

from sandyard._async import primitives
from sandyard._async.primitives import StreamMethod
from sandyard._async.transport import AsyncTransport
from sandyard._local_files import Replacement
from sandyard._paths import LocalPath
from sandyard._sources import Progress

Request = TypeVar("Request")


async def archive_pieces(
    rpc: AsyncTransport, method: StreamMethod[Request, Any], request: Request
) -> AsyncGenerator[bytes, None]:
    async with aclosing(rpc.stream(method, request, resumable=False)) as replies:
        async for reply in replies:
            if data := reply.data:
                yield data


async def save(
    pieces: AsyncGenerator[bytes, None],
    local: LocalPath,
    *,
    progress: Progress | None,
    total: int | None = None,
) -> None:
    """A new file is private, since an archive holds whatever its sandboxes did."""
    async with aclosing(pieces):
        file = await primitives.run_blocking(Replacement, local, 0o600)
        try:
            size = 0
            async for piece in pieces:
                await primitives.run_blocking(file.write, piece)
                size += len(piece)
                if progress:
                    progress(size, total)
            await primitives.run_blocking(file.commit, durably=True)
        finally:
            file.discard()
