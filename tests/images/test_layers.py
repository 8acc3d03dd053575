"""What a sandbox sees of an image's layers, and what a hostile layer cannot do."""

import tarfile

import pytest

import sandyard
from harness import images
from harness.images import file, folder, member, symlink
from sandyard_conformance.probes import shell


def stacked(*layers):
    made = [images.layer(*members) for members in layers]
    return images.make("stack:1", [*images.busybox().layers, *made], Env=["PATH=/bin"])


def start(admin, image):
    admin.images.load(image.archive)
    return admin.create(image=image.tag)


def test_whiteouts_hide_only_what_lies_below(admin):
    lower = [
        file(name) for name in ("d/gone", "d/kept", "d/tree/x", "d/opaque/old", "d/again/old", "d/swap/x")
    ]
    upper = [
        *(file("d/.wh.gone"), file("d/.wh.tree"), file("d/swap")),
        *(file("d/opaque/new"), file("d/opaque/.wh.old"), file("d/opaque/.wh..wh..opq")),
        *(file("d/again/new"), file("d/.wh.again")),
    ]
    found = shell(start(admin, stacked(lower, upper)), "cd /d; find . ! -type d | sort")
    assert found.split() == ["./again/new", "./kept", "./opaque/new", "./swap"]


def test_a_repeated_layer_an_empty_one_and_an_opaque_root_work(admin):
    one, two = [file("n", "1")], [file("n", "2")]
    assert start(admin, stacked(one, [], two, [], one)).read_file("/n") == b"1"
    box = start(admin, stacked(one, [file(".wh..wh..opq"), file("only")]))
    assert box.exists("/only") and not box.exists("/n") and not box.exists("/bin/sh")


def test_owners_modes_times_and_links_are_kept(admin):
    layer = [
        folder("d", mode=0o2750, uid=12, gid=34),
        file("d/a", "first"),
        file("d/a", "text", mode=0o4711, uid=56, gid=78),
        member("d/hard", tarfile.LNKTYPE, linkname="./d/a"),
        symlink("d/soft", "/d/a"),
        member("d/pipe", tarfile.FIFOTYPE),
        member("d/device", tarfile.CHRTYPE, devmajor=1, devminor=3),
        file("d/far", mode=0o4755, uid=3_000_000),
        file("d/報告 " + "n" * 200),
    ]
    box = start(admin, stacked(layer))
    several = sandyard.v1.provider_pb2.CAPABILITY_MULTIPLE_USERS in box.info.enforced.capabilities
    expected = ["2750 12 34", "4711 56 78", "755 65534 0"] if several else ["750 0 0", "711 0 0", "755 0 0"]
    assert shell(box, "cd /d; stat -c '%a %u %g' . a far").splitlines() == expected
    assert shell(box, "cd /d; stat -c %Y . a; stat -c %h hard; cat soft").split() == [
        *["1700000000"] * 2,
        "2",
        "text",
    ]
    assert [entry.name[:4] for entry in box.list_dir("/d")] == ["a", "far", "hard", "pipe", "soft", "報告 n"]


def test_links_in_a_layer_lead_only_into_that_layer(admin, tmp_path):
    tmp_path.chmod(0o777)
    (victim := tmp_path / "victim").write_text("host")
    layer = [
        *(symlink("absolute", str(tmp_path)), file("absolute/victim", "one")),
        *(symlink("up", "../" * 20), file(f"up{tmp_path}/new", "two")),
        *(symlink("direct", str(victim)), file("direct", "three")),
        file(f"{tmp_path}/rooted", "four"),
    ]
    box = start(admin, stacked(layer))
    assert shell(box, f"cd {tmp_path}; cat victim new /direct rooted") == "onetwothreefour"
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("victim", "host")]


def test_a_layer_cannot_steer_the_overlay(admin):
    steering = folder("d", pax_headers={"SCHILY.xattr.user.overlay.opaque": "y"})
    whiteout = member("d/a", tarfile.CHRTYPE)
    assert start(admin, stacked([file("d/a", "kept")], [steering, whiteout])).read_file("/d/a") == b"kept"


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([file("../outside")], "points outside the layer"),
        ([member("a", tarfile.LNKTYPE, linkname="../../records")], "points outside the layer"),
        ([member("a", tarfile.LNKTYPE, linkname="/etc/passwd")], "hard link to a file outside"),
        ([file("d/.wh...")], "not a valid whiteout"),
        ([symlink(".", "/etc")], "root is not a folder"),
        ([file("a"), file("a/b")], "cannot make 'a/b'"),
        ([symlink("a", "a"), file("a/b")], "cannot make 'a/b'"),
        ([file("d/" * 300 + "a")], "nested more than"),
    ],
    ids=range(8),
)
def test_a_hostile_layer_is_refused_by_name(admin, layers_on_disk, members, words):
    with pytest.raises(sandyard.ImageError, match=words):
        admin.images.load(images.make("bad:1", [images.layer(*members)]).archive)
    assert layers_on_disk() == []


def test_a_damaged_header_is_not_taken_for_the_end(admin, tmp_path):
    content = bytearray(images.tar(file("a"), file("b")))
    content[512] ^= 1
    (layer := tmp_path / images.digest_of(content)[7:]).write_bytes(content)
    with pytest.raises(sandyard.ImageError, match="corrupt"):
        admin.images.load(images.make("bad:1", [layer]).archive)


def test_a_small_layer_cannot_unpack_past_the_limit(admin, mock, tmp_path):
    content = images.tar(file("zeros", bytes(65 << 20)))
    (layer := tmp_path / images.digest_of(content)[7:]).write_bytes(content)
    with pytest.raises(sandyard.ImageError, match="more than the limit"):
        admin.images.pull(mock.add(images.make("bomb:1", [layer]), "bomb:1"))
