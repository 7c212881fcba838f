"""A grid of settings on one corpus. The command runs its cells through Hydra, and `sweep` runs them in a loop."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from engine.errors import WidebeamError
from engine.evaluation import changes, results, tables
from engine.evaluation.analysis import analyse
from engine.evaluation.cells import Cell, Evaluation, beam_keys
from engine.evaluation.comparison import Comparison, check_tolerance
from engine.evaluation.example import example
from engine.evaluation.report import as_html
from engine.evaluation.speech import evaluation_for
from engine.evaluation.testsets import Corpus
from engine.io.outputs import write_text
from engine.io.paths import expanded
from engine.metrics.choice import choose
from engine.metrics.metric import MetricSettings, Texts

if TYPE_CHECKING:
    from engine.transcriber import Transcriber
    from engine.translator import Translator

_LIST_KEYS = ("banned_tokens", "banned_sequences", "end_tokens", "terms")


class Sweep(Comparison):
    """A comparison that can look into its best cell, and be printed and written."""

    def explain(self, evaluation: Evaluation, analysis: bool = False, line: int | None = None) -> None:
        """Look into the best cell, given the evaluation that it came from."""
        if len(self.cells) > 1:
            self.changes, self.compared = changes.from_greedy(evaluation, self.best, self.finished)
        if analysis:
            self.analysis = analyse(evaluation, self.best, sorted({cell.metrics["B"] for cell in self.finished}))
            worst = self.analysis.search_errors or self.analysis.model_errors
            line = line or (worst[0].line if worst else None)
        if analysis or line or evaluation.settings.attention or evaluation.settings.beta:
            self.example = example(evaluation, line)

    def table(self) -> str:
        return tables.as_text(self)

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """Put the report and its tables in place of the folder's earlier results, and return the report's path."""
        with results.claim(Path(folder)) as destination:
            destination.check(results.REPORT_FILES)
            self.write_files(destination.scratch)
            destination.publish()
        return expanded(folder) / results.REPORT

    def write_files(self, folder: Path) -> None:
        write_text(folder / results.REPORT, as_html(self))
        write_text(folder / results.TABLE, tables.cells_csv(self))
        if self.changes:
            write_text(folder / results.CHANGES, tables.changes_csv(self.changes))
        if self.analysis is not None:
            write_text(folder / results.ANALYSIS, json.dumps(asdict(self.analysis), indent=2) + "\n")


def sweep(
    translator: "Translator | Transcriber",
    sources: Sequence[str],
    references: Sequence[Sequence[str | None]],
    *,
    split: str | None = None,
    metric: str | Callable[..., float] | None = None,
    lower_is_better: bool = False,
    tokenize: str | None = None,
    lowercase: bool = False,
    normalize: bool | None = None,
    analysis: bool = False,
    tolerance: float | None = None,
    **options: Any,
) -> Sweep:
    """Evaluate every combination of the beam settings that are given as lists. All α and β share one search.

    `metric` is a name, or a function of a hypothesis and its reference. A cheaper setting than the best is recommended
    only if, with 95% confidence, it is worse by less than `tolerance`.
    """
    check_tolerance(tolerance)
    corpus = Corpus(sources, references, split=split)
    if translator.info.is_speech:  # paths, which a report can show
        corpus = replace(corpus, sources=list(map(_path, sources)))
    kind = evaluation_for(translator)
    if analysis and translator.info.is_speech:
        raise WidebeamError("analysis is for models of text")
    asked = MetricSettings(metric, lower_is_better, tokenize, lowercase, normalize)
    scoring, language = kind.scoring(asked, translator, options)
    measure = choose(scoring, Texts(corpus.sources, references, language))
    axes = {
        key: list(values)
        for key, values in beam_keys(options).items()
        if isinstance(values, Iterable) and not isinstance(values, str) and key not in _LIST_KEYS
    }
    if empty := [key for key, values in axes.items() if not values]:
        raise WidebeamError(f"{empty[0]} has no values to sweep")

    evaluations: dict[Cell, Evaluation] = {}
    with TemporaryDirectory() as store:
        for values in itertools.product(*axes.values()):
            swept = dict(zip(axes, values, strict=True))
            evaluation = kind(corpus, translator, measure, options | swept)
            try:
                cell = evaluation.run_shared(axes, Path(store))
            except WidebeamError as error:
                cell = Cell(error=str(error))
            cell.settings = {f"beam.{key}": value for key, value in swept.items()}
            evaluations[cell] = evaluation

    def call(cell: Cell) -> str:
        keywords = "".join(f", {key}={value!r}" for key, value in beam_keys(evaluations[cell].options).items())
        return (
            f"transcriber.transcribe(audio{keywords})"
            if translator.info.is_speech
            else f"translator.translate(lines{keywords})"
        )

    result = Sweep(corpus, measure, list(evaluations), call, tolerance)
    result.explain(evaluations[result.best], analysis)
    return result


def _path(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise WidebeamError(f"a sweep takes the paths of recordings, not {type(source).__name__}")
    return os.fspath(source)
