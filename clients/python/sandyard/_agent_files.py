"""Packs a local folder, or files given by path, for the agent calls."""

import fnmatch
import io
import os
import tarfile
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TypeAlias

from sandyard._sources import as_bytes
from sandyard.errors import InvalidArgument
from sandyard.v1.agent_pb2 import FileSet

#: A local folder, contents by relative path, or the protocol's own form.
Files: TypeAlias = str | os.PathLike[str] | Mapping[str, str | bytes] | FileSet

#: Leaves room for the rest of a request.
INLINE_BYTES = 1 << 20
IGNORE_FILE = ".sandyardignore"
_ALWAYS_IGNORED = (".git", ".venv", "__pycache__")


def pack(files: str | os.PathLike[str] | Mapping[str, str | bytes]) -> IO[bytes]:
    """Returns a tar archive, positioned at its end. The caller closes it."""
    spool = tempfile.SpooledTemporaryFile(INLINE_BYTES)  # noqa: SIM115
    try:
        with tarfile.open(fileobj=spool, mode="w") as archive:
            if isinstance(files, Mapping):
                for path, content in files.items():
                    _add_content(archive, path, as_bytes(content))
            else:
                _add_folder(archive, Path(files))
    except BaseException:
        spool.close()
        raise
    return spool


def _add_content(archive: tarfile.TarFile, path: str, data: bytes) -> None:
    member = tarfile.TarInfo(path)
    member.size, member.mtime, member.mode = (
        len(data),
        int(time.time()),
        0o755 if data[:2] == b"#!" else 0o644,
    )
    archive.addfile(member, io.BytesIO(data))


def _add_folder(archive: tarfile.TarFile, folder: Path) -> None:
    if not folder.is_dir():
        raise InvalidArgument.at("folder", f"{folder} is not a folder")
    patterns = [*_ALWAYS_IGNORED, *_read_patterns(folder / IGNORE_FILE)]

    def choose(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        names = (member.name, f"/{member.name}", member.name.rpartition("/")[2])
        if member.isdev() or any(
            fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns
        ):
            return None
        member.mtime = int(member.mtime)
        return member

    for child in sorted(folder.iterdir()):
        archive.add(child, child.name, filter=choose)


def _read_patterns(path: Path) -> list[str]:
    if not path.is_file():
        return []
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    lines = [line.strip() for line in text.splitlines()]
    if any(line.startswith("!") for line in lines):
        raise InvalidArgument.at(IGNORE_FILE, "patterns that start with `!` are not supported")
    return [
        line.removeprefix("./").removeprefix("**/").rstrip("/") for line in lines if line and line[0] != "#"
    ]


def default_name(files: Files) -> str:
    """A folder's own name, made fit to be an agent's."""
    if not isinstance(files, str | os.PathLike):
        return ""
    name = "".join(
        char if (char.isascii() and char.isalnum()) or char in "._" else "-"
        for char in Path(files).resolve().name
    )
    return name.lstrip("._-")[:64] or "agent"
