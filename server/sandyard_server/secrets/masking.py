"""Hiding values in a stream of bytes. A mask is as long as what it hides, so offsets hold."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

#: Next to a gap, a piece of a value is masked from this length on. Shorter ones match by chance.
_MIN_FRAGMENT = 4


class Needle:
    """A value to look for."""

    def __init__(self, value: bytes) -> None:
        self.value = value

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Covers every occurrence, overlapping ones too."""
        start = data.find(self.value)
        while start >= 0:
            run = self._repeats.match(data, start + len(self.value))
            assert run is not None
            yield start, run.end()
            start = data.find(self.value, run.end() - len(self.value) + 1)

    def unfinished(self, data: bytes) -> int:
        """Where the longest end of `data` begins that more bytes could make into the value."""
        first, view = self.value[0], memoryview(data)
        start = data.find(first, max(0, len(data) - len(self.value) + 1))
        while start >= 0 and not self.value.startswith(view[start:]):
            start = data.find(first, start + 1)
        return start if start >= 0 else len(data)

    def leftover(self, data: bytes) -> int:
        """How many of the first bytes could be the value's end."""
        head = data[:_MIN_FRAGMENT]
        start = self.value.find(head, 1) if len(head) == _MIN_FRAGMENT else -1
        while start >= 0:
            size = min(len(self.value) - start, len(data))
            if self.value.startswith(memoryview(data)[:size], start):
                return size
            start = self.value.find(head, start + 1)
        return 0

    @cached_property
    def _repeats(self) -> re.Pattern[bytes]:
        """Skips a run of overlapping occurrences at once; one search for each would take quadratic time."""
        value = self.value
        borders = [0] * len(value)
        border = 0
        for index in range(1, len(value)):
            while border and value[index] != value[border]:
                border = borders[border - 1]
            border += value[index] == value[border]
            borders[index] = border
        return re.compile(b"(?:%b)*+" % re.escape(value[border:]) if border else b"")


def needles_for(value: bytes) -> list[Needle]:
    """Programs trim a value, and a terminal turns each of its line feeds into two bytes."""
    core = value.strip() or value
    return [Needle(form) for form in {core, core.replace(b"\n", b"\r\n")}]


class Masker:
    """Masks one stream. It holds back only bytes that could be the start of a value."""

    def __init__(self, needles: Sequence[Needle]) -> None:
        #: Read at each call, so that its owner can add to it.
        self._needles = needles
        self._tail = b""
        #: How much of the tail has gone out already, masked as the end of an earlier value.
        self._sent = 0
        self._after_gap = False

    def feed(self, chunk: bytes) -> bytes:
        data = self._tail + chunk
        spans = self._spans(data)
        if self._after_gap:
            self._after_gap = False
            spans.append((0, max((needle.leftover(data) for needle in self._needles), default=0)))
        keep_from = min((needle.unfinished(data) for needle in self._needles), default=len(data))
        send_to = max(keep_from, self._sent)
        for start, end in sorted(spans):
            if start <= send_to < end:
                send_to = end
        ready = _masked(data, spans)[self._sent : send_to]
        self._tail, self._sent = data[keep_from:], send_to - keep_from
        return ready

    def flush(self) -> bytes:
        """Ends the stream."""
        held = _masked(self._tail, self._spans(self._tail))[self._sent :]
        self._tail, self._sent = b"", 0
        return held

    def gap(self) -> bytes:
        """Says that bytes are missing here, so a value may have been cut in two."""
        suspect = len(self._tail) >= _MIN_FRAGMENT
        held = self.flush()
        self._after_gap = True
        return b"*" * len(held) if suspect else held

    def _spans(self, data: bytes) -> list[tuple[int, int]]:
        return [span for needle in self._needles for span in needle.spans(data)]


def mask(data: bytes, needles: Sequence[Needle], *, cut: bool = False) -> bytes:
    """Masks a whole text, or with `cut` the start of a longer one."""
    masker = Masker(needles)
    return masker.feed(data) + (masker.gap() if cut else masker.flush())


def _masked(data: bytes, spans: list[tuple[int, int]]) -> bytes:
    if not spans:
        return data
    result = bytearray(data)
    for start, end in spans:
        result[start:end] = b"*" * (end - start)
    return bytes(result)
