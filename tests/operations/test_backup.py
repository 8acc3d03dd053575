"""A backup of a working server, restored into a new state folder."""

import hashlib
import os
import shutil
import subprocess
import tarfile

import pytest

from harness import Server, images, require, wait_until
from local.hosts import start_host
from sandyard import DataLoss, FailedPrecondition, InvalidArgument, PermissionDenied
from sandyard_conformance.probes import shell, state
from sandyard_server.operations.restore import restore
from sandyard_server.snapshots.archives import seal

FILL = """
rm /bin/vi; rm -r /etc; mkdir /etc /opt; cd /opt; echo text >plain; ln plain hard; ln -s /nowhere link
mkfifo pipe; truncate -s 9G sparse; echo end >>sparse; echo work >"/workspace/$(printf 'odd\\351')"
chown 7:8 plain 2>/dev/null; chmod 4750 plain; mkdir closed; touch closed/file; chmod 0 closed
"""
DESCRIBE = """
find /opt /etc /workspace /bin/vi 2>/dev/null | sort | xargs stat -c '%N %F %a %u:%g' | od -c
stat -c '%h %s %y' /opt/plain /opt/sparse; tail -c 4 /opt/sparse; cat /opt/hard /workspace/*
"""


@pytest.mark.parametrize("kind", ["own", "subordinate"])
def test_a_restored_server_has_what_was_kept(kind, tmp_path):
    archive, image = tmp_path / "backup.tar", images.busybox()
    with start_host(kind) as host:
        yard = host.yard
        yard.images.load(image.archive)
        yard.secrets.put("KEY", "a secret value")
        box = yard.create(image=image.tag)
        shell(box, FILL)
        before = shell(box, DESCRIBE)
        portable, _whole = box.snapshot(scope="workspace"), box.snapshot()
        with yard.create(workspace="kept") as writer:
            shell(writer, "echo named >file")
        yard.admin.backup(archive, include_secret_key=True)
    assert archive.stat().st_size < 50 << 20
    assert "sandyard.db" in subprocess.check_output([require("tar"), "-tf", archive], text=True).split()

    # As the tests' own user, which is another than the one who made it in the second case.
    server = Server()
    restored = server.cli("restore", archive)
    assert restored.returncode == 0, restored.stderr
    with server:
        yard = server.client()
        box = yard.get(box.id)
        wait_until(lambda: state(box) == "failed")
        box.start()
        assert shell(box, DESCRIBE) == before
        assert shell(yard.create(snapshot=portable.id), "cat *") == "work\n"
        assert shell(yard.create(workspace="kept"), "echo more >>file; cat file") == "named\nmore\n"
        assert shell(yard.create(secrets=["KEY"]), 'echo "${#KEY}"') == "14\n"


@pytest.fixture(scope="module")
def source():
    with Server() as server:
        server.client().secrets.put("KEY", "a secret value")
        yield server


@pytest.fixture(scope="module")
def backup(source):
    return b"".join(source.client().admin.stream_backup())


def test_the_key_stays_out_unless_asked_for(source, backup, tmp_path):
    assert (source.state_dir / "secrets.key").read_bytes().strip() not in backup
    assert b"a secret value" not in backup
    (tmp_path / "backup").write_bytes(backup)
    server = Server()
    restore(tmp_path / "backup", server.state_dir)
    with server:
        with pytest.raises(DataLoss, match="another key"):
            server.client().create(secrets=["KEY"])
        shutil.copy(source.state_dir / "secrets.key", server.state_dir)
        assert shell(server.restart().client().create(secrets=["KEY"]), 'echo "${#KEY}"') == "14\n"


def test_only_an_admin_may_take_one(source):
    with pytest.raises(PermissionDenied):
        list(source.client(source.token("other")).admin.stream_backup())


def test_an_abandoned_backup_holds_nothing(source):
    yard = source.client()
    with yard.create() as box:
        shell(box, "head -c 40000000 /dev/zero >big")
        saved = box.snapshot(scope="workspace")
    pieces = yard.admin.stream_backup()
    next(pieces)
    yard.snapshots.delete(saved.id)
    pieces.close()
    wait_until(lambda: not [*source.state_dir.glob("snapshots/*"), *source.state_dir.glob("backup-*")])


def sealed(*members):
    body = images.tar(*members)
    return body + seal(f"sha256:{hashlib.sha256(body).hexdigest()}", "backup")


def test_a_bad_archive_changes_nothing(backup, tmp_path):
    outside, folder = tmp_path / "outside", tmp_path / "state"
    outside.mkdir()
    (outside / "file").touch()
    link = images.symlink("link", str(outside))
    for content, problem in (
        (b"", "cut short"),
        (backup[:-1000], "cut short"),
        (backup[:2000] + b"?" + backup[2001:], "checksum"),
        (backup[:-512] + backup[-512:].replace(b"backup 1", b"backup 2"), "newer Sandyard"),
        (sealed(images.file("other")), "no database"),
        (sealed(images.file("../escaped")), "out of place"),
        (sealed(images.file("/escaped")), "out of place"),
        (sealed(link, images.file("link/escaped")), "out of place"),
        (sealed(link, images.member("hard", tarfile.LNKTYPE, linkname="link/file")), "Not a directory"),
    ):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises((InvalidArgument, FailedPrecondition), match=problem):
            restore(tmp_path / "bad", folder)
        assert not folder.exists() or os.listdir(folder) == ["server.lock"]
    assert os.listdir(outside) == ["file"]


def test_a_folder_that_has_content_or_a_server_is_refused(source, backup, tmp_path):
    (tmp_path / "backup").write_bytes(backup)
    with pytest.raises(FailedPrecondition, match="not empty"):
        restore(tmp_path / "backup", tmp_path)
    with pytest.raises(FailedPrecondition, match="another server"):
        restore(tmp_path / "backup", source.state_dir)
