"""The HTML report: one file, with no scripts and nothing to fetch. This module lays out; report.html draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from engine.evaluation import tables
from engine.evaluation.cells import Cell
from engine.evaluation.comparison import Comparison
from engine.evaluation.example import Example
from engine.metrics.significance import LEVEL

_COLOURS = ("#1f6fb2", "#d1731b", "#2e8b57", "#a23b72", "#6b5ca5", "#7a6a3a", "#148f96", "#b23a3a")


@dataclass(frozen=True)
class Grid:
    """The cells that agree on every key but two."""

    title: str
    row_key: str
    column_key: str
    columns: list[Any]
    rows: dict[Any, dict[Any, Cell]]


def as_html(sweep: Comparison) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    grids = _grids(sweep.cells)
    merits = [sweep.metric.merit(cell.score) for cell in sweep.finished]
    return template.render(
        sweep=sweep,
        metric=sweep.metric,
        measure=sweep.metric.label + " (lower is better)" * sweep.metric.lower_is_better,
        table=tables.rows(sweep),
        grids=grids,
        shade=_scale(min(merits) - 1e-9, max(merits), 0.05, 0.62),
        plot=_plot(sweep.finished, grids),
        tree=sweep.example and _tree(sweep.example),
        level=LEVEL,
    )


def _grids(cells: Sequence[Cell]) -> list[Grid]:
    keys = list(cells[0].settings)
    column = "beam.alpha" if "beam.alpha" in keys else keys[-1] if keys else ""
    row = next((key for key in ("beam.B", *keys) if key in keys and key != column), "")
    grids: dict[str, Grid] = {}
    for cell in cells:
        title = " ".join(f"{key}={value}" for key, value in cell.settings.items() if key not in (row, column))
        grid = grids.setdefault(title, Grid(title, row, column, [], {}))
        across, down = (str(cell.settings.get(key, "")) for key in (column, row))
        grid.columns.extend([across] * (across not in grid.columns))
        grid.rows.setdefault(down, {})[across] = cell
    return list(grids.values())


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - low) / (high - low), 3)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max(high - low, 0.01) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [round(step * count, 6) for count in range(math.floor(low / step), math.floor(high / step) + 2)]


def _plot(cells: Sequence[Cell], grids: Sequence[Grid]) -> dict[str, Any]:
    """The score against cost, with a line for each column of each grid."""
    across = _ticks(0, max(cell.cost for cell in cells))
    up = _ticks(min(cell.interval[0] for cell in cells), max(cell.interval[1] for cell in cells))
    series = [
        (
            f"{grid.title} {grid.column_key.removeprefix('beam.')}={column}".strip(),
            [row[column] for row in grid.rows.values() if column in row and row[column].error is None],
        )
        for grid in grids
        for column in grid.columns
    ]
    return {
        "x": _scale(across[0], across[-1], 55, 620),
        "y": _scale(up[0], up[-1], 270, 12),
        "across": across,
        "up": up,
        "series": [
            (name, _COLOURS[index % len(_COLOURS)], sorted(points, key=lambda cell: cell.cost))
            for index, (name, points) in enumerate(series)
        ],
    }


def _tree(example: Example) -> dict[str, Any]:
    """A column per step, best first."""
    places, heights = [], dict[int, int]()
    for node in example.nodes:
        places.append((12 + 132 * node.step, 24 + 40 * heights.setdefault(node.step, 0)))
        heights[node.step] += 1
    return {"places": places, "width": 132 * len(heights) + 12, "height": 40 * max(heights.values(), default=0) + 28}
