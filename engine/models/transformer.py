"""One Transformer, with or without an encoder: what we train, and every pretrained family."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine import kernels
from engine.kernels.arguments import Rotation
from engine.models.attention import Attention, EncoderAttention, Prefill, RelativeBias, Sequences
from engine.models.cache import SlotCache, TreeCache
from engine.models.layers import Linear, Norm, Output
from engine.models.positions import Rotary, relative_buckets, sinusoids
from engine.models.slots import Shape
from engine.models.speech import Front, SpeechCache
from engine.models.teacher_forcing import teacher_forced
from engine.policy import RUNNING


@dataclass(frozen=True)
class TransformerConfig:
    """The defaults from `pre_norm` on are M2M100's shape."""

    vocab_size: int
    width: int
    heads: int
    hidden: int
    encoder_layers: int  # 0 for a language model, whose source is a prompt
    decoder_layers: int
    dropout: float = 0.0
    head_width: int | None = None  # width / heads unless given
    key_heads: int | None = None  # fewer than `heads` if groups of heads share their keys and values
    head_norm: bool = False  # an RMS norm on each head's query and key, before it is rotated
    pre_norm: bool = True
    first_norm: bool = True  # a norm straight after the embeddings, which a pre-norm stack always has
    embedding_norm: bool = False  # one more before that, which the residual stream goes through
    rms_norm: bool = False
    norm_eps: float = 1e-5
    positions: str = "m2m100"  # m2m100 or marian (sinusoids), learned, relative or rotary
    max_positions: int = 1024
    relative_buckets: int = 32
    relative_reach: int = 128
    rotary: Rotary = Rotary()  # noqa: RUF009 (a tuple)
    activation: str = "relu"
    gated: bool = False
    bias: bool = True
    attention_bias: tuple[bool, bool] | None = None  # into and out of self-attention, if not as `bias`
    scale_embedding: bool = True
    scale_attention: bool = True
    scale_output: bool = False
    tied: bool = True
    output_bias: bool = False
    mel_bins: int = 0  # if not 0, a source is a spectrogram with so many: see `models.speech`
    audio_positions: int = 0  # the number of positions in such an encoder

    @property
    def depth(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def inner(self) -> int:
        return self.heads * self.depth

    @property
    def groups(self) -> int:
        return self.key_heads or self.heads


class SelfAttention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.shape = layer, config.heads, (-1, config.heads + 2 * config.groups, config.depth)
        into, out_of = config.attention_bias or (config.bias, config.bias)
        self.project = Linear(config.width, self.shape[1] * config.depth, into)
        self.out = Linear(config.inner, config.width, out_of)
        self.head_norm = config.head_norm
        if config.head_norm:
            self.query_norm, self.key_norm = (Norm(config.depth, True, config.norm_eps) for _ in range(2))

    def forward(self, x: Tensor, attention: Attention, rotation: Rotation | None) -> Tensor:
        projected = self.project(x).view(self.shape)
        if rotation is not None:
            if self.head_norm:
                rotation = Rotation(*rotation[:2], self.query_norm.weight, self.key_norm.weight, self.key_norm.eps)
            projected = kernels.backend(projected).rotate(projected, self.heads, rotation)
        return self.out(attention.to_self(self.layer, projected).flatten(1))


class SourceAttention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.shape = layer, (-1, config.heads, config.depth)
        self.project = Linear(config.width, config.inner, config.bias)
        self.memory = Linear(config.width, 2 * config.inner, config.bias)
        self.out = Linear(config.inner, config.width, config.bias)

    def forward(self, x: Tensor, attention: Attention, rotation: Rotation | None) -> Tensor:
        return self.out(attention.to_source(self.layer, self.project(x).view(self.shape)).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.project = Linear(
            config.width, config.hidden * (1 + config.gated), config.bias, config.activation, config.gated
        )
        self.out = Linear(config.hidden, config.width, config.bias)
        self.out.sparse_input = config.activation == "relu"

    def forward(self, x: Tensor, attention: Attention, rotation: Rotation | None) -> Tensor:
        return self.out(self.project(x))


class Stack(nn.Module):
    """The encoder or the decoder: a first norm, then blocks that are each followed by a norm.

    Pre-norm and post-norm differ only in whether the residual stream carries on from before that norm or after it.
    """

    def __init__(self, config: TransformerConfig, decoder: bool) -> None:
        super().__init__()
        self.config = config
        has_source = decoder and config.encoder_layers > 0
        kinds = (SelfAttention, SourceAttention, FeedForward) if has_source else (SelfAttention, FeedForward)
        layers = config.decoder_layers if decoder else config.encoder_layers
        self.blocks = nn.ModuleList(kind(config, layer) for layer in range(layers) for kind in kinds)
        self.norms = nn.ModuleList(Norm(config.width, config.rms_norm, config.norm_eps) for _ in self.blocks)
        self.first_norm = Norm(config.width, config.rms_norm, config.norm_eps) if config.first_norm else None
        self.embedding_norm = Norm(config.width, config.rms_norm, config.norm_eps) if config.embedding_norm else None
        self.positions: Tensor
        self.buckets: Tensor
        if config.positions == "relative":
            self.positions = nn.Parameter(torch.empty(config.relative_buckets, config.heads))
            buckets = relative_buckets(config.relative_buckets, config.relative_reach, decoder)
            self.register_buffer("buckets", buckets, persistent=False)
        elif config.positions == "learned":
            count = config.audio_positions if config.mel_bins and not decoder else config.max_positions
            self.positions = nn.Parameter(torch.empty(count, config.width))
        elif config.positions == "rotary":
            self.register_buffer("positions", config.rotary.table(config.max_positions, config.depth), persistent=False)
        else:
            table = sinusoids(config.positions, config.max_positions, config.width)
            self.register_buffer("positions", table, persistent=False)

    @property
    def relative(self) -> RelativeBias | None:
        return self._relative_bias if self.config.positions == "relative" else None

    def _relative_bias(self, offsets: Tensor) -> Tensor:
        reach = self.config.relative_reach
        return self.positions.T.float()[:, self.buckets[offsets.clamp(-reach, reach) + reach]].contiguous()

    def bias_by_distance(self, both_ways: bool) -> Tensor | None:
        """[distances, H]: the relative bias for a key so far back from its query, from 0 or from -reach to reach."""
        if self.relative is None:
            return None
        reach = self.config.relative_reach
        return self.relative(-torch.arange(-reach * both_ways, reach + 1, device=self.buckets.device)).T.contiguous()

    def forward(self, embedding: Tensor, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        scale = self.config.width**0.5 if self.config.scale_embedding else 1.0
        rotation = Rotation(self.positions, positions) if self.config.positions == "rotary" else None
        added = None if self.relative or rotation else self.positions
        return self.transform(
            kernels.backend(embedding).embed(tokens, embedding, scale, added, positions), attention, rotation
        )

    def transform(self, x: Tensor, attention: Attention, rotation: Rotation | None = None) -> Tensor:
        """Run the blocks on rows that are already embedded."""
        x = normed = self._drop(x if self.embedding_norm is None else self.embedding_norm(x)[1])
        if self.first_norm is not None:
            x, normed = self.first_norm(x)
        for block, norm in zip(self.blocks, self.norms, strict=True):
            x, normed = norm(x if self.config.pre_norm else normed, self._drop(block(normed, attention, rotation)))
        return normed

    def _drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config.dropout) if self.training and self.config.dropout else x


class Transformer(nn.Module):
    has_slots = True
    cache_dtype: torch.dtype | None = None  # the type of keys and values, if it is not the weights'

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.decoder_only = not config.encoder_layers
        if not self.decoder_only:
            self.encoder = Stack(config, decoder=False)
        if config.mel_bins:
            self.front = Front(config.mel_bins, config.width)
        self.decoder = Stack(config, decoder=True)
        self.output = Output(config.width, config.vocab_size, config.output_bias)
        self.output.input_scale = config.width**-0.5 if config.scale_output else 1.0
        if config.tied:
            self.output.weight = self.embedding
        self.scale = config.depth**-0.5 if config.scale_attention else 1.0
        self.layers, self.heads = config.decoder_layers, config.heads
        self.last_position = RUNNING if config.positions == "relative" else config.max_positions - 1
        self.step_cost = self.source_cost = 2 * config.groups * config.depth * config.decoder_layers

    def initialise(self) -> None:
        """Draw the weights that training starts from."""
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=weight.shape[1] ** -0.5 * (1.0 if name == "embedding" else 0.5))

    def forward(self, sources: Tensor, source_lengths: Tensor, inputs: Tensor, input_lengths: Tensor) -> Tensor:
        """Teacher forcing: the logits [rows, V] after each input token that is not padding."""
        return teacher_forced(self, sources, source_lengths, inputs, input_lengths)

    def slots(self, shape: Shape) -> SlotCache:
        packed = not any(isinstance(module, Linear) for module in self.modules())
        cache = SpeechCache if self.config.mel_bins else SlotCache
        return cache(self, shape, native=packed and kernels.runs_on_host(self.embedding))

    def tree(self, sources: Tensor, lengths: Tensor) -> TreeCache:
        rows = zip(sources.tolist(), lengths.tolist(), strict=True)
        return TreeCache(self, [row[:length] for row, length in rows], sources.device)

    def blank_row(self) -> Tensor:
        """Room for one layer's key and value at one position."""
        return self.embedding.new_empty(2, self.config.groups, self.config.depth, dtype=self.cache_dtype)

    def bias_by_distance(self) -> Tensor | None:
        return self.decoder.bias_by_distance(both_ways=False)

    def encode(self, sources: Sequences, pools: Sequence[Tensor], rows: Tensor, table: Tensor | None = None) -> None:
        """Write what the decoder reads of these sources, or prompts, to these rows of each layer's pool.

        A `table` takes the place of the embeddings.
        """
        if self.decoder_only:
            prefill = Prefill(sources, self.heads, self.scale, pools, rows)
            self.decoder(self.embedding, sources.tokens, sources.positions, prefill)
            return
        attention = EncoderAttention(sources, self.heads, self.encoder.bias_by_distance(both_ways=True), self.scale)
        memories = self.memories(sources.tokens, sources.positions, attention, table)
        for pool, memory in zip(pools, memories, strict=True):
            kernels.backend(memory).store_rows(pool, rows, memory.flatten(1, 2))

    def memories(
        self, tokens: Tensor, positions: Tensor, attention: Attention, table: Tensor | None = None
    ) -> Iterator[Tensor]:
        """The source's keys and values [rows, 2, H, D] for each decoder layer."""
        encoded = self.encoder(self.embedding if table is None else table, tokens, positions, attention)
        shape = (-1, 2, self.config.heads, self.config.depth)
        return (b.memory(encoded).view(shape) for b in self.decoder.blocks if isinstance(b, SourceAttention))

    def decode(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        return self.output(self.decoder(self.embedding, tokens, positions, attention))
