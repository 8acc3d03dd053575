"""Masks, against a plain search over the whole text."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from sandyard.v1.process_pb2 import OUTPUT_STREAM_STDOUT, Output, OutputGap, ProcessEvent
from sandyard_server.providers.connection import Reading
from sandyard_server.secrets.masking import Masker, Needle, mask
from sandyard_server.secrets.redaction import redacting


def texts(**bounds):
    return st.text("abc", **bounds).map(str.encode)


VALUES = st.lists(texts(min_size=1, max_size=6), min_size=1, max_size=3)


def plainly_masked(text, values):
    result = bytearray(text)
    for value in values:
        for start in range(len(text)):
            if text.startswith(value, start):
                result[start : start + len(value)] = b"*" * len(value)
    return bytes(result)


class Spool:
    """Replays a command's output in pieces, the first `lost` bytes of it as a gap."""

    def __init__(self, text, piece, lost=0):
        self.text, self.piece, self.lost = text, piece, lost

    async def attach(self, process_id, reading):
        offset = reading.stdout_offset
        if offset < self.lost:
            yield ProcessEvent(
                gap=OutputGap(stream=OUTPUT_STREAM_STDOUT, offset=offset, size=self.lost - offset)
            )
        for start in range(max(offset, self.lost), len(self.text), self.piece):
            data = self.text[start : start + self.piece]
            yield ProcessEvent(output=Output(stream=OUTPUT_STREAM_STDOUT, offset=start, data=data))
        yield ProcessEvent(result={})


def attach(spool, values, offset):
    """Returns the output with `?` for each missing byte, and checks that the offsets join up."""

    async def read():
        seen = b""
        async for event in redacting(spool, list(map(Needle, values))).attach("p", Reading(offset)):
            if not event.HasField("result"):
                assert event.output.offset + event.gap.offset == offset + len(seen)
                seen += event.output.data + b"?" * event.gap.size
        return seen

    return asyncio.run(read())


@given(VALUES, st.lists(texts(max_size=9)))
def test_chunks_make_no_difference(values, chunks):
    masker = Masker(list(map(Needle, values)))
    result = b"".join(map(masker.feed, chunks)) + masker.flush()
    assert result == plainly_masked(b"".join(chunks), values)


@given(VALUES, texts(max_size=30))
def test_only_what_could_start_a_value_is_held_back(values, text):
    held = len(text) - len(Masker(list(map(Needle, values))).feed(text))
    assert held == 0 or any(value.startswith(text[-held:]) and len(value) > held for value in values)


@given(VALUES, texts(max_size=40), st.integers(1, 9), st.integers(0, 40))
def test_a_reader_that_attaches_anywhere_sees_the_same_bytes(values, text, piece, offset):
    offset = min(offset, len(text))
    assert attach(Spool(text, piece), values, offset) == plainly_masked(text, values)[offset:]


def test_the_rest_of_a_value_after_a_gap_is_masked():
    spool = Spool(b"key=top-secret-value;", piece=99, lost=8)
    assert attach(spool, [b"top-secret-value"], 2) == b"??????************;"
    assert attach(spool, [b"top-secret-value"], 10) == b"**********;"


def test_the_start_of_a_value_is_masked_where_a_text_was_cut():
    needles = [Needle(b"top-secret-value")]
    assert mask(b"run top-sec", needles, cut=True) == b"run *******"
    assert mask(b"run top-sec", needles) == b"run top-sec"


def test_a_long_value_that_overlaps_itself_is_one_span():
    assert list(Needle(b"ab" * 30_000).spans(b"ab" * 500_000)) == [(0, 1_000_000)]
