"""Best-first beam search (Meister, Vieira and Cotterell 2020).

S never rises, so hypotheses leave the queue best first, and the first B of a length are the beam that `competing`
would hold at that step. The answer is therefore the same, and those that it would expand in vain are never reached.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence

from engine.search.ends import Ends
from engine.search.requests import LoadedModel, Outcome, Request
from engine.search.rules.textbook import Competing
from engine.search.selection import Selector
from engine.search.settings import BeamSettings
from engine.search.tree import Expander, Prefix

Children = Iterator[tuple[int, float, float]]  # token, score and log-probability, best first


class _Queue:
    """One sentence's search. Only the best child of an expanded prefix is queued, and its next once that is taken."""

    def __init__(self, steps: int, width: int, n_best: int, ends: Ends) -> None:
        self.steps, self.width, self.n_best, self.ends = steps, width, n_best, ends
        self.heap: list[tuple[float, int, int, Prefix, Prefix, Children]] = []
        self.taken = [0] * (steps + 1)  # how many prefixes of each length have been expanded
        self.full = 0  # the greatest length at which B have been taken
        self.finished: list[Prefix] = []
        self.longest_live: Prefix | None = None
        self.capped = False

    def offer(self, parent: Prefix, node: int, children: Children) -> None:
        token, score, log_prob = next(children, (0, -math.inf, 0.0))
        if score > -math.inf and len(parent.tokens) >= self.full:
            # Ties go to the shorter, then to the parent that was taken first: the order of the beam.
            entry = (-score, len(parent.tokens), node, parent.child(node, token, score, log_prob), parent, children)
            heapq.heappush(self.heap, entry)

    def next_to_expand(self) -> Prefix | None:
        while self.heap and len(self.finished) < self.n_best:
            _, _, node, prefix, parent, siblings = heapq.heappop(self.heap)
            length, ends = len(prefix.tokens), self.ends.has(prefix.tokens[-1])
            if length <= self.full:
                continue
            for at in range(length, self.steps + 1 if ends else length + 1):  # a finished one keeps its slot
                self.taken[at] += 1
                if self.taken[at] == self.width:
                    self.full = max(self.full, at)
            self.offer(parent, node, siblings)
            if ends:
                self.finished.append(prefix)
            elif length == self.steps:
                self.capped |= not self.finished
            else:
                if self.longest_live is None or length > len(self.longest_live.tokens):
                    self.longest_live = prefix
                return prefix
        return None

    def outcome(self, evaluations: int, forced_last: bool) -> Outcome:
        best = self.finished or list(filter(None, [self.longest_live]))
        capped = self.capped or not self.finished or (forced_last and len(best[0].tokens) == self.steps)
        return Outcome([prefix.hypothesis(prefix.score, self.ends) for prefix in best], capped, evaluations)


def best_first(
    model: LoadedModel, requests: Sequence[Request], settings: BeamSettings, check: Callable[[], None]
) -> list[Outcome]:
    """`check` raises if the search is no longer wanted."""
    rule = Competing(settings, model.info.eos)
    expand = Expander(model, Selector(rule), requests)
    queues = [_Queue(request.steps, settings.B, rule.n_best, rule.ends) for request in requests]
    prefixes = [Prefix(sentence) for sentence in range(len(requests))]
    while prefixes:  # each round expands one prefix of every unfinished sentence
        check()
        nodes, sums, offered = expand(prefixes)
        rows = zip(offered.tokens.tolist(), sums.tolist(), offered.log_probs.tolist(), strict=True)
        for prefix, node, row in zip(prefixes, nodes, rows, strict=True):
            queues[prefix.sentence].offer(prefix, node, zip(*row, strict=True))
        prefixes = list(filter(None, (queues[prefix.sentence].next_to_expand() for prefix in prefixes)))
    forced_last = settings.forced_last is not None
    outcomes = [queue.outcome(count, forced_last) for queue, count in zip(queues, expand.evaluations, strict=True)]
    expand.mark_broken(outcomes)
    return outcomes
