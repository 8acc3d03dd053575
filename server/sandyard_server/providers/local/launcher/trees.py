"""Copies and removes trees that a sandbox wrote. Each step starts at an open folder and follows no link."""

import errno
import fcntl
import os
import stat
from collections.abc import Collection
from contextlib import ExitStack, suppress

MAX_DEPTH = 2048
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_REFLINK = 0x40049409
_OVERLAY, _OPAQUE = "user.overlay.", "user.overlay.opaque"
# The overlay's other marks describe the mount that wrote them.
_KEPT_ATTRIBUTES = (_OPAQUE, "user.overlay.overlay.", "system.posix_acl_", "security.capability")
_MAX_REPORTED = 1000
_QUICK_ENTRIES, _QUICK_BYTES = 32, 64 << 10


def remove(path: str, *, only_if_quick: bool = False) -> None:
    """Works at any depth with one open folder. What does not exist is removed already.

    With `only_if_quick` it raises BlockingIOError, part of the way through, at a tree that is not tiny.
    """
    try:
        folder = os.open(os.path.dirname(path), _FOLDER)
    except FileNotFoundError:
        return
    here = os.fstat(folder)
    names = [os.path.basename(path)]
    steps = 0
    above: list[tuple[os.stat_result, list[str]]] = []
    try:
        while names or above:
            if not names:
                here, names = above.pop()
                folder = _step(folder, "..")
                if not os.path.samestat(here, os.fstat(folder)):
                    raise OSError(errno.EBUSY, "a folder moved while it was being removed", path)
                os.rmdir(names.pop(), dir_fd=folder)
                continue
            try:
                if only_if_quick:
                    steps += 1
                    if steps > _QUICK_ENTRIES or os.lstat(names[-1], dir_fd=folder).st_size > _QUICK_BYTES:
                        raise BlockingIOError
                os.unlink(names[-1], dir_fd=folder)
            except FileNotFoundError:
                pass
            except (IsADirectoryError, PermissionError):
                if _removed_empty(folder, names[-1]):
                    names.pop()
                    continue
                folder = _step(folder, names[-1])
                above.append((here, names))
                here, names = os.fstat(folder), os.listdir(folder)
                continue
            names.pop()
    finally:
        os.close(folder)


def _removed_empty(folder: int, name: str) -> bool:
    """A mount point raises EBUSY, so nothing that is mounted is ever entered."""
    try:
        os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _step(folder: int, name: str) -> int:
    following = os.open(name, _FOLDER, dir_fd=folder)
    os.close(folder)
    return following


def fill(source: int, workspace: int, owner: tuple[int, int], from_image: bool) -> None:
    """Gives a new workspace its first content, and its user."""
    if not from_image or os.listdir(source):
        Copier().copy(source, workspace)
    # An id that the sandbox lacks is reported by the caller.
    with suppress(OSError):
        os.fchown(workspace, *owner)


class Copier:
    """Keeps owners, modes, times, extended attributes, hard links, holes and an overlay's deletions.

    A copy onto a tree that has content lays one overlay layer on another. Recursion goes MAX_DEPTH deep.
    """

    def __init__(self, exclude: Collection[str] = ()) -> None:
        #: What could not be copied, each with the reason.
        self.skipped: list[str] = []
        self._exclude = exclude
        self._reflinks = True

    def copy(self, source: int, target: int, path: str = "", *, share: bool = False) -> None:
        """`path` is the sandbox's name for `source`. With `share` it never changes, so files are linked."""
        self._top, self._share = target, share
        self._linked: dict[int, tuple[str, ...]] = {}
        self._copy_folder(source, target, path, ())

    def _copy_folder(self, source: int, target: int, path: str, parts: tuple[str, ...]) -> None:
        found = os.fstat(source)
        present = set(os.listdir(target))
        for name in os.listdir(source):
            child = f"{path}/{name}"
            if child in self._exclude:
                continue
            try:
                self._copy_entry(source, target, child, (*parts, name), name in present)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EACCES, errno.ENXIO):
                    raise
                self._skip(child, error.strerror or "")
        _copy_attributes(source, target, found)

    def _copy_entry(self, source: int, target: int, path: str, parts: tuple[str, ...], taken: bool) -> None:
        name = parts[-1]
        found = os.stat(name, dir_fd=source, follow_symlinks=False)
        if stat.S_ISDIR(found.st_mode):
            return self._descend(source, target, path, parts, taken)
        if stat.S_ISSOCK(found.st_mode):
            return self._skip(path, "it is a socket")
        if taken:
            remove(f"/proc/self/fd/{target}/./{name}")
        if stat.S_ISCHR(found.st_mode) and found.st_rdev == 0:
            os.mknod(name, stat.S_IFCHR, 0, dir_fd=target)
        elif self._share:
            os.link(name, name, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
        elif found.st_nlink > 1 and found.st_ino in self._linked:
            self._link(self._linked[found.st_ino], target, name)
        else:
            self._copy_leaf(source, target, name, found)
            if found.st_nlink > 1:
                self._linked[found.st_ino] = parts
        return None

    def _descend(self, source: int, target: int, path: str, parts: tuple[str, ...], taken: bool) -> None:
        if len(parts) > MAX_DEPTH:
            return self._skip(path, f"it is more than {MAX_DEPTH} folders deep")
        name = parts[-1]
        with ExitStack() as opened:
            opened.callback(os.close, inner := os.open(name, _FOLDER, dir_fd=source))
            replaces = taken and (
                _OPAQUE in _attribute_names(inner)
                or not stat.S_ISDIR(os.stat(name, dir_fd=target, follow_symlinks=False).st_mode)
            )
            if replaces:
                remove(f"/proc/self/fd/{target}/./{name}")
            if replaces or not taken:
                os.mkdir(name, 0o700, dir_fd=target)
            opened.callback(os.close, made := os.open(name, _FOLDER, dir_fd=target))
            if replaces:
                os.setxattr(made, _OPAQUE, b"y")
            return self._copy_folder(inner, made, path, parts)

    def _link(self, first: tuple[str, ...], target: int, name: str) -> None:
        folder = os.dup(self._top)
        try:
            for part in first[:-1]:
                folder = _step(folder, part)
            os.link(first[-1], name, src_dir_fd=folder, dst_dir_fd=target, follow_symlinks=False)
        finally:
            os.close(folder)

    def _copy_leaf(self, source: int, target: int, name: str, found: os.stat_result) -> None:
        if stat.S_ISREG(found.st_mode):
            with ExitStack() as opened:
                opened.callback(os.close, old := os.open(name, _FILE, dir_fd=source))
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                opened.callback(os.close, new := os.open(name, flags, 0o600, dir_fd=target))
                self._copy_bytes(old, new, found.st_size)
                return _copy_attributes(old, new, found)
        if stat.S_ISLNK(found.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        else:
            os.mkfifo(name, dir_fd=target)
        os.chown(name, found.st_uid, found.st_gid, dir_fd=target, follow_symlinks=False)
        if not stat.S_ISLNK(found.st_mode):
            os.chmod(name, stat.S_IMODE(found.st_mode), dir_fd=target)
        return os.utime(name, ns=(found.st_atime_ns, found.st_mtime_ns), dir_fd=target, follow_symlinks=False)

    def _copy_bytes(self, old: int, new: int, size: int) -> None:
        if self._reflinks and size:
            try:
                fcntl.ioctl(new, _REFLINK, old)
                return
            except OSError:
                self._reflinks = False
        position = 0
        while position < size:
            try:
                position = os.lseek(old, position, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                break
            end = min(size, os.lseek(old, position, os.SEEK_HOLE))
            os.lseek(new, position, os.SEEK_SET)
            while position < end and (sent := os.sendfile(new, old, position, end - position)):
                position += sent
            position = max(position, end)
        if os.lseek(new, 0, os.SEEK_CUR) != size:
            os.ftruncate(new, size)

    def _skip(self, path: str, reason: str) -> None:
        if len(self.skipped) < _MAX_REPORTED:
            self.skipped.append(f"{os.fsencode(path[:1024]).decode(errors='backslashreplace')}: {reason}")


def _attribute_names(file: int) -> list[str]:
    try:
        return os.listxattr(file)
    except OSError:
        return []


def _copy_attributes(old: int, new: int, found: os.stat_result) -> None:
    # A change of owner clears the set-id bits and file capabilities, so it goes first.
    os.fchown(new, found.st_uid, found.st_gid)
    for name in _attribute_names(old):
        if name.startswith(_KEPT_ATTRIBUTES) or (name.startswith("user.") and not name.startswith(_OVERLAY)):
            os.setxattr(new, name, os.getxattr(old, name))
    os.fchmod(new, stat.S_IMODE(found.st_mode))
    os.utime(new, ns=(found.st_atime_ns, found.st_mtime_ns))
