"""The arithmetic of LoRA (Hu et al. 2021) and DoRA (Liu et al. 2024): a weight with its low-rank updates merged in."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Update(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float
    transposed: bool = False  # the weight is stored as [inputs, outputs], as an embedding's is
    magnitude: Tensor | None = None  # [outputs]: DoRA's length for each output's weights


def merged(weight: Tensor, updates: Sequence[Update]) -> Tensor:
    """The weight with the updates added.

    The sum is in float32, since half precision would round much of an update away.
    """
    for down, up, scale, transposed, magnitude in updates:
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            weight = torch.addmm((weight.T if transposed else weight).float(), up.float(), down.float(), alpha=scale)
            if magnitude is not None:
                weight *= (magnitude / torch.linalg.vector_norm(weight, dim=1))[:, None]
        weight = weight.T.contiguous() if transposed else weight
    return weight
