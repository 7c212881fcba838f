"""A GRU encoder-decoder with dot-product attention over a bidirectional encoding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from engine.kernels.memory import upload
from engine.models.layers import Linear, Output
from engine.models.protocol import Paths
from engine.models.slots import Shape, SlotState, compact, padded
from engine.models.teacher_forcing import Ragged


@dataclass(frozen=True)
class GRUConfig:
    vocab_size: int
    width: int
    dropout: float = 0.0
    max_positions: int = 1024  # no table bounds a GRU; this is its stated limit


class GRU(nn.Module):
    has_slots = True

    def __init__(self, config: GRUConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, width))
        self.encoder = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.query = Linear(width, width, bias=False)
        self.combine = Linear(2 * width, 2 * width, bias=True, activation="relu")
        self.out = Linear(2 * width, width, bias=True)
        self.output = Output(width, config.vocab_size, bias=True)
        self.output.weight = self.embedding
        self.dropout = nn.Dropout(config.dropout)
        self.source_cost, self.step_cost = 8 * width, width

    def initialise(self) -> None:
        """Draw the weights that training starts from. The recurrent layers have drawn their own."""
        for weight in (self.embedding, self.query.weight, self.combine.weight, self.out.weight):
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)

    def forward(self, sources: Tensor, source_lengths: Tensor, inputs: Tensor, input_lengths: Tensor) -> Tensor:
        """Teacher forcing: the logits [rows, V] after each input token that is not padding."""
        return self.output(self.states(sources, source_lengths, inputs, Ragged(input_lengths, inputs.shape[1])))

    def states(self, sources: Tensor, source_lengths: Tensor, inputs: Tensor, target: Ragged) -> Tensor:
        """The input of the output layer under teacher forcing, with a row for each target token."""
        memory, mask, first = self.encode(sources, source_lengths)
        states, _ = self.decoder(self.embed(inputs), first[None])
        return self._combined(target.unpad(self.attend(states, memory, mask)[0]))

    def slots(self, shape: Shape) -> "GRUSlots":
        return GRUSlots(self, shape)

    def tree(self, sources: Tensor, lengths: Tensor) -> "GRUTree":
        memory, mask, first = self.encode(sources, lengths)
        return GRUTree(self, memory, mask, first, first[:0])

    def encode(self, sources: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The encodings [N, I, W], which of them count, and the first state. `lengths` may be on the host."""
        # Packing would sort by itself, but with a copy that waits for the device.
        ordered, order = lengths.cpu().sort(descending=True, stable=True)
        order, back, lengths = upload(torch.stack([order, order.argsort(), lengths.cpu()]).numpy(), sources.device)
        encoded, last = self.encoder(pack_padded_sequence(self.embed(sources)[order], ordered, batch_first=True))
        memory, _ = pad_packed_sequence(encoded, batch_first=True, total_length=sources.shape[1])
        mask = torch.arange(sources.shape[1], device=sources.device) < lengths[:, None]
        return memory[back], mask, torch.cat([last[0], last[1]], 1)[back]

    def embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(F.embedding(tokens, self.embedding) * self.config.width**0.5)

    def attend(self, states: Tensor, memory: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """States [N, Q, W] to states with their contexts [N, Q, 2W], and weights. Q counts positions, or beams."""
        query = self.query(states.flatten(0, 1)).view(states.shape)
        weights = (query @ memory.transpose(1, 2)).masked_fill(~mask[:, None], -torch.inf).softmax(2)
        return torch.cat([states, weights @ memory], 2), weights

    def advance(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """One step of the decoder for rows [R] and [R, W]."""
        return torch.gru_cell(self.embed(tokens), hidden, *self.decoder.parameters())

    def predict(self, attended: Tensor) -> Tensor:
        return self.output(self._combined(attended))

    def _combined(self, attended: Tensor) -> Tensor:
        return self.out(self.dropout(self.combine(attended)))


class GRUSlots(SlotState):
    def __init__(self, model: GRU, shape: Shape) -> None:
        self.model, self.shape, width = model, shape, model.config.width
        self.memory = model.embedding.new_zeros(shape.slots, shape.source, width)
        self.mask = torch.ones(shape.slots, shape.source, dtype=torch.bool, device=shape.device)
        self.hidden = model.embedding.new_zeros(shape.slots, shape.beams, width)
        self.longest = 0  # tokens in a source, since the slots were all empty

    def admit(self, first: int, sources: Sequence[Sequence[int]]) -> None:
        lengths, new = torch.tensor([len(source) for source in sources]), slice(first, first + len(sources))
        memory, mask, start = self.model.encode(padded(sources, self.shape.pad, self.shape.device), lengths)
        self.longest = max(self.longest if first else 0, memory.shape[1])
        self.memory[new].zero_()  # a NaN that was left there would survive its weight of 0
        self.mask[new].zero_()
        self.memory[new, : memory.shape[1]], self.mask[new, : memory.shape[1]] = memory, mask
        self.hidden[new] = start[:, None]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        hidden, seen = (
            self.hidden[: len(tokens)],
            (slice(len(tokens)), slice(None if self.shape.captured else self.longest)),
        )
        previous = hidden.gather(1, parents[:, :, None].expand_as(hidden))
        hidden.copy_(self.model.advance(tokens.flatten(), previous.flatten(0, 1)).view_as(previous))
        attended, self._weights = self.model.attend(hidden, self.memory[seen], self.mask[seen])
        return self.model.predict(attended.flatten(0, 1)).view(*tokens.shape, -1)

    def attention(self, slots: int) -> Tensor:
        return self._weights

    def keep(self, kept: Tensor, age: int) -> None:
        compact(kept, self.memory[:, : self.longest], self.mask[:, : self.longest], self.hidden)


@dataclass
class GRUTree:
    model: GRU
    memory: Tensor
    mask: Tensor
    first: Tensor  # [N, W]
    hidden: Tensor  # [nodes, W]

    def expand(self, paths: Paths) -> Tensor:
        end = paths.first + len(paths.tokens)
        if end > len(self.hidden):
            self.hidden = F.pad(self.hidden, (0, 0, 0, end))
        parents = self.hidden[paths.nodes[:, min(1, paths.nodes.shape[1] - 1)]]
        previous = torch.where(paths.depths[:, None] == 0, self.first[paths.sentences], parents)
        hidden = self.hidden[paths.first : end] = self.model.advance(paths.tokens, previous)
        attended, _ = self.model.attend(hidden[:, None], self.memory[paths.sentences], self.mask[paths.sentences])
        return self.model.predict(attended[:, 0])
