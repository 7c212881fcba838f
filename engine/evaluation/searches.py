"""Decoding a corpus once for all its rankings, and keeping the results on disk for the cells that share them."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from engine.errors import WidebeamError
from engine.io.outputs import write_text, writing
from engine.results import Hypothesis
from engine.search.settings import Ranking

Outputs = Sequence[Sequence[tuple[Any, Sequence[Hypothesis]]]]
"""For each ranking and source: a `Translation` or a `Transcript`, and the hypotheses that its text is made of."""


@dataclass(frozen=True)
class Decoded:
    texts: list[str]
    flags: list[list[str]]
    log_probs: list[float]
    lengths: list[int]  # L
    evaluations: int  # decoder rows that a search for this ranking alone needs
    seconds: float  # the time that the whole search took
    shared_by: int  # rankings
    reused: bool = False  # read from disk


def decode(
    search: Callable[..., Outputs], sources: Sequence[str], rankings: Sequence[Ranking], options: Mapping[str, Any]
) -> list[Decoded]:
    started = time.perf_counter()
    outputs = search(sources, rankings, **options)
    seconds = time.perf_counter() - started
    for number, (result, _) in enumerate(outputs[0], 1):
        if result.error:  # a score with a line missing would mislead
            raise WidebeamError(f"line {number}: {result.error}")
    return [
        Decoded(
            [result.text for result, _ in results],
            [list(result.flags) for result, _ in results],
            [sum((part.log_prob for part in parts), 0.0) for _, parts in results],
            [sum(len(part.token_log_probs) for part in parts) for _, parts in results],
            sum(result.evaluations for result, _ in results),
            seconds,
            len(rankings),
        )
        for results in outputs
    ]


def fetch(
    folder: Path, ours: Ranking, others: Sequence[Ranking], search: Callable[[list[Ranking]], list[Decoded]]
) -> Decoded:
    """The result for one ranking. If no cell has searched for it yet, search for it and for every other still missing.

    The folder's name is a digest of everything else that the result depends on.
    """

    def file(ranking: Ranking) -> Path:
        return folder / f"{ranking.alpha!r}_{ranking.beta!r}.json"

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):  # the system releases the lock if its holder is killed
        try:
            return replace(Decoded(**json.loads(file(ours).read_bytes())), reused=True)
        except (FileNotFoundError, ValueError):
            missing = [ours, *(other for other in dict.fromkeys(others) if other != ours and not file(other).exists())]
        results = search(missing)
        for ranking, result in zip(missing, results, strict=True):
            write_text(file(ranking), json.dumps(asdict(result)))
        return results[0]
