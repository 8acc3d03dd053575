"""Streams a folder of the caller's as a tar archive."""

import os
import stat
import tarfile
from collections.abc import Collection, Iterator

from sandyard._paths import LocalPath
from sandyard._sources import PIECE_BYTES
from sandyard.errors import Aborted
from sandyard.v1.file_service_pb2 import TreeSummary

_MAX_NAMED_SKIPS = 100
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def note_skipped(summary: TreeSummary, path: str, reason: str) -> None:
    summary.skipped_count += 1
    if len(summary.skipped) < _MAX_NAMED_SKIPS:
        summary.skipped.add(path=os.fsencode(path).decode(errors="replace"), reason=reason)


def pack(folder: LocalPath, exclude: Collection[str], left_out: TreeSummary) -> Iterator[bytes]:
    """Links stay links. Sockets and devices are noted in `left_out`."""
    left_out.Clear()
    batch = bytearray()
    for part in _parts(os.fspath(folder), {os.path.normpath(path) for path in exclude}, left_out):
        batch += part
        if len(batch) >= PIECE_BYTES // 2:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch) + bytes(2 * tarfile.BLOCKSIZE)


def _parts(root: str, exclude: set[str], left_out: TreeSummary) -> Iterator[bytes]:
    first_names: dict[tuple[int, int], str] = {}
    pending = sorted(os.listdir(root), reverse=True)
    while pending:
        if (name := pending.pop()) in exclude:
            continue
        path = os.path.join(root, name)
        found = os.lstat(path)
        if (kind := _TYPES.get(stat.S_IFMT(found.st_mode))) is None:
            note_skipped(left_out, name, "it is a socket or a device")
            continue
        member = tarfile.TarInfo(name)
        member.type, member.mode, member.mtime = kind, stat.S_IMODE(found.st_mode), int(found.st_mtime)
        member.uid, member.gid = found.st_uid, found.st_gid
        if member.isdir():
            pending += [f"{name}/{child}" for child in sorted(os.listdir(path), reverse=True)]
        elif member.issym():
            member.linkname = os.readlink(path)
        elif member.isreg():
            first = first_names.setdefault((found.st_dev, found.st_ino), name) if found.st_nlink > 1 else name
            if first == name:
                member.size = found.st_size
            else:
                member.type, member.linkname = tarfile.LNKTYPE, first
        yield member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if member.size:
            yield from _content(path, member.size)


def _content(path: str, size: int) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        remaining = size
        while remaining:
            data = file.read(min(remaining, PIECE_BYTES // 2))
            if not data:
                raise Aborted(f"{path} shrank while it was being read")
            remaining -= len(data)
            yield data
    yield bytes(-size % tarfile.BLOCKSIZE)
