"""`sandyard logs` and `top`."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from sandyard.cli import output, terminal, values
from sandyard.cli.connection import connect
from sandyard.cli.options import OnlyLabels, SandboxArgument
from sandyard.cli.output import AsJson
from sandyard.errors import SandyardError

if TYPE_CHECKING:
    from sandyard import Client, Sandbox
    from sandyard.v1.sandbox_pb2 import SandboxStats

    Sample = dict[str, tuple[Sandbox, SandboxStats | None]]

app = typer.Typer()


@app.command()
def logs(
    sandbox: SandboxArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the sandbox ends.")] = False,
    tail: Annotated[int | None, Option("--tail", "-n", min=0, metavar="LINES", help="Only the last.")] = None,
    events: Annotated[bool, Option(help="Print lifecycle events, on stderr.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print one JSON entry a line.")] = False,
) -> None:
    """Print a sandbox's events and its main command's output, in any state."""
    from sandyard import Chunk

    expected = 1 if tail is None else None
    with connect() as yard:
        for entry in yard.get(sandbox).logs(tail=tail, follow=follow):
            if expected is not None and entry.sequence > expected:
                output.note(f"{entry.sequence - expected} entries were dropped here, for space")
            expected = entry.sequence + 1
            if as_json:
                print(json.dumps(output.as_dict(entry)), flush=True)
            elif not entry.HasField("event"):
                terminal.print_chunk(Chunk.of(entry.gap if entry.HasField("gap") else entry.output))
            elif events:
                line = f"[{output.moment(entry.time)} {entry.event.kind}] {entry.event.message}"
                output.write_all(2, f"{output.printable(line).rstrip()}\n".encode())


@app.command()
def top(
    label: OnlyLabels = None,
    interval: Annotated[float, Option(min=0.1, max=3600, metavar="SECONDS", help="Between readings.")] = 1,
    once: Annotated[bool, Option("--once", help="Print one table, as it does into a pipe.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what running sandboxes use, busiest first. 100% is one core."""
    labels = values.pairs(label, "--label")
    with connect() as yard:
        before = _sample(yard, labels)
        if once or as_json or not os.isatty(1):
            time.sleep(interval if before else 0)
            rows = _usage(before, _sample(yard, labels))
            print(json.dumps(rows, indent=2) if as_json else _table(rows))
            return
        from rich.live import Live
        from rich.text import Text

        live = Live(Text(_table(_usage({}, before)), no_wrap=True), screen=True, auto_refresh=False)
        # In a `with` block, Ctrl-C during the first frame would leave the terminal on its other screen.
        try:
            live.start()
            while True:
                live.refresh()
                time.sleep(interval)
                now = _sample(yard, labels)
                live.update(Text(_table(_usage(before, now)), no_wrap=True))
                before = now
        finally:
            live.stop()


def _sample(yard: "Client", labels: dict[str, str]) -> "Sample":
    def read(box: "Sandbox") -> "SandboxStats | None":
        try:
            return box.stats()
        except SandyardError:
            return None  # It has just ended, or its provider cannot tell. Its row shows no figures.

    boxes = yard.list(labels, states=["running"])
    with ThreadPoolExecutor(8) as pool:
        return {box.id: (box, stats) for box, stats in zip(boxes, pool.map(read, boxes), strict=True)}


def _usage(before: "Sample", now: "Sample") -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for box, stats in now.values():
        earlier = before.get(box.id, (None, None))[1]
        cpu = None
        if stats and earlier and (passed := stats.time.ToNanoseconds() - earlier.time.ToNanoseconds()) > 0:
            cpu = round(
                100 * max(stats.cpu_time.ToNanoseconds() - earlier.cpu_time.ToNanoseconds(), 0) / passed, 1
            )
        rows.append(
            {
                "id": box.id,
                "name": box.name,
                "provider": box.provider,
                "cpu_percent": cpu,
                "memory_bytes": stats.memory_bytes if stats else None,
                "memory_limit_bytes": box.info.enforced.limits.memory_mib << 20 or None,
                "processes": stats.processes if stats and stats.HasField("processes") else None,
            }
        )
    return sorted(rows, key=lambda row: (row["cpu_percent"] or 0, row["memory_bytes"] or 0), reverse=True)


def _table(rows: list[dict[str, Any]]) -> str:
    def cell(name: str, value: Any) -> object:
        if value is not None and name.endswith("_bytes"):
            return output.size(value)
        return f"{value}%" if value is not None and name == "cpu_percent" else value

    headers = ["id", "name", "provider", "cpu", "memory", "limit", "processes"]
    return output.format_table(headers, [[cell(*item) for item in row.items()] for row in rows])
