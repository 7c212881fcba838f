"""Several models with one vocabulary, as one: the mean of their probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engine import kernels
from engine.models.protocol import Paths, Tree, tree_of
from engine.models.slots import Shape, SlotState, slots_of


class Ensemble(nn.Module):
    has_slots = True

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self.members = list(members)
        self.networks = nn.ModuleList(member for member in members if isinstance(member, nn.Module))

    def slots(self, shape: Shape) -> SlotState:
        return _States([slots_of(member, shape.for_role(index)) for index, member in enumerate(self.members)])

    def tree(self, sources: Tensor, lengths: Tensor) -> Tree:
        return _Trees([tree_of(member, sources, lengths) for member in self.members])


def _mixed(logits: Sequence[Tensor]) -> Tensor:
    """Logits [..., V] whose softmax is the mean of the members' softmaxes."""
    mixed, *others = (each.flatten(0, -2).contiguous() for each in logits)
    for count, other in enumerate(others, 1):
        backend = kernels.backend(other) if other.dtype == mixed.dtype else kernels.load("plain")
        mixed = backend.mix(mixed, count, other)
    return mixed.view(logits[0].shape)


class _States(SlotState):
    def __init__(self, states: list[SlotState]) -> None:
        self.states, self.joins = states, all(state.joins for state in states)
        self.native = all(state.native for state in states)
        self.pools = [pool for state in states for pool in state.pools]

    def admit(self, first: int, sources: Sequence[Sequence[int]]) -> None:
        for state in self.states:
            state.admit(first, sources)

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        return _mixed([state.step(tokens, parents) for state in self.states])

    def attention(self, slots: int) -> Tensor:
        weights = [state.attention(slots).float() for state in self.states]
        return torch.stack([each[:, :, : min(w.shape[2] for w in weights)] for each in weights]).mean(0)

    def keep(self, kept: Tensor, age: int) -> None:
        for state in self.states:
            state.keep(kept, age)

    def reclaim(self, age: int) -> None:
        for state in self.states:
            state.reclaim(age)


@dataclass
class _Trees:
    trees: list[Tree]

    def expand(self, paths: Paths) -> Tensor:
        return _mixed([tree.expand(paths) for tree in self.trees])
