"""Frames and their fields, as in server/guest/wire.h. Nothing that the guest sends is trusted."""

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from sandyard.errors import GuestError, InvalidArgument

PROTOCOL_VERSION = 1
HEADER = struct.Struct("<IB")
U8 = struct.Struct("<B")
U32 = struct.Struct("<I")
U64 = struct.Struct("<Q")
#: The most data that one frame carries.
CHUNK = 256 << 10
MAX_REQUEST = 8 << 20
#: The largest reply is a recalled value.
MAX_REPLY = (1 << 20) + (64 << 10)


class Ask(IntEnum):
    HELLO = 1
    PING = 2
    DEADLINE = 3
    REMEMBER = 4
    RECALL = 5
    EXEC = 16
    ATTACH = 17
    STDIN = 18
    SIGNAL = 19
    RESIZE = 20
    PROCESSES = 21
    DIAL = 32
    LISTEN = 33
    ACCEPT = 34
    UNLISTEN = 35
    READ = 48
    WRITE = 49
    STAT = 50
    LIST = 51
    MAKE_DIR = 52
    MOVE = 53
    REMOVE = 54
    SET_ATTRIBUTES = 55
    READ_TREE = 56
    WRITE_TREE = 57
    WATCH = 58


class Frame(IntEnum):
    DONE = 128
    ERROR = 129
    HEARTBEAT = 130
    DATA = 131
    PROCESS = 132
    STDOUT = 133
    STDERR = 134
    GAP = 135
    RESULT = 136
    INFO = 137
    ENTRY = 138
    CHANGE = 139
    CALLER = 140


def frame(kind: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload), kind) + payload


def blob(data: bytes) -> bytes:
    return U32.pack(len(data)) + data


def text(value: str | bytes) -> bytes:
    return blob((value.encode() if isinstance(value, str) else value) + b"\0")


def texts(values: Iterable[bytes]) -> bytes:
    items = [*values, b""]
    joined = b"\0".join(items)
    if joined.count(0) != len(items) - 1:
        raise InvalidArgument("an argument, variable or path holds a NUL byte")
    return blob(joined)


def nonsense(what: str) -> GuestError:
    return GuestError(f"the sandbox's guest sent {what}")


class Fields:
    """Reads a payload from front to back. A newer guest may add fields at the end."""

    __slots__ = ("_at", "_payload")

    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._at = 0

    def numbers(self, layout: struct.Struct) -> tuple[Any, ...]:
        start = self._at
        self._at += layout.size
        if self._at > len(self._payload):
            raise nonsense("a frame that is too short")
        return layout.unpack_from(self._payload, start)

    def number(self, layout: struct.Struct) -> int:
        return int(self.numbers(layout)[0])

    def blob(self, most: int) -> bytes:
        size = self.number(U32)
        start = self._at
        self._at += size
        if size > most or self._at > len(self._payload):
            raise nonsense("a field that is too long")
        return self._payload[start : self._at]

    def text(self, most: int = 1024) -> str:
        return self.blob(most).decode(errors="replace")
