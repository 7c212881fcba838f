"""The two textbook rules, which stop on a proof that the answer can't change."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.policy import AT_CAP, Policy
from engine.search.ranking import bound
from engine.search.rules.base import Rule

if TYPE_CHECKING:
    from torch import Tensor

    from engine.search.settings import BeamSettings
    from engine.search.state import Beam, Candidates


class Classic(Rule):
    def __init__(self, settings: BeamSettings, eos: int) -> None:
        super().__init__(settings, eos)
        self.pool = 0 if settings.n_best == "all" or self.width == 1 else self.n_best

    def stops(self, taken: Candidates, beam: Beam, leader: Tensor) -> Tensor:
        if not self.pool:
            return beam.broken.new_zeros(beam.broken.shape)
        return bound(self.settings, beam.alphas, leader, beam.last + 1) <= beam.best[:, :, -1]

    def _policy(self, unstopping: Policy) -> Policy:
        return unstopping._replace(bound=AT_CAP) if self.pool else unstopping


class Competing(Rule):
    keeps_finished = True

    def leaves(self, taken: Candidates, beam: Beam) -> Tensor:
        return taken.ends.new_zeros(taken.ends.shape)

    def stops(self, taken: Candidates, beam: Beam, leader: Tensor) -> Tensor:
        ahead = (beam.scores > leader).sum(1, keepdim=True)
        return self.unranked(beam) & (ahead >= self.n_best)


RULES = {"classic": Classic, "competing": Competing}
