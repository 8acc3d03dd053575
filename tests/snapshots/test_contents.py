"""What snapshots hold, and what they leave out."""

import io
import tarfile

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from harness import FULL_SIZE, images
from sandyard import FailedPrecondition, InvalidArgument
from sandyard_conformance.probes import exists, shell

SCOPES = ["workspace", "filesystem"]

names = st.binary(min_size=1, max_size=255).filter(lambda n: not {*n} & {*b"/\0"} and n not in (b".", b".."))
modes = st.integers(0, 0o7777)
times = st.integers(0, 2**32 * 10**9)
leaves = st.one_of(
    st.tuples(
        st.just("file"), modes, times, st.tuples(st.binary(max_size=64), st.sampled_from([0, 1, 8, 9000]))
    ),
    st.tuples(
        st.just("link"), modes, times, st.binary(min_size=1, max_size=300).filter(lambda t: b"\0" not in t)
    ),
    st.tuples(st.sampled_from(["fifo", "hard"]), modes, times, st.none()),
)
nodes = st.recursive(
    leaves,
    lambda inner: st.tuples(st.just("folder"), modes, times, st.dictionaries(names, inner, max_size=5)),
)

BUILD = """
import ast, os, sys
files = []
def build(folder, tree):
    for name, (kind, mode, time, content) in tree.items():
        path = folder + b"/" + name
        if kind == "file":
            with open(path, "wb") as file:
                file.write(content[0] * content[1])
            files.append(path)
        elif kind == "link":
            os.symlink(content, path)
        elif kind == "folder":
            os.mkdir(path)
            build(path, content)
        elif kind == "hard" and files:
            os.link(files[-1], path)
        else:
            os.mkfifo(path)
        if kind != "link":
            os.chmod(path, mode)
        os.utime(path, ns=(time, time), follow_symlinks=False)
build(b".", ast.literal_eval(sys.stdin.read()))
"""
DESCRIBE = """
find . -mindepth 1 -printf '%p %y %m %U:%G %n %l %T@\\0' | sort -z
find . -type f -print0 | sort -z | xargs -0r cksum
"""


@pytest.mark.parametrize("scope", SCOPES)
def test_generated_trees_survive(yard, scope):
    @settings(max_examples=300 if FULL_SIZE else 12, phases=[Phase.generate])
    @given(st.dictionaries(names, nodes, min_size=1, max_size=8))
    def check(tree):
        with yard.create() as box:
            shell(box, ["python3", "-S", "-c", BUILD], stdin=repr(tree).encode())
            before = box.exec(DESCRIBE).stdout
            saved = box.snapshot(scope=scope)
        with yard.create(snapshot=saved.id) as restored:
            assert before
            assert restored.exec(DESCRIBE).stdout == before
        yard.snapshots.delete(saved.id)

    check()


@pytest.mark.parametrize("scope", SCOPES)
def test_what_is_skipped_is_reported(box, scope):
    shell(box, ["python3", "-c", "import socket; socket.socket(socket.AF_UNIX).bind('dev.sock')"])
    with pytest.warns(Warning, match="dev.sock"):
        saved = box.snapshot(scope=scope)
    assert saved.skipped_count == 1
    assert saved.skipped[0].startswith("/workspace/dev.sock: ")


@pytest.mark.parametrize("scope", SCOPES)
def test_mounts_secrets_and_ephemeral_entries_stay_out(yard, create, scope):
    yard.secrets.put("UNSAVED", "a secret value")
    with yard.create() as first:
        shell(first, "echo kept >file; mkdir real; ln -s real alias")
        linked = first.snapshot()
    box = create(
        snapshot=linked.id,
        mounts=[{"path": "data", "workspace": f"mounted-{scope}"}],
        secrets=[{"name": "UNSAVED", "file": "/workspace/alias/key"}],
    )
    box.apply_manifest({"entries": [{"path": "token", "text": "token", "ephemeral": True}]})
    shell(box, "echo mounted >data/file; test -s token && test -s real/key")
    restored = create(snapshot=box.snapshot(scope=scope).id)
    assert shell(restored, "find . -type f") == "./file\n"


def test_a_restore_writes_nothing_into_a_mount(create, box):
    shell(box, "mkdir data; touch data/file file")
    saved = box.snapshot(scope="workspace")
    restored = create(snapshot=saved.id, mounts=[{"path": "data", "workspace": "untouched"}])
    assert shell(restored, "find . -type f") == "./file\n"
    with pytest.raises(InvalidArgument, match=r"spec\.workspace"):
        create(snapshot=saved.id, workspace="untouched")


def test_a_workspace_that_is_a_mount_is_never_saved_in_silence(create):
    box = create(workspace="whole")
    with pytest.raises(FailedPrecondition, match="is a mount"):
        box.snapshot(scope="workspace")
    with pytest.warns(Warning, match="/workspace: it is a mount"):
        box.snapshot()


def test_only_a_workspace_snapshot_moves_to_another_image(yard, create, box):
    image = images.busybox()
    yard.images.load(image.archive)
    shell(box, "echo moved >file")
    moved = create(snapshot=box.snapshot(scope="workspace").id, image=image.tag)
    assert shell(moved, "cat file") == "moved\n"
    assert exists(create(snapshot=moved.snapshot(scope="workspace").id), "/bin/busybox")
    with pytest.raises(InvalidArgument, match=r"spec\.image"):
        create(snapshot=box.snapshot().id, image=image.tag)


def test_an_export_is_a_tar_archive_that_imports_again(yard, create, box):
    shell(box, "head -c 3000000 /dev/urandom >big")
    saved = box.snapshot(scope="workspace")
    export = b"".join(yard.snapshots.stream(saved.id))
    assert len(export) == saved.size_bytes
    with tarfile.open(fileobj=io.BytesIO(export)) as tar:
        assert tar.extractfile("big").read() == box.read_file("big")
    imported = yard.snapshots.load(export, request_id="import")
    assert imported.checksum == saved.checksum
    assert yard.snapshots.load(export, request_id="import").id == imported.id
    assert shell(create(snapshot=imported.id), "cksum big") == shell(box, "cksum big")
    with pytest.raises(FailedPrecondition, match="workspace scope"):
        list(yard.snapshots.stream(box.snapshot().id))


@pytest.mark.targets("docker")
def test_a_workspace_snapshot_moves_between_providers(new_server, create):
    yard = new_server({"providers": {"local": {"enabled": True}}}).client()
    box = create(on=yard)
    shell(box, "echo there >file")
    export = b"".join(yard.snapshots.stream(box.snapshot(scope="workspace").id))
    with yard.create(provider="local", snapshot=yard.snapshots.load(export).id) as local:
        shell(local, "echo and back >>file")
        saved = local.snapshot(scope="workspace")
    assert shell(create(on=yard, snapshot=saved.id), "cat file") == "there\nand back\n"
