"""Rotary positions."""

import numpy as np
from torch import Tensor

from engine.kernels.arguments import Rotation
from engine.kernels.cpu.calls import native, unpack
from engine.kernels.cpu.programs import share
from engine.kernels.jit import F32

_ROTATE = "f3 n f2 l1 f1 f1 x"


@native(_ROTATE)
def _rotate(arguments: int, rows: int, part: int, parts: int) -> None:
    projected, heads, table, positions, query_norm, key_norm, eps = unpack(arguments, _ROTATE)
    half = table.shape[1] // 2
    for r in range(*share(rows, part, parts)):
        cosines, sines = table[positions[r], :half], table[positions[r], half:]
        for head in range((heads + projected.shape[1]) // 2):
            x, weight = projected[r, head], query_norm if head < heads else key_norm
            if len(weight):
                square = F32(0)
                for i in range(len(x)):
                    square += x[i] * x[i]
                factor = F32(1 / np.sqrt(square / len(x) + eps))
                for i in range(len(x)):
                    x[i] = x[i] * factor * weight[i]
            low, high = x[:half], x[half:]
            for i in range(half):
                low[i], high[i] = low[i] * cosines[i] - high[i] * sines[i], high[i] * cosines[i] + low[i] * sines[i]


def rotate(projected: Tensor, heads: int, rotation: Rotation) -> Tensor:
    _rotate(len(projected), projected[0].numel() / 4, projected, heads, *rotation)
    return projected
