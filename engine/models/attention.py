"""What the Transformer asks of attention, and attention over whole sequences. `cache` has the incremental kinds.

Tokens travel as the rows of a matrix, without padding. H heads of queries, and G of keys and of values, have width D.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from engine import kernels
from engine.kernels.memory import upload

RelativeBias = Callable[[Tensor], Tensor]
"""Offsets [...] (key position minus query position) to score biases [H, ...]."""


class Attention(Protocol):
    def to_self(self, layer: int, projected: Tensor) -> Tensor:
        """Queries, keys and values [rows, H + 2G, D] to [rows, H, D]."""

    def to_source(self, layer: int, query: Tensor) -> Tensor:
        """Queries [rows, H, D] to [rows, H, D]."""


class Sequences:
    """Token sequences, end to end. The layout is worked out on the host, so that nothing waits for the device.

    A sequence with an `offset` has its positions counted from there, as if it had been padded on the left.
    """

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        self.sizes = [len(sequence) for sequence in sequences]
        lengths = np.array(self.sizes)
        ends = lengths.cumsum()
        tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int64, ends[-1])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        places = np.arange(len(tokens)) - (ends - lengths)[owners]
        offsets = np.array([getattr(sequence, "offset", 0) for sequence in sequences])
        parts = tokens, owners, places, places + offsets[owners], lengths, ends
        uploaded = upload(np.concatenate(parts), device).split([len(part) for part in parts])
        self.tokens, self.owners, self.places, self.positions, self.lengths, self.ends = uploaded


Encode = Callable[[Sequences, Tensor], None]
"""Writes the sources' keys and values to these rows of the pool."""


@dataclass(frozen=True)
class EncoderAttention:
    """The encoder's attention when decoding, which needs no gradients and no padding."""

    sources: Sequences
    heads: int
    bias: Tensor | None  # see `attend_within`
    scale: float

    def to_self(self, layer: int, projected: Tensor) -> Tensor:
        sources, attend = self.sources, kernels.backend(projected).attend_within
        return attend(projected, self.heads, sources.sizes, sources.ends, False, self.bias, self.scale)

    def to_source(self, layer: int, query: Tensor) -> Tensor:
        raise TypeError("an encoder has no source to attend to")


@dataclass(frozen=True)
class Prefill:
    """A language model reads its prompts in one pass, and leaves their keys and values in the pool."""

    prompts: Sequences
    heads: int
    scale: float
    pools: Sequence[Tensor]
    rows: Tensor

    def to_self(self, layer: int, projected: Tensor) -> Tensor:
        prompts, backend = self.prompts, kernels.backend(projected)
        backend.store_rows(self.pools[layer], self.rows, projected)
        return backend.attend_within(projected, self.heads, prompts.sizes, prompts.ends, True, None, self.scale)

    def to_source(self, layer: int, query: Tensor) -> Tensor:
        raise TypeError("a language model has no source to attend to")
