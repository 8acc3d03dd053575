# Generated from ../_async/archives.py by `make generate`. Do not edit.
"""Receives an archive that the server makes as it goes, and that cannot be resumed."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import Any, TypeVar

from sandyard._local_files import Replacement
from sandyard._paths import LocalPath
from sandyard._sources import Progress
from sandyard._sync import primitives
from sandyard._sync.primitives import StreamMethod
from sandyard._sync.transport import Transport

Request = TypeVar("Request")


def archive_pieces(
    rpc: Transport, method: StreamMethod[Request, Any], request: Request
) -> Generator[bytes, None, None]:
    with closing(rpc.stream(method, request, resumable=False)) as replies:
        for reply in replies:
            if data := reply.data:
                yield data


def save(
    pieces: Generator[bytes, None, None],
    local: LocalPath,
    *,
    progress: Progress | None,
    total: int | None = None,
) -> None:
    """A new file is private, since an archive holds whatever its sandboxes did."""
    with closing(pieces):
        file = primitives.run_blocking(Replacement, local, 0o600)
        try:
            size = 0
            for piece in pieces:
                primitives.run_blocking(file.write, piece)
                size += len(piece)
                if progress:
                    progress(size, total)
            primitives.run_blocking(file.commit, durably=True)
        finally:
            file.discard()
