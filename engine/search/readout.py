"""Reading the answers out of stopped sentences' trellises. It runs on the host, and never on a worker's thread."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.kernels.arguments import COVERAGE, FIELDS, FINISHED, LENGTH, LOG_PROB, PARENT, SCORE, TOKEN
from engine.kernels.memory import Download
from engine.results import Hypothesis
from engine.search.lanes import merge
from engine.search.ranking import final_score
from engine.search.requests import NOT_A_NUMBER, Entry, Outcome
from engine.search.rules import Rule
from engine.search.settings import Ranking

Array = NDArray[Any]
Places = tuple[Array, Array, Array]  # sentences, steps and candidates: an index into the nodes


class Readout:
    """The trellises of some stopped sentences, on their way to the host.

    Call it for the outcomes under each ranking.
    """

    def __init__(
        self, rule: Rule, entry: Entry, ends: Download, nodes: Download, attention: Download | None = None
    ) -> None:
        self.rule, self.entry = rule, entry
        self._ends, self._nodes, self._attention = ends, nodes, attention

    def nodes(self) -> "Nodes":
        return Nodes(self._nodes.wait(), self._attention.wait() if self._attention else None, self)

    def stops(self) -> Array:
        """[N, A]: the last step of each sentence under each ranking."""
        return self._ends.wait()[:, :-1]

    def __call__(self) -> list[list[Outcome]]:
        nodes, (*stops, broken), lanes = self.nodes(), self._ends.wait().T, self.rule.settings.lanes
        by_ranking = [nodes.answers(stop, ranking) for stop, ranking in zip(stops, self.entry.rankings, strict=True)]
        if lanes > 1:
            starts = range(0, len(broken), lanes)
            by_ranking = [[merge(each[at : at + lanes], self.rule.settings) for at in starts] for each in by_ranking]
        for row in np.flatnonzero(broken).tolist():
            for outcomes in by_ranking:
                outcomes[row // lanes] = Outcome([], False, 0, error=NOT_A_NUMBER)
        return by_ranking


class Nodes:
    """The trellises as arrays, each [N, T, C]. The nodes after the step at which a sentence stopped are garbage."""

    def __init__(self, words: Array, attention: Array | None, readout: Readout) -> None:
        self.words, self.attention, floats = words, attention, words.view(np.float32)
        self.tokens, self.parents, self.lengths, self.finished = (
            words[..., field] for field in (TOKEN, PARENT, LENGTH, FINISHED)
        )
        self.scores, self.log_probs, self.coverage = (floats[..., field] for field in (SCORE, LOG_PROB, COVERAGE))
        self.rule, self.settings, self.ends = readout.rule, readout.rule.settings, readout.rule.ends
        self.requests = readout.entry.requests
        self.last = np.repeat([request.steps - 1 for request in self.requests], self.settings.lanes)

    def answers(self, stop: Array, ranking: Ranking) -> list[Outcome]:
        n, t, c = self._eligible(stop)
        scores = self._final((n, t, c), ranking)
        order = np.lexsort((-scores, n))  # stable: of equal scores, the one that finished first
        rank = np.arange(len(order)) - np.searchsorted(n[order], n[order])
        chosen = order[(rank < self.rule.n_best) & np.isfinite(scores[order])]
        places, scores = (n[chosen], t[chosen], c[chosen]), scores[chosen]

        hypotheses, starts = self._trace(places, scores), np.searchsorted(places[0], np.arange(len(stop) + 1))
        capped = np.append(self._capped(places, scores, stop, ranking), True)[starts[:-1]] | (starts[1:] == starts[:-1])
        columns = starts[:-1], starts[1:], capped, (stop + 1) * self.rule.width
        return [
            Outcome(hypotheses[start:end], cut, rows)
            for start, end, cut, rows in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def _eligible(self, stop: Array) -> Places:
        """The finished nodes; or, for a sentence with none, the first that was live before its last step."""
        n, t, c = np.unravel_index(np.flatnonzero(self.finished == 1), self.finished.shape)
        counts = t == stop[n] if self.rule.keeps_finished else t <= stop[n]
        n, t, c = n[counts], t[counts], c[counts]
        others = np.flatnonzero((np.bincount(n, minlength=len(stop)) == 0) & (stop > 0))
        if not len(others):
            return n, t, c
        before = stop[others] - 1
        return np.r_[n, others], np.r_[t, before], np.r_[c, self.ends.has(self.tokens[others, before]).argmin(1)]

    def _final(self, at: Places, ranking: Ranking) -> Array:
        coverage = ranking.beta * self.coverage[at] if ranking.beta else None
        return final_score(self.settings, ranking.alpha, self.scores[at], np.maximum(self.lengths[at], 1), coverage)

    def _capped(self, places: Places, scores: Array, stop: Array, ranking: Ranking) -> Array:
        n, t, _ = places
        capped = ~self.ends.has(self.tokens[places])
        if self.settings.forced_last is not None:
            capped |= (self.lengths[places] if self.rule.keeps_finished else t + 1) > self.last[n]
        if not self.settings.traits.cap_finishes and (stop == self.last).any():
            final = (np.arange(len(stop))[:, None], stop[:, None], np.arange(self.rule.candidates))
            dropped = ~self.ends.has(self.tokens[final]) & (stop == self.last)[:, None]
            capped |= np.where(dropped, self._final(final, ranking), -np.inf).max(1)[n] > scores
        return capped

    def _trace(self, places: Places, scores: Array) -> list[Hypothesis]:
        """Follow the back-pointers of many nodes at once. The paths come out end to end, in flat arrays."""
        n, t, c = places
        if not len(n):
            return []
        _, steps, width = self.tokens.shape
        words, origins = self.words.reshape(-1), n * (steps * width * FIELDS) + PARENT
        backwards = np.empty((t.max() + 1, len(n)), np.int64)  # where in `words` each node's parent is named
        backwards[0], stride = origins + (t * width + c) * FIELDS, np.full(len(n), FIELDS, np.int32)
        for later, earlier in itertools.pairwise(backwards):  # a path that has reached its start goes on in garbage
            earlier[:] = words.take(later, None, None, "clip") * stride
            earlier += origins
        ends = (t + 1).cumsum()
        starts, owners = ends - t - 1, np.repeat(np.arange(len(n)), t + 1)
        path = backwards[ends[owners] - 1 - np.arange(ends[-1]), owners] - PARENT

        tokens, log_probs = words.take(path + TOKEN), words.take(path + LOG_PROB).view(np.float32).astype(np.float64)
        lengths = np.add.reduceat(~self.ends.has(tokens), starts, dtype=np.int64)
        columns = (
            starts,
            starts + lengths,
            starts + np.minimum(lengths, t) + 1,
            np.add.reduceat(log_probs, starts),
            scores,
        )
        ids, each = tokens.tolist(), log_probs.tolist()
        hypotheses = [
            Hypothesis(
                ids[start:end], log_prob, score, each[start:scored], "", None, ids[end] if scored > end else None
            )
            for start, end, scored, log_prob, score in zip(*(column.tolist() for column in columns), strict=True)
        ]
        if self.attention is not None:
            for hypothesis, row, start in zip(hypotheses, n, starts, strict=True):
                nodes = path[start : start + len(hypothesis.token_log_probs)] // FIELDS % (steps * width)
                size = len(self.requests[row // self.settings.lanes].source)
                hypothesis.attention = self.attention[row, nodes // width, nodes % width, :size].tolist()
        return hypotheses
