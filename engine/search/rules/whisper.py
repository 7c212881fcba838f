"""The rule of openai-whisper."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.search.rules.base import Rule

if TYPE_CHECKING:
    from torch import Tensor

    from engine.search.settings import BeamSettings
    from engine.search.state import Beam, Candidates


class Whisper(Rule):
    """openai-whisper's: walk down the candidates until B are live. An end on the way finishes, up to a number."""

    defaults, own_keys, formula_for_alpha = {"alpha": 1.0}, ("patience",), "gnmt"
    cap_finishes = forced_is_free = counts_endings = penalises_logits = True
    counts_end = False

    def __init__(self, settings: BeamSettings, eos: int) -> None:
        super().__init__(settings, eos)
        self.candidates = (1 + self.ends.most) * self.width
        self.enough = max(1, round(self.width * settings.patience))

    def finishes(self, taken: Candidates, beam: Beam) -> Tensor:
        going = (~taken.ends).cumsum(1)  # [N, C] of the candidates up to each
        ended = taken.ends & (going < self.width) & taken.scores.isfinite()
        ended &= beam.found + ended.cumsum(1) <= self.enough
        found = beam.found + ended.sum(1, keepdim=True)
        # A search that stops with fewer than B makes up the number from its best live hypotheses.
        stopping = (found >= self.enough) | (beam.step == beam.last)
        return ended | (stopping & ~taken.ends & (found + going <= self.width))

    def stops(self, taken: Candidates, beam: Beam, leader: Tensor) -> Tensor:
        return beam.found >= self.enough


RULES = {"whisper": Whisper}
