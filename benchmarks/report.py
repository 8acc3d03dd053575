"""Samples, targets, and how they are shown."""

import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


@dataclass
class Report:
    #: By measure, then by subject. A measure's name ends in its unit.
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    #: Why a subject has no samples, by measure and subject.
    absent: dict[tuple[str, str], str] = field(default_factory=dict)
    targets: list[tuple[str, str, str, bool]] = field(default_factory=list)

    def add(self, measure: str, subject: str, *values: float) -> None:
        self.samples.setdefault(measure, {}).setdefault(subject, []).extend(values)

    def median(self, measure: str, subject: str) -> float:
        values = self.samples.get(measure, {}).get(subject)
        return statistics.median(values) if values else math.nan

    def ratio(self, measure: str, above: str, below: str) -> float:
        return self.median(measure, above) / self.median(measure, below)

    def at_least(self, what: str, value: float, bound: float, unit: str = "x") -> None:
        self.targets.append((what, f"{_number(value)} {unit}", f"at least {bound:g}", value >= bound))

    def at_most(self, what: str, value: float, bound: float, unit: str = "x") -> None:
        self.targets.append((what, f"{_number(value)} {unit}", f"at most {bound:g}", value <= bound))

    def markdown(self) -> str:
        lines = ["| target | measured | wanted | met |", "|---|--:|---|---|"]
        lines += [
            f"| {what} | {value} | {bound} | {'yes' if met else '**no**'} |"
            for what, value, bound, met in self.targets
        ]
        lines += ["", "| measure | subject | p50 | p99 | samples |", "|---|---|--:|--:|--:|"]
        for measure, subjects in self.samples.items():
            for number, (subject, values) in enumerate(subjects.items()):
                p99 = _number(sorted(values)[math.ceil(len(values) * 0.99) - 1]) if len(values) > 1 else ""
                title = "" if number else measure
                lines.append(
                    f"| {title} | {subject} | {_number(statistics.median(values))} | {p99} | {len(values)} |"
                )
            lines += [
                f"| | {who} | {why} | | |" for (what, who), why in self.absent.items() if what == measure
            ]
        return "\n".join(lines) + "\n"

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "samples.json").write_text(json.dumps(self.samples))
        (folder / "report.md").write_text(self.markdown())


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"
