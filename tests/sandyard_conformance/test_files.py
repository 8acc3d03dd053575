"""File calls behave as the same operation would in a shell."""

import hashlib
import os
import queue
import random
import time
from contextlib import closing

import grpc
import pytest

from sandyard import (
    Aborted,
    AlreadyExists,
    FailedPrecondition,
    FileNotFound,
    InvalidArgument,
    PermissionDenied,
    ResourceExhausted,
)
from sandyard.v1 import file_service_pb2 as pb
from sandyard.v1.file_service_pb2_grpc import FileServiceStub
from sandyard_conformance.probes import shell
from sandyard_conformance.waiting import FULL_SIZE, wait_until

MIB = 1 << 20


def names(box, path="."):
    return [entry.name for entry in box.list_dir(path)]


def upload(yard, box, path, steps):
    """The raw call, whose steps need not be well formed."""
    header = pb.UploadFileRequest(header=pb.WriteFileRequest(sandbox=box.id, path=path))

    def requests():
        yield header
        for step in steps:
            yield pb.UploadFileRequest(**{"data" if isinstance(step, bytes) else "commit": step})

    return FileServiceStub(yard.rpc.channel).UploadFile(requests(), metadata=yard.rpc.metadata)


def test_files_are_written_read_moved_and_removed(box):
    content = bytes(range(256)) * 40
    assert box.write_file("deep/er/a.bin", content).size == len(content)
    assert shell(box, "sha256sum < deep/er/a.bin").split()[0] == hashlib.sha256(content).hexdigest()
    assert box.read_file(f"{box.info.image_config.cwd or '/workspace'}/deep/../deep/er/a.bin") == content
    assert box.read_file("deep/er/a.bin", offset=250, length=10) == content[250:260]
    assert box.read_file("deep/er/a.bin", offset=len(content) + 1) == b""
    assert box.read_file("deep/er/a.bin", length=0) == b""

    box.mkdir("x/y", parents=True)
    box.mkdir("x/y", parents=True)
    box.move("deep/er/a.bin", "x/y/b.bin")
    assert (names(box, "deep/er"), names(box, "x/y")) == ([], ["b.bin"])
    assert box.stat("x/y").type == "directory"
    box.remove("x", recursive=True)
    box.remove("x", missing_ok=True)
    assert names(box) == ["deep"]


def test_errors_say_what_is_wrong(box):
    box.write_file("folder/file", b"kept")
    with pytest.raises(FileNotFound, match="absent") as caught:
        box.read_file("absent")
    assert caught.value.details["errno"] == "ENOENT"
    for call in (box.read_file, box.remove, lambda path: box.write_file(path, b"x")):
        with pytest.raises(FailedPrecondition):
            call("folder")
    with pytest.raises(FailedPrecondition):
        box.list_dir("folder/file")
    with pytest.raises(AlreadyExists):
        box.write_file("folder/file", b"x", exclusive=True)
    with pytest.raises(AlreadyExists):
        box.mkdir("folder")
    for path in ("", "a\0b", "a" * 4096):
        with pytest.raises(InvalidArgument, match="path"):
            box.write_file(path, b"x")
    for path in (".", "folder/..", "/"):
        with pytest.raises(InvalidArgument, match="path"):
            box.remove(path, recursive=True)
    assert box.read_file("folder/file") == b"kept"


def test_odd_names_round_trip(box):
    odd = ["報告 1.txt", "-n", "p -> q", "5%#?.md", "two\nlines", "$(touch x)", "~", "back\\slash"]
    for name in odd:
        box.write_file(name, name)
    assert names(box) == sorted(odd, key=str.encode)
    for name in odd:
        assert box.read_file(name) == name.encode()
        box.remove(name)
    assert names(box) == []


@pytest.mark.needs("posix_files")
def test_links_and_names_that_are_not_utf8_are_listed(box):
    shell(box, r"""ln -s "$(printf 'gone\351')" dangling; echo hi > "$(printf 'caf\351')"; mkfifo pipe""")
    latin, link, pipe = box.list_dir()
    assert (os.fsencode(latin.name), latin.size, pipe.type) == (b"caf\xe9", 3, "fifo")
    assert (link.type, os.fsencode(link.link_target)) == ("symlink", b"gone\xe9")
    assert box.read_file(b"caf\xe9") == b"hi\n"
    with pytest.raises(FailedPrecondition):
        box.read_file("pipe")
    box.remove(b"caf\xe9")
    assert names(box) == ["dangling", "pipe"]


def test_a_listing_is_paged_in_order(yard, box):
    shell(box, "i=0; while [ $i -lt 50 ]; do : > f$i; i=$((i+1)); done")
    request = pb.ListDirectoryRequest(sandbox=box.id, page_size=7)
    pages = list(yard.rpc.pages(yard.rpc.stub(FileServiceStub).ListDirectory, request))
    assert [len(page.entries) for page in pages] == [7] * 7 + [1]
    assert [entry.name for page in pages for entry in page.entries] == sorted(f"f{i}" for i in range(50))


def test_the_media_type_comes_from_the_content_first(box):
    box.write_file("shot.txt", b"\x89PNG\r\n\x1a\n" + bytes(100))
    box.write_file("not.png", b"plain words")
    assert (box.media_type("shot.txt"), box.media_type("not.png")) == ("image/png", "text/plain")


@pytest.mark.needs("posix_files")
def test_a_write_follows_links_and_keeps_the_mode(create):
    box = create(cwd="/workspace/project")
    shell(box, "echo old > real; chmod 750 real; ln -s real link")
    box.write_file("link", b"new")
    box.write_file("link", b"er", append=True)
    assert box.read_file("/workspace/project/real") == b"newer"
    assert (box.stat("link").type, box.stat("link", follow_links=True).mode) == ("symlink", 0o750)


@pytest.mark.needs("posix_files", "multiple_users")
def test_uploads_belong_to_the_sandboxs_user_unless_another_is_named(create):
    box = create(user="1234")
    box.write_file("new/deep/run.sh", b"#!/bin/sh\necho ran\n", mode=0o755)
    assert shell(box, "cd new/deep && ./run.sh && echo >> run.sh && touch beside").strip() == "ran"
    assert {box.stat(path).uid for path in ("new", "new/deep", "new/deep/run.sh")} == {1234}

    box.write_file("theirs/secret", b"x", owner="4321:99", mode=0o600)
    assert {(info.uid, info.gid) for info in map(box.stat, ("theirs", "theirs/secret"))} == {(4321, 99)}
    for call in (box.read_file, box.remove, lambda path: box.write_file(path, b"y")):
        with pytest.raises(PermissionDenied):
            call("theirs/secret")
    assert box.read_file("theirs/secret", user="4321") == b"x"
    with pytest.raises(FailedPrecondition, match="nobody-here") as caught:
        box.read_file("theirs/secret", user="nobody-here")
    assert caught.value.details["field"] == "user"


@pytest.mark.needs("posix_files")
def test_an_unfinished_upload_keeps_the_old_content(yard, box):
    box.write_file("kept", b"old")
    with pytest.raises(grpc.RpcError) as caught:
        list(upload(yard, box, "kept", [b"no commit"]))
    assert caught.value.code().name == Aborted.code
    with pytest.raises(grpc.RpcError, match=r"commit\.size"):
        list(upload(yard, box, "kept", [b"short", pb.UploadCommit(size=6)]))

    steps = queue.Queue(1)
    call = upload(yard, box, "kept", iter(steps.get, None))
    for _ in range(8):
        steps.put(bytes(MIB), timeout=60)
    call.cancel()
    with steps.mutex:
        steps.queue.clear()
    steps.put(None)
    wait_until(lambda: names(box) == ["kept"], what="the temporary file to go")
    assert box.read_file("kept") == b"old"

    list(upload(yard, box, "kept", [pb.UploadCommit()]))
    assert box.read_file("kept") == b""


@pytest.mark.needs("posix_files", "disk_limit")
def test_an_upload_to_a_full_disk_keeps_the_old_content(create):
    box = create(disk_mib=8)
    box.write_file("kept", b"old")
    with pytest.raises(ResourceExhausted):
        box.write_file("kept", bytes(32 * MIB))
    assert (names(box), box.read_file("kept")) == (["kept"], b"old")


def test_a_refused_upload_always_reports_its_real_error(box):
    box.write_file("file", b"")
    for _ in range(200 if FULL_SIZE else 10):
        with pytest.raises(FailedPrecondition):
            box.write_file("file/below", iter([bytes(MIB)] * 4))


@pytest.mark.needs("posix_files")
def test_a_large_transfer_leaves_the_servers_memory_flat(server, box):
    count, pause = (2048, 0.05) if FULL_SIZE else (128, 0)
    block, sent, received, usage = random.Random(1).randbytes(MIB - 4), hashlib.sha256(), hashlib.sha256(), []

    def pieces():
        for index in range(count):
            sent.update(piece := index.to_bytes(4) + block)
            usage.append(server.memory_mib())
            time.sleep(pause)
            yield piece

    box.write_file("large", pieces())
    for piece in box.stream_file("large"):
        received.update(piece)
        usage.append(server.memory_mib())
    assert received.digest() == sent.digest()
    assert max(usage) - usage[0] < 100


@pytest.mark.needs("file_watch")
def test_a_watch_reports_changes_in_new_folders_too(box):
    with closing(box.watch_files()) as changes:
        assert next(changes).kind == "ready"
        for script, expected in [
            ("mkdir new", ("created", "new", True)),
            ("touch new/file", ("created", "new/file", False)),
            ("echo more >> new/file", ("modified", "new/file", False)),
            ("rm new/file", ("removed", "new/file", False)),
        ]:
            shell(box, script)
            assert expected in ((change.kind, change.path, change.is_dir) for change in changes)


@pytest.mark.needs("path_policy")
def test_links_do_not_get_around_the_path_policy(create):
    box = create(path_policy={"/tmp/in": "ro", "/tmp/in/out": "rw"})
    shell(box, "mkdir -p /tmp/in/out /tmp/inner; echo a > /tmp/in/a; echo s > /tmp/inner/s")
    shell(box, "ln -s /tmp/inner away; ln -s /tmp/inner/new dangling; ln -s /tmp/in/a readable")
    box.write_file("own", b"x")
    box.write_file("/tmp/in/out/b", b"b")
    assert box.read_file("readable") == b"a\n"
    for forbidden in (
        lambda: box.read_file("/tmp/inner/s"),
        lambda: box.read_file("../tmp/inner/s"),
        lambda: box.read_file("away/s"),
        lambda: box.list_dir("away"),
        lambda: list(box.stream_tar("away")),
        lambda: box.write_file("dangling", b"x"),
        lambda: box.write_file("readable", b"x"),
        lambda: box.mkdir("away/made", parents=True),
        lambda: box.move("own", "away/own"),
        lambda: box.move("/tmp/in/a", "taken"),
        lambda: box.remove("/tmp/in", recursive=True),
        lambda: box.set_attributes("readable", mode=0),
        lambda: box.apply_patch("*** Begin Patch\n*** Add File: away/new\n+x\n*** End Patch"),
    ):
        with pytest.raises(PermissionDenied):
            forbidden()
    assert shell(box, "cd /tmp/inner; echo *; cat /tmp/in/a /tmp/in/out/b").split() == ["s", "a", "b"]


def test_a_patch_adds_updates_moves_and_deletes(box):
    box.write_file("a.py", "def f():\n    return 1\n")
    box.write_file("old.txt", "x")
    reply = box.apply_patch(
        "*** Begin Patch\n*** Add File: docs/new.md\n+hello\n"
        "*** Update File: a.py\n*** Move to: src/b.py\n@@ def f():\n-    return 1\n+    return 2\n"
        "*** Delete File: old.txt\n*** End Patch\n"
    )
    assert ([file.path for file in reply.files], reply.fuzz) == (["docs/new.md", "a.py", "old.txt"], 0)
    assert names(box) == ["docs", "src"]
    assert (box.read_file("docs/new.md"), box.read_file("src/b.py")) == (
        b"hello",
        b"def f():\n    return 2\n",
    )


@pytest.mark.needs("posix_files", "multiple_users")
def test_a_manifest_is_in_place_before_the_first_command(create):
    entries = {"bin/run": {"text": '#!/bin/sh\necho "$WORD$HUSH $(id -un)"', "mode": "750", "owner": "agent"}}
    manifest = {"entries": entries, "users": ["agent"], "env": {"WORD": "a"}, "ephemeral_env": {"HUSH": "b"}}
    assert create(manifest=manifest).exec(["bin/run"], user="agent").stdout == b"ab agent\n"
