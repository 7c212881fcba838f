"""Several searches for one sentence: the groups of diverse search, or samples.

The loop treats each lane as a sentence of its own, with a narrower beam. The model still sees one sentence with B
beams, so it encodes the source once.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import WidebeamError
from engine.models.slots import Shape, slots_of
from engine.search.requests import Outcome
from engine.search.settings import BeamSettings
from engine.search.state import Beam


class Lanes:
    """A network's state, as the search sees it. Plain beam search has one lane."""

    def __init__(self, network: Any, shape: Shape, settings: BeamSettings, vocab_size: int) -> None:
        self.state, self.count, self.beams, self.size = slots_of(network, shape), settings.lanes, settings.B, vocab_size
        width = settings.B // self.count
        self._first_places = torch.arange(settings.B, device=shape.device) // width * width
        self._parents = self._first_places.repeat(shape.slots, 1)  # among all of a sentence's beams

    def admit(self, first: int, sources: Sequence[Sequence[int]], tokens_at_once: int) -> None:
        groups = np.cumsum([len(source) for source in sources]) // tokens_at_once * self.state.joins
        starts = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(sources)]
        for start, end in itertools.pairwise(starts):
            self.state.admit(first + start, sources[start:end])

    def step(self, beam: Beam) -> Tensor:
        tokens = beam.tokens.view(-1, self.beams)
        logits = self.state.step(tokens, beam.parents if self.count == 1 else self._parents[: len(tokens)])
        if (found := getattr(logits, "shape", None)) != (*tokens.shape, self.size) or not isinstance(logits, Tensor):
            raise WidebeamError(
                f"the network's step() must return a tensor of logits [sentences, beams, vocab_size], here "
                f"{[*tokens.shape, self.size]}, but it gave {type(logits).__name__} {list(found or ())}"
            )
        return logits.reshape(*beam.tokens.shape, -1)

    def follow(self, beam: Beam) -> None:
        """The beam's parents have changed."""
        if self.count > 1:
            parents = beam.parents.view(-1, self.beams)
            torch.add(parents, self._first_places, out=self._parents[: len(parents)])

    def attention(self, rows: int) -> Tensor:
        weights = self.state.attention(rows // self.count).float()
        return weights.reshape(rows, -1, weights.shape[2])


def merge(lanes: Sequence[Outcome], settings: BeamSettings) -> Outcome:
    """Samples stay in the order drawn. Groups are ranked together, and a repeated hypothesis counts once."""
    found = [(hypothesis, lane.capped) for lane in lanes for hypothesis in lane.hypotheses]
    if settings.algorithm != "sample":
        ranked = sorted(found, key=lambda pair: -pair[0].score)
        distinct = {tuple(pair[0].tokens): pair for pair in reversed(ranked)}
        found = [pair for pair in ranked if distinct[tuple(pair[0].tokens)] is pair]
    hypotheses = [hypothesis for hypothesis, _ in found[: None if settings.n_best == "all" else int(settings.n_best)]]
    return Outcome(hypotheses, not found or found[0][1], sum(lane.evaluations for lane in lanes))
