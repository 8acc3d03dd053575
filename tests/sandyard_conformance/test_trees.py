"""Whole folders, as tar archives in both directions."""

import gzip
import io
import tarfile

import pytest

from sandyard import InvalidArgument, SandyardError
from sandyard_conformance.probes import shell

pytestmark = pytest.mark.needs("posix_files")


def archive(*members):
    """Each member is a name with content, or a name with attributes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, details in members:
            member, content = tarfile.TarInfo(name), details if isinstance(details, bytes) else b""
            member.size = len(content)
            for attribute, value in ({} if isinstance(details, bytes) else details).items():
                setattr(member, attribute, value)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_a_tree_comes_back_as_it_went_in(box):
    long_name = "d/" + "é" * 100 + "/caf\udce9"
    summary = box.write_tar(
        "new/root",
        gzip.compress(
            archive(
                ("d", {"type": tarfile.DIRTYPE, "mode": 0o550, "mtime": 1_000_000_000}),
                ("d/run", {"mode": 0o755, "mtime": 1_500_000_000.25}),
                (long_name, b"x" * 700_000),
                (
                    "twin",
                    {"type": tarfile.LNKTYPE, "linkname": "d/run", "mode": 0o755, "mtime": 1_500_000_000.25},
                ),
                ("link", {"type": tarfile.SYMTYPE, "linkname": "/nowhere"}),
                ("pipe", {"type": tarfile.FIFOTYPE}),
                ("cache/junk", b"junk"),
            )
        ),
    )
    assert (summary.entries, summary.size) == (7, 700_004)
    with tarfile.open(fileobj=io.BytesIO(b"".join(box.stream_tar("new/root", exclude=["cache"])))) as tar:
        found = {member.name: member for member in tar}
        assert set(found) == {
            ".",
            "d",
            "d/run",
            long_name,
            long_name.rpartition("/")[0],
            "twin",
            "link",
            "pipe",
        }
        assert tar.extractfile(long_name).read() == b"x" * 700_000
    assert (found["d"].mode, found["d"].mtime) == (0o550, 1_000_000_000)
    assert (found["d/run"].mode, found["d/run"].mtime) == (0o755, 1_500_000_000.25)
    assert found["twin"].islnk() != found["d/run"].islnk()
    assert (found["link"].linkname, found["pipe"].isfifo()) == ("/nowhere", True)


def test_a_thousand_small_files_go_up_and_down(box, tmp_path):
    box.write_tar(".", archive(*((f"d{index % 20}/f{index}", b"%d" % index) for index in range(1000))))
    box.download_tree(".", tmp_path)
    assert sorted(int(file.read_bytes()) for file in tmp_path.glob("d*/f*")) == list(range(1000))


def test_members_that_would_escape_are_refused_by_name(box):
    shell(box, "mkdir /tmp/outside; echo kept > /tmp/outside/file")
    for name, details in [
        ("../../tmp/outside/up", b"x"),
        ("/tmp/outside/absolute", b"x"),
        ("hard", {"type": tarfile.LNKTYPE, "linkname": "../../tmp/outside/file"}),
        ("device", {"type": tarfile.CHRTYPE}),
    ]:
        with pytest.raises(InvalidArgument, match=name):
            box.write_tar("in", archive((name, details)))
    with pytest.raises(SandyardError, match="door"):
        box.write_tar(
            "in",
            archive(("door", {"type": tarfile.SYMTYPE, "linkname": "/tmp/outside"}), ("door/file", b"x")),
        )
    assert shell(box, "cd /tmp/outside; echo *; cat file").split() == ["file", "kept"]


def test_an_archive_that_is_cut_short_leaves_no_short_file(box):
    box.write_file("a", b"old")
    with pytest.raises(InvalidArgument, match="cut short"):
        box.write_tar(".", archive(("a", bytes(100_000)))[:50_000])
    assert box.read_file("a") == b"old"


def test_what_an_archive_cannot_hold_is_reported(box, tmp_path):
    box.exec(["python3", "-c", "import socket; socket.socket(socket.AF_UNIX).bind('plug')"])
    assert [item.path for item in box.download_tree(".", tmp_path).skipped] == ["plug"]
