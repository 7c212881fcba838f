"""A set of token sequences as a trie in one sorted array, and the term that keeps the output inside it.

The edge from node n by token t has the key n × 2³² + t. Nodes are numbered level by level, so the keys are sorted, the
edge at index i leads to node i + 1, and a node's children lie side by side. A binary search finds either.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.memory import upload
from engine.search.ends import Ends
from engine.search.requests import Request
from engine.search.state import Prefixes
from engine.search.terms import Ban
from engine.search.wide import Shortlist

_SHIFT, _TOKEN = 32, (1 << 32) - 1


@dataclass(frozen=True, eq=False)
class Trie:
    keys: NDArray[np.int64]  # the edges' keys, then a sentinel that is greater than any key
    entries: NDArray[np.int32]  # for each node, the first of the sequences that end there, or -1
    levels: list[int]  # the first node at each depth, and then the number of nodes

    @classmethod
    def of(cls, tokens: NDArray[np.int64], lengths: NDArray[np.int64]) -> "Trie":
        """Build the trie of some token sequences, given end to end with their lengths."""
        starts, nodes = lengths.cumsum() - lengths, np.zeros(len(lengths), np.int64)
        keys, levels, going = [], [0, 1], np.arange(len(lengths))
        for depth in range(int(lengths.max())):
            going = going[lengths[going] > depth]
            level, places = np.unique(nodes[going] << _SHIFT | tokens[starts[going] + depth], return_inverse=True)
            nodes[going] = levels[-1] + places
            keys.append(level)
            levels.append(levels[-1] + len(level))
        entries, (last, first) = np.full(levels[-1], -1, np.int32), np.unique(nodes, return_index=True)
        entries[last] = first
        return cls(np.concatenate([*keys, [np.iinfo(np.int64).max]]), entries, levels)

    @property
    def tokens(self) -> NDArray[np.int64]:
        """The token on each edge."""
        return self.keys[:-1] & _TOKEN

    @property
    def parents(self) -> NDArray[np.int64]:
        """The node that each edge leaves."""
        return self.keys[:-1] >> _SHIFT

    @property
    def depth(self) -> int:
        return len(self.levels) - 2

    def walk(self, node: int, tokens: Sequence[int]) -> int:
        """The node that these tokens lead to from `node`.

        A token with no edge, such as a forced language tag, is skipped.
        """
        for token in tokens:
            place = int(self.keys.searchsorted(key := node << _SHIFT | token))
            node = place + 1 if self.keys[place] == key else node
        return node

    def most_children(self, beams: int) -> int:
        """The most children that `beams` different nodes of one depth can have together."""
        counts = np.bincount(self.parents, minlength=self.levels[-1])
        return max(int(np.sort(counts[start:end])[-beams:].sum()) for start, end in itertools.pairwise(self.levels))


class InTrie(Ban):
    """A hypothesis's state is its node. It may go on to a child, or end if a sequence ends there.

    `apply` bans every other token. `shortlist` lists those that are allowed, so that the others need not be touched.
    """

    reads_history, state_size = False, 1
    keys: Tensor
    complete: Tensor  # for each node, whether a sequence ends there
    ends: Tensor
    places: Tensor  # [W] of a shortlist

    def __init__(self, trie: Trie, root: Callable[[Request], int]) -> None:
        self.trie, self.root = trie, root

    def start(self, request: Request) -> Sequence[int]:
        return [self.root(request)]

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        keys = state << _SHIFT | tokens[:, :, None]
        places = torch.searchsorted(self.keys, keys)
        return torch.where(self.keys[places] == keys, places + 1, state)

    def fitted(self, ends: Ends, width: int, device: torch.device) -> "InTrie":
        fitted, trie = copy.copy(self), self.trie
        arrays = trie.keys, trie.entries >= 0, np.array(ends.tokens or [-1], np.int64)
        fitted.keys, fitted.complete, fitted.ends = (upload(array, device) for array in arrays)
        fitted.places = torch.arange(trie.most_children(width) + width * (1 + ends.most), device=device)
        return fitted

    def shortlist(self, beam: Prefixes) -> Shortlist:
        """Every live beam's children and endings, end to end. A beam's endings come first."""
        keys, nodes = self.keys, beam.state[:, :, 0]  # [N, B]
        first, last = torch.searchsorted(keys, torch.stack([nodes, nodes + 1]) << _SHIFT)
        endings = self.complete[nodes] * len(self.ends)
        counts = (endings + last - first) * beam.live
        totals = counts.cumsum(1)
        places = self.places.repeat(len(nodes), 1)  # [N, W]
        parents = torch.searchsorted(totals, places, right=True).clamp_(max=nodes.shape[1] - 1)
        child = places - (totals - counts + endings).gather(1, parents)  # below 0 for an ending
        tokens = keys[(first.gather(1, parents) + child).clamp_(0, len(keys) - 1)] & _TOKEN
        tokens = torch.where(child < 0, self.ends[(-1 - child).clamp_(0, len(self.ends) - 1)], tokens)
        real = (places < totals[:, -1:]) & (tokens >= 0)
        return Shortlist(parents, tokens * real, real)

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        parents, tokens, real = self.shortlist(beam)
        flat, places = scores.view(len(scores), -1), parents * scores.shape[2] + tokens
        kept = flat.gather(1, places).masked_fill_(~real, -torch.inf)
        flat.fill_(-torch.inf).scatter_reduce_(1, places, kept, "amax")
