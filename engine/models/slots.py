"""A model's state in slots: buffers that are made once, and that sentences join and leave.

The sentences always fill the first slots, oldest first. A step may be given more slots than are filled.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from engine.kernels.graphs import CudaGraphCapturer
from engine.kernels.memory import upload
from engine.models.pool import Pool, Pools
from engine.models.protocol import Model, State, attention_of


@dataclass(frozen=True)
class Shape:
    """The most that a set of slots can hold, and where it is."""

    slots: int
    beams: int
    source: int  # tokens
    steps: int
    pad: int  # the token that fills out a short source
    device: torch.device
    capturer: CudaGraphCapturer | None  # None if steps run eagerly
    pools: Pools
    role: tuple[Hashable, ...] = ()  # tells apart the models of one search, which each need a pool

    @property
    def captured(self) -> bool:
        """Whether steps are replayed as graphs, so that their shapes may depend only on the number of slots."""
        return self.capturer is not None

    def for_role(self, role: Hashable) -> "Shape":
        return replace(self, role=(*self.role, role))


class SlotState:
    """Changes its tensors in place, and never waits for the device."""

    joins = True  # sentences can be admitted beside others that have begun
    native = False  # a step is nothing but CPU kernels, so it can be recorded
    pools: Sequence[Pool] = ()

    def admit(self, first: int, sources: Sequence[Sequence[int]]) -> None:
        """Encode these sources into the slots from `first` on. If that is 0, no other slot is in use."""
        raise NotImplementedError

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """As `State.step`, for the first len(tokens) slots. Each is at a position of its own."""
        raise NotImplementedError

    def attention(self, slots: int) -> Tensor:
        """The last step's weights [N, B, I] over the sources, for any I that covers the longest."""
        raise NotImplementedError

    def keep(self, kept: Tensor, age: int) -> None:
        """Move these slots (ascending) to the front, and empty the others. None has had more than `age` steps."""
        raise NotImplementedError

    def reclaim(self, age: int) -> None:
        """Give the pools back the rows that no beam needs any more."""


class SlotModel(Protocol):
    """One of our networks. Unlike a plain `Model`, it lets sentences join a running batch."""

    has_slots: bool

    def slots(self, shape: Shape) -> SlotState: ...


def slots_of(model: Any, shape: Shape) -> SlotState:
    return model.slots(shape) if getattr(model, "has_slots", False) is True else _Together(model, shape)


def joins(model: Any) -> bool:
    """Whether new sentences can join a running batch of this model. `slots_of(model, ...).joins` will say the same."""
    return getattr(model, "has_slots", False) is True and all(map(joins, getattr(model, "members", ())))


def compact(kept: Tensor, *tensors: Tensor) -> None:
    """Move these rows of each tensor to its front."""
    for tensor in tensors:
        tensor[: len(kept)] = tensor.index_select(0, kept)


def padded(rows: Sequence[Sequence[int]], fill: int, device: torch.device, width: int | None = None) -> Tensor:
    matrix = np.full((len(rows), max(map(len, rows)) if width is None else width), fill, np.int64)
    for index, row in enumerate(rows):
        if len(row):
            matrix[index, : len(row)] = row
    return upload(matrix, device)


def with_lengths(sources: Sequence[Sequence[int]], pad: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return padded(sources, pad, device), upload(np.fromiter(map(len, sources), np.int64), device)


class _Together(SlotState):
    """Slots for a network that has only `start`, `step` and `keep`. Its sentences start together."""

    joins = False
    _state: State

    def __init__(self, model: Model, shape: Shape) -> None:
        self.model, self.shape = model, shape

    def admit(self, first: int, sources: Sequence[Sequence[int]]) -> None:
        self._state = self.model.start(*with_lengths(sources, self.shape.pad, self.shape.device), self.shape.beams)
        self.keep(torch.arange(len(sources), device=self.shape.device), 0)

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        return self._state.step(tokens, parents)

    def attention(self, slots: int) -> Tensor:
        return attention_of(self._state)

    def keep(self, kept: Tensor, age: int) -> None:
        if len(kept):
            self._state.keep(kept, self.shape.steps - age)
        else:
            del self._state
