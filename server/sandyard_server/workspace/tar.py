"""Turns streams of tree members into tar archives and back, holding one piece at a time."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from dataclasses import dataclass

from sandyard.errors import GuestError, InvalidArgument
from sandyard.v1.file_pb2 import (
    FILE_TYPE_DIRECTORY,
    FILE_TYPE_FIFO,
    FILE_TYPE_FILE,
    FILE_TYPE_SYMLINK,
    FileInfo,
)
from sandyard.v1.file_service_pb2 import TreeSummary
from sandyard_server.checks import KIB, MAX_PATH, MIB
from sandyard_server.providers.connection import TreeEntry
from sandyard_server.workspace import names, tar_header
from sandyard_server.workspace.tar_header import BLOCK, Header

Members = AsyncIterable[TreeEntry | bytes]

PIECE = 512 * KIB
_KINDS = {
    FILE_TYPE_FILE: tar_header.FILE,
    FILE_TYPE_DIRECTORY: tar_header.DIRECTORY,
    FILE_TYPE_SYMLINK: tar_header.SYMLINK,
    FILE_TYPE_FIFO: tar_header.FIFO,
}
_TYPES = {kind: type_ for type_, kind in _KINDS.items()} | {tar_header.HARD_LINK: FILE_TYPE_FILE}
_LONG_KEYS = {tar_header.LONG_NAME: b"path", tar_header.LONG_LINK: b"linkpath"}
_MAX_NANOSECONDS = 2**63 - 1
_MAX_ID = 2**32 - 2
_END = bytes(BLOCK)


@dataclass(frozen=True, slots=True)
class TreeLimits:
    """What one archive may unpack to."""

    max_bytes: int = 32 << 30
    max_entries: int = 2_000_000


DEFAULT_LIMITS = TreeLimits()


async def pack(members: Members, summary: TreeSummary | None = None) -> AsyncGenerator[bytes, None]:
    """Yields a pax archive in pieces of at most 1 MiB. What tar cannot hold is counted in `summary`."""
    summary = TreeSummary() if summary is None else summary
    pending = bytearray()
    owed = filler = 0
    async for member in members:
        if isinstance(member, TreeEntry):
            if owed:
                raise GuestError("a file in the tree ended before its stated size")
            if (header := _header_for(member, summary)) is None:
                continue
            pending += tar_header.encode(header)
            owed, filler = header.size, tar_header.padding(header.size)
        elif member:
            owed -= len(member)
            if owed < 0:
                raise GuestError("a file in the tree went past its stated size")
            if not pending and PIECE // 4 <= len(member) <= MIB:
                yield member
            else:
                pending += member
            if not owed:
                pending += bytes(filler)
        while len(pending) >= PIECE // 2:
            piece = bytes(memoryview(pending)[:MIB])
            del pending[:MIB]
            yield piece
    if owed:
        raise GuestError("a file in the tree ended before its stated size")
    yield bytes(pending) + _END * 2


def _header_for(entry: TreeEntry, summary: TreeSummary) -> Header | None:
    info = entry.info
    if entry.skipped or info.type not in _KINDS:
        summary.skipped_count += 1
        if len(summary.skipped) < 100:
            reason = entry.skipped or "it is a socket or a device"
            summary.skipped.add(path=entry.path.decode(errors="replace"), reason=reason)
        return None
    try:
        path, earlier = names.inside(entry.path), entry.hard_link and names.inside(entry.hard_link)
    except ValueError as problem:
        raise GuestError(f"the tree's member {names.shown(entry.path)} {problem}") from None
    kind = tar_header.HARD_LINK if earlier else _KINDS[info.type]
    size = info.size if kind == tar_header.FILE else 0
    summary.entries += 1
    summary.size += size
    name = path + b"/" if kind == tar_header.DIRECTORY else path
    modified_ns = info.modify_time.seconds * 10**9 + info.modify_time.nanos
    link = earlier or names.target_of(info)
    return Header(kind, name, link, size, info.mode & 0o7777, info.uid, info.gid, modified_ns)


async def unpack(
    chunks: AsyncIterable[bytes],
    limits: TreeLimits = DEFAULT_LIMITS,
    field: str = "archive",
    summary: TreeSummary | None = None,
) -> AsyncGenerator[TreeEntry | bytes, None]:
    """Yields the members of a plain or gzipped archive, and reads `chunks` to its end.

    A member that is refused raises InvalidArgument for `field`, before any of it is yielded.
    """
    source = _Source(_inflated(aiter(chunks), field), field)
    entries = size = 0
    while (header := await _next_header(source)) is not None:
        try:
            entry = _entry_for(header)
            entries += 1
            size += entry.info.size
            if entries > limits.max_entries:
                raise ValueError(f"is past the limit of {limits.max_entries:,} members")
            if size > limits.max_bytes:
                raise ValueError(f"takes the archive past the limit of {limits.max_bytes:,} bytes unpacked")
        except ValueError as problem:
            raise InvalidArgument.at(field, f"the member {names.shown(header.name)} {problem}") from None
        owed = length = entry.info.size
        yield entry
        while owed:
            piece = await source.some(owed)
            owed -= len(piece)
            yield piece
        await source.exactly(tar_header.padding(length))
        if entries % 128 == 0:
            await asyncio.sleep(0)  # One chunk can hold thousands of members.
    await source.finish()
    if summary is not None:
        summary.entries, summary.size = entries, size


async def _next_header(source: "_Source") -> Header | None:
    records: dict[bytes, bytes] = {}
    try:
        for _ in range(8):
            block = await source.exactly(BLOCK)
            if block == _END:
                return None
            header = tar_header.decode(block)
            if header.kind not in (tar_header.PAX, tar_header.PAX_GLOBAL, *_LONG_KEYS):
                if any(key.startswith(b"GNU.sparse.") for key in records):
                    return header._replace(kind=b"S", name=records.get(b"GNU.sparse.name", header.name))
                return tar_header.extended(header, records) if records else header
            if not 0 <= header.size <= 128 * KIB:
                raise ValueError("an extended header is over 128 KiB")
            body = (await source.exactly(header.size + tar_header.padding(header.size)))[: header.size]
            if header.size > 4 * KIB:
                await asyncio.sleep(0)
            if header.kind == tar_header.PAX:
                records |= tar_header.read_records(body)
            elif header.kind in _LONG_KEYS:
                records[_LONG_KEYS[header.kind]] = tar_header.until_nul(body)
        raise ValueError("too many extended headers in a row")
    except ValueError:
        raise InvalidArgument.at(
            source.field,
            f"is not a tar archive (plain or gzipped), or is damaged before byte {source.offset:,}",
        ) from None


def _entry_for(header: Header) -> TreeEntry:
    path = names.inside(header.name)
    if header.kind not in _TYPES:
        what = {b"3": "a device", b"4": "a device", b"S": "stored as a sparse file"}
        raise ValueError(f"is {what.get(header.kind, 'of an unknown type')}, which is not supported")
    if path == b"." and header.kind != tar_header.DIRECTORY:
        raise ValueError("names the folder itself but is not a folder")
    if header.size < 0 or not (0 <= header.uid <= _MAX_ID and 0 <= header.gid <= _MAX_ID):
        raise ValueError("has an impossible size or owner")
    info = FileInfo(type=_TYPES[header.kind], mode=header.mode, uid=header.uid, gid=header.gid)
    modified_ns = max(-_MAX_NANOSECONDS, min(header.modified_ns, _MAX_NANOSECONDS))
    info.modify_time.seconds, info.modify_time.nanos = divmod(modified_ns, 10**9)
    if header.kind == tar_header.FILE:
        info.size = header.size
    elif header.kind == tar_header.SYMLINK:
        if not 0 < len(header.link) <= MAX_PATH or b"\0" in header.link:
            raise ValueError("is a link whose target is empty, too long or holds a NUL byte")
        names.set_target(info, header.link)
    elif header.kind == tar_header.HARD_LINK:
        try:
            return TreeEntry(path, info, hard_link=names.inside(header.link))
        except ValueError as problem:
            raise ValueError(f"is a hard link whose target {problem}") from None
    return TreeEntry(path, info)


class _Source:
    """Reads counted bytes from chunks of any size."""

    def __init__(self, chunks: AsyncIterator[bytes], field: str) -> None:
        self.field = field
        self.offset = 0
        self._chunks = chunks
        self._chunk = b""
        self._position = 0

    async def some(self, most: int) -> bytes:
        while self._position == len(self._chunk):
            chunk = await anext(self._chunks, None)
            if chunk is None:
                raise InvalidArgument.at(
                    self.field, f"ends after {self.offset:,} bytes; it is cut short, or is not a tar archive"
                )
            self._chunk, self._position = chunk, 0
        piece = self._chunk[self._position : self._position + most]
        self._position += len(piece)
        self.offset += len(piece)
        return piece

    async def exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += await self.some(size - len(data))
        return data

    async def finish(self) -> None:
        rest = 0
        async for chunk in self._chunks:
            rest += len(chunk)
            if rest > 16 * MIB:
                raise InvalidArgument.at(self.field, "goes on for over 16 MiB after the archive's end")


async def _inflated(chunks: AsyncIterator[bytes], field: str) -> AsyncGenerator[bytes, None]:
    data = b""
    while len(data) < 3 and (chunk := await anext(chunks, None)) is not None:
        data += chunk
    if not data.startswith(b"\x1f\x8b\x08"):
        yield data
        async for chunk in chunks:
            yield chunk
        return
    inflater = zlib.decompressobj(wbits=31)
    while True:
        try:
            plain = await asyncio.to_thread(inflater.decompress, data, PIECE)
        except zlib.error:
            raise InvalidArgument.at(field, "holds damaged gzip data") from None
        yield plain
        data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if not inflater.eof and len(plain) == PIECE:
            continue
        # Streams may be joined, and tar may pad the last with zeros.
        while not (data := data.lstrip(b"\0") if inflater.eof else data):
            if (chunk := await anext(chunks, None)) is None:
                if inflater.eof:
                    return
                raise InvalidArgument.at(field, "holds gzip data that is cut short")
            data = chunk
        if inflater.eof:
            inflater = zlib.decompressobj(wbits=31)
