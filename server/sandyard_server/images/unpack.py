"""A program that unpacks a layer from stdin, or deletes layers, as root of the sandboxes' id mapping.

It makes a user namespace, prints a line, and waits for one byte while the server maps its ids. It unpacks
inside a chroot, so no name or link in a layer can reach anything else. Its last line is a JSON report.
It is run by its path and imports nothing of the server, to start quickly.
"""

import ctypes
import errno
import gzip
import hashlib
import io
import json
import os
import shutil
import stat
import sys
import tarfile
import zlib
from contextlib import suppress
from typing import IO, Any, Self, cast

import zstandard

#: The layer's files, inside the folder that the server made for it.
ROOT = "fs"

_CHUNK = 1 << 20
_MAX_MEMBERS = 4_000_000
_MAX_DEPTH = 256
_CLONE_NEWUSER = 0x10000000
_NOBODY = 65534
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_XATTR = "SCHILY.xattr."


class BadLayer(Exception):
    pass


CORRUPTION = (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, EOFError)


def decompressed(stream: io.BufferedReader) -> IO[bytes]:
    """Goes by the first bytes, since media types are often wrong."""
    magic = stream.peek(4)[:4]
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream))
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
        return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True, closefd=False)
    return stream


class _Hashing(io.RawIOBase):
    def __init__(self, source: IO[bytes], limit: int) -> None:
        self._source, self._limit = source, limit
        self._hash = hashlib.sha256()
        self.size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        self.size += len(data)
        if self.size > self._limit:
            raise BadLayer(f"it holds more than the limit of {self._limit:,} bytes")
        self._hash.update(data)
        buffer[: len(data)] = data
        return len(data)

    def finish(self) -> str:
        rest = bytearray(_CHUNK)
        while self.readinto(rest):
            pass
        return f"sha256:{self._hash.hexdigest()}"


class _Forward:
    """Lets tarfile treat a pipe as a file. Its own stream mode copies every byte several times."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._position = 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _CHUNK:
            raise BadLayer("a member's header is too large")
        data = self._source.read(size)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise BadLayer("its members overlap")
        while self._position < position:
            if not self.read(min(position - self._position, _CHUNK)):
                raise EOFError("it ends too soon")


class StrictMember(tarfile.TarInfo):
    """By itself tarfile takes a damaged header for the end of the archive."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if any(buf):
                raise tarfile.ReadError(str(error)) from None
            raise


class _Unpacker:
    def __init__(self, uids: int, gids: int, limit: int) -> None:
        self._uids, self._gids, self._limit = uids, gids, limit
        self._parents: dict[str, str] = {}
        self._folder_times: dict[str, float] = {}
        self._whiteouts: list[str] = []
        self._devices: set[str] = set()
        self.opaque: set[str] = set()
        self.size = 0

    def unpack(self, source: IO[bytes]) -> None:
        stream = cast(IO[bytes], _Forward(source))
        with tarfile.TarFile(fileobj=stream, tarinfo=StrictMember, encoding="utf-8") as archive:
            for count, member in enumerate(iter(archive.next, None)):
                if count == _MAX_MEMBERS:
                    raise BadLayer(f"it holds more than {_MAX_MEMBERS:,} files")
                vars(archive)["members"].clear()
                try:
                    self._add(member, archive.extractfile(member) if member.issparse() else stream)
                except (OSError, ValueError, OverflowError) as error:
                    if _is_full(error) or isinstance(error, CORRUPTION):
                        raise
                    reason = getattr(error, "strerror", None) or error
                    raise BadLayer(f"cannot make {member.name[:200]!r}: {reason}") from None
        self._finish()

    def _add(self, member: tarfile.TarInfo, content: Any) -> None:
        parent, name = os.path.split(_inside(member.name))
        if "/.wh..wh." in parent:  # The private folders of AUFS.
            return
        parent = self._parents.get(parent) or self._make_parent(parent)
        path = os.path.join(parent, name)
        if name == _OPAQUE:
            self.opaque.add(parent)
        elif name.startswith(_WHITEOUT):
            hidden = name.removeprefix(_WHITEOUT)
            if hidden in ("", ".", ".."):
                raise BadLayer(f"{member.name[:200]!r} is not a valid whiteout")
            if not hidden.startswith(_WHITEOUT):
                self._whiteouts.append(os.path.join(parent, hidden))
        elif (
            member.ischr() or member.isblk() or (member.islnk() and _inside(member.linkname) in self._devices)
        ):
            self._devices.add(path)
        else:
            try:
                self._make(path, member, content)
            except FileExistsError:
                self._replace(path, member, content)

    def _make_parent(self, parent: str) -> str:
        real = os.path.realpath(parent)
        if real.count("/") > _MAX_DEPTH:
            raise BadLayer(f"its folders are nested more than {_MAX_DEPTH} deep")
        os.makedirs(real, exist_ok=True)
        self._parents[parent] = real
        return real

    def _replace(self, path: str, member: tarfile.TarInfo, content: Any) -> None:
        was_folder = stat.S_ISDIR(os.lstat(path).st_mode)
        if was_folder and member.isdir():
            self._set_attributes(path, member)
            return
        if path == "/":
            raise BadLayer("its root is not a folder")
        if member.islnk() and _inside(member.linkname) == path:
            return
        if was_folder:
            shutil.rmtree(path)
        else:
            os.unlink(path)
        self._parents.clear()
        self._make(path, member, content)

    def _make(self, path: str, member: tarfile.TarInfo, content: Any) -> None:
        if member.islnk():
            try:
                os.link(_inside(member.linkname), path, follow_symlinks=False)
            except FileNotFoundError:
                raise BadLayer(f"{member.name[:200]!r} is a hard link to a file outside the layer") from None
            return
        if member.isreg():
            self._write(path, member.size, content)
        elif member.isdir():
            os.mkdir(path)
        elif member.issym():
            os.symlink(member.linkname, path)
        elif member.isfifo():
            os.mkfifo(path)
        else:
            raise BadLayer(f"{member.name[:200]!r} is of an unknown type")
        self._set_attributes(path, member)

    def _write(self, path: str, size: int, content: Any) -> None:
        with open(path, "xb", buffering=0) as file:
            self.size += max(size, 0)
            if self.size > self._limit:
                raise BadLayer(f"it holds more than the limit of {self._limit:,} bytes")
            while size > 0:
                data = memoryview(content.read(min(size, _CHUNK)))
                if not data:
                    raise EOFError("it ends too soon")
                size -= len(data)
                while data:
                    data = data[file.write(data) :]

    def _set_attributes(self, path: str, member: tarfile.TarInfo) -> None:
        uid, gid = _mapped(member.uid, self._uids), _mapped(member.gid, self._gids)
        os.lchown(path, uid, gid)
        if not member.issym():
            lost = (stat.S_ISUID if uid != member.uid else 0) | (stat.S_ISGID if gid != member.gid else 0)
            os.chmod(path, member.mode & 0o7777 & ~lost)
        for key, value in member.pax_headers.items():
            name = key.removeprefix(_XATTR)
            # A layer must not steer overlayfs.
            wanted = name == "security.capability" or (name.startswith("user.") and ".overlay." not in name)
            if wanted and name != key:
                with suppress(OSError):
                    os.setxattr(path, name, os.fsencode(value), follow_symlinks=False)
        if member.isdir():
            self._folder_times[path] = member.mtime
        else:
            os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)

    def _finish(self) -> None:
        # Whiteouts hide only what lower layers hold, wherever in this one they stand.
        for path in sorted(self._whiteouts):
            if _is_folder(path):
                self.opaque.add(path)
            elif not os.path.lexists(path) and _is_folder(os.path.dirname(path)) and not self._covered(path):
                os.mknod(path, stat.S_IFCHR, 0)
        for path in filter(_is_folder, self.opaque - {"/"}):
            os.setxattr(path, "user.overlay.opaque", b"y")
        for path, time in self._folder_times.items():
            if _is_folder(path):
                os.utime(path, (time, time))

    def _covered(self, path: str) -> bool:
        """Under an opaque folder, overlayfs would list a whiteout as a broken entry."""
        while path != "/":
            path = os.path.dirname(path)
            if path in self.opaque:
                return True
        return False


def _inside(name: str) -> str:
    path = os.path.normpath(name.lstrip("/"))
    if path == ".." or path.startswith("../"):
        raise BadLayer(f"{name[:200]!r} points outside the layer")
    return "/" if path == "." else f"/{path}"


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _mapped(number: int, count: int) -> int:
    if 0 <= number < count:
        return number
    return _NOBODY if count > _NOBODY else 0


def _count_ids(kind: str) -> int:
    """How many ids are mapped, from zero up with no hole."""
    with open(f"/proc/self/{kind}_map", "rb") as table:
        ranges = sorted([int(field) for field in line.split()] for line in table)
    count = 0
    for inside, _, length in ranges:
        count += length if inside == count else 0
    return count


def _become_mapped_root() -> tuple[int, int]:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER):
        raise OSError(ctypes.get_errno(), f"cannot make a user namespace: {os.strerror(ctypes.get_errno())}")
    print("{}", flush=True)
    if not os.read(0, 1):
        sys.exit(1)
    counts = _count_ids("uid"), _count_ids("gid")
    with suppress(PermissionError):  # A single mapped id forbids it.
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    return counts


def _unpack(limit: int) -> dict[str, Any]:
    unpacker = _Unpacker(*_become_mapped_root(), limit)
    os.umask(0o022)
    os.mkdir(ROOT)
    os.chroot(ROOT)
    os.chdir("/")
    packed = _Hashing(sys.stdin.buffer, limit)
    plain = _Hashing(decompressed(io.BufferedReader(packed, _CHUNK)), limit)
    content = io.BufferedReader(plain, _CHUNK)
    if content.peek(1):
        unpacker.unpack(cast(IO[bytes], content))
    return {
        "diff_id": plain.finish(),
        "digest": packed.finish(),
        "size": unpacker.size,
        "hides_lower": "/" in unpacker.opaque,
    }


def _delete(folders: list[str]) -> dict[str, Any]:
    _become_mapped_root()
    for folder in folders:
        with suppress(FileNotFoundError):
            shutil.rmtree(os.path.join(folder, ROOT))
    return {}


def _main(verb: str, *arguments: str) -> dict[str, Any]:
    try:
        return _unpack(int(arguments[0])) if verb == "unpack" else _delete(list(arguments))
    except BadLayer as error:
        return {"failure": "layer", "message": str(error)}
    except CORRUPTION as error:
        return {"failure": "layer", "message": f"it is corrupt or cut short ({error})"}
    except OSError as error:
        return {"failure": "full" if _is_full(error) else "host", "message": error.strerror}


if __name__ == "__main__":
    print(json.dumps(_main(*sys.argv[1:])), flush=True)
