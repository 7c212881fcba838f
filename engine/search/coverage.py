"""GNMT's coverage penalty (Wu et al. 2016): the sum over source tokens of log min(attention received, 1)."""

import numpy as np
import torch
from torch import Tensor

from engine.kernels.memory import upload
from engine.models.slots import compact
from engine.search.requests import Room
from engine.search.state import Arrivals, Beam, Candidates, inherit

_LEAST = 1e-10  # keeps the penalty finite where attention rounds to 0


class Coverage:
    def __init__(self, rows: int, width: int, room: Room, device: torch.device) -> None:
        self.received = torch.ones(rows, width, room.source, dtype=torch.float32, device=device)  # [N, B, I]

    def admit(self, arrivals: Arrivals) -> None:
        lengths = np.array([len(request.source) for request in arrivals.requests])
        padding = np.arange(self.received.shape[2]) >= lengths[:, None, None]  # padding counts as covered
        self.received[arrivals.rows] = upload(padding, self.received.device)

    def penalty(self, attention: Tensor, taken: Candidates, beam: Beam) -> Tensor:
        """[N, C], once each live beam has paid this step's attention [N, B, I]."""
        self._in_step = received = self.received[: len(attention), :, : attention.shape[2]]
        received += attention * beam.live[:, :, None]
        # In float64 the sum does not depend on how much padding the batch has.
        return received.clamp(_LEAST, 1).log().sum(2, dtype=torch.float64).float().gather(1, taken.parents)

    def advance(self, parents: Tensor) -> None:
        self._in_step.copy_(inherit(self._in_step, parents))

    def keep(self, rows: Tensor) -> None:
        compact(rows, self.received)
