"""Folders of the host, shown in a sandbox."""

import errno
import os
import stat

from . import linux, users
from .plan import Refusal, Setup, Tree

_CONFINED = linux.IN_ROOT | linux.NO_MAGICLINKS


def detach(tree: Tree) -> int:
    """Sources are resolved already, so a symlink on the way means that one was swapped in since the check."""
    try:
        source = linux.open_path(linux.AT_CWD, tree["source"], linux.NO_SYMLINKS)
    except OSError as error:
        if not tree["requested"]:
            raise
        cause = "it has become a symlink" if error.errno == errno.ELOOP else error.strerror
        raise Refusal("mounts", f"cannot open the source of {tree['target']}: {cause}") from None
    try:
        copy = linux.clone_tree(source)
    finally:
        os.close(source)
    linux.restrict(copy, linux.NOSUID | linux.NODEV | (linux.RDONLY if tree["read_only"] else 0))
    return copy


def show_as(copy: int, setup: Setup, uid: int, gid: int) -> None:
    """Makes the files of a tree's owner appear as the user's, and the other way round. Needs host root."""
    found = os.fstat(copy)
    namespace = users.new_namespace(
        _swap(setup["uid_map"], found.st_uid, uid), _swap(setup["gid_map"], found.st_gid, gid)
    )
    try:
        for recursive in (True, False):
            try:
                return linux.restrict(copy, linux.IDMAP, recursive=recursive, idmap=namespace)
            except OSError as error:
                # Not every file system can. Such a tree shows with the owners that it has.
                if error.errno not in (errno.EINVAL, errno.EPERM):
                    raise
    finally:
        os.close(namespace)


def _swap(id_map: str, on_disk: int, inside: int) -> str:
    """Pairs one id on disk with one of the sandbox's. Its other ids are stored as they are anywhere else."""
    _, first, count = map(int, id_map.split())
    lines = [f"{on_disk} {first + inside} 1"]
    for taken in sorted({first + inside, on_disk, (end := first + count)}):
        if first <= taken <= end:
            if taken > first:
                lines.append(f"{first} {first} {taken - first}")
            first = taken + 1
    return "\n".join(lines)


def attach(root: int, tree: Tree, copy: int, owner: tuple[int, int]) -> None:
    try:
        target = make_path(root, tree["target"], owner, folder=stat.S_ISDIR(os.fstat(copy).st_mode))
        if tree["requested"] and _is_reserved(root, os.fstat(target)):
            raise OSError(errno.EPERM, "it leads to /, /proc or /dev")
        linux.attach_tree(copy, target)
    except OSError as error:
        if not tree["requested"]:
            raise
        raise Refusal("mounts", f"cannot mount at {tree['target']}: {error.strerror}") from None


def _is_reserved(root: int, target: os.stat_result) -> bool:
    kernel_folders = (os.stat(name, dir_fd=root).st_dev for name in ("proc", "dev"))
    return os.path.samestat(target, os.fstat(root)) or target.st_dev in kernel_folders


def make_path(root: int, path: str, owner: tuple[int, int], *, folder: bool = True) -> int:
    """Opens a path as the sandbox will see it, and makes what is missing. No symlink leads out of `root`."""
    try:
        return linux.open_path(root, path or "/", _CONFINED)
    except FileNotFoundError:
        parent_path, _, name = path.rstrip("/").rpartition("/")
    parent = make_path(root, parent_path, owner if parent_path.startswith("/workspace/") else (0, 0))
    try:
        if folder:
            os.mkdir(name, 0o755, dir_fd=parent)
        else:
            os.mknod(name, 0o644, dir_fd=parent)
        os.chown(name, *owner, dir_fd=parent, follow_symlinks=False)
    except FileExistsError:
        pass  # A dangling link, which the next line reports, or another sandbox was first.
    finally:
        os.close(parent)
    return linux.open_path(root, path, _CONFINED)
