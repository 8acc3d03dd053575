"""The streaming tar code agrees with Python's `tarfile`, and refuses what it should."""

import asyncio
import gzip
import io
import os
import tarfile
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandyard import GuestError, InvalidArgument
from sandyard.v1.file_pb2 import FILE_TYPE_FILE, FileInfo
from sandyard_server.providers.connection import TreeEntry
from sandyard_server.workspace.media import media_type
from sandyard_server.workspace.tar import TreeLimits, pack, unpack

parts = st.binary(min_size=1, max_size=120).map(
    lambda raw: b"n" + raw.replace(b"/", b"_").replace(b"\0", b"_")
)
paths = st.lists(parts, min_size=1, max_size=3).map(b"/".join)
files = st.tuples(
    paths,
    st.binary(max_size=1500),
    st.integers(0, 0o7777),
    st.integers(0, 2**32 - 2),
    st.integers(-(2**62), 2**62),
)


async def stream(items):
    for item in items:
        yield item


def drain(generator):
    async def collect():
        return [item async for item in generator]

    return asyncio.run(collect())


def unpacked(data, step=1 << 20, **options):
    found = []
    for item in drain(unpack(stream(data[at : at + step] for at in range(0, len(data), step)), **options)):
        if isinstance(item, TreeEntry):
            found.append(
                [item.path, b"", item.info.mode, item.info.uid, item.info.modify_time.ToNanoseconds()]
            )
        else:
            found[-1][1] += item
    return [tuple(row) for row in found]


def written_by_tarfile(rows, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as tar:
        for path, content, mode, uid, seconds in rows:
            member = tarfile.TarInfo(os.fsdecode(path))
            member.size, member.mode, member.uid, member.mtime = len(content), mode, uid, seconds
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@settings(max_examples=60)
@given(st.lists(files, max_size=5))
def test_tarfile_and_unpack_both_read_what_is_packed(rows):
    members = []
    for path, content, mode, uid, nanoseconds in rows:
        info = FileInfo(type=FILE_TYPE_FILE, size=len(content), mode=mode, uid=uid)
        info.modify_time.FromNanoseconds(nanoseconds)
        members += [TreeEntry(path, info), content[:7], content[7:]]
    data = b"".join(drain(pack(stream(members))))
    assert unpacked(data) == rows
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        times = [int(Decimal(m.pax_headers.get("mtime", m.mtime)) * 10**9) for m in tar]
        read = [(os.fsencode(m.name), tar.extractfile(m).read(), m.mode, m.uid) for m in tar]
    assert (read, times) == ([row[:4] for row in rows], [row[4] for row in rows])


@settings(max_examples=60)
@given(
    st.lists(files, max_size=5),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
    st.integers(1, 3000),
    st.booleans(),
)
def test_what_tarfile_writes_is_unpacked_from_chunks_of_any_size(rows, form, step, zipped):
    data = written_by_tarfile([(*row[:4], row[4] // 10**9) for row in rows], format=form)
    if zipped:
        data, step = gzip.compress(data[:700]) + gzip.compress(data[700:]) + bytes(9), step + 50
    assert unpacked(data, step) == [(*row[:4], row[4] // 10**9 * 10**9) for row in rows]


@settings(max_examples=200)
@given(st.integers(0, 2047), st.binary(min_size=1, max_size=12), st.booleans())
def test_damage_is_invalid_argument_or_stays_inside(offset, noise, fix_checksum):
    data = bytearray(written_by_tarfile([(b"d/" + b"n" * 150, b"content", 0o644, 2**30, 1.5)]))
    data[offset : offset + len(noise)] = noise
    for start in (0, 1024) if fix_checksum else ():
        data[start + 148 : start + 156] = b" " * 8
        data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    try:
        found = unpacked(bytes(data))
    except InvalidArgument as error:
        assert error.details["field"] == "archive"
    else:
        assert all(row[0][:1] != b"/" and b".." not in row[0].split(b"/") for row in found)


def test_limits_name_the_member_that_passes_them():
    data = gzip.compress(written_by_tarfile([(b"small", b"x", 0, 0, 0), (b"huge", bytes(4 << 20), 0, 0, 0)]))
    with pytest.raises(InvalidArgument, match=r"'huge'.*1,000,000 bytes"):
        unpacked(data, limits=TreeLimits(max_bytes=1_000_000))
    with pytest.raises(InvalidArgument, match=r"'huge'.*1 members"):
        unpacked(data, limits=TreeLimits(max_entries=1))
    with pytest.raises(InvalidArgument, match="after the archive's end"):
        unpacked(gzip.compress(bytes(20 << 20), 1))


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04" + bytes(600), gzip.compress(bytes(1024))[:-4]])
def test_what_is_not_a_whole_archive_is_refused(data):
    with pytest.raises(InvalidArgument, match="archive"):
        unpacked(data)


@pytest.mark.parametrize(("path", "content"), [(b"a", b"1"), (b"a", b"123"), (b"../a", b"12")])
def test_a_guest_cannot_forge_members(path, content):
    with pytest.raises(GuestError):
        drain(pack(stream([TreeEntry(path, FileInfo(type=FILE_TYPE_FILE, size=2)), content])))


@pytest.mark.parametrize(
    ("name", "head", "expected"),
    [
        (b"x", b"\xff\xd8\xff\xe0", "image/jpeg"),
        (b"x", b"RIFF\n\0\0\0WEBPVP8 ", "image/webp"),
        (b"x", b'<?xml version="1.0"?>\n<!-- by hand -->\n<svg xmlns="">', "image/svg+xml"),
        (b"page.html", b"<p><svg >", "text/html"),
        (b"cars.txt", b"BMW and others", "text/plain"),
        (b"a.JSON", "{}é".encode()[:-1], "application/json"),
        (b"broken.png", b"\0\1\2", "application/octet-stream"),
    ],
)
def test_media_types(name, head, expected):
    assert media_type(name, head) == expected
