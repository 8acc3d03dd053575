"""Writes and reads the tar archive of a backup, in which owners are a sandbox's ids and not the host's.

Each step starts at an open folder and follows no link, since sandboxes wrote these files and may still do.
"""

import errno
import os
import stat
import struct
import tarfile
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import IO, Any

#: By name: the same again for a part of a folder, None for all of it, or the path of a stand-in.
Selection = dict[str, Any]
#: Translates an id. The second argument is 0 for a uid and 1 for a gid.
Translate = Callable[[int, int], int]

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_XATTR = "SCHILY.xattr."
_CAPABILITY = "security.capability"
_KEPT_XATTRS = ("user.", "system.posix_acl_", _CAPABILITY)
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    # An overlay's record of a deletion. Nothing here can make a real device.
    stat.S_IFCHR: tarfile.CHRTYPE,
}
_PIECE = 1 << 20
#: Past this, tar readers disagree about a sparse member.
_MOST_SPARSE_DATA = 8**11 - 1


class Packer:
    def __init__(self, output: IO[bytes], translate: Translate) -> None:
        self._output = output
        self._translate = translate
        self._first_names: dict[tuple[int, int], str] = {}

    def pack(self, folder: int, selection: Selection) -> None:
        self._add_children(folder, "", selection)
        self._output.write(bytes(2 * tarfile.BLOCKSIZE))

    def _add_children(self, folder: int, prefix: str, selection: Selection | None) -> None:
        for name, part in (selection or dict.fromkeys(os.listdir(folder))).items():
            try:
                if isinstance(part, str):
                    self._add(folder, part, prefix + name, None)
                else:
                    self._add(folder, name, prefix + name, part)
            except OSError as error:
                # A workspace that is in use can change at any moment, and an agent's object can expire.
                changed = error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL)
                if not (changed and prefix.startswith(("workspace/", "agents/"))):
                    error.filename2 = error.filename2 or prefix + name
                    raise

    def _add(self, folder: int, name: str, path: str, selection: Selection | None) -> None:
        found = os.stat(name, dir_fd=folder, follow_symlinks=False)
        if stat.S_IFMT(found.st_mode) not in _TYPES:
            return None
        member = tarfile.TarInfo(path)
        member.type, member.mode = _TYPES[stat.S_IFMT(found.st_mode)], stat.S_IMODE(found.st_mode)
        member.uid, member.gid = self._translate(found.st_uid, 0), self._translate(found.st_gid, 1)
        member.mtime = max(0, int(found.st_mtime))
        records = member.pax_headers = {"mtime": f"{Decimal(found.st_mtime_ns).scaleb(-9):f}"}
        if member.issym():
            member.linkname = os.readlink(name, dir_fd=folder)
        elif member.isreg() and found.st_nlink > 1 and (found.st_dev, found.st_ino) in self._first_names:
            member.type, member.linkname = tarfile.LNKTYPE, self._first_names[found.st_dev, found.st_ino]
        if not (member.isreg() or member.isdir()):
            return self._write_header(member)
        file = os.open(name, _FOLDER if member.isdir() else _FILE, dir_fd=folder)
        try:
            for key, value in _read_xattrs(file):
                records[_XATTR + key] = os.fsdecode(_translate_xattr(key, value, self._translate))
            if member.isdir():
                self._write_header(member)
                return self._add_children(file, f"{path}/", selection)
            if found.st_nlink > 1:
                self._first_names[found.st_dev, found.st_ino] = path
            return self._write_file(member, records, file, os.fstat(file))
        finally:
            os.close(file)

    def _write_file(
        self, member: tarfile.TarInfo, records: dict[str, str], file: int, found: os.stat_result
    ) -> None:
        if not stat.S_ISREG(found.st_mode):
            return
        extents = [(0, found.st_size)]
        if found.st_blocks * 512 + _PIECE < found.st_size and found.st_blocks * 512 < _MOST_SPARSE_DATA:
            extents = [*_extents(file, found.st_size), (found.st_size, 0)]
            records["GNU.sparse.size"] = str(found.st_size)
            records["GNU.sparse.numblocks"] = str(len(extents))
            records["GNU.sparse.map"] = ",".join(f"{start},{length}" for start, length in extents)
        member.size = sum(length for _, length in extents)
        self._write_header(member)
        for start, length in extents:
            for offset in range(0, length, _PIECE):
                size = min(_PIECE, length - offset)
                self._output.write(os.pread(file, size, start + offset).ljust(size, b"\0"))
        self._output.write(bytes(-member.size % tarfile.BLOCKSIZE))

    def _write_header(self, member: tarfile.TarInfo) -> None:
        self._output.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))


def _extents(file: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = min(size, os.lseek(file, end, os.SEEK_DATA))
            end = min(size, os.lseek(file, start, os.SEEK_HOLE))
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        yield start, end - start


def _read_xattrs(file: int) -> list[tuple[str, bytes]]:
    try:
        names = os.listxattr(file) if hasattr(os, "listxattr") else []
    except OSError:
        return []
    return [(name, os.getxattr(file, name)) for name in names if name.startswith(_KEPT_XATTRS)]


def _translate_xattr(name: str, value: bytes, translate: Translate) -> bytes:
    if name == _CAPABILITY and len(value) >= 20:
        # Revision 3 names the root that the capabilities count for. Revision 2 means the reader's own.
        root = translate(struct.unpack_from("<I", value, 20)[0] if len(value) == 24 else 0, 0)
        return (
            value[:3] + (b"\3" if root else b"\2") + value[4:20] + (struct.pack("<I", root) if root else b"")
        )
    if name.startswith("system.posix_acl_"):
        user, group = 0x2, 0x8
        return value[:4] + b"".join(
            struct.pack("<HHI", tag, rights, translate(who, tag == group) if tag in (user, group) else who)
            for tag, rights, who in struct.iter_unpack("<HHI", value[4:])
        )
    return value


def unpack(archive: IO[bytes], root: int, translator: Callable[[str], Translate]) -> None:
    """Members come depth first, so one whose folder is not on the way to the last is refused."""
    way: list[tuple[int, tarfile.TarInfo]] = []

    def leave() -> None:
        folder, member = way.pop()
        _set_attributes(folder, member, translator(member.name))
        os.close(folder)

    with tarfile.open(fileobj=archive, mode="r:", encoding="utf-8") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            parent, _, name = member.name.rpartition("/")
            while way and way[-1][1].name != parent:
                leave()
            if name in ("", ".", "..") or member.name != (f"{way[-1][1].name}/{name}" if way else name):
                raise ValueError(f"the member {member.name[:200]!r} is out of place")
            folder = way[-1][0] if way else root
            if member.isdir():
                os.mkdir(name, 0o700, dir_fd=folder)
                way.append((os.open(name, _FOLDER, dir_fd=folder), member))
            elif member.islnk():
                _link(root, member.linkname, folder, name)
            else:
                _make_leaf(archive, folder, name, member, translator(member.name))
    while way:
        leave()


def _link(root: int, first: str, folder: int, name: str) -> None:
    *parents, source = first.split("/")
    if ".." in parents:
        raise ValueError(f"the hard link to {first[:200]!r} leads outside")
    here = os.dup(root)
    try:
        for parent in parents:
            os.dup2(step := os.open(parent, _FOLDER, dir_fd=here), here)
            os.close(step)
        os.link(source, name, src_dir_fd=here, dst_dir_fd=folder, follow_symlinks=False)
    finally:
        os.close(here)


def _make_leaf(
    archive: IO[bytes], folder: int, name: str, member: tarfile.TarInfo, translate: Translate
) -> None:
    if member.isreg():
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
            archive.seek(member.offset_data)
            extents: Any = member.sparse or [(0, member.size)]
            for start, length in extents:
                file.seek(start)
                for offset in range(0, length, _PIECE):
                    file.write(archive.read(min(_PIECE, length - offset)))
            file.truncate(member.size)
            return _set_attributes(file.fileno(), member, translate)
    if member.issym():
        os.symlink(member.linkname, name, dir_fd=folder)
    else:
        os.mknod(name, stat.S_IFCHR if member.ischr() else stat.S_IFIFO, 0, dir_fd=folder)
        os.chmod(name, member.mode & 0o777, dir_fd=folder)
    os.chown(name, translate(member.uid, 0), translate(member.gid, 1), dir_fd=folder, follow_symlinks=False)
    return os.utime(name, ns=_times(member), dir_fd=folder, follow_symlinks=False)


def _set_attributes(file: int, member: tarfile.TarInfo, translate: Translate) -> None:
    os.fchown(file, translate(member.uid, 0), translate(member.gid, 1))
    for record, value in member.pax_headers.items():
        if record.startswith(_XATTR) and (name := record.removeprefix(_XATTR)).startswith(_KEPT_XATTRS):
            os.setxattr(file, name, _translate_xattr(name, os.fsencode(value), translate))
    os.fchmod(file, member.mode)
    os.utime(file, ns=_times(member))


def _times(member: tarfile.TarInfo) -> tuple[int, int]:
    modified = int(Decimal(member.pax_headers.get("mtime", member.mtime)).scaleb(9))
    return modified, modified
