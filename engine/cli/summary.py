"""The end of a run: gather a sweep's cells from their folders, write the report, and put the results in place."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from engine.checkpoints.digest import digest
from engine.cli import app, arguments, loggers, plan, setup
from engine.cli.config_values import flatten_values
from engine.errors import WidebeamError
from engine.evaluation.cells import Cell, Evaluation
from engine.evaluation.results import REPORT, ResultsFolder
from engine.evaluation.sweeps import Sweep
from engine.io.outputs import write_text

_FILE = "cell.json"
# The recommended command is a plain run, and on the test split.
_NOT_REPEATED = ("output", "analysis", "analysis_line", "tolerance", "data.split", "logger")


def save(folder: Path, number: int, values: dict[str, Any], evaluation: Evaluation | None, cell: Cell) -> None:
    """Leave a cell where the process that started the sweep will find it."""
    text = None  # equal for two cells only if their scores can be compared
    if evaluation is not None:
        text = digest(evaluation.corpus.sources, evaluation.corpus.references, evaluation.metric.signature)
    content = vars(cell) | {"statistics": cell.statistics.tolist()}
    write_text(folder / _FILE, json.dumps({"number": number, "values": values, "text": text, "cell": content}))


def finish_sweep(sweep_plan: plan.Plan, folder: ResultsFolder, failure: Exception | None) -> None:
    """`failure` is what Hydra raised, if a cell's process was lost or could not save its result."""
    saved = {}
    for path in list(folder.scratch.rglob(_FILE)):
        record = json.loads(path.read_bytes())
        saved[record["number"]] = record
        path.unlink()
    (folder.scratch / plan.FILE).unlink(missing_ok=True)

    lost = f"it left no result ({type(failure).__name__}: {' '.join(str(failure).split())[:400]})"
    cells, values, texts = [], {}, dict[str, list[Cell]]()
    for number, settings in enumerate(sweep_plan.cells()):
        cell = Cell(settings, lost)
        if record := saved.get(number):
            cell = Cell(**record["cell"] | {"settings": settings, "statistics": np.array(record["cell"]["statistics"])})
            values[cell] = record["values"]
            if cell.error is None:
                texts.setdefault(record["text"], []).append(cell)
        cells.append(cell)

    failed, reports = [cell for cell in cells if cell.error is not None], []
    for number, comparable in enumerate(texts.values(), 1):  # scores on different text say nothing of each other
        first = values[comparable[0]]
        evaluation, _ = setup.prepare(first, sweeping=True)
        shown = [cell for cell in cells if cell in comparable or cell in failed]
        sweep = Sweep(evaluation.corpus, evaluation.metric, shown, lambda c: _command(values[c]), first["tolerance"])
        print(f"\n{sweep.table()}")
        reports.append((sweep, values[sweep.best], "" if len(texts) == 1 else f"corpus_{number}"))
    if reports:
        publish(folder, reports)
    for number, cell in enumerate(cells):  # after publishing, so that a logger's failure loses no result
        if cell.error is None:
            loggers.log_scores(cell, values[cell], folder.path, number)
    if failed:
        message = f"{len(failed)} of {len(cells)} cells failed; the first ({failed[0].label}): {failed[0].error}"
        if not reports and any(folder.scratch.rglob("*.err")):
            folder.keeps_scratch = True
            message += f". The launcher's logs are in {folder.scratch}"
        raise WidebeamError(message)


def publish(
    folder: ResultsFolder, reports: list[tuple[Sweep, dict[str, Any], str]], evaluation: Evaluation | None = None
) -> None:
    """Write the reports, and move all the results into place.

    Each report is a sweep, its best cell's keys, and a subfolder. A single run passes its `evaluation` too.
    """
    try:
        for sweep, values, _ in reports:
            best = evaluation or setup.prepare(values, sweeping=True)[0]
            sweep.explain(best, values["analysis"], values["analysis_line"])
    finally:  # the scores are worth having even if the analysis is interrupted
        for sweep, _, subfolder in reports:
            sweep.write_files(folder.scratch / subfolder)
        folder.publish()
    for sweep, _, subfolder in reports:
        if sweep.analysis is not None:
            print(f"\n{sweep.analysis}")
        print(f"\nReport: {(folder.path / subfolder / REPORT).resolve()}")


def _command(values: dict[str, Any]) -> str:
    """Spell out every key of a cell that differs from the default, whichever config or group gave it."""
    defaults, keys = app.defaults("evaluate"), flatten_values(values | {"logger": None})
    names = keys.pop("checkpoint")
    changed = {key: value for key, value in keys.items() if value != defaults.get(key, value)}
    shown = {key: value for key, value in changed.items() if key not in _NOT_REPEATED}
    return arguments.command_line({"checkpoint": names[0] if len(names) == 1 else names} | shown)
