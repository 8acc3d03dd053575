"""Files on the wire."""

import os
import stat
import struct
from collections.abc import AsyncIterable

from sandyard.errors import InvalidArgument
from sandyard.v1 import file_pb2
from sandyard.v1.file_pb2 import FileChange, FileInfo
from sandyard_server.providers.connection import Attributes, FileAccess, TreeEntry
from sandyard_server.providers.guest.channel import Channel
from sandyard_server.providers.guest.wire import (
    CHUNK,
    HEADER,
    Fields,
    Frame,
    blob,
    frame,
    nonsense,
    text,
    texts,
)

_INFO = struct.Struct("<IIIQqI")
_ATTRIBUTES = struct.Struct("<?I?qI")
_CHANGE = struct.Struct("<B?")
_PATH_MAX = 4096
_TYPES = {
    stat.S_IFREG: file_pb2.FILE_TYPE_FILE,
    stat.S_IFDIR: file_pb2.FILE_TYPE_DIRECTORY,
    stat.S_IFLNK: file_pb2.FILE_TYPE_SYMLINK,
    stat.S_IFIFO: file_pb2.FILE_TYPE_FIFO,
}
_FORMATS = {kind: bits for bits, kind in _TYPES.items()}
_CHANGES = {kind: kind for kind in FileChange.Kind.values() if kind}
# A Timestamp holds the years 1 to 9999, and a file's time can be anything.
_EARLIEST, _LATEST = -62135596800, 253402300799


def encode_target(access: FileAccess, path: bytes) -> bytes:
    """The start of every file request."""
    if len(path) >= _PATH_MAX or b"\0" in path or not path.startswith(b"/"):
        raise InvalidArgument.at("path", "must be absolute, under 4,096 bytes and free of NUL bytes")
    grants = [(b"w" if grant.writable else b"r") + _tidy(grant.path) for grant in access.grants or ()]
    return text(access.user) + bytes([access.grants is not None]) + texts(grants) + text(path)


def _tidy(path: bytes) -> bytes:
    return b"/" + os.path.normpath(path).lstrip(b"/")


def encode_attributes(attributes: Attributes) -> bytes:
    mode, time = attributes.mode, attributes.modified_ns
    numbers = _ATTRIBUTES.pack(
        mode is not None, mode or 0, time is not None, *divmod(time or 0, 1_000_000_000)
    )
    return numbers + text(attributes.owner or "")


def _shown(raw: bytes) -> tuple[str, bytes]:
    """A name as text, and its exact bytes if the text is not exact."""
    try:
        return raw.decode(), b""
    except UnicodeDecodeError:
        return raw.decode(errors="replace"), raw


def _is_below(path: bytes) -> bool:
    return b"\0" not in path and not {b"", b".", b".."}.intersection(path.split(b"/"))


def decode_info(fields: Fields, name: bytes) -> FileInfo:
    mode, uid, gid, size, seconds, nanos = fields.numbers(_INFO)
    kind = _TYPES.get(mode & 0o170000, file_pb2.FILE_TYPE_OTHER)
    info = FileInfo(type=kind, size=size, mode=mode & 0o7777, uid=uid, gid=gid)
    info.name, info.raw_name = _shown(name)
    info.modify_time.seconds = min(max(seconds, _EARLIEST), _LATEST)
    info.modify_time.nanos = min(nanos, 999_999_999)
    if target := fields.blob(_PATH_MAX):
        info.link_target, info.raw_link_target = _shown(target)
    return info


def decode_info_of(path: bytes, payload: bytes) -> FileInfo:
    return decode_info(Fields(payload), os.path.basename(path.rstrip(b"/")) or b"/")


def decode_entry(payload: bytes) -> TreeEntry:
    fields = Fields(payload)
    path, hard_link, skipped = fields.blob(_PATH_MAX + 256), fields.blob(_PATH_MAX), fields.text()
    if (path != b"." and not _is_below(path)) or (hard_link and not _is_below(hard_link)):
        raise nonsense("a path that leaves its tree")
    return TreeEntry(path, decode_info(fields, path.rpartition(b"/")[2]), hard_link, skipped)


def content_size(entry: TreeEntry) -> int:
    """How many bytes follow an entry."""
    has_content = entry.info.type == file_pb2.FILE_TYPE_FILE and not entry.hard_link and not entry.skipped
    return entry.info.size if has_content else 0


def decode_change(payload: bytes) -> FileChange:
    fields = Fields(payload)
    kind, is_directory = fields.numbers(_CHANGE)
    path = fields.blob(_PATH_MAX + 256)
    if kind not in _CHANGES or (path not in (b"", b".") and not _is_below(path)):
        raise nonsense("a change that cannot be")
    change = FileChange(kind=_CHANGES[kind], is_directory=is_directory)
    change.path, change.raw_path = _shown(path)
    return change


def _encode_entry(entry: TreeEntry) -> bytes:
    info = entry.info
    for path in (entry.path, entry.hard_link or b"."):
        if len(path) >= _PATH_MAX or (path != b"." and not _is_below(path)):
            raise InvalidArgument(f"the member {path[:200]!r} is not a plain path inside the tree")
    if info.type not in _FORMATS and not entry.hard_link:
        raise InvalidArgument(f"the member {entry.path[:200]!r} is not a file, folder, link or named pipe")
    time = info.modify_time
    return b"".join(
        (
            text(entry.path),
            text(entry.hard_link),
            bytes([info.HasField("modify_time")]),
            _INFO.pack(
                _FORMATS.get(info.type, stat.S_IFREG) | info.mode & 0o7777,
                *(info.uid, info.gid, content_size(entry), time.seconds, time.nanos),
            ),
            blob((info.raw_link_target or info.link_target.encode()) + b"\0"),
        )
    )


class Upload:
    """Sends frames to a file job, small ones together, and stops early if the job has failed."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pending = bytearray()

    async def data(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK):
            piece = memoryview(data)[start : start + CHUNK]
            self._pending += HEADER.pack(len(piece), Frame.DATA)
            if len(self._pending) + len(piece) < CHUNK // 4:
                self._pending += piece
            else:
                await self._flush()
                await self._channel.send(piece)

    async def members(self, members: AsyncIterable[TreeEntry | bytes]) -> None:
        owed, path = 0, b""
        async for member in members:
            if not isinstance(member, TreeEntry):
                owed -= len(member)
                if owed < 0:
                    break
                await self.data(member)
            elif owed:
                break
            elif not member.skipped:
                owed, path = content_size(member), member.path
                self._pending += frame(Frame.ENTRY, _encode_entry(member))
                if len(self._pending) >= CHUNK // 4:
                    await self._flush()
        if owed:
            raise InvalidArgument(f"the content of member {path[:200]!r} does not have its stated size")

    async def commit(self) -> bytes:
        self._pending += frame(Frame.DONE)
        await self._flush()
        return await self._channel.expect(Frame.DONE)

    async def _flush(self) -> None:
        self._channel.raise_if_failed()
        pending, self._pending = self._pending, bytearray()
        await self._channel.send(memoryview(pending))
