"""The anti-language-model of Li et al. (2016): log p(y|x) − λ log p(y), against outputs that would suit any source."""

import math
from dataclasses import replace

from torch import Tensor

from engine.kernels import top_k
from engine.models.slots import Shape
from engine.search.lanes import Lanes
from engine.search.requests import LoadedModel
from engine.search.settings import BeamSettings
from engine.search.state import Arrivals, Beam, Prefixes
from engine.search.terms import Term


class AntiLM(Term):
    capturable, reads_history, normalised = True, False, True

    def __init__(self, model: LoadedModel, settings: BeamSettings, shape: Shape) -> None:
        assert model.anti_lm is not None
        network, self.empty = model.anti_lm
        shape = replace(shape.for_role("anti_lm"), source=len(self.empty))
        self.network = Lanes(network, shape, settings, model.info.vocab_size)
        self.weight, self.steps = settings.anti_lm_weight, settings.anti_lm_steps
        self.until = self.steps or math.inf

    def admit(self, arrivals: Arrivals) -> None:
        lanes = self.network.count
        self.network.state.admit(arrivals.rows.start // lanes, [self.empty] * (len(arrivals.requests) // lanes))

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        assert isinstance(beam, Beam)
        logits = self.network.step(beam)
        normalisers = top_k(logits, 1)[2]
        beam.watch(normalisers)
        if self.steps is None:
            scores.sub_(logits - normalisers, alpha=self.weight)
        else:
            scores.addcmul_(logits - normalisers, (beam.step < self.steps)[:, None].float(), value=-self.weight)
