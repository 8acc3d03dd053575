"""Draws the medians of the last `make bench` as SVG: `python -m benchmarks.chart >docs/performance.svg`."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

MEASURES = ("create to first output, ms", "trivial command, ms")
LABELS, BARS, ROW = 200, 420, 22


def draw(samples: dict[str, dict[str, list[float]]]) -> Iterator[str]:
    y = 0
    for measure in MEASURES:
        medians = {name: statistics.median(values) for name, values in samples[measure].items()}
        y += 32
        yield f'<text x="12" y="{y}" font-weight="bold">{measure.capitalize()} (median)</text>'
        for name, value in sorted(medians.items(), key=lambda pair: pair[1]):
            y += ROW
            width = max(1, value / max(medians.values()) * BARS)
            colour = "#c8741c" if name.startswith("Sandyard") else "#8b949e"
            yield f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{name}</text>'
            yield f'<rect x="{LABELS}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>'
            yield f'<text x="{LABELS + width + 6:.1f}" y="{y}">{value:,.{1 if value < 100 else 0}f}</text>'


def main() -> None:
    samples = json.loads((Path(__file__).parents[1] / "build/bench/samples.json").read_text())
    height = sum(32 + ROW * len(samples[measure]) for measure in MEASURES) + 16
    size = f'width="{LABELS + BARS + 60}" height="{height}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="white"/>', *draw(samples), "</svg>", sep="\n")


if __name__ == "__main__":
    main()
