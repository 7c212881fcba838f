"""Exact search by branch and bound: expand every prefix whose bound beats the best complete output so far."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.search.ends import Ends
from engine.search.ranking import bound, final_score
from engine.search.requests import LoadedModel, Outcome, Request
from engine.search.rules.textbook import Classic
from engine.search.selection import Selector
from engine.search.settings import BeamSettings
from engine.search.state import Prefixes
from engine.search.tree import Expander, Prefix

_PER_ROUND = 32  # expansions per sentence; fixed, so that a sentence's result doesn't depend on its batch
_ROWS = 256  # expansions per model call

_CHILD = np.dtype([("score", "f4"), ("log_prob", "f4"), ("token", "i4"), ("parent", "i8")])


class _EveryToken(Selector):
    def propose(self, best: Tensor, scores: Tensor, beam: Prefixes) -> Tensor:
        return torch.arange(scores.shape[2], device=scores.device).expand(scores.shape)


class _Frontier:
    """One sentence: the best complete output, and the unexpanded prefixes that could still beat it."""

    def __init__(self, outcome: Outcome, steps: int, settings: BeamSettings, ends: Ends) -> None:
        self.outcome, self.steps, self.settings, self.ends = outcome, steps, settings, ends
        ended = [h for h in outcome.hypotheses if len(h.token_log_probs) > len(h.tokens)]
        self.best = ended[0].score if ended else -math.inf
        self.expanded: dict[int, Prefix] = {}
        self.waiting = [np.empty(0, _CHILD)]

    def add(self, prefix: Prefix, node: int, tokens: np.ndarray, sums: np.ndarray, log_probs: np.ndarray) -> None:
        self.expanded[node] = prefix
        length, settings = len(prefix.tokens) + 1, self.settings
        ends = self.ends.has(tokens)
        end = np.where(ends, sums, -np.inf).argmax()
        score = final_score(settings, settings.alpha, float(sums[end]), length)
        if ends[end] and score > self.best:
            ended = prefix.child(node, int(tokens[end]), float(sums[end]), float(log_probs[end]))
            found = ended.hypothesis(score, self.ends)
            if (
                not self.outcome.hypotheses
                or found.tokens != self.outcome.hypotheses[0].tokens
                or self.best == -math.inf
            ):
                self.outcome.hypotheses = [found]
                self.outcome.capped = settings.forced_last is not None and length == self.steps
            self.best = score
        if length < self.steps:
            hopeful = np.flatnonzero(self._hopeful(sums) & ~ends)
            hopeful = hopeful[_highest(sums[hopeful], self._room + 1)]
            children = np.empty(len(hopeful), _CHILD)
            children["score"], children["log_prob"] = sums[hopeful], log_probs[hopeful]
            children["token"], children["parent"] = tokens[hopeful], node
            self.waiting.append(children)

    def next_round(self) -> list[Prefix]:
        waiting = np.concatenate(self.waiting)
        waiting = waiting[self._hopeful(waiting["score"])]
        # Only so many can ever be expanded. One more tells whether any that were let go could still matter.
        waiting = waiting[np.argsort(-waiting["score"], kind="stable")[: self._room + 1]]
        self.outcome.proven = not len(waiting)
        count = min(_PER_ROUND, self._room)
        self.waiting = [waiting[count:]]
        return [self.expanded[node].child(node, token, s, p) for s, p, token, node in waiting[:count].tolist()]

    @property
    def _room(self) -> int:
        return self.settings.node_budget - len(self.expanded)

    def _hopeful(self, sums: np.ndarray) -> np.ndarray:
        return bound(self.settings, self.settings.alpha, sums, self.steps) > self.best


def _highest(values: np.ndarray, count: int) -> np.ndarray | slice:
    return slice(None) if len(values) <= count else np.sort(np.argpartition(-values, count)[:count])


def exact(
    model: LoadedModel,
    requests: Sequence[Request],
    settings: BeamSettings,
    found: Sequence[Outcome],
    check: Callable[[], None],
) -> None:
    """Improve on what a beam search found, and say of each result whether it is proven best."""
    rule = Classic(settings, model.info.eos)
    expand = Expander(model, _EveryToken(rule), requests)
    frontiers = [_Frontier(o, r.steps, settings, rule.ends) for o, r in zip(found, requests, strict=True)]
    prefixes = [Prefix(sentence) for sentence in range(len(requests))]
    while prefixes:
        for start in range(0, len(prefixes), _ROWS):
            check()
            some = prefixes[start : start + _ROWS]
            nodes, sums, offered = expand(some)
            rows = (tensor.cpu().numpy() for tensor in (offered.tokens, sums, offered.log_probs))
            for prefix, node, *row in zip(some, nodes, *rows, strict=True):
                frontiers[prefix.sentence].add(prefix, node, *row)
        unfinished = dict.fromkeys(prefix.sentence for prefix in prefixes)
        prefixes = [prefix for sentence in unfinished for prefix in frontiers[sentence].next_round()]
    for outcome, evaluations in zip(found, expand.evaluations, strict=True):
        outcome.evaluations += evaluations
    expand.mark_broken(found)
