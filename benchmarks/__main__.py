"""Runs the named sections, or all, and fails if a target is missed. The machine should be otherwise idle."""

import importlib
import os
import signal
import sys

import pytest

from benchmarks.report import Report
from harness import REPOSITORY, environment

SECTIONS = ("memory", "egress", "agents", "scale", "forks", "kubernetes", "evaluation", "peers")


def main(names: list[str]) -> int:
    if unknown := set(names) - {*SECTIONS, "plain_docker"}:
        sys.exit(f"no section {unknown.pop()}; there are: {', '.join(SECTIONS)}")
    home = environment("benchmarks", with_sandyard=True)
    if sys.prefix != str(home):
        os.execv(home / "bin/python", [home / "bin/python", "-m", "benchmarks", *names])
    # So that daemons and sandboxes are cleaned up after a `kill` too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = Report()
    for name in names or SECTIONS:
        print(f"measuring {name}", file=sys.stderr)
        try:
            importlib.import_module(f"benchmarks.{name}").run(report)
        except pytest.skip.Exception as skipped:
            print(f"skipped {name}: it {skipped}", file=sys.stderr)
        finally:
            report.save(REPOSITORY / "build/bench")
    print(report.markdown())
    return 0 if all(met for *_, met in report.targets) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
