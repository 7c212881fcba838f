"""The weighted sum of two models' probabilities, for ensembles."""

import numpy as np
from torch import Tensor

from engine.kernels.cpu.calls import empty, native, unpack
from engine.kernels.cpu.exponentials import exp, log
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.selection import LANES, select
from engine.kernels.jit import F32, Array, helper

_TINY = np.finfo(F32).tiny


@helper
def _exponentials(logits: Array, out: Array, peaks: Array) -> np.float32:
    """Fill `out` with numbers in proportion to the probabilities, and return their sum."""
    peak, mass = np.empty(1, F32), F32(0)
    select(logits, peak, np.empty(1, np.int64), peaks)
    shift = peak[0]
    for i in range(len(logits)):
        value = exp(logits[i] - shift)
        out[i], mass = value, mass + value
    return mass


_MIX = "f2 x f2 f2"


@native(_MIX)
def _mix(arguments: int, rows: int, part: int, parts: int) -> None:
    logits, weight, others, out = unpack(arguments, _MIX)
    second, peaks = np.empty(out.shape[1], F32), np.empty(LANES, F32)
    for r in range(*share(rows, part, parts)):
        row = out[r]
        factor, other_factor = (
            F32(weight) / _exponentials(logits[r], row, peaks),
            F32(1) / _exponentials(others[r], second, peaks),
        )
        for i in range(len(row)):
            total = row[i] * factor + second[i] * other_factor
            row[i] = log(_TINY if total < _TINY else total)


def mix(logits: Tensor, weight: float, others: Tensor) -> Tensor:
    out = empty(*logits.shape)
    _mix(len(out), 2 * out.shape[1], logits, weight, others, out)
    return out
