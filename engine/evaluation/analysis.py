"""Is the search at fault, or the model?

Two things are counted. If the model scores the reference above the output, the search is at fault for that line, and
otherwise the model is. Apart from any reference, exact search shows how often the beam missed the model's best output.
"""

import math
import random
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.evaluation.cells import Cell, Evaluation
from engine.io.files import is_blank
from engine.search.ranking import final_score
from engine.search.settings import BeamSettings

if TYPE_CHECKING:
    from engine.results import Translation

_TIE = 1e-4
EXACT_SENTENCES = 100
_WIDTH = 100  # characters in a line of the printed paragraphs

# What exact search must share with the beam for their results to be comparable.
CONSTRAINTS = (
    "alpha", "length_penalty", "length_reward", "max_len", "min_len", "no_repeat_ngram", "banned_tokens",
    "banned_sequences", "forced_first", "end_tokens",
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    line: int
    source: str
    reference: str
    output: str
    reference_score: float
    output_score: float


@dataclass(frozen=True)
class ExactRate:
    """How often a beam of width B missed the model's best output: `errors` for certain, and `undecided` perhaps."""

    B: int
    sentences: int
    errors: int
    undecided: int

    def __str__(self) -> str:
        low, high = (f"{100 * count / self.sentences:.0f}%" for count in (self.errors, self.errors + self.undecided))
        return f"{low} to {high}" if self.undecided else low


@dataclass(frozen=True)
class Analysis:
    matching: int  # outputs equal to a reference
    search_errors: list[Case]  # worst first
    model_errors: list[Case]
    exact: list[ExactRate]

    @property
    def search_share(self) -> float:
        return len(self.search_errors) / max(1, len(self.search_errors) + len(self.model_errors))

    @property
    def advice(self) -> str:
        if not self.search_errors and not self.model_errors:
            return "Every output equals its reference."
        if self.search_share >= 0.5:
            return "Most errors are the search's: widen the beam."
        if self.search_share >= 0.1:
            return "Most errors are the model's: improve the model. A wider beam may still help a little."
        return "Nearly all errors are the model's: improve the model, since a wider beam would gain little."

    @property
    def against_references(self) -> str:
        search, model = len(self.search_errors), len(self.model_errors)
        return (
            f"{self.matching} outputs equal a reference, and {search + model} do not. In {search} of those "
            f"({self.search_share:.1%}) the model scores the reference above the output, so the search is at fault for "
            f"not finding it. In the other {model} the model prefers its own output, so no search would choose the "
            "reference, and the model is at fault."
        )

    @property
    def against_exact(self) -> str:
        return (
            "This second count ignores the references. It asks how often the beam missed the output that the model "
            f"itself scores highest, which exact search looked for in {self.exact[0].sentences} sentences. It can be "
            "high even when the search is seldom at fault, because the model's favourite output is often not the "
            "reference, and need not be a better translation."
        ) + " A range means that exact search gave up on some sentences." * any(rate.undecided for rate in self.exact)

    def __str__(self) -> str:
        paragraphs = [textwrap.fill(f"{self.against_references} {self.advice}", _WIDTH)]
        if self.exact:
            rates = (f"  B={rate.B} missed the model's best output in {rate}" for rate in self.exact)
            paragraphs.append("\n".join([textwrap.fill(self.against_exact, _WIDTH), *rates]))
        return "\n\n".join(paragraphs)


def analyse(evaluation: Evaluation, cell: Cell, widths: Sequence[int]) -> Analysis:
    """`cell` holds the output that `evaluation` gave. Exact search is compared with the beam at each of `widths`."""
    translator, corpus, settings = evaluation.model, evaluation.corpus, evaluation.settings
    usable = [i for i, source in enumerate(corpus.sources) if not is_blank(source)]
    references = {i: texts for i in usable if not is_blank((texts := evaluation.references(i))[0])}
    wrong = [i for i, texts in references.items() if cell.hypotheses[i].split() not in map(str.split, texts)]

    pairs = [(i, text) for i in wrong for text in references[i]]
    tokens = [translator.target_tokens(text, **evaluation.task) for _, text in pairs]
    truncate = bool(evaluation.options.get("truncate"))
    log_probs = translator.score([corpus.sources[i] for i, _ in pairs], tokens, truncate=truncate, **evaluation.task)
    scores = {pair: _normalised(settings, p, len(t) + 1) for pair, p, t in zip(pairs, log_probs, tokens, strict=True)}
    cases = []
    for i in wrong:
        score, reference = max((scores[i, text], text) for text in references[i])
        output = _normalised(settings, cell.log_probs[i], cell.lengths[i])
        cases.append(Case(i + 1, corpus.sources[i], reference, cell.hypotheses[i], score, output))
    cases.sort(key=lambda case: -abs(case.reference_score - case.output_score))

    sample = [corpus.sources[i] for i in random.Random(0).sample(usable, min(len(usable), EXACT_SENTENCES))]
    return Analysis(
        matching=len(references) - len(wrong),
        search_errors=[case for case in cases if case.reference_score > case.output_score + _TIE],
        model_errors=[case for case in cases if case.reference_score <= case.output_score + _TIE],
        exact=_exact_rates(evaluation, sample, widths),
    )


def _normalised(settings: BeamSettings, log_prob: float, length: int) -> float:
    return float(final_score(settings, settings.alpha, log_prob, max(length, 1)))


def _exact_rates(evaluation: Evaluation, sources: list[str], widths: Sequence[int]) -> list[ExactRate]:
    translator, settings, options = evaluation.model, evaluation.settings, evaluation.options
    other_goal = (
        settings.beta or settings.anti_lm_weight or settings.reverse_weight or settings.mbr or settings.alpha < 0
    )
    steered = settings.terms or any(options.get(key) is not None for key in ("glossary", "allowed", "hotwords"))
    if other_goal or settings.repetition_penalty != 1 or settings.lanes > 1 or steered or not sources:
        return []  # the search was not after the model's best output, so missing it is no error

    def score(result: "Translation") -> float:
        ended = [h for h in result.hypotheses[:1] if len(h.token_log_probs) > len(h.tokens)]
        return max((_normalised(settings, h.log_prob, len(h.token_log_probs)) for h in ended), default=-math.inf)

    common: dict[str, Any] = {"split_sentences": False, "truncate": bool(options.get("truncate")), **evaluation.task}
    constraints = {key: getattr(settings, key) for key in CONSTRAINTS}
    constraints |= {"anti_lm_weight": 0, "reverse_weight": 0, "repetition_penalty": 1.0}
    truths = translator.translate(sources, algorithm="exact", B=max(widths), **common, **constraints)
    rates = []
    for width in widths:
        found = translator.translate(sources, **{**options, **common, "B": width, "n_best": 1})
        missed = [score(truth) > score(result) + _TIE for truth, result in zip(truths, found, strict=True)]
        undecided = sum(not truth.proven and not miss for truth, miss in zip(truths, missed, strict=True))
        rates.append(ExactRate(width, len(sources), sum(missed), undecided))
    return rates
