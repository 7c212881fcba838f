"""BLEU (Papineni et al. 2002). Only the tokenisers come from sacrebleu."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.errors import WidebeamError, check_choice, check_integer, check_not_string, check_parallel
from engine.io.files import is_blank
from engine.metrics import tokenizers

Segment = str | Sequence[Hashable]
"""Text, which is tokenised, or a list of tokens, which is taken as it is."""
References = Sequence[Sequence[Segment | None]]
"""One list per reference set, each with an entry per sentence. See `present` for what None and blanks mean."""
SegmentT = TypeVar("SegmentT", bound=Segment)

_TOKENISED_LINES = 100  # sacrebleu warns at the same count

log = logging.getLogger(__name__)


def present[SegmentT: Segment](references: Iterable[SegmentT | None]) -> list[SegmentT]:
    """One sentence's references without the absent ones, which are None or blank. If all are blank, one is kept."""
    given = [reference for reference in references if reference is not None]
    return [one for one in given if not _is_empty(one)] or given[:1]


def _is_empty(segment: object) -> bool:
    return is_blank(segment) if isinstance(segment, str) else isinstance(segment, list | tuple) and not segment


@dataclass(frozen=True)
class BLEUScore:
    score: float  # 0 to 100
    precisions: list[float]  # per n-gram order, in percent, after smoothing
    matches: list[int]  # clipped
    totals: list[int]
    brevity_penalty: float
    hypothesis_length: int
    reference_length: int
    statistics: NDArray[np.int64] = field(repr=False, compare=False)  # one row per sentence: see BLEU.statistics

    @property
    def ratio(self) -> float:
        return self.hypothesis_length / self.reference_length if self.reference_length else 0.0

    def __str__(self) -> str:
        precisions = "/".join(f"{precision:.1f}" for precision in self.precisions)
        return f"{self.score:.2f}  {precisions}  BP {self.brevity_penalty:.3f}  length ratio {self.ratio:.3f}"


class BLEU:
    """A configured metric. `smooth` is "exp", as in sacrebleu, or "none", as in the paper."""

    def __init__(
        self,
        tokenize: str | None = None,
        smooth: str = "exp",
        lowercase: bool = False,
        max_order: int = 4,
        target_lang: str | None = None,
    ) -> None:
        check_choice("smooth", smooth, ["exp", "none"])
        check_integer("max_order", max_order, 1, 100)
        self.tokenize = tokenize or tokenizers.for_language(target_lang)
        self.smooth, self.lowercase, self.max_order = smooth, lowercase, max_order
        self._split = tokenizers.load(self.tokenize)
        self._assumes_spaces = not tokenize and self.tokenize == tokenizers.SPACED
        self._warned = False

    @classmethod
    def suited_to(cls, texts: Iterable[str], target_lang: str | None) -> "BLEU":
        """A BLEU for ranking outputs. If the language doesn't call for a special tokeniser, the text chooses one."""
        name = tokenizers.for_language(target_lang)
        return cls(tokenizers.for_text(texts) if name == tokenizers.SPACED else name)

    def corpus(self, hypotheses: Sequence[Segment], references: References) -> BLEUScore:
        """`references` has one list per reference set, each as long as `hypotheses`."""
        statistics = self.statistics(hypotheses, references)
        self._warn_if_tokenised(hypotheses)
        return self._summary(statistics, effective_order=False)

    def _warn_if_tokenised(self, hypotheses: Sequence[Segment]) -> None:
        count = sum(isinstance(text, str) and text.endswith(" .") for text in hypotheses)
        if count >= _TOKENISED_LINES and self.tokenize != "none" and not self._warned:
            self._warned = True
            log.warning(
                f"{count} hypotheses end in a tokenized period (' .'). BLEU on tokenized text can't be compared with "
                "published scores: detokenize it first, or say that this is meant with tokenize=none."
            )

    def _check_spaces(self, references: References) -> None:
        """Refuse to split text at its spaces if it has none between words, unless that was asked for by name."""
        if self._assumes_spaces:
            name = tokenizers.for_text(line for lines in references for line in lines if isinstance(line, str))
            if name != self.tokenize:
                raise WidebeamError(
                    f"the references have no spaces between words, so the default tokeniser, {self.tokenize}, would "
                    f"give a BLEU near 0: add tokenize={name}, or tokenize={self.tokenize} if you do want it"
                )

    def sentence(self, hypothesis: Segment, references: Sequence[Segment | None]) -> BLEUScore:
        """With smoothing, orders longer than the hypothesis are left out of the mean, as sacrebleu leaves them."""
        check_not_string("references", references)
        statistics = self.statistics([hypothesis], [[reference] for reference in references])
        return self._summary(statistics, effective_order=self.smooth != "none")

    def statistics(self, hypotheses: Sequence[Segment], references: References) -> NDArray[np.int64]:
        """Per sentence: its length, the closest reference length, each order's matches, each order's total."""
        check_not_string("hypotheses", hypotheses)
        check_not_string("references", references)
        if not len(hypotheses) or not len(references):
            raise WidebeamError(f"nothing to score: {len(hypotheses)} hypotheses and {len(references)} reference sets")
        for number, lines in enumerate(references, 1):
            name = f"reference set {number} of {len(references)} (give one list per set, not one per sentence)"
            if isinstance(lines, str):
                raise WidebeamError(f"{name} is one string, for {len(hypotheses)} hypotheses: write [references]")
            check_parallel("the hypotheses", len(hypotheses), name, len(lines))
        self._check_spaces(references)
        rows = []
        for number, (hypothesis, *given) in enumerate(zip(hypotheses, *references, strict=True), 1):
            if not (kept := present(given)):
                raise WidebeamError(f"sentence {number} has no reference: all of its references are None")
            rows.append(self._count(hypothesis, kept))
        return np.array(rows, np.int64)

    def _count(self, hypothesis: Segment, references: Sequence[Segment]) -> list[int]:
        tokens, others = self.tokens(hypothesis), [self.tokens(reference) for reference in references]
        allowed = self._ngrams(others[0])
        for other in others[1:]:
            allowed |= self._ngrams(other)  # the most that any one reference has
        ours, matches = self._ngrams(tokens), [0] * self.max_order
        for ngram in ours.keys() & allowed.keys():
            matches[len(ngram) - 1] += min(ours[ngram], allowed[ngram])
        closest = min((abs(len(other) - len(tokens)), len(other)) for other in others)[1]
        return [len(tokens), closest, *matches, *(max(len(tokens) - order, 0) for order in range(self.max_order))]

    def tokens(self, segment: Segment) -> Sequence[Hashable]:
        if isinstance(segment, str):
            return self._split((segment.lower() if self.lowercase else segment).rstrip()).split()
        if not isinstance(segment, list | tuple):
            raise WidebeamError(f"a segment must be text or a list of tokens, not {type(segment).__name__}")
        return [token.lower() if self.lowercase and isinstance(token, str) else token for token in segment]

    def _ngrams(self, tokens: Sequence[Hashable]) -> Counter[tuple[Hashable, ...]]:
        shifted = [tokens[start:] for start in range(self.max_order)]
        return Counter([ngram for n in range(1, self.max_order + 1) for ngram in zip(*shifted[:n], strict=False)])

    def from_statistics(self, sums: NDArray[Any], effective_order: bool = False) -> NDArray[np.float64]:
        """The scores of any number of summed rows of `statistics`, such as one per bootstrap sample."""
        return self._formula(sums, effective_order)[0]

    def _formula(self, sums: NDArray[Any], effective_order: bool) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        length, reference = sums[..., 0], sums[..., 1]
        matches, totals = np.split(sums[..., 2:].astype(np.float64), 2, axis=-1)
        if self.smooth == "exp":  # the k-th order with no match gets 1/2^k of one, unless nothing matches at all
            missing = (matches == 0) & (matches[..., :1] > 0)
            matches = np.where(missing, 0.5 ** missing.cumsum(-1), matches)
        precisions = np.where(totals > 0, matches / np.maximum(totals, 1), 0)
        counted = (totals > 0) | (not effective_order)
        with np.errstate(divide="ignore", invalid="ignore"):
            mean = np.where(counted, np.log(precisions), 0).sum(-1) / counted.sum(-1)
            penalty = np.where(length >= reference, 1, np.exp(1 - reference / length))
        return np.where(length > 0, 100 * penalty * np.exp(mean), 0), 100 * precisions, penalty

    def _summary(self, statistics: NDArray[np.int64], effective_order: bool) -> BLEUScore:
        sums = statistics.sum(0)
        score, precisions, penalty = self._formula(sums, effective_order)
        length, reference, *counts = sums.tolist()
        matches, totals = counts[: self.max_order], counts[self.max_order :]
        return BLEUScore(
            float(score), precisions.tolist(), matches, totals, float(penalty), length, reference, statistics
        )


def corpus_bleu(hypotheses: Sequence[Segment], references: References, **options: Any) -> BLEUScore:
    """`BLEU(**options).corpus(...)`."""
    return BLEU(**options).corpus(hypotheses, references)


def sentence_bleu(hypothesis: Segment, references: Sequence[Segment | None], **options: Any) -> BLEUScore:
    """`BLEU(**options).sentence(...)`."""
    return BLEU(**options).sentence(hypothesis, references)
