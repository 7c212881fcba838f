"""A sweep as a table: for the terminal, and for spreadsheets."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields

from engine.evaluation.cells import Cell
from engine.evaluation.changes import Change
from engine.evaluation.comparison import Comparison

_RECORDED = ("length_ratio", "rows_per_sentence", "sentences_per_second", "signature")


def note(sweep: Comparison, cell: Cell) -> str:
    if cell.error is not None:
        return f"FAILED: {cell.error}"
    return ", ".join(["best"] * (cell is sweep.best) + ["recommended"] * (cell is sweep.recommended))


def rows(sweep: Comparison) -> list[list[str]]:
    """A heading, then each cell."""
    metric = sweep.metric
    tests = ["95% interval", "loses at most", "p vs best"]
    headings = [metric.label, *tests, *metric.beside.values(), "ratio", "rows/sentence"]
    table = [[*sweep.best.settings, *headings, ""]]
    for cell in sweep.cells:
        figures = [""] * len(headings)
        if cell.error is None:
            figures = [
                metric.shown(cell.score),
                " to ".join(map(metric.shown, cell.interval)),
                "" if cell is sweep.best else metric.shown(cell.loss[1]),
                "" if cell is sweep.best else f"{cell.p_value:.3f}",
                *(metric.shown(cell.metrics[key]) for key in metric.beside),
                f"{cell.metrics['length_ratio']:.3f}",
                f"{cell.cost:.0f}",
            ]
        table.append([*map(str, cell.settings.values()), *figures, note(sweep, cell)])
    return table


def as_text(sweep: Comparison) -> str:
    table = rows(sweep)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)][:-1]
    lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in table]
    lines += ["", f"Use the setting below. {sweep.reason}", f"  {sweep.command}"]
    return "\n".join([f"On {sweep.corpus.name}:", *lines, *filter(None, [sweep.caveat])])


def cells_csv(sweep: Comparison) -> str:
    key = sweep.metric.key
    keys = [key, *["sacrebleu"] * (key == "bleu"), *sweep.metric.beside, *_RECORDED]
    heading = [*sweep.best.settings, *keys, f"{key}_low", f"{key}_high", "p_vs_best", "note", "loses_at_most"]
    table: list[Sequence[object]] = [heading]
    for cell in sweep.cells:
        *tests, loss = [*cell.interval, cell.p_value, cell.loss[1]] if cell.error is None else [None] * 4
        table.append([*cell.settings.values(), *map(cell.metrics.get, keys), *tests, note(sweep, cell), loss])
    return _as_csv(table)


def changes_csv(changes: Iterable[Change]) -> str:
    return _as_csv([[field.name for field in fields(Change)], *map(astuple, changes)])


def _as_csv(table: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(value) for value in row] for row in table)
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula. A leading apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value
