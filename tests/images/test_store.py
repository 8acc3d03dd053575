"""Loading, listing, holding and removing images."""

import gzip
import json
import os
import tarfile

import grpc
import pytest
import zstandard

import sandyard
from harness import Server, images, require, require_root, wait_until
from sandyard.v1.image_service_pb2 import ListImagesRequest, LoadImageRequest
from sandyard.v1.image_service_pb2_grpc import ImageServiceStub


def tiny(tag="tiny:1", text="x", **options):
    return images.make(tag, [images.layer(images.file("a", text))], **options)


def without(image, *names):
    with tarfile.open(image.archive) as archive:
        return images.tar(*((m, archive.extractfile(m).read()) for m in archive if m.name not in names))


def legacy(image):
    """As Docker wrote archives before version 25, with a link for a repeated layer."""
    config = f"{image.id[7:]}.json"
    manifest = [{"Config": config, "RepoTags": [image.tag], "Layers": ["two/layer.tar"]}]
    return images.tar(
        images.file("one/layer.tar", image.layers[0].read_bytes()),
        images.symlink("two/layer.tar", "../one/layer.tar"),
        images.file(config, image.config),
        images.file("./manifest.json", json.dumps(manifest)),
    )


@pytest.mark.parametrize(
    "pack",
    [
        legacy,
        lambda image: without(image, "manifest.json"),
        lambda image: gzip.compress(image.archive.read_bytes()),
        lambda image: zstandard.compress(image.archive.read_bytes()),
    ],
    ids=["legacy", "oci", "gzip", "zstd"],
)
def test_every_kind_of_archive_loads(admin, pack):
    (loaded,) = admin.images.load(pack(tiny()), name="team/also:2")
    assert (loaded.id, loaded.names, loaded.size_bytes) == (tiny().id, ["team/also:2", "tiny:1"], 1)
    assert admin.create(image=loaded.id).read_file("/a") == b"x"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "not a tar file"),
        (lambda: b"junk" * 999, "not a tar file"),
        (lambda: images.tar(images.file("bin/sh")), "docker save"),
        (lambda: tiny().archive.read_bytes()[:3000], "cut short"),
        (lambda: gzip.compress(tiny().archive.read_bytes())[:-20], "cut short"),
        (lambda: without(tiny(), f"blobs/sha256/{tiny().layers[0].name}"), "lacks 'blobs/"),
        (lambda: tiny(architecture="s390x").archive, "built for linux/s390x"),
        (lambda: tiny("UPPER:1").archive, "UPPER:1"),
        (lambda: tiny(User="a b").archive, "USER"),
        (lambda: gzip.compress(bytes(65 << 20), 1), "more than the limit"),
    ],
    ids=range(10),
)
def test_a_bad_archive_is_named_and_nothing_is_kept(admin, layers_on_disk, content, words):
    with pytest.raises(sandyard.ImageError, match=words):
        admin.images.load(content())
    assert (admin.images.list(), layers_on_disk()) == ([], [])


def test_a_load_needs_a_commit_with_the_right_size(world, admin):
    parts = [LoadImageRequest(header={}), LoadImageRequest(data=tiny().archive.read_bytes())]
    with grpc.insecure_channel(world.server.address) as channel:
        for requests, words in (
            (parts, "without a commit"),
            ([*parts, LoadImageRequest(commit={"size": 1})], r"commit\.size"),
            (parts[1:], "header: must be the first"),
        ):
            with pytest.raises(grpc.RpcError, match=words):
                list(ImageServiceStub(channel).LoadImage(iter(requests)))
    assert admin.images.list() == []


def test_an_image_in_use_stays_until_its_sandbox_and_snapshot_are_gone(admin, layers_on_disk):
    admin.images.load(tiny().archive, name="spare:1")
    box = admin.create(image="tiny:1")
    saved = box.snapshot(scope="filesystem")
    assert admin.images.remove("spare:1").removed_id == ""
    for holder, delete in ((box, box.delete), (saved, lambda: admin.snapshots.delete(saved.id))):
        with pytest.raises(sandyard.FailedPrecondition, match=f"in use by .*{holder.id}"):
            admin.images.remove("tiny:1")
        assert not admin.images.prune().removed_ids and admin.images.list()[0].in_use
        delete()
    assert not admin.images.prune(unused_for=3600).removed_ids
    removed = admin.images.remove(tiny().id[7:19])
    assert (removed.removed_id, removed.freed_bytes, layers_on_disk()) == (tiny().id, 1, [])
    with pytest.raises(sandyard.NotFound):
        admin.images.remove("tiny:1")


def test_a_name_moves_to_the_newer_image_and_lists_are_paged(admin):
    old, new = tiny(text="old"), tiny(text="new")
    for image in (old, new):
        admin.images.load(image.archive)
    pages = list(admin.rpc.pages(admin.rpc.stub(ImageServiceStub).ListImages, ListImagesRequest(page_size=1)))
    assert {page.images[0].id: page.images[0].names for page in pages} == {old.id: [], new.id: ["tiny:1"]}


def test_only_an_admin_changes_what_all_tenants_share(world, admin, mock):
    tenant = world.server.client(world.server.token("other"))
    assert tenant.images.pull(mock.add(tiny(), "tiny:1")).id == tenant.images.list()[0].id
    for call in (
        lambda: tenant.images.load(tiny().archive),
        lambda: tenant.images.remove("tiny:1"),
        tenant.images.prune,
    ):
        with pytest.raises(sandyard.PermissionDenied):
            call()


def test_a_killed_server_keeps_images_and_holders_drops_rubbish_and_prunes_by_age():
    with Server() as server:
        folder = server.state_dir / "providers/local/images"
        held, spare, damaged = (tiny(f"{name}:1", name) for name in ("held", "spare", "damaged"))
        for image in (held, spare, damaged):
            server.client().images.load(image.archive)
        box = server.client().create(image=held.tag)
        server.kill()
        (folder / "records" / f"{damaged.id[7:]}.json").write_text("{")
        os.utime(folder / "records" / f"{spare.id[7:]}.json", (0, 0))
        server.config = {"providers": {"local": {"images": {"keep_unused_days": 1e-5}}}}
        yard = server.start().client()
        wait_until(lambda: len(os.listdir(folder / "layers")) == 1)
        assert [(image.names, image.in_use) for image in yard.images.list()] == [(["held:1"], True)]
        assert yard.get(box.id).read_file("/a") == b"held"


def test_a_full_disk_is_named_and_the_space_comes_back(tmp_path, mock):
    require("unshare")
    require_root()
    content = images.tar(images.file("zeros", bytes(16 << 20)))
    (layer := tmp_path / images.digest_of(content)[7:]).write_bytes(content)
    mount = "d=$SANDYARD_STATE_DIR/providers/local/images; (umask 77; mkdir -p $d); "
    mount += 'mount -t tmpfs -o size=8m x $d; exec "$@"'
    config = {"providers": {"local": {"images": {"registries": {mock.address: {"plain_http": True}}}}}}
    with Server(config, prefix=["unshare", "--mount", "sh", "-ec", mount, "sh"]) as server:
        yard, large = server.client(), images.make("large:1", [layer])
        for add in (lambda: yard.images.pull(mock.add(large, "large:1")), lambda: yard.images.load(content)):
            with pytest.raises(sandyard.ResourceExhausted, match="disk is full"):
                add()
        assert yard.images.load(images.busybox().archive)[0].id == images.busybox().id
