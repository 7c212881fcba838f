"""Every candidate of a search, with a pointer back to its parent. `readout` finds the answers in them."""

import torch
from torch import Tensor

from engine.kernels.arguments import FIELDS
from engine.kernels.memory import Download
from engine.search.requests import Room
from engine.search.rules import Rule
from engine.search.state import Beam, Candidates, inherit


class Trellis:
    """Candidate c of step t is a sentence's node t × C + c. The last row takes what idle slots write."""

    def __init__(self, rows: int, room: Room, rule: Rule, device: torch.device) -> None:
        shape = rows + 1, room.steps, rule.candidates
        self.nodes = torch.empty(*shape, FIELDS, dtype=torch.int32, device=device)
        self.attention = None
        if rule.settings.attention:
            self.attention = torch.empty(*shape, room.source, dtype=torch.float32, device=device)

    def record(self, taken: Candidates, finished: Tensor, beam: Beam) -> None:
        """The fields are in the order that `kernels.arguments` names them."""
        integers = torch.stack([taken.tokens, beam.nodes.gather(1, taken.parents), taken.lengths, finished.long()], 2)
        coverage = torch.zeros_like(taken.scores) if taken.coverage is None else taken.coverage
        floats = torch.stack([taken.scores, taken.log_probs, coverage], 2)
        words = torch.cat([integers.int(), floats.view(torch.int32)], 2)
        self.nodes.flatten(0, 1).index_copy_(0, self._places(beam), words)

    def record_attention(self, attention: Tensor, taken: Candidates, beam: Beam) -> None:
        if self.attention is not None:
            seen = self.attention.flatten(0, 1)[:, :, : attention.shape[2]]
            seen.index_copy_(0, self._places(beam), inherit(attention, taken.parents))

    def _places(self, beam: Beam) -> Tensor:
        homes = torch.where(beam.running[:, 0], beam.homes, len(self.nodes) - 1)
        return torch.add(beam.step[:, 0], homes, alpha=self.nodes.shape[1])

    def copy(self, homes: Tensor, steps: int) -> list[Download]:
        tensors = [self.nodes] if self.attention is None else [self.nodes, self.attention]
        return [Download(tensor[:, :steps].index_select(0, homes), private=True) for tensor in tensors]
