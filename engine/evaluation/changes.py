"""The sentences that a sweep's best cell changed most from greedy search."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.evaluation.cells import Cell, Evaluation

_SHOWN = 10


@dataclass(frozen=True)
class Change:
    line: int
    source: str
    reference: str
    greedy: str
    best: str
    gain: float  # in the sentence's own score, and positive where `best` is better


def from_greedy(evaluation: Evaluation, best: Cell, cells: Sequence[Cell]) -> tuple[list[Change], int]:
    """The largest changes, and how many sentences were compared. `evaluation` is the one that gave `best`."""
    corpus = evaluation.corpus
    keys = [key for key in best.settings if key not in ("beam.B", "beam.alpha", "beam.beta")]
    twins = [c for c in cells if c.metrics["B"] == 1 and all(c.settings[k] == best.settings[k] for k in keys)]
    lines = list(range(len(corpus.sources)))
    if twins:
        greedy = twins[0].hypotheses
    else:  # another whole search would cost a third of the sweep, so try where the model was least sure
        lines = sorted(lines, key=best.log_probs.__getitem__)[: max(len(lines) // 20, 2 * _SHOWN)]
        greedy = evaluation.greedy([corpus.sources[i] for i in lines])
    metric = evaluation.metric
    before, after = (metric.of_sentences(rows) for rows in (metric.statistics(greedy, lines), best.statistics[lines]))
    gains = metric.merit(after) - metric.merit(before)
    changes = [
        Change(i + 1, corpus.sources[i], evaluation.references(i)[0], text, best.hypotheses[i], float(gain))
        for i, text, gain in zip(lines, greedy, gains, strict=True)
        if text != best.hypotheses[i]
    ]
    return sorted(changes, key=lambda change: -abs(change.gain))[:_SHOWN], len(lines)
