"""The cells of a sweep on one corpus, compared: which is best, how sure that is, and which to use."""

from collections.abc import Callable, Sequence

from engine.errors import WidebeamError, check_number
from engine.evaluation.analysis import Analysis
from engine.evaluation.cells import Cell
from engine.evaluation.changes import Change
from engine.evaluation.example import Example
from engine.evaluation.testsets import Corpus
from engine.metrics.metric import Metric
from engine.metrics.significance import Bootstrap

_SAME_COST = 1.02  # costs within 2% of each other differ by less than timing noise


def check_tolerance(tolerance: object) -> None:
    if tolerance is not None:
        check_number("tolerance", tolerance, 0)


class Comparison:
    """All that the tables and the report show. `command` spells out how to run a cell's settings."""

    def __init__(
        self,
        corpus: Corpus,
        metric: Metric,
        cells: Sequence[Cell],
        command: Callable[[Cell], str],
        tolerance: float | None,
    ) -> None:
        self.corpus, self.metric, self.cells = corpus, metric, cells
        self.finished = [cell for cell in cells if cell.error is None]
        if not self.finished:
            raise WidebeamError(f"every cell failed: {cells[0].error}")
        self.best = max(self.finished, key=self._rank)
        self.tolerance = metric.tolerance(self.best.score) if tolerance is None else tolerance
        resampled, best = Bootstrap([cell.statistics for cell in self.finished], metric), self.finished.index(self.best)
        for index, cell in enumerate(self.finished):
            cell.interval = resampled.interval(index)
            cell.p_value, cell.loss = resampled.p_value(index, best), resampled.loss(index, best)
        close = [cell for cell in self.finished if cell is self.best or cell.loss[1] < self.tolerance]
        least = min(cell.work for cell in close)
        self.recommended = max((cell for cell in close if cell.work <= _SAME_COST * least), key=self._rank)
        self.command = command(self.recommended)
        self.changes: list[Change] = []
        self.compared = 0  # sentences searched for `changes`
        self.analysis: Analysis | None = None
        self.example: Example | None = None

    def _rank(self, cell: Cell) -> tuple[float, float]:
        return self.metric.merit(cell.score), -cell.work

    @property
    def reason(self) -> str:
        """Why the recommended cell is the one to use."""
        allowed = f"{self.tolerance:g} {self.metric.label}"
        if self.recommended is self.best:
            reason = f"It has the {'lowest' if self.metric.lower_is_better else 'best'} {self.metric.label}."
        else:
            reason = f"It is cheaper than the best, and with 95% confidence loses less than {allowed} against it."
        cheaper = [
            cell
            for cell in self.finished
            if _SAME_COST * cell.work < self.recommended.work and cell.loss[1] >= self.tolerance
        ]
        if any(cell.loss[0] < self.tolerance for cell in cheaper):
            return (
                f"{reason} The text is too short to tell whether a cheaper setting stays within {allowed} of the best: "
                "sweep on more lines, or raise tolerance."
            )
        if cheaper:
            return f"{reason} Every cheaper setting loses more than {allowed} against the best."
        return f"{reason} No setting is clearly cheaper."

    @property
    def caveat(self) -> str | None:
        if self.corpus.split == "val" or len(self.cells) == 1:
            return None
        if self.corpus.split == "test":
            return "This sweep tuned on test data, so its best score is optimistic. Tune on data.split=val."
        return "The best score is optimistic on the data that chose it. Report a score from other data."
