"""An archive from a sandbox changes nothing outside the folder that it is unpacked into."""

import contextlib
import io
import os
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandyard import DataLoss
from sandyard._unpack import unpack
from sandyard.v1.file_service_pb2 import TreeSummary

FILE, FOLDER, LINK, HARD_LINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def extract(folder, members, outside_links=False):
    archive, summary = io.BytesIO(), TreeSummary()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, target, 0o6777
            tar.addfile(member)
    archive.seek(0)
    unpack(archive, folder, summary, outside_links=outside_links)
    return [skipped.path for skipped in summary.skipped]


def test_links_that_may_lead_outside_are_reported_and_special_bits_go(tmp_path):
    members = [
        ("file", FILE, ""),
        ("in/side", LINK, "../file"),
        ("absolute", LINK, str(tmp_path)),
        ("up", LINK, ".."),
        ("here", LINK, "."),
        ("through", LINK, "here/.."),
        ("device", tarfile.CHRTYPE, ""),
    ]
    assert extract(tmp_path, members) == ["absolute", "up", "through", "device"]
    assert (tmp_path / "in/side").stat().st_mode & 0o7777 == 0o755
    assert extract(tmp_path, members, outside_links=True) == ["device"]
    assert os.readlink(tmp_path / "up") == ".."


def test_a_name_outside_the_folder_is_refused(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("../out", str(tmp_path / "out")):
        with pytest.raises(DataLoss, match="outside"):
            extract(tmp_path / "in", [(name, FILE, "")])


paths = st.lists(st.sampled_from(["a", "b", "kept", "..", "."]), min_size=1, max_size=2).map("/".join)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(paths, st.sampled_from([FILE, FOLDER, LINK, HARD_LINK]), paths), max_size=5),
    st.booleans(),
)
def test_no_archive_reaches_outside(tmp_path_factory, members, outside_links):
    root = tmp_path_factory.mktemp("unpack")
    inside = root / "one/two/in"
    inside.mkdir(parents=True)
    (inside / "b").symlink_to("..")
    (kept := inside.parent / "kept").write_text("old")
    before = kept.stat(), inside.parent.stat().st_mode
    with contextlib.suppress(DataLoss, OSError):
        extract(inside, members, outside_links)
    assert (kept.stat(), inside.parent.stat().st_mode) == before
    assert sorted(os.listdir(inside.parent)) == ["in", "kept"]
