"""Server-sent events, parsed from bytes in pieces of any size."""

import re

from sandyard.errors import AgentError

_LINE_END = re.compile(rb"\r\n|\n|\r")
_BOM = b"\xef\xbb\xbf"


class EventParser:
    """Gives each event's data. It holds about `limit` bytes at most, whatever it is fed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data = bytearray()
        self._first_line = True
        self._after_carriage_return = False

    @property
    def in_event(self) -> bool:
        """Whether a stream that ended here would have been cut short."""
        return bool(self._data) or self._line.startswith(b"data")

    def feed(self, piece: bytes) -> list[bytes]:
        if not piece:
            return []
        # A CRLF may be split between two pieces.
        position = 1 if self._after_carriage_return and piece.startswith(b"\n") else 0
        self._after_carriage_return = piece.endswith(b"\r")
        events = []
        for end in _LINE_END.finditer(piece, position):
            self._extend_line(piece[position : end.start()])
            position = end.end()
            if event := self._finish_line():
                events.append(event)
        self._extend_line(piece[position:])
        return events

    def _extend_line(self, text: bytes) -> None:
        if len(self._data) + len(self._line) + len(text) > self._limit:
            raise AgentError(
                f"the agent sent an event of more than {self._limit:,} bytes", problem="too_large"
            )
        self._line += text

    def _finish_line(self) -> bytes:
        line, self._line = self._line, bytearray()
        if self._first_line:
            line, self._first_line = line.removeprefix(_BOM), False
        if not line:
            data, self._data = self._data, bytearray()
            return bytes(data[:-1])
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data += value.removeprefix(b" ") + b"\n"
        return b""
