"""Attention of a few beams to one long source, such as Whisper's 1,500 positions.

There are too few queries to fill a panel, and taking them one by one loads every number once for each. Here a key or
a value is loaded once for all the beams, and the sums of a block of positions stay in registers.
"""

from functools import cache

import numpy as np

from engine.kernels.cpu.calls import Native, native, unpack
from engine.kernels.cpu.machine import LANES
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.softmax import softmax
from engine.kernels.cpu.vectors import add_weighted, dots, fetch
from engine.kernels.jit import F32

_REGISTERS = 12  # for sums
_BLOCK, _AHEAD = 8, 4  # positions


def suits(beams: int, depth: int, span: int) -> bool:
    """Whether to use this kernel.

    It is compiled anew for each number of beams, so it is used only where it gains much.
    """
    return 4 < beams <= _REGISTERS and depth % (2 * LANES) == 0 and span >= 1024


_FEW = "f4 c4 i3 i1 x f4"


@cache
def to_source(beams: int, heads: int, depth: int, half: bool) -> Native:
    count, size, item = beams * heads, min(2, _REGISTERS // beams) * LANES, 2 if half else 4

    @native(_FEW)
    def _few_beams(arguments: int, slots: int, part: int, parts: int) -> None:
        projected, pool, table, lengths, scale, out = unpack(arguments, _FEW)
        width, span, row_bytes = -(-count // LANES) * LANES, table.shape[2], pool.strides[1]
        queries, scores = np.empty((heads, beams, depth), F32), np.zeros((span + 2, width), F32)
        rows, first = np.empty(span + 2 * _BLOCK, np.int64), np.intp(scores.ctypes.data)
        for n in range(*share(slots, part, parts)):
            length = lengths[n]
            for t in range(length + 2 * _BLOCK):
                rows[t] = np.intp(pool.ctypes.data) + pool.strides[0] * table[n, 0, max(0, min(t, length - 1))]
            for b in range(beams):
                for h in range(heads):
                    for d in range(depth):
                        queries[h, b, d], out[n, b, h, d] = projected[n, b, h, d], 0
            for t in range(length):
                fetch(rows[t + _AHEAD], row_bytes)
                dots(count, beams, depth, half, np.intp(queries.ctypes.data), rows[t], first + 4 * t * width)
            flat = scores[:length].reshape(-1)
            for i in range(len(flat)):
                flat[i] *= F32(scale)
            softmax(scores[:length], scores[span:])
            for top in range(0, length, _BLOCK):
                block = np.intp(rows.ctypes.data) + 8 * top, min(_BLOCK, length - top), _BLOCK
                for at in range(0, heads * depth, size):
                    sums = np.intp(out[n].ctypes.data) + 4 * at, out.strides[1]
                    weights = first + 4 * (top * width + at // depth * beams), 4 * width
                    add_weighted(beams, size, half, sums, block, row_bytes + item * at, weights)
        queries[0, 0, 0] = scores[0, 0] = rows[0] = 0  # a last use, so that Numba does not free them too early

    return _few_beams
