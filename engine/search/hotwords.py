"""A bonus for following one of some phrases. It is paid token by token, and taken back if the phrase is abandoned.

Paying early keeps an unlikely name in the beam until it is whole. Taking it back leaves no reward for a name's first
half. A hypothesis that leaves the trie goes back to its root, where the same token may start another phrase.
A phrase that closely follows itself keeps no bonus, because the model finds repeats probable and would loop.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.memory import upload
from engine.search.hotword_boosts import FirstTokenBoosts
from engine.search.requests import Request
from engine.search.state import Prefixes
from engine.search.terms import Term
from engine.search.trie import Trie
from engine.tokenization.token_bytes import Ending

_MOST_PAID = 3  # tokens of a phrase. A long one would otherwise be worth writing anywhere, and over and over
_MIN_REPEAT_DISTANCE = 4  # tokens between two occurrences of a phrase, for the second to keep its bonus
_OWN_STATE_SIZE = 4


class Hotwords(Term):
    """A hypothesis's state is its node, whether its last token leaves room for a word to start without a space, the
    node of its last whole phrase, the number of tokens since that, and then the state of `FirstTokenBoosts`.
    """

    capturable, normalised, reads_history = True, True, False
    state_size = _OWN_STATE_SIZE + FirstTokenBoosts.state_size

    def __init__(
        self,
        phrases: Sequence[Sequence[int]],
        bonus: float,
        kinds: NDArray[np.int64],
        device: torch.device,
        blank_tokens: Sequence[int] = (),
    ) -> None:
        """`bonus` is for each of a phrase's first tokens. `kinds` are those of `Spellings`.

        `blank_tokens` are first tokens with only whitespace. They are no evidence for a phrase, so they get no boost.
        """
        tokens = np.fromiter(itertools.chain.from_iterable(phrases), np.int64)
        trie = Trie.of(tokens, np.array([len(phrase) for phrase in phrases]))
        parents, tokens = trie.parents, trie.tokens  # edge i leads to node i + 1
        endings, breaks = kinds % len(Ending), kinds >= len(Ending)
        breaks |= endings == Ending.NONE  # a timestamp ends a word too
        whole, depths = trie.entries >= 0, np.repeat(np.arange(trie.depth + 1), np.diff(trie.levels))

        # A first token is paid with the second. Until then, `FirstTokenBoosts` keeps it in the beam.
        paid = bonus * np.minimum(depths, _MOST_PAID) * (whole | (depths != 1))
        earned = np.zeros(len(paid))  # what is kept for shorter phrases that were finished on the way to a node
        for start, end in itertools.pairwise(trie.levels[1:]):
            above, last = parents[start - 1 : end - 1], tokens[start - 1 : end - 1]
            earned[start:end] = np.where(whole[above] & breaks[last], paid[above], earned[above])
        gains, counts = paid[1:] - paid[parents], np.bincount(parents, minlength=len(paid))
        firsts, starts = counts.cumsum() - counts, int(counts[0])
        counts[0] = 0  # the root's edges are open to every node, so they are handled apart
        max_paid = paid.copy()  # the largest bonus of a phrase that goes through each node
        for _ in range(_MOST_PAID - 1):
            np.maximum.at(max_paid, parents, max_paid[1:].copy())

        def held(values: NDArray[np.generic]) -> Tensor:
            return upload(values.astype(np.float32) if values.dtype.kind == "f" else values, device)

        self.max_gain = float(gains.max())  # a boost is subtracted at the next step, so it does not count
        # For each node: what leaving it costs, and what it costs besides if the next token carries on its last word.
        self.lost, self.at_stake = held((paid - earned) * ~whole), held((paid - earned) * whole)
        self.firsts, self.counts, self.is_whole, self.depths = held(firsts), held(counts), held(whole), held(depths)
        self.tokens, self.gains, self.starts = held(tokens), held(gains), starts  # for each edge; the root's come first
        self.places = held(np.arange(max(1, int(counts.max()))))
        self.joins, self.opens = held(1.0 - breaks), held(~np.isin(endings, [Ending.WORD, Ending.CLOSING]))
        self.from_root = held(np.bincount(tokens[:starts], np.arange(starts) + 1, len(kinds)).astype(np.int64))
        max_boosts = (max_paid - paid)[1 : starts + 1] * ~np.isin(tokens[:starts], blank_tokens)
        self.boosts = FirstTokenBoosts(self.tokens[:starts], held(max_boosts), bonus)

    def start(self, request: Request) -> Sequence[int]:
        return 0, 1, *[0] * (self.state_size - 2)

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        node, is_open, last_phrase, distance = state[:, :, :_OWN_STATE_SIZE].unbind(2)
        edges, real = self._children(node)
        child = ((edges + 1) * (real & (self.tokens[edges] == tokens[:, :, None]))).sum(2)
        restarted = self.from_root[tokens] * (self.joins[tokens] <= is_open)
        ends_phrase = self.is_whole[node] & (self.joins[tokens] == 0) & (child == 0)
        own_state = [
            torch.where(child > 0, child, restarted),
            self.opens[tokens].long(),
            torch.where(ends_phrase, node, last_phrase),
            (distance + 1).masked_fill_(ends_phrase, 1),
        ]
        return torch.cat([torch.stack(own_state, 2), self.boosts.advance(state[:, :, _OWN_STATE_SIZE:], tokens)], 2)

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        node, is_open, last_phrase, distance = beam.state[:, :, :_OWN_STATE_SIZE].unbind(2)
        is_plausible = self.boosts.find_plausible(scores)
        edges, real = self._children(node)
        children, starting = self.tokens[edges], self.tokens[: self.starts]
        followed = (scores.gather(2, children) + self.gains[edges]).masked_fill_(~real, -torch.inf)
        is_repeat = (node == last_phrase) & (distance - self.depths[node] < _MIN_REPEAT_DISTANCE)
        repeat_bonus = self.at_stake[node] * is_repeat
        lost, at_stake = self.lost[node] + repeat_bonus, self.at_stake[node] - repeat_bonus
        scores.sub_(lost[:, :, None]).addcmul_(at_stake[:, :, None], self.joins, value=-1)
        may_start = self.joins[starting] <= is_open[:, :, None]
        scores.scatter_add_(2, starting.expand_as(may_start), self.gains[: self.starts] * may_start)
        scores.scatter_reduce_(2, children, followed, "amax")
        self.boosts.apply(scores, beam, beam.state[:, :, _OWN_STATE_SIZE:], may_start & is_plausible)

    def _children(self, node: Tensor) -> tuple[Tensor, Tensor]:
        """[N, B, most children]: the edges from each node, and which of the places hold one."""
        real = self.places < self.counts[node][:, :, None]
        return (self.firsts[node][:, :, None] + self.places) * real, real
