"""The quick part of `peers`: Sandyard beside plain Docker, without the three libraries."""

from benchmarks import peers
from benchmarks.report import Report


def run(report: Report) -> None:
    peers.run(report, libraries=False)
