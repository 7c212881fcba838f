"""The rules of transformers and of CTranslate2."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.policy import AT_BETTER, AT_LENGTH, Policy
from engine.search.ranking import final_score
from engine.search.rules.base import Rule

if TYPE_CHECKING:
    from torch import Tensor

    from engine.search.settings import BeamSettings
    from engine.search.state import Beam, Candidates


class Peer(Rule):
    """What transformers and CTranslate2 share: B extra candidates for each EOS token, so that B always go on."""

    cap_finishes = forced_is_free = counts_endings = True

    def __init__(self, settings: BeamSettings, eos: int) -> None:
        super().__init__(settings, eos)
        if self.width > 1:
            self.candidates = (1 + self.ends.most) * self.width

    def finishes(self, taken: Candidates, beam: Beam) -> Tensor:
        finished = taken.ends | (beam.step == beam.last)
        finished[:, self.width :].fill_(False)
        return finished


class Transformers(Peer):
    defaults, own_keys = {"alpha": 1.0}, ("early_stopping",)
    sees_start = prefix_is_prompt = True

    def __init__(self, settings: BeamSettings, eos: int) -> None:
        super().__init__(settings, eos)
        self.pool = 0 if settings.early_stopping is True else self.width
        penalised = settings.repetition_penalty != 1 or not all(term.only_bans for term in settings.terms)
        # `generate` penalises log-probabilities in beam search, but logits in greedy search.
        self.penalises_logits = settings.B == 1 and penalised

    def stops(self, taken: Candidates, beam: Beam, leader: Tensor) -> Tensor:
        if not self.pool:
            return beam.found >= self.width
        length = beam.lengths[:, :1]
        if self.settings.early_stopping == "never":
            length = (beam.last + 1 - beam.uncounted).where(beam.alphas > 0, length)
        return final_score(self.settings, beam.alphas, leader, length.clamp(min=1)) <= beam.best[:, :, -1]

    def _policy(self, unstopping: Policy) -> Policy:
        if not self.pool:
            return unstopping._replace(enough=self.width)
        return unstopping._replace(bound=AT_BETTER if self.settings.early_stopping == "never" else AT_LENGTH)


class CTranslate2(Peer):
    defaults, own_keys = {"alpha": 1.0, "min_len": 1}, ("patience",)
    penalises_logits = True

    def __init__(self, settings: BeamSettings, eos: int) -> None:
        super().__init__(settings, eos)
        self.enough = max(1, int(self.width * settings.patience + 0.5))

    def finishes(self, taken: Candidates, beam: Beam) -> Tensor:
        finished = super().finishes(taken, beam)
        if beam.forced.shape[1] > 1:
            finished[:, 1 : self.width] &= ~self._too_soon(taken, beam)
        return finished

    def leaves(self, taken: Candidates, beam: Beam) -> Tensor:
        if beam.forced.shape[1] == 1:
            return taken.ends
        leaves = taken.ends.clone()
        leaves[:, self.width :] |= self._too_soon(taken, beam).any(1, keepdim=True)
        return leaves

    def _too_soon(self, taken: Candidates, beam: Beam) -> Tensor:
        """Straight after a prefix only the top candidate may end. Another's EOS is void, and its place stays empty."""
        after_prefix = (beam.step == (beam.forced >= 0).sum(1, keepdim=True)) & (beam.step > 0)
        return after_prefix & taken.ends[:, 1 : self.width]

    def stops(self, taken: Candidates, beam: Beam, leader: Tensor) -> Tensor:
        beam.top_ended |= taken.ends[:, :1]
        return (beam.top_ended & (beam.found >= self.n_best)).where(self.unranked(beam), beam.found >= self.enough)

    def _policy(self, unstopping: Policy) -> Policy:
        return unstopping._replace(guards_prefix=True, enough=self.enough, enough_unranked=self.n_best)


RULES = {"transformers": Transformers, "ctranslate2": CTranslate2}
