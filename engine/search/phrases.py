"""A required term as the search sees it: a small automaton over token ids, and those of a batch as tensors.

A sentence has P phrases, with Q states and E edges among them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.memory import upload
from engine.models.slots import compact
from engine.tokenization.token_bytes import KINDS

NO_TOKEN, END_THE_WORD = -1, -2
"""What a state may want in place of a token id. The second asks for the best token that starts with a gap."""


@dataclass(frozen=True, slots=True, eq=False)
class Phrase:
    """The automaton of one required term. It starts in state 0.

    A token moves it along an edge if there is one for that token, and otherwise to the default for the token's kind.
    """

    edges: NDArray[np.int32]  # [E, 3] state, token and next state, sorted
    defaults: NDArray[np.int32]  # [Q, kinds] the next state
    wanted: NDArray[np.int32]  # [Q, 2] tokens that bring it nearer to its end
    missing: NDArray[np.int32]  # [Q] how many tokens it still needs

    @property
    def size(self) -> int:
        """How many tokens it takes to write the whole phrase."""
        return int(self.missing[0])

    def occurs_in(self, tokens: Sequence[int], kinds: NDArray[np.int64]) -> bool:
        """Follow one finished output on the host. `Phrases.after` does the same for a whole beam, a step at a time."""
        state, edges = 0, {(source, token): target for source, token, target in self.edges.tolist()}
        for token in tokens:
            state = edges[state, token] if (state, token) in edges else self.defaults.item(state, kinds[token])
        return not self.missing[state]


class _Tables(NamedTuple):
    starts: Any  # [N, 1, P]
    keys: Any  # [N, E] each edge, as state × V + token
    targets: Any  # [N, E]
    defaults: Any  # [N, Q × kinds]
    wanted: Any  # [N, Q, 2]
    missing: Any  # [N, Q]


class Phrases:
    """The states of a sentence's phrases are numbered in one series. State 0 is that of a phrase it doesn't have."""

    def __init__(self, rows: int, phrases: int, states: int, edges: int, kinds: Tensor) -> None:
        """Room for so many sentences, with at most so many phrases, states and edges each."""
        self.kinds, self._sizes = kinds, (phrases, states + 1, edges + 1)  # kinds is [V]
        self._tables = _Tables(*(upload(table, kinds.device) for table in self._laid_out([()] * rows)))
        self.starts = self._tables.starts

    def admit(self, rows: slice, sentences: Sequence[Sequence[Phrase]]) -> None:
        for table, new in zip(self._tables, self._laid_out(sentences), strict=True):
            table[rows] = upload(new, self.kinds.device)

    def keep(self, rows: Tensor) -> None:
        compact(rows, *self._tables)

    def _laid_out(self, sentences: Sequence[Sequence[Phrase]]) -> _Tables:
        count, (most, states, edges), kinds = len(sentences), self._sizes, self.kinds
        starts = np.zeros((count, 1, most), np.int64)
        keys, targets = np.full((count, edges), states * len(kinds)), np.zeros((count, edges), np.int64)
        defaults, missing = np.zeros((count, states, KINDS), np.int64), np.zeros((count, states), np.int64)
        wanted = np.full((count, states, 2), NO_TOKEN)
        for n, phrases in enumerate(sentences):
            first_state, first_edge = 1, 0
            for p, phrase in enumerate(phrases):
                its_states = slice(first_state, first_state + len(phrase.missing))
                its_edges = slice(first_edge, first_edge + len(phrase.edges))
                sources, tokens, ends = phrase.edges.astype(np.int64).T
                starts[n, 0, p] = first_state
                keys[n, its_edges] = (first_state + sources) * len(kinds) + tokens
                targets[n, its_edges] = first_state + ends
                defaults[n, its_states] = first_state + phrase.defaults
                wanted[n, its_states], missing[n, its_states] = phrase.wanted, phrase.missing
                first_state, first_edge = its_states.stop, its_edges.stop
        return _Tables(starts, keys, targets, defaults.reshape(count, -1), wanted, missing)

    def after(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The states [N, M, P] of M hypotheses once each has taken its token [N, M]."""
        _, edges, targets, defaults, *_ = (table[: len(states)] for table in self._tables)
        keys = (states * len(self.kinds) + tokens[:, :, None]).flatten(1)
        places = torch.searchsorted(edges, keys)
        otherwise = defaults.gather(1, (states * KINDS + self.kinds[tokens][:, :, None]).flatten(1))
        return torch.where(edges.gather(1, places) == keys, targets.gather(1, places), otherwise).view_as(states)

    def missing(self, states: Tensor) -> Tensor:
        """[N, M, P]: how many tokens each phrase still needs."""
        return self._tables.missing[: len(states)].gather(1, states.flatten(1)).view_as(states)

    def wanted(self, states: Tensor) -> Tensor:
        """[N, M, 2P]."""
        places = states.flatten(1)[:, :, None].expand(-1, -1, 2)
        return self._tables.wanted[: len(states)].gather(1, places).view(*states.shape[:2], -1)
