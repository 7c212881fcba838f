"""The Transformer's forward pass in training, over padded batches."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.models.attention import RelativeBias


def teacher_forced(
    network: Any, sources: Tensor, source_lengths: Tensor, inputs: Tensor, input_lengths: Tensor
) -> Tensor:
    """A `Transformer`'s logits [rows, V] after each input token that is not padding."""
    source, target = Ragged(source_lengths, sources.shape[1]), Ragged(input_lengths, inputs.shape[1])
    embedded = (
        F.embedding(source.unpad(sources), network.embedding),
        F.embedding(target.unpad(inputs), network.embedding),
    )
    return network.output(decoder_states(network, embedded[0], source, embedded[1], target))


def decoder_states(network: Any, sources: Tensor, source: "Ragged", inputs: Tensor, target: "Ragged") -> Tensor:
    """The input of the output layer. `sources` and `inputs` hold each token's row of the embedding table."""

    def run(stack: Any, rows: Tensor, layout: Ragged, *of_source: Any) -> Tensor:
        x = rows * network.config.width**0.5 if network.config.scale_embedding else rows
        x = x if stack.relative else x + stack.positions.index_select(0, layout.positions)
        return stack.transform(x, TrainingAttention(layout, network.scale, stack.relative, *of_source))

    encoded, shape = run(network.encoder, sources, source), (-1, 2, network.config.heads, network.config.depth)
    memories = [block.memory(encoded).view(shape) for block in network.decoder.blocks if hasattr(block, "memory")]
    return run(network.decoder, inputs, target, source, memories)


class Ragged:
    """Moves between padded [N, T, ...] and unpadded [rows, ...] layouts.

    `places` says where each row lies in the flattened [N, T]. Working that out here waits for the device. If it is
    given, it may have further rows in the padding, which no other row attends to.
    """

    def __init__(self, lengths: Tensor, longest: int, places: Tensor | None = None) -> None:
        self.mask = torch.arange(longest, device=lengths.device) < lengths[:, None]
        self._places = self.mask.flatten().nonzero()[:, 0] if places is None else places
        self.positions = self._places % longest

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._places)

    def pad(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(self.mask.numel(), *x.shape[1:])
        return padded.index_copy_(0, self._places, x).unflatten(0, self.mask.shape)


class TrainingAttention:
    """Attention in training: the encoder's, or with a `source` the decoder's. All layers share its masks."""

    def __init__(
        self,
        layout: Ragged,
        scale: float,
        relative: RelativeBias | None,
        source: Ragged | None = None,
        memories: Sequence[Tensor] = (),
    ) -> None:
        self.layout, self.scale, self.relative, self.source, self.memories = layout, scale, relative, source, memories
        self._masks: dict[str, Tensor | None] = {}

    def to_self(self, layer: int, projected: Tensor) -> Tensor:
        if "self" not in self._masks:
            self._masks["self"] = self._own_mask(projected.dtype)
        query, keys, values = self.layout.pad(projected).chunk(3, 2)
        return self._attend(query, keys, values, self._masks["self"])

    def to_source(self, layer: int, query: Tensor) -> Tensor:
        assert self.source is not None
        if "source" not in self._masks:
            self._masks["source"] = _additive(self.source.mask[:, None, None], query.dtype)
        keys, values = self.source.pad(self.memories[layer]).unbind(2)
        return self._attend(self.layout.pad(query), keys, values, self._masks["source"])

    def _own_mask(self, dtype: torch.dtype) -> Tensor | None:
        """The mask and bias for self-attention, or None if a plain causal mask is all that it needs."""
        width, device = self.layout.mask.shape[1], self.layout.mask.device
        if self.relative is None:
            return _additive(self.layout.mask[:, None, None], dtype) if self.source is None else None
        # One lookup for each offset, since the gradient of a lookup for each pair is slow to gather on a GPU.
        offsets = torch.arange(1 - width, width, device=device)
        biases = self.relative(offsets).to(dtype)
        biases = biases if self.source is None else biases + _additive(offsets <= 0, dtype)
        bias = biases.unfold(1, width, 1).flip(1).contiguous()[None]  # [1, H, T, T]
        return bias + _additive(self.layout.mask[:, None, None], dtype) if self.source is None else bias

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        query, keys, values = (x.transpose(1, 2) for x in (query, keys, values))
        attended = F.scaled_dot_product_attention(query, keys, values, mask, is_causal=mask is None, scale=self.scale)
        return self.layout.unpad(attended.transpose(1, 2))


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
