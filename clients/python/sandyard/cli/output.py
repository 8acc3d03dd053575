"""Prints for people and for programs. Only results go to stdout."""

from __future__ import annotations

import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from google.protobuf.timestamp_pb2 import Timestamp

    from sandyard.v1.file_service_pb2 import TreeSummary

M = TypeVar("M", bound="Message")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids.")]


def printable(text: str, keep: str = "") -> str:
    """Text that may come from a sandbox, with nothing in it that a terminal would obey."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def note(message: str) -> None:
    with suppress(OSError):
        write_all(2, f"sandyard: {printable(message, keep=chr(10))}\n".encode())


def write_all(descriptor: int, data: bytes) -> None:
    """Writes without a buffer, even to a pipe that another program has made non-blocking."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def as_dict(message: Message) -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(message, preserving_proto_field_name=True)


def print_json(value: Message | Iterable[Message]) -> None:
    plain = [as_dict(item) for item in value] if isinstance(value, Iterable) else as_dict(value)
    print(json.dumps(plain, indent=2))


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """One line a row, never wrapped or cut, so that ids can be copied and lines can be searched."""
    from rich.cells import cell_len

    lines = [[header.upper() for header in headers]]
    lines += [["-" if cell in ("", None) else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(format_table(headers, rows))


def print_listing(
    items: Sequence[M], columns: Mapping[str, Callable[[M], object]], *, as_json: bool, quiet: bool = False
) -> None:
    """A table, JSON, or with `quiet` only the first column."""
    if as_json:
        print_json(items)
    elif quiet:
        for item in items:
            print(next(iter(columns.values()))(item))
    else:
        print_table(list(columns), [[cell(item) for cell in columns.values()] for item in items])


def note_skipped(summary: TreeSummary) -> None:
    for skipped in summary.skipped:
        note(f"left out {skipped.path}: {skipped.reason}")
    if (more := summary.skipped_count - len(summary.skipped)) > 0:
        note(f"left out {more} more")


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{int(unit != 'B')}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length)}{unit}"
    return f"{round(seconds)}s"


def when(moment: Timestamp) -> str:
    if not moment.seconds:
        return ""
    ahead = moment.seconds + moment.nanos / 1e9 - time.time()
    return f"in {span(ahead)}" if ahead > 0 else f"{span(-ahead)} ago"


def moment(at: Timestamp) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at.seconds))


def pairs_text(pairs: Iterable[tuple[str, str]]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(pairs))


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int | None], None]]:
    """Gives a function of bytes done and bytes in all. A bar shows on a terminal once the work takes long."""
    began = time.monotonic()
    bar = None

    def report(done: int, total: int | None) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - began > 0.3 and os.isatty(2):
            from rich import progress as parts
            from rich.console import Console

            bar = parts.Progress(
                parts.TextColumn("{task.description}", markup=False),
                parts.BarColumn(),
                parts.DownloadColumn(binary_units=True),
                parts.TransferSpeedColumn(),
                parts.TimeRemainingColumn(),
                console=Console(file=sys.stderr),
                transient=True,
                redirect_stdout=False,
            )
            bar.add_task(printable(title), total=total)
            bar.start()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total)

    try:
        yield report
    finally:
        if bar is not None:
            bar.stop()
