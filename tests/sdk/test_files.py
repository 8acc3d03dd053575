"""Files, trees, patches and manifests through both clients."""

import os
import random
import socket
from datetime import UTC, datetime

import pytest

import sandyard


def test_the_basic_calls(handle):
    assert handle.write_file("a/b.txt", "héllo", mode=0o600).size == 6
    handle.write_file("a/b.txt", iter([b" wor", b"ld"]), append=True)
    assert handle.read_file("a/b.txt", offset=7, length=3) == b"wor"
    handle.move("a/b.txt", "a/c.txt")
    handle.mkdir("a/d/e", parents=True)
    handle.set_attributes("a/c.txt", modified=datetime(2001, 2, 3, tzinfo=UTC))
    file, folder = handle.list_dir("a")
    assert (file.name, file.mode, file.modified.year, folder.is_dir) == ("c.txt", 0o600, 2001, True)
    assert handle.media_type("a/c.txt").startswith("text/plain")
    assert not handle.exists("a/c.txt/below")
    handle.remove("a", recursive=True)
    assert not handle.exists("a")


def test_a_name_that_is_not_utf8_comes_back_usable(handle):
    handle.write_file(b"caf\xe9", b"x")
    (entry,) = handle.list_dir()
    assert os.fsencode(entry.name) == b"caf\xe9"
    assert handle.read_file(entry.name) == b"x"


def test_a_large_file_goes_in_pieces(handle):
    data = random.Random(3).randbytes(9 << 20)
    handle.write_file("big", data)
    pieces = list(handle.stream_file("big"))
    assert b"".join(pieces) == data and len(pieces) > 1


def test_a_failing_source_keeps_the_old_content(handle):
    def broken():
        yield bytes(3 << 20)
        raise OSError("the disk went")

    handle.write_file("kept", "old")
    with pytest.raises(OSError, match="the disk went"):
        handle.write_file("kept", broken())
    assert handle.read_file("kept") == b"old"


def test_a_refusal_in_mid_upload_keeps_its_type(handle):
    handle.mkdir("folder")
    for _ in range(10):
        with pytest.raises(sandyard.FailedPrecondition):
            handle.write_file("folder", bytes(8 << 20))
        with pytest.raises(sandyard.InvalidArgument):
            handle.write_tar(".", iter(lambda: b"not an archive" * 50_000, None))


def describe(root):
    return {
        str(path.relative_to(root)): (
            os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes(),
            path.lstat().st_mode,
            path.is_file() and path.lstat().st_nlink,
        )
        for path in root.rglob("*")
    }


def test_a_tree_comes_back_as_it_went(handle, tmp_path, monkeypatch):
    source = tmp_path / "source"
    (source / "deep/empty").mkdir(parents=True, mode=0o750)
    for name in ("-n", "報告 1.txt", "new\nline", os.fsdecode(b"caf\xe9"), "deep/" + "n" * 200):
        (source / name).write_bytes(os.fsencode(name))
    (source / "-n").chmod(0o755)
    (source / "deep/link").symlink_to("../-n")
    (source / "same").hardlink_to(source / "-n")
    expected = describe(source)
    (source / "cache").mkdir()
    monkeypatch.chdir(source)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    assert [skipped.path for skipped in handle.upload_tree(source, "t", exclude=["cache/"]).skipped] == [
        "socket"
    ]
    for _ in range(2):
        assert handle.download_tree("t", tmp_path / "back").skipped_count == 0
        assert describe(tmp_path / "back") == expected
    with pytest.raises(sandyard.ResourceExhausted, match="max_bytes"):
        handle.download_tree("t", tmp_path / "capped", max_bytes=100)


def test_a_missing_local_folder_changes_nothing(handle, tmp_path):
    with pytest.raises(FileNotFoundError):
        handle.upload_tree(tmp_path / "missing", "t")
    with pytest.raises(sandyard.FileNotFound):
        handle.download_tree("t", tmp_path / "missing")
    assert not list(tmp_path.iterdir())


def test_patches_are_seen_by_a_watch(handle):
    changes = handle.watch_files()
    assert next(changes).kind == "ready"
    reply = handle.apply_patch("*** Begin Patch\n*** Add File: new.txt\n+hi\n*** End Patch\n")
    assert [file.path for file in reply.files] == ["new.txt"]
    assert any(change.path == "new.txt" for change in changes)


def test_a_manifest_brings_large_local_files(either, tmp_path):
    data = random.Random(4).randbytes(5 << 20)
    (tmp_path / "big").write_bytes(data)
    with either.create(manifest={"entries": [{"path": "in/big", "local": str(tmp_path / "big")}]}) as made:
        made.apply_manifest({"env": {"A": "later"}})
        assert made.read_file("in/big") == data
        assert made.exec("echo $A").stdout == b"later\n"
