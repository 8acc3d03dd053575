import os
import random
import stat

import pytest

from guest.rig import ANYONE, pieces
from sandyard.errors import InvalidArgument, PermissionDenied
from sandyard.v1.file_pb2 import FileInfo
from sandyard_server.providers.connection import FileAccess, Grant, TreeEntry


def describe(root):
    def one(path):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else path.is_symlink() and path.readlink()
        return status.st_mode, status.st_uid, status.st_mtime_ns, status.st_nlink, content

    return {path.relative_to(root): one(path) for path in [root, *root.rglob("*")]}


def file(path, content=b"x", **entry):
    return TreeEntry(path, FileInfo(type="FILE_TYPE_FILE", mode=0o644, size=len(content)), **entry), content


def link(path, target):
    return TreeEntry(path, FileInfo(type="FILE_TYPE_SYMLINK", link_target=str(target)))


async def test_a_tree_comes_back_as_it_was(guest, work):
    source, rng = work / "source", random.Random(4)
    for number, size in enumerate([0, 1, 65536, 262143, 262144, 262145, 900_000, *range(300)]):
        path = source / f"d{number % 7}" / f"e{number % 3}" / f"f{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(rng.randbytes(size))
        path.chmod(rng.choice([0o600, 0o777, 0o4755, 0o444]))
    await guest.output(
        r"ln d1/e1/f1 twin; ln -s /no/where l; mkfifo p; mkdir $(printf '\351'); chmod 555 d2",
        cwd=str(source),
    )
    if not os.geteuid():
        os.lchown(source / "l", 12, 13)
    files = guest.connection
    for _ in range(2):
        members = files.read_tree(ANYONE, bytes(source))
        await files.write_tree(ANYONE, bytes(work / "new/copy"), members, keep_owners=True)
        assert describe(work / "new/copy") == describe(source)


async def test_what_is_left_out_is_said(guest, work):
    await guest.output(
        "mkdir -p mount a/out; touch a/out/x a/kept; mount -t tmpfs x mount; touch mount/x", cwd=str(work)
    )
    os.mknod(work / "socket", stat.S_IFSOCK)
    members = guest.connection.read_tree(ANYONE, bytes(work), exclude=[b"a/out"], cross_mounts=False)
    assert {entry.path: entry.skipped async for entry in members} == {
        b".": "",
        b"a": "",
        b"a/kept": "",
        b"mount": "it is a mount",
        b"socket": "it is a socket",
    }


async def test_no_member_lands_outside_the_root(guest, work):
    (work / "outside").mkdir()
    (work / "outside/file").write_text("kept")

    def write(*members, access=ANYONE):
        return guest.connection.write_tree(access, bytes(work / "root"), pieces(*members), keep_owners=False)

    await write(*file(b"real/a"), link(b"alias", "real"), *file(b"alias/b"))
    await write(link(b"swap", work / "outside/file"), *file(b"swap"), link(b"out", "../outside"))
    assert sorted(os.listdir(work / "root/real")) == ["a", "b"]
    grants = FileAccess(grants=[Grant(bytes(work), True), Grant(bytes(work / "root/real"), False)])
    for denied in [
        write(*file(b"out/file")),
        write(*file(b"out/new/file")),
        write(*file(b"twin", b"", hard_link=b"out/file")),
        write(*file(b"alias/c"), access=grants),
        write(*file(b"twin", b"", hard_link=b"real/a"), access=grants),
    ]:
        with pytest.raises(PermissionDenied):
            await denied
    for malformed in [file(b"../x"), file(b"/x"), file(b"x")[:1], (*file(b"x"), b"more")]:
        with pytest.raises(InvalidArgument):
            await write(*malformed)
    assert [(path.name, path.read_text()) for path in (work / "outside").iterdir()] == [("file", "kept")]
