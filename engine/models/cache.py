"""The Transformer's decoding state.

Keys and values stay in the pool row where they were first written. Each hypothesis reaches its own through a table of
row numbers, so reordering beams or moving a sentence to another slot moves only those numbers. The keys and
values of a source, or of a language model's prompt, are held once for all its beams.
"""

from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from engine import kernels
from engine.kernels.arguments import Table
from engine.models.attention import Attention, Encode, Sequences
from engine.models.captured_encoder import CapturedEncoder
from engine.models.protocol import Paths
from engine.models.slots import Shape, SlotState, compact


class Network(Protocol):
    """What a cache needs of its Transformer."""

    embedding: torch.nn.Parameter
    scale: float
    layers: int
    heads: int
    last_position: int
    decoder_only: bool

    def blank_row(self) -> Tensor: ...
    def bias_by_distance(self) -> Tensor | None: ...
    def encode(self, sources: Sequences, pools: Sequence[Tensor], rows: Tensor) -> None: ...
    def decode(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor: ...


class _Lookup:
    """One step's attention: the tables of its sentences, and the keys and values that they point into."""

    def __init__(
        self, network: Network, past: Table, source: Table, pools: Sequence[Tensor], bias: Tensor | None
    ) -> None:
        self.past, self.source, self.pools, self.bias = past, source, pools, bias
        self.heads, self.scale, self.prompt = network.heads, network.scale, source if network.decoder_only else None

    def to_self(self, layer: int, projected: Tensor) -> Tensor:
        return self._attend(layer, projected, self.past, self.prompt, self.bias)

    def to_source(self, layer: int, query: Tensor) -> Tensor:
        self.query = query
        return self._attend(layer, query, self.source, None, None)

    def _attend(self, layer: int, x: Tensor, table: Table, prompt: Table | None, bias: Tensor | None) -> Tensor:
        x = x.view(*self.past.rows.shape[:2], *x.shape[1:])
        return (
            kernels.backend(x).attend(x, self.heads, self.pools[layer], table, prompt, bias, self.scale).flatten(0, 1)
        )


def _table(slots: int, beams: int, span: int, device: torch.device) -> Table:
    return Table(*(torch.zeros(s, dtype=torch.int32, device=device) for s in ((slots, beams, span), slots, slots)))


def _to_encode(network: Network, sources: Sequence[Sequence[int]], device: torch.device) -> Sequences:
    """A prompt's last token is left out, since it is the input of the first step."""
    return Sequences([source[:-1] for source in sources] if network.decoder_only else sources, device)


class SlotCache(SlotState):
    """B beams in each slot. Sources and outputs share one pool."""

    captures_encoder = True

    def __init__(self, network: Network, shape: Shape, native: bool) -> None:
        self.network, self.shape, self.native = network, shape, native
        self.pool = shape.pools.get(shape.role, network.layers, network.blank_row())
        self.pools = [self.pool]
        self.past = _table(shape.slots, shape.beams, shape.steps, shape.device)
        self.source = _table(shape.slots, 1, shape.source, shape.device)  # an empty slot's has length 0
        self.starts = torch.full_like(self.source.lengths, -1)  # each output's first position, or -1 in an empty slot
        self.bias, self._encoder = network.bias_by_distance(), self._encoding()
        if native:
            from engine.models.recorded_encoder import RecordedEncoder  # a GPU has no use for Numba

            self._encoder = RecordedEncoder(self._encoder)
        elif shape.capturer is not None and self.captures_encoder:
            max_token_count = min(self.pool.size, shape.slots * shape.source)
            self._encoder = CapturedEncoder(self._encoder, shape.capturer, max_token_count, shape.device)
        self.filled = self.longest = 0  # slots in use, and tokens in a source since they were all empty

    def _encoding(self) -> Encode:
        """The function that encodes sources. If it referred to this cache, a cycle would delay freeing the buffers."""
        network, layers = self.network, self.pool.layers
        return lambda sources, rows: network.encode(sources, layers, rows)

    def admit(self, first: int, sources: Sequence[Sequence[int]]) -> None:
        packed = _to_encode(self.network, sources, self.shape.device)
        if not first:
            self.longest = 0
            self.pool.clear()
            if self.bias is not None and not self.native:  # the weights may have been trained meanwhile
                self.bias.copy_(cast(Tensor, self.network.bias_by_distance()))
        self.filled, self.longest = first + len(sources), max(self.longest, *packed.sizes)
        rows = self.pool.take(len(packed.tokens))
        self.source.rows[first:, 0].index_put_((packed.owners, packed.places), rows)
        self.source.lengths[first : self.filled] = packed.lengths
        self.past.lengths[first : self.filled].zero_()
        self.starts[first : self.filled] = packed.lengths * self.network.decoder_only
        if len(rows):
            self._encoder(packed, rows)

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        past, source, pool = self.past.first(len(tokens)), self.source.first(len(tokens)), self.pool
        self._lookup = lookup = _Lookup(self.network, past, source, pool.layers, self.bias)
        extend, starts = kernels.backend(self.network.embedding).extend, self.starts[: len(tokens)]
        positions = extend(past, parents, starts, self.network.last_position, pool.free, pool.cursor)
        return self.network.decode(tokens.flatten(), positions, lookup).view(*tokens.shape, -1)

    def attention(self, slots: int) -> Tensor:
        """The last layer's attention to the source, averaged over its heads."""
        query, (rows, lengths, _) = self._lookup.query.unflatten(0, (-1, self.shape.beams)), self.source.first(slots)
        keys = self.pool.layers[-1][:, 0][rows[:, 0] if self.shape.captured else rows[:, 0, : self.longest]]
        scores = torch.einsum("nbhd,nthd->nbht", query[:slots], keys.to(query.dtype)).float() * self.network.scale
        unused = torch.arange(keys.shape[1], device=keys.device) >= lengths[:, None, None, None]
        return scores.masked_fill(unused, -torch.inf).softmax(3).mean(2)

    def keep(self, kept: Tensor, age: int) -> None:
        if len(kept):
            past, source = self._in_use(age)
            compact(kept, *past, source.rows, source.lengths, self.starts)
        self.source.lengths[len(kept) : self.filled].zero_()
        self.starts[len(kept) : self.filled].fill_(-1)
        self.filled = len(kept)

    def reclaim(self, age: int) -> None:
        self.pool.reclaim(self._in_use(age))

    def _in_use(self, age: int) -> list[Table]:
        tables = self.past.first(self.filled), self.source.first(self.filled)
        return [t._replace(rows=t.rows[:, :, :span]) for t, span in zip(tables, (age, self.longest), strict=True)]


class TreeCache:
    """A pool row for each token of the sources, and then for each node of a search tree. None is ever freed."""

    def __init__(self, network: Network, sources: Sequence[Sequence[int]], device: torch.device) -> None:
        packed, row = _to_encode(network, sources, device), network.blank_row()
        self.network, self.bias, self.root = network, network.bias_by_distance(), len(packed.tokens)
        self.pools = [row.new_empty(self.root, *row.shape) for _ in range(network.layers)]
        self.source = _table(len(sources), 1, max(1, *packed.sizes), device)
        rows = torch.arange(self.root, dtype=torch.int32, device=device)
        self.source.rows[packed.owners, 0, packed.places], self.source.lengths[:] = rows, packed.lengths
        if self.root:
            network.encode(packed, self.pools, rows)

    def expand(self, paths: Paths) -> Tensor:
        if self.root + (nodes := paths.first + len(paths.tokens)) > len(self.pools[0]):
            for layer, pool in enumerate(self.pools):
                self.pools[layer] = pool.new_empty(self.root + 2 * nodes, *pool.shape[1:])
                self.pools[layer][: len(pool)] = pool
        backwards = paths.depths[:, None] - torch.arange(paths.nodes.shape[1], device=paths.nodes.device)
        depths = paths.depths.int()
        past = Table(self.root + paths.nodes.gather(1, backwards.clamp(min=0)).int()[:, None], depths + 1, depths)
        source = Table(*(tensor[paths.sentences] for tensor in self.source))
        positions = paths.depths + source.lengths * self.network.decoder_only
        lookup = _Lookup(self.network, past, source, self.pools, self.bias)
        return self.network.decode(paths.tokens.contiguous(), positions, lookup)
