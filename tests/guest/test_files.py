import asyncio
import os
import random

import pytest

from guest.rig import ANYONE, eventually
from harness import require_root
from sandyard.errors import (
    AlreadyExists,
    FailedPrecondition,
    FileNotFound,
    InvalidArgument,
    PermissionDenied,
    ResourceExhausted,
)
from sandyard.v1.file_pb2 import FILE_TYPE_FILE, FILE_TYPE_SYMLINK, FileChange
from sandyard_server.providers.connection import Attributes, FileAccess, Grant


async def test_content_and_ranges_round_trip(guest, work):
    data = random.Random(3).randbytes((3 << 20) + 5)
    info = await guest.write(
        work / "new/deep/file", data[:10], data[10:], attributes=Attributes(0o750, None, 10**18 + 1)
    )
    assert (info.name, info.size, info.mode, info.modify_time.ToNanoseconds()) == (
        "file",
        len(data),
        0o750,
        10**18 + 1,
    )
    assert await guest.read(f"{work}//new/./deep/../deep/file") == data
    assert await guest.read(work / "new/deep/file", 300_000, 7) == data[300_000:300_007]
    assert await guest.read(work / "new/deep/file", len(data) + 1) == b""
    assert (await guest.write(work / "new/deep/file")).size == 0
    assert b"sandyard-guest" in await guest.read("/proc/1/status")


async def test_odd_names_are_listed_exactly(guest, work):
    names = ["報告 1.txt".encode(), b"-n", b"p -> q", b"a\nb", b"\xe9", b"x" * 255]
    for name in names:
        await guest.write(bytes(work) + b"/" + name, name)
    os.symlink(b"gone\xff", bytes(work / "link"))
    listed = {
        info.raw_name or info.name.encode(): info
        async for info in guest.connection.list_dir(ANYONE, bytes(work))
    }
    link = listed.pop(b"link")
    assert (link.type, link.raw_link_target) == (FILE_TYPE_SYMLINK, b"gone\xff")
    assert {name: info.size for name, info in listed.items()} == {name: len(name) for name in names}


async def test_errors_carry_the_errno_and_the_path(guest, work):
    (work / "file").touch()
    (work / "loop").symlink_to("loop")
    os.mkfifo(work / "fifo")
    for name, error, errno in [
        ("none/x", FileNotFound, "ENOENT"),
        ("file/x", FailedPrecondition, "ENOTDIR"),
        (".", FailedPrecondition, "EISDIR"),
        ("loop", FailedPrecondition, "ELOOP"),
        ("fifo", FailedPrecondition, "EINVAL"),
        ("x" * 256, InvalidArgument, "ENAMETOOLONG"),
    ]:
        with pytest.raises(error) as caught:
            await guest.read(f"{work}/{name}")
        assert caught.value.details == {"errno": errno, "path": f"{work}/{name}"}


async def test_a_write_behaves_as_in_a_shell(guest, work):
    (work / "link").symlink_to("file")
    await guest.write(work / "link", b"one")
    (work / "file").chmod(0o640)
    await guest.write(work / "link", b"two")
    await guest.write(work / "link", b"+", append=True)
    assert ((work / "file").read_bytes(), (work / "file").stat().st_mode & 0o777) == (b"two+", 0o640)
    os.link(work / "file", work / "twin")
    await guest.write(work / "file", b"3")
    assert (work / "twin").read_bytes() == b"3"
    with pytest.raises(AlreadyExists):
        await guest.write(work / "link", b"no", exclusive=True)
    assert (await guest.connection.stat(ANYONE, bytes(work / "link"))).link_target == "file"
    assert (await guest.connection.stat(ANYONE, bytes(work / "link"), follow=True)).type == FILE_TYPE_FILE
    assert sorted(os.listdir(work)) == ["file", "link", "twin"]


async def test_appends_at_once_all_arrive(guest, work):
    await asyncio.gather(*(guest.write(work / "log", b"%d\n" % n, append=True) for n in range(10)))
    assert sorted((work / "log").read_text().split()) == list("0123456789")


async def test_a_bind_mount_in_a_read_only_folder_is_written_in_place(guest, work):
    await guest.output(
        "mkdir ro; touch real plain ro/file; mount --bind real plain;"
        "mount --bind ro ro; mount -o remount,bind,ro ro; mount --bind real ro/file",
        cwd=str(work),
    )
    for name, content in [("plain", b"the longer one"), ("ro/file", b"short")]:
        await guest.write(work / name, content)
        assert (work / "real").read_bytes() == content
    assert sorted(os.listdir(work)) == ["plain", "real", "ro"]


async def test_a_failed_write_changes_nothing(guest, work):
    await guest.output(f"mount -t tmpfs -o size=1m x {work}; printf old >{work}/file")
    for name in ("file", "new/file"):
        with pytest.raises(ResourceExhausted):
            await guest.write(work / name, *[bytes(1 << 20)] * 8)
        with pytest.raises(KeyError):
            await guest.write(work / name, bytes(300_000), KeyError())

    async def no_job_is_left():
        return await guest.count("sandyard-guest") <= 2

    await eventually(no_job_is_left)
    assert await guest.output(f"ls -A {work}; cat {work}/file") == "file\nold"


async def test_calls_act_as_their_user(guest, work):
    require_root()
    user = FileAccess("1234:56")
    await guest.write(work / "new/deep/run", b"x", attributes=Attributes(owner="1234:56"))
    await guest.write(work / "new/deep/run", b"y")
    await guest.write(work / "new/beside", access=user)
    assert {(path.stat().st_uid, path.stat().st_gid) for path in work.rglob("*")} == {(1234, 56)}
    await guest.write(work / "new/roots", b"kept", attributes=Attributes(mode=0o600))
    for denied in (guest.write(work / "new/roots", access=user), guest.read(work / "new/roots", access=user)):
        with pytest.raises(PermissionDenied):
            await denied
    await guest.connection.set_attributes(ANYONE, bytes(work / "new/roots"), Attributes(mode=0o666))
    assert (await guest.write(work / "new/roots", b"new", access=user)).uid == 0
    with pytest.raises(FailedPrecondition, match="no-one"):
        await guest.read(work, access=FileAccess("no-one"))


async def test_folders_are_made_and_removed(guest, work):
    files, deep = guest.connection, bytes(work / "a/b/c")
    with pytest.raises(FileNotFound):
        await files.make_dir(ANYONE, deep, Attributes(), parents=False)
    for _ in range(2):
        await files.make_dir(ANYONE, deep, Attributes(mode=0o777), parents=True)
    assert os.stat(deep).st_mode & 0o777 == 0o777
    with pytest.raises(AlreadyExists):
        await files.make_dir(ANYONE, deep, Attributes(), parents=False)
    await guest.write(work / "kept/file")
    for link in ("a/b/link", "link"):
        (work / link).symlink_to(work / "kept")
    with pytest.raises(FailedPrecondition, match="not empty"):
        await files.remove(ANYONE, bytes(work / "a"), recursive=False)
    for name in (b"/a", b"/link/"):
        await files.remove(ANYONE, bytes(work) + name, recursive=True)
    assert sorted(work.rglob("*")) == [work / "kept", work / "kept/file"]
    with pytest.raises(FileNotFound):
        await files.remove(ANYONE, bytes(work / "a"), recursive=True)


async def test_a_move_crosses_file_systems_or_changes_nothing(guest, work):
    await guest.output(
        "mkdir -p other tree/sub big; mount -t tmpfs -o size=1m x other;"
        "echo hi >tree/sub/f; chmod 741 tree/sub/f;"
        "ln -s sub/f tree/l; mkfifo tree/p; touch -d @1000 tree/sub taken; head -c 2000000 /dev/zero >big/f",
        cwd=str(work),
    )

    def move(source, target, overwrite=False):
        return guest.connection.move(ANYONE, bytes(work / source), bytes(work / target), overwrite=overwrite)

    with pytest.raises(AlreadyExists):
        await move("big/f", "taken")
    with pytest.raises(ResourceExhausted):
        await move("big", "other/big")
    await move("tree", "other/moved")
    await move("big/f", "taken", overwrite=True)
    script = "ls -A . other; cd other/moved; cat l; stat -c %a sub/f; stat -c %Y sub; stat -c %F p"
    seen = await guest.output(script, cwd=str(work))
    assert seen.split() == [".:", "big", "other", "taken", "other:", "moved", "hi", "741", "1000", "fifo"]


async def test_grants_hold_whatever_links_exist(guest, work):
    await guest.output(
        "mkdir -p in/ro in2; echo r >in/ro/f; echo s >secret; ln -s ../secret in/out;"
        "ln -s ../gone in/dangling; ln -s .. in/up; ln -s ro/f in/alias",
        cwd=str(work),
    )
    access = FileAccess(grants=[Grant(bytes(work / "in") + b"/", True), Grant(bytes(work / "in/ro"), False)])
    assert await guest.read(work / "in/up/in/alias", access=access) == b"r\n"
    await guest.write(work / "in/new/file", access=access)
    with pytest.raises(FileNotFound):
        await guest.read(work / "in/none/x", access=access)
    files = guest.connection
    for denied in [
        *(guest.read(work / name, access=access) for name in ("secret", "in/out", "in/../secret", "none/x")),
        *(
            guest.write(work / name, access=access)
            for name in ("in/dangling", "in/alias", "in2/x", "in/ro/x")
        ),
        guest.read(work / "in/alias", access=FileAccess(grants=[])),
        files.remove(access, bytes(work / "in"), recursive=True),
        files.move(access, bytes(work / "in/new"), bytes(work / "new"), overwrite=True),
        files.set_attributes(access, bytes(work / "in/out"), Attributes(mode=0)),
    ]:
        with pytest.raises(PermissionDenied):
            await denied


async def test_grants_hold_while_a_folder_keeps_turning_into_a_link(guest, work):
    await guest.output(
        "mkdir -p in/dir out; echo in >in/dir/f; echo out >out/f; ln -s ../out in/link", cwd=str(work)
    )
    await guest.spawn("while :; do mv dir x; mv x dir; mv link x; mv x link; done", cwd=str(work / "in"))
    access = FileAccess(grants=[Grant(bytes(work / "in"), True)])
    seen = set()

    async def both_were_met():
        reads = [guest.read(work / "in/x/f", access=access) for _ in range(10)]
        seen.update(
            r if isinstance(r, bytes) else type(r)
            for r in await asyncio.gather(*reads, return_exceptions=True)
        )
        return {b"in\n", PermissionDenied} <= seen

    await eventually(both_were_met)
    assert b"out\n" not in seen


async def test_a_watch_follows_new_folders_and_ends_with_its_root(guest, work):
    (work / "root/old").mkdir(parents=True)
    changes = guest.connection.watch(ANYONE, bytes(work / "root"), recursive=True)
    assert (await anext(changes)).kind == FileChange.KIND_READY
    for script, kind, path in [
        ("touch old/a", FileChange.KIND_CREATED, "old/a"),
        ("mkdir -p x/y; touch x/y/b", FileChange.KIND_CREATED, "x/y/b"),
        ("mv x z", FileChange.KIND_CREATED, "z/y/b"),
        ("echo >z/y/b", FileChange.KIND_MODIFIED, "z/y/b"),
        ("rm old/a", FileChange.KIND_REMOVED, "old/a"),
    ]:
        await guest.output(script, cwd=str(work / "root"))
        while (change := await anext(changes)).kind != kind or change.path != path:
            pass
    await guest.output(f"rm -r {work}/root")
    assert [change async for change in changes][-1] == FileChange(
        kind="KIND_REMOVED", path=".", is_directory=True
    )


async def test_a_watch_of_one_file_sees_it_replaced(guest, work):
    await guest.write(work / "file")
    changes = guest.connection.watch(ANYONE, bytes(work / "file"), recursive=False)
    await anext(changes)
    await guest.write(work / "other")
    await guest.write(work / "file", b"new")
    assert (await anext(changes)).path == "file"
    await changes.aclose()
