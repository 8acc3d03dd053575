"""Reads a folder of the server's host as tree members, off the event loop."""

import asyncio
import os
import stat
from collections.abc import AsyncGenerator, Generator, Iterator
from pathlib import Path

from sandyard.errors import FailedPrecondition
from sandyard.v1.file_pb2 import (
    FILE_TYPE_DIRECTORY,
    FILE_TYPE_FIFO,
    FILE_TYPE_FILE,
    FILE_TYPE_SYMLINK,
    FileInfo,
)
from sandyard_server.providers.connection import TreeEntry
from sandyard_server.workspace import names
from sandyard_server.workspace.tar import PIECE

Member = TreeEntry | bytes

_TYPES = {
    stat.S_IFREG: FILE_TYPE_FILE,
    stat.S_IFDIR: FILE_TYPE_DIRECTORY,
    stat.S_IFLNK: FILE_TYPE_SYMLINK,
    stat.S_IFIFO: FILE_TYPE_FIFO,
}
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
_MAX_DEPTH = 256


async def read_host_tree(root: Path) -> AsyncGenerator[Member, None]:
    """Leaves out sockets and devices. `root` must hold no link, and none is followed below it."""
    walk = _walk(root)
    step: asyncio.Future[list[Member]] | None = None
    try:
        while True:
            step = asyncio.ensure_future(asyncio.to_thread(_batch, walk))
            if not (members := await asyncio.shield(step)):
                return
            for member in members:
                yield member
    finally:
        if step is not None and not step.done():
            await asyncio.wait([step])
        walk.close()


def _batch(walk: Iterator[Member]) -> list[Member]:
    members, size = [], 0
    for member in walk:
        members.append(member)
        size += len(member) if isinstance(member, bytes) else 1024
        if size >= PIECE:
            break
    return members


def _walk(root: Path) -> Generator[Member, None, None]:
    """Goes by descriptors, since a sandbox that has the folder bound can swap any part for a link."""
    parent = os.open("/", _OPEN)
    try:
        for part in root.parts[1:-1]:
            above, parent = parent, os.open(part, getattr(os, "O_PATH", _OPEN) | os.O_NOFOLLOW, dir_fd=parent)
            os.close(above)
        yield from _visit(parent, os.fsencode(root.name or "."), b".", {})
    except OSError as error:
        raise FailedPrecondition(f"cannot read {root}: {error.strerror}") from error
    finally:
        os.close(parent)


def _visit(parent: int, name: bytes, path: bytes, seen: dict[tuple[int, int], bytes]) -> Iterator[Member]:
    opened = None
    try:
        status = os.lstat(name, dir_fd=parent)
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            opened = os.open(name, _OPEN, dir_fd=parent)
            status = os.fstat(opened)
        if (kind := _TYPES.get(stat.S_IFMT(status.st_mode))) is None:
            return
        if path == b"." and kind != FILE_TYPE_DIRECTORY:
            raise FailedPrecondition(f"{names.shown(name)} is not a folder")
        info = FileInfo(type=kind, mode=stat.S_IMODE(status.st_mode), uid=status.st_uid, gid=status.st_gid)
        info.modify_time.seconds, info.modify_time.nanos = divmod(status.st_mtime_ns, 10**9)
        if opened is None or kind == FILE_TYPE_FIFO:
            if kind == FILE_TYPE_SYMLINK:
                names.set_target(info, os.readlink(name, dir_fd=parent))
            yield TreeEntry(path, info)
        elif kind == FILE_TYPE_DIRECTORY:
            if path.count(b"/") >= _MAX_DEPTH:
                raise FailedPrecondition(f"{names.shown(path)} is over {_MAX_DEPTH} folders deep")
            yield TreeEntry(path, info)
            for child in sorted(map(os.fsencode, os.listdir(opened))):
                yield from _visit(opened, child, names.join(path, child), seen)
        elif status.st_nlink > 1 and (first := seen.setdefault((status.st_dev, status.st_ino), path)) != path:
            yield TreeEntry(path, info, hard_link=first)
        else:
            info.size = status.st_size
            yield TreeEntry(path, info)
            yield from _content(opened, status.st_size, path)
    except OSError as error:
        raise FailedPrecondition(f"cannot read {names.shown(path)}: {error.strerror}") from error
    finally:
        if opened is not None:
            os.close(opened)


def _content(file: int, size: int, path: bytes) -> Iterator[bytes]:
    while size:
        if not (piece := os.read(file, min(size, PIECE))):
            raise FailedPrecondition(f"{names.shown(path)} shrank while it was read")
        size -= len(piece)
        yield piece
