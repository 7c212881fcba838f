"""`widebeam-evaluate`: one setting, or one cell of a sweep. `plan` starts a run, and `summary` ends it."""

import errno
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from engine.cli import app, decoding, loggers, speech
from engine.cli.config_values import resolve_values
from engine.cli.imports import without_collecting
from engine.errors import WidebeamError
from engine.io.files import one_line
from engine.io.outputs import write_lines, write_text
from engine.speech.results import FLAGS

with without_collecting():  # these import torch
    from engine.cli import setup, summary
    from engine.cli.plan import Plan, Planner, Run
    from engine.evaluation.cells import Cell, Evaluation
    from engine.evaluation.results import HYPOTHESES, METRICS, ResultsFolder
    from engine.evaluation.sweeps import Sweep

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

app.register(
    "evaluate_schema",
    decoding.schema(
        source=(str | None, None),
        reference=(Any, None),
        test_set=(str | None, None),
        langpair=(str | None, None),
        data=app.schema(**dict.fromkeys(("split", "file", "source", "target"), (str | None, None))),
        metric=(str | None, None),
        lower_is_better=False,
        tokenize=(str | None, None),
        lowercase=False,
        normalize=(bool | None, None),
        samples=3,
        tolerance=(float | None, None),
        output=(str | None, None),
        analysis=False,
        analysis_line=(int | None, None),
        logger=(Any, None),
        **speech.KEYS,
    ),
)


def job(config: DictConfig) -> None:
    app.start_logging()  # a launcher may have put this cell in a new process
    hydra, values = HydraConfig.get(), resolve_values(config)
    folder = Path(hydra.runtime.output_dir)
    if hydra.mode != RunMode.MULTIRUN:
        assert Planner.run.folder is not None
        _finish_single(*_evaluate(values, folder, None), values, Planner.run.folder)
        return
    plan = Plan.read(Path(hydra.sweep.dir))
    values["checkpoint"] = values["checkpoint"] or plan.newest
    try:
        evaluation, cell = _evaluate(values, folder, plan)
    except Exception as error:
        is_bug = not isinstance(error, WidebeamError)
        evaluation, cell = None, Cell(plan.cells()[hydra.job.num], f"{type(error).__name__}: " * is_bug + str(error))
        app.log.error(f"Cell {hydra.job.num} ({cell.label}) failed. The end of the sweep says why.", exc_info=is_bug)
    summary.save(folder, hydra.job.num, values, evaluation, cell)


def _evaluate(values: dict[str, Any], folder: Path, plan: Plan | None) -> tuple[Evaluation, Cell]:
    setup.check(values)
    values["checkpoint"] = decoding.checkpoints(values["checkpoint"])
    evaluation, identity = setup.prepare(values, sweeping=plan is not None)
    app.log.info(evaluation.model.signature(**values["beam"]))
    if plan is None:
        cell = evaluation.run()
    else:
        axes = {key.removeprefix("beam."): choices for key, choices in plan.axes}
        cell = evaluation.run_shared(axes, Path(plan.store), identity)
    write_lines(folder / HYPOTHESES, map(one_line, cell.hypotheses))
    write_text(folder / METRICS, json.dumps(cell.metrics, indent=2) + "\n")
    for line in _flag_lines(cell, evaluation.model.info.is_speech):
        app.log.warning(line)
    return evaluation, cell


def _flag_lines(cell: Cell, is_speech: bool) -> list[str]:
    if is_speech:
        return [f"{flag}: {count} recording(s) {FLAGS[flag]}" for flag, count in cell.metrics["flags"].items()]
    flagged = decoding.FlagSummary()
    for number, flags in enumerate(cell.flags, 1):
        flagged.add(number, flags)
    return flagged.lines()


def _finish_single(evaluation: Evaluation, cell: Cell, values: dict[str, Any], folder: ResultsFolder) -> None:
    reports = []
    if setup.wants_report(values):
        sweep = Sweep(evaluation.corpus, evaluation.metric, [cell], lambda cell: "", values["tolerance"])
        reports.append((sweep, values, ""))
    try:
        _show(evaluation, cell, values["samples"], folder.path)
    finally:  # even if nobody is reading
        summary.publish(folder, reports, evaluation)
    loggers.log_scores(cell, values, folder.path)


def _show(evaluation: Evaluation, cell: Cell, samples: int, folder: Path) -> None:
    metric, figures = evaluation.metric, cell.metrics
    for index, source in enumerate(evaluation.corpus.sources[: max(samples, 0)]):
        sample = {"source": source, "reference": evaluation.references(index)[0], "output": cell.hypotheses[index]}
        print(*(f"{name:10} {one_line(text)}" for name, text in sample.items()), sep="\n", end="\n\n")
    score, ratio = f"{metric.label:10} {metric.shown(cell.score)}", f"length ratio {figures['length_ratio']:.3f}"
    if metric.key == "bleu":
        precisions = "/".join(f"{precision:.1f}" for precision in figures["precisions"])
        print(f"{score}  {precisions}  BP {figures['brevity_penalty']:.3f}  {ratio}")
        print(f"sacreBLEU  {figures['sacrebleu']:.2f}  {figures['sacrebleu_signature']}")
    else:
        print(f"{score}  {ratio}  {metric.signature}")
    for key, label in metric.beside.items():
        print(f"{label:10} {metric.shown(figures[key])}")
    print(f"speed      {figures['sentences_per_second']:.1f} sentences/s on {figures['sentences']} sentences")
    print(f"results    {folder}")


def main() -> None:
    decoding.run(_main)


def _main() -> None:
    with ExitStack() as stack:
        Planner.run = run = Run(stack)
        failure = None
        try:
            app.run_hydra("evaluate", job)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _DISK_FULL and run.folder is not None:
                raise WidebeamError(f"cannot write {run.folder.path}: {error.strerror}") from None  # Hydra's own files
            if run.plan is None:
                raise
            failure = error
        if run.plan is not None and run.folder is not None:
            summary.finish_sweep(run.plan, run.folder, failure)
