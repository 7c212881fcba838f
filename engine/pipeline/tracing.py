"""One sentence's whole search, for looking at."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.core import Engine
from engine.errors import WidebeamError
from engine.models.protocol import ModelInfo
from engine.pipeline import inputs
from engine.results import Hypothesis
from engine.search.readout import Readout
from engine.search.settings import BeamSettings
from engine.tokenization.tokenizer import Tokenizer


@dataclass(slots=True)
class Node:
    step: int
    parent: int  # an index into the trace's nodes, or -1 for the root
    token: int
    piece: str
    score: float  # S
    state: str  # "finished"; "kept" if a continuation of it was taken; else "pruned"


@dataclass(frozen=True)
class Trace:
    source: Sequence[int]
    nodes: list[Node]  # by step, then best first
    best: Hypothesis
    tokenizer: Tokenizer

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        if not self._names:
            return [
                text or f"#{token}"
                for token, text in zip(tokens, self.tokenizer.decode([[t] for t in tokens]), strict=True)
            ]
        return [self._names.get(token, f"#{token}") for token in tokens]

    @cached_property
    def _names(self) -> dict[int, str]:
        return {index: piece for piece, index in getattr(self.tokenizer, "pieces", dict)().items()}


def trace(text: str, tokenizer: Tokenizer, info: ModelInfo, engine: Engine, settings: BeamSettings) -> Trace:
    source = inputs.frame_sources([inputs.check_text(text, "the line")], tokenizer, info, truncate=True)[0]
    if source.tokens is None or settings.algorithm != "beam" or settings.lanes > 1:
        raise WidebeamError("a trace needs a line that is not blank, and plain beam search")
    with engine.submit([inputs.request(source.tokens, (), (), settings, info)], settings, [settings.ranking]) as job:
        ((_, read),) = job.iter_output_chunks()
    ((outcome,),) = read()
    if outcome.error:
        raise WidebeamError(outcome.error)
    assert isinstance(read, Readout)
    hypotheses, found = outcome.hypotheses or [Hypothesis([], 0.0, 0.0, [])], read.nodes()
    (output_text,) = tokenizer.decode([hypotheses[0].tokens])
    hypotheses[0].text = output_text if info.decoder_only else output_text.strip()
    result, places = Trace(list(source.tokens), [], hypotheses[0], tokenizer), {-1: -1}
    for step, slot in np.argwhere(np.isfinite(found.scores[0, : read.stops().max() + 1])).tolist():
        at = 0, step, slot
        parent = places.get(int(found.parents[at]))
        if parent is None or (parent >= 0 and result.nodes[parent].state == "finished"):
            continue  # a finished hypothesis that stays in the beam
        if parent >= 0:
            result.nodes[parent].state = "kept"
        places[step * found.tokens.shape[2] + slot] = len(result.nodes)
        token, state = int(found.tokens[at]), "finished" if found.finished[at] else "pruned"
        result.nodes.append(Node(step, parent, token, result.pieces([token])[0], float(found.scores[at]), state))
    return result
