"""Unpacks a sandbox's archive on the caller's machine, and trusts nothing in it.

Every step down a path is an `openat` that refuses links, so nothing lands outside the folder.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from sandyard._fields import new_id
from sandyard._pack import note_skipped
from sandyard._paths import LocalPath
from sandyard.errors import DataLoss
from sandyard.v1.file_service_pb2 import TreeSummary

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# No set-id or sticky bits, and nothing that other users may write.
_MODE_MASK = 0o755


def unpack(archive: IO[bytes], folder: LocalPath, summary: TreeSummary, *, outside_links: bool) -> None:
    """Lays the archive over `folder`, and adds what it leaves out to `summary`."""
    root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    folders: list[tuple[list[str], tarfile.TarInfo]] = []
    name = "."
    try:
        with tarfile.open(fileobj=archive, mode="r:", encoding="utf-8") as members:
            for member in members:
                name = member.name
                if not (steps := _steps(name)):
                    continue
                if reason := _reason_to_skip(member, len(steps) - 1, outside_links):
                    note_skipped(summary, name, reason)
                    continue
                with _descend(root, steps[:-1]) as parent:
                    if member.isdir():
                        _make_folder(parent, steps[-1])
                        folders.append((steps, member))
                    else:
                        _replace(members, member, root, parent, steps[-1])
        # Last, since filling a folder changes its time, and its mode may forbid that.
        for steps, member in reversed(folders):
            with _descend(root, steps) as inside:
                _set_attributes(inside, member)
    except tarfile.TarError as error:
        raise DataLoss(f"the sandbox's archive is corrupt at {name!r}: {error}") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.join(folder, name)) from None
    finally:
        os.close(root)


def _steps(name: str) -> list[str]:
    steps = [step for step in name.split("/") if step not in ("", ".")]
    if name.startswith("/") or ".." in steps or "\0" in name:
        raise DataLoss(f"the sandbox's archive names {name!r}, which is outside its folder")
    return steps


def _reason_to_skip(member: tarfile.TarInfo, depth: int, outside_links: bool) -> str | None:
    if member.issym():
        steps = [step for step in member.linkname.split("/") if step not in ("", ".")]
        ups = steps.count("..")
        # A `..` after a name could climb out of wherever another link leads.
        inside = not member.linkname.startswith("/") and ups <= depth and steps[:ups] == [".."] * ups
        return None if inside or outside_links else "it is a link that may lead outside the folder"
    return None if member.isdir() or member.isreg() or member.islnk() else "it is a pipe or a device"


@contextmanager
def _descend(root: int, steps: list[str]) -> Iterator[int]:
    current = os.dup(root)
    try:
        for step in steps:
            try:
                deeper = os.open(step, _FOLDER, dir_fd=current)
            except FileNotFoundError:
                os.mkdir(step, dir_fd=current)
                deeper = os.open(step, _FOLDER, dir_fd=current)
            current, above = deeper, current
            os.close(above)
        yield current
    finally:
        os.close(current)


def _make_folder(parent: int, name: str) -> None:
    with suppress(FileNotFoundError):
        mode = os.lstat(name, dir_fd=parent).st_mode
        if stat.S_ISDIR(mode):
            if mode & 0o700 != 0o700:
                os.chmod(name, stat.S_IMODE(mode) | 0o700, dir_fd=parent)
            return
        os.unlink(name, dir_fd=parent)
    os.mkdir(name, 0o700, dir_fd=parent)


def _replace(members: tarfile.TarFile, member: tarfile.TarInfo, root: int, parent: int, name: str) -> None:
    draft = f".sandyard-{new_id()}"
    try:
        if member.issym():
            os.symlink(member.linkname, draft, dir_fd=parent)
        elif member.islnk():
            *above, first = _steps(member.linkname) or ["."]
            with _descend(root, above) as holder:
                if not stat.S_ISREG(os.lstat(first, dir_fd=holder).st_mode):
                    raise tarfile.TarError("a hard link to something that is not a file")
                os.link(first, draft, src_dir_fd=holder, dst_dir_fd=parent, follow_symlinks=False)
        else:
            content = members.extractfile(member)
            assert content is not None
            with open(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb"
            ) as file:
                shutil.copyfileobj(content, file)
                file.flush()
                _set_attributes(file.fileno(), member)
        os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=parent)


def _set_attributes(descriptor: int, member: tarfile.TarInfo) -> None:
    os.fchmod(descriptor, member.mode & _MODE_MASK)
    with suppress(OverflowError, ValueError):
        os.utime(descriptor, (member.mtime, member.mtime))
