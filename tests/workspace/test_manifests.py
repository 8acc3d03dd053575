"""Manifests, at create and on a running sandbox."""

import io
import random
import tarfile
import threading
from contextlib import closing, suppress

import grpc
import pytest

from sandyard import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted, SandyardError, manifest
from sandyard.v1.file_service_pb2 import ApplyManifestRequest
from sandyard.v1.file_service_pb2_grpc import FileServiceStub
from sandyard.v1.workspace_pb2 import Manifest
from sandyard_conformance.probes import shell


def state(box):
    script = "find . /home -printf '%p %y %m %u %l\\n' | sort; find . -type f | sort | xargs -r cat"
    return shell(box, f"{script}; cat /etc/passwd /etc/group; env | sort")


@pytest.mark.targets("local", "docker")
@pytest.mark.needs("multiple_users")
def test_everything_that_a_manifest_holds_arrives(create, tmp_path):
    large = random.Random(2).randbytes(5 << 20)
    (tmp_path / "app/empty").mkdir(parents=True)
    (tmp_path / "app/large").write_bytes(large)
    (tmp_path / "app/link").symlink_to("large")
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool ran")
    (tmp_path / "tool").chmod(0o755)
    box = create(
        user="agent",
        main="cp notes/a.txt seen; exec sleep 600",
        manifest={
            "users": [
                {"name": "agent", "groups": ["team"]},
                {"name": "other", "uid": 2500, "home": "/srv/o/h"},
            ],
            "groups": [{"name": "team", "gid": 3000, "users": ["other"]}],
            "entries": {
                "notes/a.txt": "héllo",
                "raw": b"\xff\0",
                "big": large,
                "app": tmp_path / "app",
                "bin/tool": tmp_path / "tool",
                "shared": {"directory": True, "owner": "other:team", "mode": "2770"},
                "latest": {"symlink": "notes/a.txt"},
            },
            "env": {"GREETING": "hi"},
        },
    )
    assert shell(box, "id -un; id -Gn; echo $GREETING $HOME; bin/tool; cat latest").split("\n") == [
        "agent",
        "agent team",
        "hi /home/agent",
        "tool ran",
        "héllo",
    ]
    assert shell(box, "until [ -s seen ]; do sleep 0.05; done; cat seen", timeout=60) == "héllo"
    assert (box.read_file("raw"), box.read_file("app/link"), box.read_file("big")) == (
        b"\xff\0",
        large,
        large,
    )
    assert shell(box, "touch shared/x ~/x; stat -c '%U:%G %a' shared notes app/empty /srv/o/h").split(
        "\n"
    ) == [
        "other:team 2770",
        "agent:agent 755",
        "agent:agent 755",
        "other:other 755",
        "",
    ]
    assert not [entry for entry in box.list_dir() if entry.name.startswith(".")]


def test_a_manifest_merges_into_what_is_there_and_can_be_repeated(box):
    shell(box, "mkdir -p a/b c; echo old > a/b/f; echo kept > a/b/g; chmod 700 a c")
    document = {"entries": {"a/b/f": "new\n", "c": {"directory": True, "mode": "750"}}, "groups": ["team"]}
    box.apply_manifest(document)
    assert shell(box, "cat a/b/f a/b/g; stat -c %a a c").split() == ["new", "kept", "700", "750"]
    once = state(box)
    box.apply_manifest(document)
    assert state(box) == once


@pytest.mark.needs("multiple_users", "host_mounts")
def test_a_manifest_that_fails_changes_nothing(create, host_folder):
    box = create(mounts=[f"{host_folder}:z-frozen:ro"])
    shell(box, "mkdir folder; echo old > a; ln -s /etc door")
    before = state(box)
    good = {"a": "new", "b/c": "new", "folder": {"directory": True, "mode": "700", "owner": "agent"}}
    for error, pattern, more in [
        (InvalidArgument, r"entries\[3\].path.*`\.\.`", {"entries": {"x/../../etc/y": ""}}),
        (InvalidArgument, r"entries\[3\].path.*absolute", {"entries": {"/etc/y": ""}}),
        (InvalidArgument, "through the link", {"entries": {"l": {"symlink": "/etc"}, "l/y": ""}}),
        (InvalidArgument, r"users\[1\].name", {"users": ["agent", "x:0:0\nroot"]}),
        (InvalidArgument, "limit of 16,777,216 bytes", {"entries": {"huge": bytes(17 << 20)}}),
        (FailedPrecondition, "door.* is a link", {"entries": {"door/passwd": ""}}),
        (FailedPrecondition, "no user ghost", {"entries": {"y": {"text": "", "owner": "ghost"}}}),
        (FailedPrecondition, "id 0 is that of", {"users": ["agent", {"name": "twin", "uid": 0}]}),
        # These two fail only once the earlier entries are in place.
        (SandyardError, "Read-only", {"entries": {"z-frozen/y": ""}}),
        (SandyardError, "Read-only", {"users": ["agent", {"name": "late", "home": "/workspace/z-frozen/h"}]}),
    ]:
        document = {"users": ["agent"], "env": {"NEW": "1"}, "ephemeral_env": {"HUSH": "1"}, **more}
        with pytest.raises(error, match=pattern):
            box.apply_manifest(document | {"entries": good | more.get("entries", {})})
        assert state(box) == before


def test_what_cannot_fit_the_spec_is_refused_at_create(create):
    with pytest.raises(InvalidArgument, match="read_only_root"):
        create(read_only_root=True, manifest={"users": ["agent"]})
    with pytest.raises(InvalidArgument, match="read-only"):
        create(workspace={"name": "w", "read_only": True}, manifest={"entries": {"a": ""}})


def test_staged_archives_are_the_tenants_own_and_bounded(server, box, create):
    with manifest.prepare({"entries": {"a": bytes(3 << 20)}}) as prepared:
        staged = prepared.message
    box.apply_manifest({"entries": {"a": bytes(3 << 20)}})
    box.apply_manifest(staged)
    with pytest.raises(NotFound, match="not staged"):
        create(on=server.client(server.token("other")), manifest=staged)
    with pytest.raises(ResourceExhausted, match="24 MiB"):
        box.apply_manifest({"entries": {"a": bytes(25 << 20)}})
    for size in (13, 14):
        box.apply_manifest({"entries": {"a": bytes(size << 20)}})
    with pytest.raises(InvalidArgument, match="not a tar archive"):
        box.apply_manifest(Manifest(entries=[{"path": "b", "archive": {"tar": b"words" * 200}}]))


@pytest.mark.needs("workspace_snapshots")
def test_ephemeral_things_are_never_stored_and_the_rest_comes_back(new_server, create, stored_by):
    server = new_server()
    yard = server.client()
    box = create(
        on=yard,
        request_id="once",
        manifest={
            "entries": {"kept": "a", "keys/token": {"text": "hush-file", "ephemeral": True}},
            "env": {"A": "first"},
            "ephemeral_env": {"B": "hush-one"},
        },
    )
    box.apply_manifest({"env": {"C": "later"}, "ephemeral_env": {"D": "hush-two"}})
    variables = "echo $A,$B,$C,$D"
    server.restart()
    assert shell(box, f"{variables}; cat keys/token") == "first,hush-one,later,hush-two\nhush-file"
    assert (bool(stored_by(server, b"later")), stored_by(server, b"hush-")) == (True, [])
    box.stop()
    box.start()
    assert shell(box, variables) == "first,,later,\n"

    saved = box.snapshot(scope="workspace")
    copy = create(on=yard, snapshot=saved.id, manifest={"entries": {"kept": "over"}})
    assert (copy.list_dir("keys"), copy.read_file("kept")) == ([], b"over")


def test_a_manifest_that_a_killed_server_began_is_undone(new_server, create):
    server = new_server()
    box = create(on=server.client())
    shell(box, "for i in $(seq 1000 1999); do echo old > f$i; done")
    before = state(box)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for number in range(1000, 2000):
            tar.addfile(tarfile.TarInfo(f"f{number}"))

    def apply():
        entries = [{"path": ".", "archive": {"tar": archive.getvalue()}}]
        request = ApplyManifestRequest(sandbox=box.id, manifest={"entries": entries})
        with suppress(grpc.RpcError):
            FileServiceStub(server.client().rpc.channel).ApplyManifest(request)

    with closing(box.watch_files(recursive=False)) as changes:
        next(changes)
        (thread := threading.Thread(target=apply)).start()
        assert "f1001" in (change.path for change in changes)
        server.kill()
    thread.join()
    server.start()
    assert state(box) == before
