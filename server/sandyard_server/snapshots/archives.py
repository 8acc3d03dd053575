"""Workspace snapshots on disk: a tar archive, then one block that holds the format's version and a checksum.

Tar stops reading before that block, so any tar program can open an export.
"""

import asyncio
import hashlib
import os
import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import BinaryIO

from sandyard.errors import DataLoss, InvalidArgument, ResourceExhausted
from sandyard.v1.snapshot_service_pb2 import Snapshot
from sandyard_server.durable import sync_folder

SEAL_BYTES = 512
_PIECE = 512 << 10
_SEAL = re.compile(rb"sandyard-(\w+) (\d{1,9}) \S+\n\0*")


def seal(checksum: str, kind: str = "snapshot") -> bytes:
    return f"sandyard-{kind} 1 {checksum}\n".encode().ljust(SEAL_BYTES, b"\0")


def check_seal(field: str, block: bytes, checksum: str, kind: str = "snapshot") -> None:
    found = _SEAL.fullmatch(block)
    if found is None or found[1] != kind.encode():
        raise InvalidArgument.at(field, f"is cut short, or is not a {kind} that Sandyard wrote")
    if found[2] != b"1":
        raise InvalidArgument.at(field, f"is in format {int(found[2])}, which needs a newer Sandyard")
    if block != seal(checksum, kind):
        raise InvalidArgument.at(field, "does not match its checksum; it was damaged or changed")


class Draft:
    """An archive that is being written."""

    def __init__(self, file: BinaryIO, room: int) -> None:
        self.size = SEAL_BYTES
        self._file = file
        self._room = room
        self._hash = hashlib.sha256()

    @property
    def checksum(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    async def add(self, piece: bytes) -> None:
        self.size += len(piece)
        if self.size > self._room:
            raise past_allowance(self._room)
        await asyncio.to_thread(self._write, piece)

    def _write(self, piece: bytes) -> None:
        self._hash.update(piece)
        self._file.write(piece)

    def commit(self, folder: Path) -> None:
        self._file.write(seal(self.checksum))
        self._file.flush()
        os.fsync(self._file.fileno())
        sync_folder(folder)


class Archives:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @asynccontextmanager
    async def write(self, snapshot: Snapshot, room: int) -> AsyncIterator[Draft]:
        """If the block ends well, the archive is on disk and `snapshot` has its size and checksum."""
        try:
            await asyncio.to_thread(self._folder.mkdir, mode=0o700, exist_ok=True)
            with await asyncio.to_thread(self._open, snapshot.id, "xb") as file:
                yield (draft := Draft(file, room))
                await asyncio.to_thread(draft.commit, self._folder)
        except OSError as error:
            raise ResourceExhausted(f"the snapshot cannot be written: {error.strerror}") from error
        snapshot.size_bytes, snapshot.checksum = draft.size, draft.checksum

    async def read(self, snapshot: Snapshot) -> AsyncGenerator[bytes, None]:
        """Yields the tar archive. It ends well only if that is the one that was written."""
        digest = hashlib.sha256()

        def next_piece(file: BinaryIO) -> bytes:
            piece = file.read(min(_PIECE, snapshot.size_bytes - SEAL_BYTES - file.tell()))
            digest.update(piece)
            return piece

        try:
            with await asyncio.to_thread(self._open, snapshot.id, "rb") as file:
                while piece := await asyncio.to_thread(next_piece, file):
                    yield piece
        except OSError as error:
            raise damaged(snapshot, f"its file cannot be read ({error.strerror})") from error
        if f"sha256:{digest.hexdigest()}" != snapshot.checksum:
            raise damaged(snapshot, "its file does not match its checksum")

    async def remove(self, snapshot_id: str) -> None:
        await asyncio.to_thread(self.path(snapshot_id).unlink, missing_ok=True)

    def path(self, snapshot_id: str) -> Path:
        return self._folder / f"{snapshot_id}.tar"

    def _open(self, snapshot_id: str, mode: str) -> BinaryIO:
        return self.path(snapshot_id).open(mode)  # type: ignore[return-value]


def past_allowance(room: int) -> ResourceExhausted:
    return ResourceExhausted(
        f"the snapshot is past the {room:,} bytes that are left of the tenant's allowance; "
        "delete snapshots, or raise snapshots.max_total_mib"
    )


def damaged(snapshot: Snapshot, cause: str) -> DataLoss:
    return DataLoss(f"snapshot {snapshot.id} is damaged: {cause}")


async def unsealed(export: AsyncIterable[bytes], draft: Draft) -> AsyncGenerator[bytes, None]:
    """Adds an export's tar archive to `draft` and yields it. At the end it checks the seal."""
    tail = b""
    async for piece in export:
        tail += piece
        if len(tail) > SEAL_BYTES:
            body, tail = tail[:-SEAL_BYTES], tail[-SEAL_BYTES:]
            await draft.add(body)
            yield body
    check_seal("data", tail, draft.checksum)
