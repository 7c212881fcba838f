"""What best-first and exact search share: expanding any prefixes, of any sentences and lengths, in one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from engine.models.protocol import Paths, tree_of
from engine.models.slots import padded, with_lengths
from engine.results import Hypothesis
from engine.search.ends import Ends
from engine.search.requests import NOT_A_NUMBER, LoadedModel, Outcome, Request, Room
from engine.search.scoring import Continuations, Scorer
from engine.search.selection import Selector
from engine.search.state import Arrivals, Prefixes


@dataclass(frozen=True, slots=True)
class Prefix:
    sentence: int
    score: float = 0.0  # S
    tokens: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    ancestors: tuple[int, ...] = ()  # the model's nodes for the shorter prefixes, longest first

    def child(self, node: int, token: int, score: float, log_prob: float) -> "Prefix":
        tokens, log_probs = (*self.tokens, token), (*self.log_probs, log_prob)
        return Prefix(self.sentence, score, tokens, log_probs, (node, *self.ancestors))

    def hypothesis(self, final: float, ends: Ends) -> Hypothesis:
        *tokens, end = self.tokens if ends.has(self.tokens[-1]) else (*self.tokens, None)
        return Hypothesis(cast(list[int], tokens), sum(self.log_probs), final, list(self.log_probs), end=end)


class Expander:
    def __init__(self, model: LoadedModel, selector: Selector, requests: Sequence[Request]) -> None:
        self.device, room = model.device, Room.of(requests)
        self.starts = [request.context[-1] if request.context else model.info.start for request in requests]
        self.tree = tree_of(model.network, *with_lengths([r.source for r in requests], model.info.pad, self.device))
        self.scorer = Scorer(model, selector, len(requests), room, None)
        for term in self.scorer.terms:
            term.admit(Arrivals(slice(len(requests)), requests, (), (), np.arange(len(requests))))
        self.last = torch.tensor([[request.steps - 1] for request in requests], device=self.device)
        self.forced = padded([request.forced for request in requests], -1, self.device, room.prefix + 1)
        self._broken: set[int] = set()
        self.evaluations = [0] * len(requests)
        self._nodes = 0
        self._roots, self._states = self.scorer.start(requests), list[Tensor]()  # the terms' state at each node

    def __call__(self, prefixes: Sequence[Prefix]) -> tuple[range, Tensor, Continuations]:
        """The model's node for each prefix, the sums [R, K] of its continuations, and those as [R, K] tensors."""
        nodes = range(self._nodes, self._nodes + len(prefixes))
        self._nodes = nodes.stop
        for prefix in prefixes:
            self.evaluations[prefix.sentence] += 1
        sentences, depths = self._tensor([[prefix.sentence, len(prefix.tokens)] for prefix in prefixes]).T
        inputs = padded([(self.starts[prefix.sentence], *prefix.tokens) for prefix in prefixes], -1, self.device)
        ancestry = padded([(n, *prefix.ancestors) for n, prefix in zip(nodes, prefixes, strict=True)], 0, self.device)
        step = depths[:, None]
        paths = Paths(sentences, depths, inputs.gather(1, step)[:, 0], inputs, ancestry, nodes.start)
        logits = self.tree.expand(paths)[:, None]

        history = inputs.clone()[:, None]
        history[:, :, 0] = -1
        live = torch.ones_like(step, dtype=torch.bool)
        tokens = paths.tokens[:, None]
        last, forced = self.last[sentences], self.forced[sentences]
        seen = Prefixes(
            tokens, live, step, history, step, last, forced, ~live, sentences, step * 0, self._state(prefixes, tokens)
        )
        offered = Continuations(*(x[:, 0] for x in self.scorer(logits, seen, min(len(p.tokens) for p in prefixes))[:3]))
        self._broken.update(sentences[seen.broken[:, 0]].tolist())
        sums = (
            torch.tensor([[prefix.score] for prefix in prefixes], dtype=torch.float32, device=self.device)
            + offered.gains
        )
        return nodes, sums.nan_to_num(-torch.inf, -torch.inf, -torch.inf), offered

    def _state(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[R, 1, X]. The roots are expanded together, before all other prefixes."""
        if not self.scorer.state_size:
            return tokens[:, :, None][:, :, :0]
        if prefixes[0].ancestors:
            state = self.scorer.advance(torch.stack([self._states[p.ancestors[0]] for p in prefixes]), tokens)
        else:
            state = self._roots[[prefix.sentence for prefix in prefixes], None]
        self._states += state.unbind()
        return state

    def mark_broken(self, outcomes: Sequence[Outcome]) -> None:
        for sentence in self._broken:
            outcomes[sentence].hypotheses, outcomes[sentence].error = [], NOT_A_NUMBER

    def _tensor(self, values: Sequence[Sequence[float]]) -> Tensor:
        return torch.tensor(values, device=self.device)
