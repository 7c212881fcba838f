"""Which continuations a step considers, and which of them it takes."""

import torch
from torch import Tensor

from engine.kernels import top_k
from engine.search.rules import Rule
from engine.search.state import Arrivals, Beam, Prefixes


class Selector:
    """Plain beam search: the best. Subclasses keep fixed shapes and change their state in place, as the loop does."""

    is_plain_top_k = True  # False in every subclass, which the fused kernels and shortlists do not implement

    def __init_subclass__(cls) -> None:
        cls.is_plain_top_k = False

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        # K. A beam can place B candidates among those that go on, and those that end.
        self.per_beam = min(rule.width + rule.ends.most, rule.candidates)

    def propose(self, best: Tensor, scores: Tensor, beam: Prefixes) -> Tensor:
        """The tokens [N, B, any] to consider, given the K best and all scores [N, B, V] up to a constant per beam."""
        return best

    def take(self, sums: Tensor, tokens: Tensor, beam: Beam) -> Tensor:
        """[N, C] places in the flattened [N, B, K] arguments. Setting a sum to -inf rules that candidate out.

        Ties go to the earlier beam, then to the lower token id.
        """
        return top_k(sums.flatten(1), self.rule.candidates)[1]

    def allows(self, finished: Tensor) -> Tensor:
        """[N, C]: which of these may be answers."""
        return finished

    def may_stop(self, stops: Tensor) -> Tensor:
        """[N, A or 1]: which of the rule's stops stand."""
        return stops

    def advance(self, picks: Tensor) -> None:
        """Follow the new beam, which is made of these [N, B] of the C candidates."""

    def admit(self, arrivals: Arrivals) -> None:
        """Start the state of these rows. A step sees only the first rows: as many as its arguments have."""

    def keep(self, rows: Tensor) -> None:
        """Move these rows to the front."""


class Diverse(Selector):
    """Diverse beam search (Vijayakumar et al. 2016), with a lane per group.

    Groups choose in turn. A token loses `diversity` for each time an earlier group chose it at this step. The penalty
    steers the choice but is no part of S.
    """

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self.per_beam += rule.settings.B - rule.width  # so many of a beam's best tokens may be penalised

    def take(self, sums: Tensor, tokens: Tensor, beam: Beam) -> Tensor:
        settings, width = self.rule.settings, self.rule.width
        shape = (-1, settings.groups, width * sums.shape[2])
        tokens = tokens.masked_fill(~beam.live[:, :, None] | sums.isneginf(), -1).view(shape)
        picks, chosen = [], torch.full_like(tokens[:, 0, :1], -1)
        for group_sums, group_tokens in zip(sums.view(shape).unbind(1), tokens.unbind(1), strict=True):
            earlier, wanted = chosen.sort(1).values, group_tokens.masked_fill(group_tokens < 0, -2)
            repeats = torch.searchsorted(earlier, wanted, right=True) - torch.searchsorted(earlier, wanted)
            picks.append(top_k(group_sums - settings.diversity * repeats, self.rule.candidates)[1])
            chosen = torch.cat([chosen, group_tokens.gather(1, picks[-1][:, :width])], 1)
        return torch.stack(picks, 1).flatten(0, 1)
