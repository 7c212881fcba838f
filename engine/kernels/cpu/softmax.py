"""The softmax of attention, down the columns of a matrix whose rows are a whole number of registers."""

import numpy as np

from engine.kernels.cpu.exponentials import exponentiate
from engine.kernels.cpu.machine import LANES
from engine.kernels.cpu.vectors import combine, raise_to
from engine.kernels.jit import F32, Array, helper

_PAIR = 2 * LANES  # two registers at once keep the processor busier than one


@helper
def unscaled_softmax(scores: Array, spare: Array) -> None:
    """The softmax in place, except that each column must still be multiplied by its number in `spare[0]`.

    `spare` is two rows of scratch.
    """
    start, width, count = np.intp(scores.ctypes.data), scores.shape[1], len(scores)
    sums, peaks = np.intp(spare[0].ctypes.data), np.intp(spare[1].ctypes.data)
    for i in range(width):
        spare[0, i], spare[1, i] = 0, -np.inf
    for c in range(0, 4 * (width - LANES), 4 * _PAIR):
        raise_to(_PAIR, peaks + c, start + c, 4 * width, count)
        exponentiate(_PAIR, sums + c, peaks + c, start + c, 4 * width, count)
    for c in range(4 * (width - width % _PAIR), 4 * width, 4 * LANES):
        raise_to(LANES, peaks + c, start + c, 4 * width, count)
        exponentiate(LANES, sums + c, peaks + c, start + c, 4 * width, count)
    for i in range(width):
        spare[0, i] = F32(1) / spare[0, i]


@helper
def softmax(scores: Array, spare: Array) -> None:
    """The softmax in place. `spare` is two rows of scratch."""
    unscaled_softmax(scores, spare)
    start, width, factors = np.intp(scores.ctypes.data), scores.shape[1], np.intp(spare[0].ctypes.data)
    for t in range(len(scores)):
        for c in range(0, 4 * width, 4 * LANES):
            combine(LANES, "fmul", start + 4 * t * width + c, factors + c)
