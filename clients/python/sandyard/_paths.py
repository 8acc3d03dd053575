"""Paths in a sandbox, and what lies at them. A name that is not UTF-8 is a `str` with surrogate escapes."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from google.protobuf.timestamp_pb2 import Timestamp

from sandyard._command import user_text
from sandyard._fields import build, enum_word
from sandyard.errors import InvalidArgument
from sandyard.v1 import file_pb2
from sandyard.v1.file_service_pb2 import FileAttributes

RemotePath = str | bytes | os.PathLike[str]
LocalPath = str | os.PathLike[str]
User = str | int | None


def path_fields(path: RemotePath, field: str = "path") -> dict[str, Any]:
    """The plain field, or its `raw_` twin if the path is not UTF-8."""
    try:
        name = os.fspath(path)
        raw = name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
    except (TypeError, UnicodeError):
        raise InvalidArgument.at(field, f"{path!r} is not a path") from None
    try:
        return {field: raw.decode()}
    except UnicodeError:
        return {f"raw_{field}": raw}


def attributes(mode: int | None, owner: User, modified: datetime | None = None) -> FileAttributes:
    moment = None
    if modified is not None:
        moment = Timestamp()
        moment.FromDatetime(modified.astimezone(UTC))
    return build(FileAttributes, mode=mode, owner=user_text(owner), modify_time=moment)


def _exact(text: str, raw: bytes) -> str:
    return raw.decode(errors="surrogateescape") if raw else text


@dataclass(frozen=True, slots=True)
class FileInfo:
    name: str
    #: `file`, `directory`, `symlink`, `fifo` or `other`.
    type: str
    size: int
    mode: int
    uid: int
    gid: int
    modified_ns: int
    link_target: str | None

    @classmethod
    def of(cls, info: file_pb2.FileInfo) -> Self:
        return cls(
            _exact(info.name, info.raw_name),
            enum_word(file_pb2.FileType, info.type),
            info.size,
            info.mode,
            info.uid,
            info.gid,
            info.modify_time.seconds * 10**9 + info.modify_time.nanos,
            _exact(info.link_target, info.raw_link_target) or None,
        )

    @property
    def is_dir(self) -> bool:
        return self.type == "directory"

    @property
    def modified(self) -> datetime:
        return datetime.fromtimestamp(self.modified_ns / 1e9, UTC)


@dataclass(frozen=True, slots=True)
class FileChange:
    #: `ready`, `created`, `modified`, `removed`, or `overflow` if changes were missed.
    kind: str
    #: Relative to the watched folder.
    path: str
    is_dir: bool

    @classmethod
    def of(cls, change: file_pb2.FileChange) -> Self:
        kind = enum_word(file_pb2.FileChange.Kind, change.kind)
        return cls(kind, _exact(change.path, change.raw_path), change.is_directory)
