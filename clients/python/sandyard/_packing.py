"""Packs a manifest's local files, and decides what is too big to go in the request."""

import hashlib
import io
import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from sandyard.errors import InvalidArgument
from sandyard.v1.workspace_pb2 import Manifest, ManifestEntry

#: How much content goes in the request itself, which holds at most 4 MiB.
_INLINE_BYTES = 2 << 20


@dataclass(frozen=True)
class Upload:
    """An archive to stage before the manifest is sent. The manifest already has its id."""

    file: IO[bytes]
    size: int


class Packer:
    """The same files give the same bytes, so that a create can be repeated under its request id."""

    def __init__(self) -> None:
        self._packed: list[tuple[IO[bytes], ManifestEntry]] = []

    def close(self) -> None:
        for file, _ in self._packed:
            file.close()

    def add_local(self, where: str, entry: ManifestEntry, root: Path, exclude: list[str]) -> None:
        try:
            with self._archive(entry, single_file=not root.is_dir()) as archive:
                pending = ["."]
                for name in pending:
                    pending += _add(archive, root / name, name if root.is_dir() else "file", exclude)
        except OSError as error:
            problem = f"cannot read {error.filename or root}: {error.strerror or error}"
            raise InvalidArgument.at(where, problem) from error

    def finish(self, manifest: Manifest) -> list[Upload]:
        """The smallest things go in the request, and the rest is staged."""
        room = _INLINE_BYTES
        for entry in sorted((entry for entry in manifest.entries if entry.text or entry.data), key=_size):
            if _size(entry) <= room:
                room -= _size(entry)
                continue
            content = entry.data or entry.text.encode()
            member = tarfile.TarInfo("file")
            member.size = len(content)
            with self._archive(entry, single_file=True) as archive:
                archive.addfile(member, io.BytesIO(content))
        uploads = []
        for file, entry in sorted(self._packed, key=lambda packed: packed[0].tell()):
            size = file.tell()
            file.seek(0)
            if size <= room:
                room -= size
                entry.archive.tar = file.read()
                file.close()
                continue
            digest = hashlib.sha256()
            while piece := file.read(1 << 20):
                digest.update(piece)
            entry.archive.staged_id = f"sha256:{digest.hexdigest()}"
            file.seek(0)
            uploads.append(Upload(file, size))
        return uploads

    @contextmanager
    def _archive(self, entry: ManifestEntry, *, single_file: bool) -> Iterator[tarfile.TarFile]:
        file = tempfile.SpooledTemporaryFile(max_size=256 << 10)  # noqa: SIM115
        self._packed.append((file, entry))
        entry.archive.single_file = single_file
        yield tarfile.TarFile(fileobj=file, mode="w", copybufsize=1 << 20)
        # Closing would pad it to 10 KiB, and a manifest can hold thousands of small archives.
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _size(entry: ManifestEntry) -> int:
    return entry.ByteSize()


def _add(archive: tarfile.TarFile, path: Path, name: str, exclude: list[str]) -> list[str]:
    """Returns the children that are not excluded. Sockets and devices are left out."""
    member = archive.gettarinfo(path, name)
    if member is None or member.ischr() or member.isblk():
        return []
    # Whole seconds need no extended header, which would double the work for each file.
    member.mtime = int(member.mtime)
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    if member.isreg():
        with path.open("rb") as content:
            archive.addfile(member, content)
    else:
        archive.addfile(member)
    children = (
        [f"{name}/{child}".removeprefix("./") for child in sorted(os.listdir(path))] if member.isdir() else []
    )
    return [child for child in children if not any(_excludes(pattern, child) for pattern in exclude)]


def _excludes(pattern: str, name: str) -> bool:
    """As in `.gitignore`, a pattern with no inner slash matches at any depth."""
    pattern = pattern.rstrip("/")
    if pattern.startswith("**/"):
        return fnmatchcase(name, pattern[3:]) or fnmatchcase(name, pattern[1:])
    if "/" in pattern:
        return fnmatchcase(name, pattern.removeprefix("./").lstrip("/"))
    return fnmatchcase(name.rpartition("/")[2], pattern)
