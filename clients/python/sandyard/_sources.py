"""Cuts content into pieces that fit a message."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, runtime_checkable

PIECE_BYTES = 1 << 20

#: Told how many bytes have been moved, and how many there are in all if that is known.
Progress = Callable[[int, int | None], object]


@runtime_checkable
class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def as_bytes(content: bytes | bytearray | memoryview | str) -> bytes:
    if not isinstance(content, bytes | bytearray | memoryview | str):
        raise TypeError(f"expected bytes or text, not {type(content).__name__}")
    return content.encode(errors="surrogateescape") if isinstance(content, str) else bytes(content)


def split(content: bytes | bytearray | memoryview | str) -> Iterator[bytes]:
    data = as_bytes(content)
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))


def blocking_pieces(
    source: bytes | bytearray | memoryview | str | Readable | Iterable[bytes],
) -> Iterator[bytes]:
    """Never yields an empty piece."""
    if isinstance(source, bytes | bytearray | memoryview | str):
        yield from split(source)
    elif isinstance(source, Readable):
        # `read1` hands over what a pipe holds now, where `read` would wait for a whole piece.
        read = getattr(source, "read1", source.read)
        while data := read(PIECE_BYTES):
            yield from split(data)
    else:
        for data in source:
            yield from split(data)


def file_pieces(path: str | os.PathLike[str]) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        yield from blocking_pieces(file)
