"""The chart of a `compare` result, written beside it."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = {"widebeam": "#1f6fb2", "ctranslate2": "#d1731b", "generate": "#8a93a1"}


def draw(results: Path) -> None:
    cases = json.loads(results.read_bytes())["results"]
    figure = Figure((10, 1.75 * -(-len(cases) // 2)), layout="constrained")
    for place, (name, case) in enumerate(cases.items(), 1):
        axes = figure.add_subplot(-(-len(cases) // 2), 2, place)
        speeds = {engine: figures.get("sentences_per_second", 0) for engine, figures in case["engines"].items()}
        bars = axes.barh(list(speeds), list(speeds.values()), color=[_COLOURS[e.split()[0]] for e in speeds])
        axes.bar_label(bars, [f"{speed:,.1f}" if speed else "could not run" for speed in speeds.values()], padding=3)
        axes.set_title(f"{name} (sentences/s)", loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.18)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(results.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
