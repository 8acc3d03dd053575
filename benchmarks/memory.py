"""The server's memory while gigabytes pass through it."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from benchmarks.report import Report
from harness import Server

SIZE = 2 << 30


def run(report: Report) -> None:
    with Server() as server:
        box = server.client().create()
        piece = os.urandom(1 << 20)
        transfers: dict[str, Callable[[], int]] = {
            "up": lambda: box.write_file("big", itertools.repeat(piece, SIZE >> 20)).size,
            "down": lambda: sum(map(len, box.stream_file("big"))),
            "as output": lambda: sum(len(chunk.data) for chunk in box.spawn(["cat", "big"])),
        }
        before = server.memory_mib()
        for name, transfer in transfers.items():
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")
            assert transfer() == SIZE
            peak_mib = (
                int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
            )
            report.at_most(f"server memory added by 2 GiB {name}", (peak_mib - before) * 1.048576, 100, "MB")
