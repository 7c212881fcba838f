"""What every rule has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from engine.policy import NO_BOUND, RUNNING, Policy
from engine.search.ends import Ends

if TYPE_CHECKING:
    from torch import Tensor

    from engine.search.settings import BeamSettings
    from engine.search.state import Beam, Candidates


class Rule(ABC):
    """A policy over the one step in `beam`."""

    defaults: ClassVar[Mapping[str, Any]] = {}  # the rule's own defaults for the settings
    own_keys: ClassVar[tuple[str, ...]] = ()  # settings that only the rules which list them take
    formula_for_alpha: str | None = None  # the length penalty, if the caller gives α and names none
    cap_finishes = False  # `max_len` counts EOS, and a hypothesis that reaches it is finished without one
    forced_is_free = False  # a forced token adds 0 to S, and not its log-probability
    counts_endings = False  # it stops on a count or a guess, and not on a proof, so α may be negative
    prefix_is_prompt = False  # a target prefix is no part of the output's length
    keeps_finished = False  # finished hypotheses stay in the beam, and the answer comes from the last one
    penalises_logits = False  # terms act before the softmax
    counts_end = True  # EOS is part of L
    sees_start = False  # terms count the start token, or a prompt, as part of the output

    def __init__(self, settings: BeamSettings, eos: int) -> None:
        self.settings, self.ends = settings, Ends(settings.end_tokens, eos)
        self.width = settings.B // settings.lanes
        self.candidates = self.width  # C
        self.n_best = RUNNING if settings.n_best == "all" else min(int(settings.n_best), self.width)
        self.pool = 0  # how many of the best final scores `stops` reads

    def policy(self) -> Policy | None:
        """The rule as the fused kernel runs it. Without one, the step runs in torch."""
        settings = self.settings
        plain = settings.length_penalty == "power" and settings.prune_margin is None
        if not plain or settings.length_reward or len(self.ends.tokens) != 1:
            return None
        return self._policy(Policy(self.ends.first, self.candidates, self.cap_finishes, False, NO_BOUND, RUNNING, 0))

    def _policy(self, unstopping: Policy) -> Policy | None:
        return None

    def unranked(self, beam: Beam) -> Tensor:
        """[N, A]: where the final score is just S."""
        return (beam.alphas == 0) & (beam.betas == 0) & (self.settings.length_reward == 0)

    def finishes(self, taken: Candidates, beam: Beam) -> Tensor:
        """[N, C]: the candidates that are complete outputs."""
        return taken.ends

    def leaves(self, taken: Candidates, beam: Beam) -> Tensor:
        """[N, C]: the candidates that have no place in the next beam."""
        return taken.ends

    @abstractmethod
    def stops(self, taken: Candidates, beam: Beam, leader: Tensor) -> Tensor:
        """[N, A or 1], given the new beam and its best live S. The cap and an empty beam stop a sentence too.

        For a rule that stops on a proof, `leader` includes all that the terms may yet add.
        """
