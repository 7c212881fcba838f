"""One setting, evaluated."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from engine.checkpoints.digest import digest
from engine.checkpoints.tasks import TASK_KEYS
from engine.errors import WidebeamError
from engine.evaluation import searches
from engine.evaluation.testsets import Corpus
from engine.metrics.bleu import present
from engine.metrics.metric import Metric, MetricSettings
from engine.search.settings import BeamSettings, Ranking

_BEAM_KEYS = {each.name for each in fields(BeamSettings)}


@dataclass(eq=False)
class Cell:
    settings: dict[str, Any] = field(default_factory=dict)  # the swept keys, named as on the command line
    error: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    hypotheses: list[str] = field(default_factory=list, repr=False)
    flags: list[list[str]] = field(default_factory=list, repr=False)
    log_probs: list[float] = field(default_factory=list, repr=False)
    lengths: list[int] = field(default_factory=list, repr=False)
    statistics: NDArray[Any] = field(default_factory=lambda: np.empty(0), repr=False)  # see Metric.statistics
    interval: tuple[float, float] = (0.0, 0.0)  # 95%, once it is part of a sweep
    p_value: float = 1.0  # against the sweep's best cell
    loss: tuple[float, float] = (0.0, 0.0)  # against that cell: see Bootstrap.loss

    @property
    def score(self) -> float:
        """The cell's score under the sweep's metric."""
        return float(self.metrics["score"])

    @property
    def bleu(self) -> float:
        return float(self.metrics["bleu"])

    @property
    def cost(self) -> float:
        """Decoder rows per sentence."""
        return float(self.metrics["rows_per_sentence"])

    @property
    def work(self) -> float:
        """The cost, in a unit that suits models of different sizes."""
        return float(self.cost * self.metrics["model_size"])

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())


def beam_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those keywords of `translate` that are settings of the search."""
    return {key: value for key, value in options.items() if key in _BEAM_KEYS}


@dataclass(frozen=True)
class Evaluation:
    """One setting of one model on one corpus, ready to run. Every cell, from Python or the command, comes from one."""

    corpus: Corpus
    model: Any  # a `Translator`, or in `SpeechEvaluation` a `Transcriber`
    metric: Metric
    options: dict[str, Any]  # keywords of `translate`
    shows_progress: bool = False

    @staticmethod
    def scoring(settings: MetricSettings, model: Any, options: Mapping[str, Any]) -> tuple[MetricSettings, str | None]:
        """The settings with this kind of model's defaults, and the language that it writes, if that is known."""
        return settings, options.get("target_lang") or model.info.target_lang

    @property
    def task(self) -> dict[str, Any]:
        """The options that choose the task and the languages. Every method of the translator must be given them."""
        return {key: value for key, value in self.options.items() if key in TASK_KEYS}

    @property
    def settings(self) -> BeamSettings:
        return self.model.settings(**beam_keys(self.options), **self.task)

    def references(self, index: int) -> list[str]:
        """The references of one sentence, without those that are absent."""
        return present(lines[index] for lines in self.corpus.references)

    def run(self) -> Cell:
        self._check_lengths()
        return self._scored(self._search([self.settings.ranking])[0])

    def run_shared(self, axes: Mapping[str, Sequence[Any]], store: Path, identity: object = None) -> Cell:
        """Run as a cell of a sweep over these `axes` of beam settings, with one search for all its α and β.

        Searches are kept in `store`. `identity` stands for all that they depend on, other than the beam settings.
        """
        beam, ours, others = beam_keys(self.options), self.settings, []
        self._check_lengths()
        for alpha, beta in itertools.product(*(axes.get(key, [beam.get(key)]) for key in Ranking._fields)):
            with suppress(WidebeamError):  # the error comes again when that cell's turn comes
                other = self.model.settings(**beam | {"alpha": alpha, "beta": beta}, **self.task)
                others += [other.ranking] * (other.length_penalty == ours.length_penalty)
        folder = store / digest(identity, vars(ours) | dict.fromkeys(Ranking._fields))[:32]
        return self._scored(searches.fetch(folder, ours.ranking, others, self._search))

    def _check_lengths(self) -> None:
        if not self.options.get("truncate") and (numbers := self.model.over_limit(self.corpus.sources, **self.task)):
            raise WidebeamError(
                f"{len(numbers)} source line(s) are over the limit of {self.model.info.max_source} tokens, "
                f"first line {numbers[0]}: truncate=true cuts them, and max_source_len= raises the limit where the "
                "model allows"
            )

    def _search(self, rankings: list[Ranking]) -> list[searches.Decoded]:
        sources, hidden = self.corpus.sources, None if self.shows_progress else True
        with tqdm(total=len(sources), unit="sentence", leave=False, disable=hidden) as bar:
            return searches.decode(self._ranked, sources, rankings, self.options | {"progress": bar.update})

    def _ranked(self, sources: Sequence[str], rankings: Sequence[Ranking], **options: Any) -> searches.Outputs:
        """Lines are never split."""
        outputs = self.model.translate_ranked(sources, rankings, split_sentences=False, **options)
        return [[(result, result.hypotheses[:1]) for result in results] for results in outputs]

    def greedy(self, sources: Sequence[str]) -> list[str]:
        """The outputs of greedy search, with no bans or penalties."""
        beam = beam_keys(self.options).keys() - {"rule", "max_len"}
        plain = {
            key: value
            for key, value in self.options.items()
            if key not in (*beam, "glossary", "hotwords", "hotword_bonus")
        }
        ranking = self.model.settings(B=1, **beam_keys(plain), **self.task).ranking
        return [result.text for result, _ in self._ranked(sources, [ranking], B=1, **plain)[0]]

    def _scored(self, decoded: searches.Decoded) -> Cell:
        statistics, metrics = self.metric.measure(decoded.texts)
        count = len(decoded.texts)
        metrics |= {
            "signature": self.model.signature(**beam_keys(self.options), **self.task),
            "B": self.settings.B,
            "alpha": self.settings.alpha,
            "sentences": count,
            # A search that served several cells was nobody's alone, so it gives no cell a speed.
            "sentences_per_second": count / decoded.seconds if decoded.shared_by == 1 else None,
            "search_seconds": decoded.seconds,
            "search_shared_by": decoded.shared_by,
            "search_reused": decoded.reused,
            "rows_per_sentence": decoded.evaluations / count,
            "model_size": self.model.info.step_cost,
            "flags": dict(Counter(flag for flags in decoded.flags for flag in flags)),
        }
        return Cell({}, None, metrics, decoded.texts, decoded.flags, decoded.log_probs, decoded.lengths, statistics)
