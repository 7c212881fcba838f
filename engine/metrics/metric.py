"""What sweeps and training ask of a metric.

A metric gives each sentence a row of statistics, and scores any sum of rows. That is all that the bootstrap needs.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import WidebeamError, missing_extra
from engine.languages.codes import language_code
from engine.metrics import tokenizers
from engine.metrics.bleu import present

_REMEMBERED = 100_000  # scored sentences. The cells of a sweep mostly give the same outputs
_ENGLISH_WORDS = frozenset(["the", "and", "you", "that", "this", "with", "what", "which", "it"])


@dataclass(frozen=True)
class MetricSettings:
    metric: Any = None  # a name, a function, or a function's place as FILE.py:NAME or MODULE:NAME
    lower_is_better: bool = False  # for a function
    tokenize: str | None = None  # one of sacrebleu's tokenisers
    lowercase: bool = False
    normalize: bool | None = None  # apply Whisper's normalisation first. Unset, only the WER of recordings has it


@dataclass(frozen=True)
class Texts:
    """What outputs are scored against."""

    sources: Sequence[str]
    references: Sequence[Sequence[str | None]]  # one list per reference set
    language: str | None = None  # the language of the references


class Metric:
    """A metric for one corpus. A subclass defines `count`, and `from_statistics` unless the score is a mean."""

    key: str  # its name in metrics.json and sweep.csv
    label: str
    lower_is_better = False
    decimals = 2

    def __init__(self, settings: MetricSettings, texts: Texts) -> None:
        self.settings, self.texts = settings, texts
        self.beside: dict[str, str] = {}  # the keys and labels of other figures that a sweep's table shows
        given = [present(row) for row in zip(*texts.references, strict=True)]
        if [] in given:
            raise WidebeamError(f"sentence {given.index([]) + 1} has no reference: all of its references are None")
        self._normaliser = _normaliser(texts.language, given) if settings.normalize else None
        self.references = [list(map(self.prepared, row)) for row in given]
        self._counted = lru_cache(_REMEMBERED)(lambda line, text: self.count(self.prepared(text), line))

    def count(self, hypothesis: str, line: int) -> Sequence[float]:
        """The statistics of a prepared output for this line of the corpus, which counts from 0."""
        raise NotImplementedError

    def from_statistics(self, sums: NDArray[Any]) -> NDArray[Any]:
        """The scores of any number of summed rows. Here, the first column divided by the last."""
        return sums[..., 0] / sums[..., -1]

    def of_sentences(self, statistics: NDArray[Any]) -> NDArray[Any]:
        return self.from_statistics(statistics)

    def statistics(self, hypotheses: Sequence[str], lines: Sequence[int] | None = None) -> NDArray[Any]:
        """A row for each output. They are those of the whole corpus, or of these lines of it."""
        numbered = zip(range(len(self.references)) if lines is None else lines, hypotheses, strict=True)
        return np.array([self._counted(line, text) for line, text in numbered], np.float64)

    def score(self, hypotheses: Sequence[str]) -> float:
        return float(self.from_statistics(self.statistics(hypotheses).sum(0)))

    def measure(self, hypotheses: Sequence[str]) -> tuple[NDArray[Any], dict[str, Any]]:
        """The statistics of a corpus's outputs, and the figures for metrics.json."""
        statistics = self.statistics(hypotheses)
        written = sum(len(self.spaced(self.prepared(text)).split()) for text in hypotheses)
        wanted = sum(np.mean([len(self.spaced(text).split()) for text in row]) for row in self.references)
        figures = self.figures(statistics) | {"length_ratio": float(written / wanted) if wanted else 0.0}
        return statistics, figures

    def figures(self, statistics: NDArray[Any]) -> dict[str, Any]:
        score = float(self.from_statistics(statistics.sum(0)))
        return {"metric": self.label, "score": score, self.key: score, "metric_signature": self.signature}

    def merit(self, score: Any) -> Any:
        """The score, or its negative, so that more is better."""
        return -score if self.lower_is_better else score

    def tolerance(self, best: float) -> float:
        """What a recommendation may give up for speed, unless the user says otherwise."""
        return 0.5

    def shown(self, score: float) -> str:
        return f"{score:.{self.decimals}f}"

    @property
    def signature(self) -> str:
        """Two scores on the same text can be compared if their signatures are equal."""
        parts = [self.label, *self.details(), *["case:lc"] * self.settings.lowercase]
        return "|".join([*parts, f"norm:{self._normaliser[0]}"] if self._normaliser else parts)

    def details(self) -> list[str]:
        return []

    def prepared(self, text: str) -> str:
        text = self._normaliser[1](text).strip() if self._normaliser else text
        return text.lower() if self.settings.lowercase else text

    def spaced(self, text: str) -> str:
        """The text with one space between words. Chinese, Thai and the like are cut into characters."""
        return " ".join(self._split(text).split())

    @cached_property
    def tokenize(self) -> str:
        if self.settings.tokenize:
            return self.settings.tokenize
        name = tokenizers.for_text(text for row in self.references for text in row)
        return "none" if name == tokenizers.SPACED else name

    @cached_property
    def _split(self) -> Callable[[str], str]:
        return tokenizers.load(self.tokenize)


def optional(module: str, wanted_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(wanted_by, str(error.name), "metrics") from None


def _normaliser(language: str | None, references: list[list[str]]) -> tuple[str, Callable[[str], str]]:
    """Whisper has one for English, which also unifies spellings and numbers, and one for all other languages."""
    code = language_code(language)
    if not code:
        words = [word for row in references for word in row[0].lower().split()]
        code = "en" if 30 * sum(word in _ENGLISH_WORDS for word in words) >= len(words) else ""
    if code == "en":
        return "english", optional("whisper_normalizer.english", "Whisper's normalisation").EnglishTextNormalizer()
    # Whisper's own drops every combining mark, and with them the vowels of Indian scripts and Thai.
    basic = optional("whisper_normalizer.basic", "Whisper's normalisation")
    return "basic", basic.BasicTextNormalizer(preserve_marks=True)
