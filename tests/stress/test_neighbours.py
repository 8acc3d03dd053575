"""Sandboxes that do their worst within their limits leave a neighbour working."""

import time

import pytest

from harness import FULL_SIZE, wait_until
from sandyard_conformance.probes import shell

HOGS = {
    "fork loop": ({"processes": 50}, ["bash", "-c", "f() { f | f & }; f; while :; do :; done"]),
    "memory hog": ({"memory_mib": 64}, "while :; do python3 -c 'b = b\"x\" * (1 << 30)'; done"),
    "output flood": ({}, "yes"),
    "disk filler": ({"disk_mib": 64}, "while :; do cat /dev/zero >>fill; sleep 0.1; done"),
}


@pytest.mark.needs("process_limit", "memory_limit", "cpu_limit", "disk_limit")
def test_a_neighbour_keeps_working_and_each_hog_can_be_deleted(target, server, create):
    neighbour = create()
    hogs = [create(cpus=0.25, **limits) for limits, _ in HOGS.values()]
    running = [hog.spawn(command) for hog, (_, command) in zip(hogs, HOGS.values(), strict=True)]
    for process in running:
        process.detach()
    wait_until(lambda: hogs[0].stats().processes >= 45)
    end, number = time.monotonic() + (60 if FULL_SIZE else 3), 0
    while time.monotonic() < end or number < 10:
        number += 1
        assert shell(neighbour, f"echo {number} >file; cat file", timeout=30) == f"{number}\n"
    assert shell(create(), "echo new") == "new\n"
    for hog in hogs:
        assert not hog.processes()[0].HasField("result")
        hog.delete()
        wait_until(lambda hog=hog: not target.leftovers(server, hog.id))
