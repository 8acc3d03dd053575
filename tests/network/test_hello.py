"""The reader of TLS hellos, on real ones, rearranged ones and damaged ones."""

import asyncio
import ssl
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard_server.hostnames import canonical_host
from sandyard_server.network import hello
from sandyard_server.network.streams import Stream


class Arriving(Stream):
    def __init__(self, data, step):
        self._pieces = (data[start : start + step] for start in range(0, len(data), step))

    async def _receive(self):
        return next(self._pieces, b"")

    write = end = close = None


def name_in(data, step=4096):
    """Also checks that the server would get every byte."""

    async def read():
        stream, passed = Arriving(data, step), b""
        name = await hello.server_name(stream)
        while piece := await stream.read():
            passed += piece
        assert passed == data
        return name

    return asyncio.run(read())


def vector(data, width):
    return len(data).to_bytes(width) + data


def records(message, size=16384):
    starts = range(0, len(message), size)
    return b"".join(b"\x16\x03\x01" + vector(message[start : start + size], 2) for start in starts)


def naming(*names):
    return b"\0\0" + vector(vector(b"".join(b"\0" + vector(name, 2) for name in names), 2), 2)


def built(*extensions):
    start = b"\3\3" + bytes(32) + vector(b"", 1) + vector(b"\x13\x01", 2) + vector(b"\0", 1)
    return b"\1" + vector(start + vector(b"".join(extensions), 2), 3)


def from_openssl(name):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()[5:]


PADDING = b"\0\x15\0\0"
SAMPLE = records(built(PADDING, naming(b"api.test"), PADDING), 40)


@given(st.sampled_from([None, "a.test", "x" * 63 + ".test"]), st.integers(8, 2000), st.integers(1, 2000))
def test_the_name_is_found_however_the_hello_is_split(name, record_size, step):
    assert name_in(records(from_openssl(name), record_size) + b"early data", step) == name


@given(st.lists(st.tuples(st.integers(0, len(SAMPLE)), st.integers(0, 2), st.binary(max_size=2)), max_size=3))
def test_a_damaged_hello_is_refused_or_gives_a_canonical_name(edits):
    data = bytearray(SAMPLE)
    for start, size, new in edits:
        data[start : start + size] = new
    try:
        name = name_in(bytes(data))
    except ValueError:
        assert data != SAMPLE
    else:
        assert name is None or name == canonical_host(name)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (records(built(naming(b"a.test", b"b.test"))), "more than one"),
        (records(built(naming(b"a.test"), naming(b"b.test"))), "more than one"),
        (records(built(naming(b"a.test\0.b.test"))), "not a host name"),
        (records(built() + built()), "not one ClientHello"),
        (SAMPLE[:-1], "cut short"),
        (SAMPLE[:45] + b"\x17" + SAMPLE[46:], "other records"),
        (records(b"\1" + vector(bytes(70_000), 3)), "too long"),
        (records(built(*[PADDING] * 16_000)), "too many extensions"),
        (b"\x16\x03\x01\0\0" * 13_000, "too many records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hello_that_is_ambiguous_or_costly_is_refused(data, problem):
    with pytest.raises(ValueError, match=problem):
        name_in(data)
