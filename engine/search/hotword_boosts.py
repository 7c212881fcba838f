"""Temporary boosts that keep the first token of a hotword in the beam until its second token can earn the bonus.

A bonus for every first token would fill the beam with the starts of many phrases. So each step boosts only the most
probable first tokens that would be pruned, by just enough to take the beam's last slots. The next step subtracts the
boost, so it changes no final score.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels import top_k
from engine.search.state import Beam, Prefixes

_MAX_COUNT = 2  # boosted tokens in each step. They take about a third of the beam at most
_MIN_LOG_PROB = -7.0  # a lower limit lets a phrase be inserted where nothing resembles it
_UNIT = 1 / 64  # a state holds integers


class FirstTokenBoosts:
    """A hypothesis's state is its last token's boost, then the tokens that `apply` has boosted, then their boosts."""

    state_size = 1 + 2 * _MAX_COUNT

    def __init__(self, tokens: Tensor, max_boosts: Tensor, bonus: float) -> None:
        """`tokens` [F] are the distinct first tokens, and `max_boosts` [F] the largest boost for each."""
        self.tokens, self.max_boosts, self.bonus = tokens, max_boosts, bonus

    def find_plausible(self, log_probs: Tensor) -> Tensor:
        """[N, B, F]: the first tokens that `bonus` would make the best token, unless they are very improbable."""
        return log_probs[:, :, self.tokens] >= (log_probs.amax(2, keepdim=True) - self.bonus).clamp_(min=_MIN_LOG_PROB)

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        boosted_tokens, boosts = state[:, :, 1:].chunk(2, 2)
        return F.pad((boosts * (boosted_tokens == tokens[:, :, None])).sum(2, keepdim=True), (0, 2 * _MAX_COUNT))

    def apply(self, scores: Tensor, beam: Prefixes, state: Tensor, is_candidate: Tensor) -> None:
        """Subtract the previous boosts, and boost some candidates [N, B, F]. Changes `scores` and `state` in place."""
        width = scores.shape[1]
        if not (count := min(_MAX_COUNT, (width + 1) // 3, len(self.tokens))):
            return
        assert isinstance(beam, Beam)
        scores.sub_(state[:, :, :1] * _UNIT)
        totals = (scores + beam.scores[:, :, None]).masked_fill_(~beam.live[:, :, None], -torch.inf)
        cutoff = top_k(totals.flatten(1), width - count + 1)[0][:, -1:, None]  # [N, 1, 1]
        deficits = cutoff - totals[:, :, self.tokens]  # [N, B, F]
        # Terms do not apply to a forced token, such as a prefix's or the last, so it can't get or repay a boost.
        is_forced = beam.forced.gather(1, beam.step.clamp(max=beam.forced.shape[1] - 1)) >= 0
        is_enabled = ~is_forced & (beam.step + 1 < beam.last)
        is_eligible = is_candidate & (deficits >= 0) & (deficits < self.max_boosts) & is_enabled[:, :, None]
        deficits, parents = deficits.masked_fill_(~is_eligible, torch.inf).min(1)  # each token's best parent
        deficits, indices = deficits.topk(count, 1, largest=False)  # [N, count]
        units = (deficits / _UNIT + 1).nan_to_num_(posinf=0).long()
        is_parent = parents.gather(1, indices)[:, None] == torch.arange(width, device=scores.device)[:, None]
        boosts = units[:, None] * is_parent  # [N, B, count]
        tokens = self.tokens[indices][:, None].expand_as(boosts)
        scores.scatter_add_(2, tokens, (boosts * _UNIT).to(scores.dtype))
        for columns, values in zip(state[:, :, 1:].chunk(2, 2), (tokens, boosts), strict=True):
            columns[:, :, :count].copy_(values)
