"""Choosing among a sentence's finished candidates by something other than the model's own score."""

from collections.abc import Callable, Sequence
from functools import partial

from engine.metrics.pairwise import pairwise_bleu, pairwise_chrf
from engine.search.requests import Outcome
from engine.search.settings import BeamSettings

Score = Callable[[Sequence[str], Sequence[str]], list[float]]


class Reranker:
    """Minimum Bayes risk, or bidirectional MMI (Li et al. 2016). Each hypothesis's `.score` becomes the new one."""

    def __init__(self, settings: BeamSettings, language: str | None, reverse: Score | None) -> None:
        self.settings, self.reverse = settings, reverse
        self.utility = partial(pairwise_bleu, target_lang=language) if settings.mbr == "bleu" else pairwise_chrf

    def __call__(self, outcomes: Sequence[Outcome], sources: Sequence[str]) -> None:
        if self.settings.mbr:
            self._expected_utility(outcomes)
        else:
            self._mutual_information(outcomes, sources)
        for outcome in (outcome for outcome in outcomes if outcome.hypotheses):
            first = outcome.hypotheses[0]
            outcome.hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
            if (best := outcome.hypotheses[0]) is not first:
                outcome.capped = len(best.tokens) == len(best.token_log_probs)  # true if it has no EOS
            if self.settings.n_best != "all":
                del outcome.hypotheses[int(self.settings.n_best) :]

    def _expected_utility(self, outcomes: Sequence[Outcome]) -> None:
        for candidates in (outcome.hypotheses for outcome in outcomes if outcome.hypotheses):
            for candidate, utility in zip(candidates, self.utility([c.text for c in candidates]).mean(1), strict=True):
                candidate.score = float(utility)

    def _mutual_information(self, outcomes: Sequence[Outcome], sources: Sequence[str]) -> None:
        assert self.reverse is not None
        pairs = [(h, source) for outcome, source in zip(outcomes, sources, strict=True) for h in outcome.hypotheses]
        backward = self.reverse([hypothesis.text for hypothesis, _ in pairs], [source for _, source in pairs])
        weight = self.settings.reverse_weight
        for (hypothesis, _), log_prob in zip(pairs, backward, strict=True):
            hypothesis.score = (1 - weight) * hypothesis.log_prob + weight * log_prob
