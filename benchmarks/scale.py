"""What 1,000 idle sandboxes cost, and how listing and restarting grow."""

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.report import Report, milliseconds
from harness import Server
from sandyard import Client
from sandyard.v1.sandbox_pb2 import SANDBOX_STATE_DELETED, Sandbox
from sandyard.v1.sandbox_service_pb2 import ListSandboxesRequest

TRIVIAL = "trivial command among idle sandboxes, ms"
LIST, RESTART = "list all, ms", "restart after kill -9, with reconcile, ms"
PAGE = "a page of 100 among 100,000 ended records, ms"
#: Long enough to hold a round of the reconciler.
IDLE_SECONDS = 31


def run(report: Report) -> None:
    with Server() as server:
        yard = server.client()
        yard.create().delete()
        report.add(RESTART, "0 sandboxes", *(milliseconds(server.restart) for _ in range(3)))
        empty = _settled_memory_mb()
        boxes = []
        for count in (100, 1000):
            boxes += [yard.create(labels={"n": str(n), "all": "yes"}).id for n in range(len(boxes), count)]
            subject = f"{count:,} sandboxes"
            if count == 1000:
                report.at_most(
                    "memory of an idle sandbox, kernel and server included",
                    (_settled_memory_mb() - empty) / count,
                    2,
                    "MB",
                )
                report.at_most(
                    "CPU of 1,000 idle sandboxes and their server",
                    _idle_cpu_percent(server),
                    2,
                    "% of a core",
                )
            time.sleep(1)
            box = yard.get(boxes[0])
            report.add(
                TRIVIAL, subject, *(milliseconds(lambda box=box: box.exec(["true"])) for _ in range(1000))
            )
            report.add(LIST, subject, *(milliseconds(yard.list) for _ in range(20)))
            report.add(RESTART, subject, *(milliseconds(server.restart) for _ in range(3)))
            yard = server.client()
        _ended_records(report, server)
    many, few = "1,000 sandboxes", "100 sandboxes"
    report.at_most("trivial command with 1,000 alive, against 100", report.ratio(TRIVIAL, many, few), 1.2)
    report.at_most("list with 1,000, against 100", report.ratio(LIST, many, few), 10)
    report.at_most("restart and reconcile with 1,000, against 100", report.ratio(RESTART, many, few), 10)


def _ended_records(report: Report, server: Server) -> None:
    """Written straight into the database, since making them would take many minutes."""
    server.stop()
    with closing(sqlite3.connect(server.state_dir / "sandyard.db")) as db, db:
        record = Sandbox.FromString(db.execute("SELECT record FROM sandboxes").fetchone()[0])
        for number in range(99_999):
            record.id = f"sb-{number:016x}"
            row = (record.id, SANDBOX_STATE_DELETED, time.time(), record.SerializeToString())
            position = db.execute(
                "INSERT INTO sandboxes VALUES (NULL, ?, 'default', ?, NULL, '', 0, ?, ?)", row
            ).lastrowid
            labels = [(position, "n", str(number % 1000)), (position, "all", "yes")]
            db.executemany("INSERT INTO sandbox_labels VALUES (?, ?, ?)", labels)
    yard: Client = server.start().client()
    assert yard.count(states=["deleted"]) == 100_000
    for subject, request in {
        "live ones": ListSandboxesRequest(),
        "ended ones": ListSandboxesRequest(states=[SANDBOX_STATE_DELETED]),
        "live ones with a label": ListSandboxesRequest(labels={"all": "yes"}),
        "ended ones with a label": ListSandboxesRequest(states=[SANDBOX_STATE_DELETED], labels={"n": "7"}),
    }.items():
        call = yard.rpc.sandboxes.ListSandboxes
        report.add(
            PAGE, subject, *(milliseconds(lambda r=request, c=call: yard.rpc.call(c, r)) for _ in range(50))
        )
    slowest = max(report.median(PAGE, subject) for subject in report.samples[PAGE])
    report.at_most(
        "the slowest such page, against a list of 100 alone",
        slowest / report.median(LIST, "100 sandboxes"),
        5,
    )


def _settled_memory_mb() -> float:
    """All memory of the machine that is neither free nor file cache. The rest of it must be quiet."""
    os.sync()
    time.sleep(3)
    info = {
        line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()
    }
    cache = info["Cached"] + info["Buffers"] - info["Shmem"]
    # Pages on each CPU's own free list are free too, but MemFree leaves them out.
    listed = sum(
        int(line.split()[1]) for line in Path("/proc/zoneinfo").read_text().splitlines() if "count:" in line
    )
    return ((info["MemTotal"] - info["MemFree"] - cache) * 1024 - listed * os.sysconf("SC_PAGE_SIZE")) / 1e6


def _idle_cpu_percent(server: Server) -> float:
    guests = [int(box.info.provider_ref) for box in server.client().list()]
    launchers = [
        int(pid)
        for task in Path(f"/proc/{server.pid}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]

    def used_ns() -> int:
        total = 0
        for pid in {server.pid, *launchers, *guests}:
            for task in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    total += int((task / "schedstat").read_text().split()[0])
        return total

    before, start = used_ns(), time.monotonic()
    time.sleep(IDLE_SECONDS)
    return (used_ns() - before) / 1e7 / (time.monotonic() - start)
