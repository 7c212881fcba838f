"""Rounding to 7-bit integers before a product, and repairing the largest results after it."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu.calls import Native, empty, native, unpack
from engine.kernels.cpu.products import INT8_STEP
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.selection import LANES, above, floor_of
from engine.kernels.cpu.vectors import fetch, hadamard, lowest_bit
from engine.kernels.jit import F32

LARGEST, ZERO_POINT = 63, 64
"""Inputs and weights take 7 bits each. With 8, a CPU without VNNI would overflow as it adds products in 16 bits."""

_QUANTISE = "f2 f1 n c2 f1"


@cache
def _quantising(block: int) -> Native:
    @native(_QUANTISE)
    def _quantise(arguments: int, rows: int, part: int, parts: int) -> None:
        x, factors, zero, out, scales = unpack(arguments, _QUANTISE)
        width = x.shape[1]
        row = np.empty(width, F32)
        bits, mixed = row.view(np.int32), np.intp(row.ctypes.data)
        for r in range(*share(rows, part, parts)):
            for at in range(0, 4 * width, 4 * block):
                hadamard(block, mixed + at, np.intp(x[r].ctypes.data) + at, np.intp(factors.ctypes.data) + at)
            peak = np.int32(1 << 23)
            for i in range(width):  # comparing the bits as integers vectorises, and makes NaN the greatest
                peak = np.int32(max(peak, np.int32(bits[i] & 0x7FFFFFFF)))
            scales[r] = np.int32(peak).view(np.float32) / F32(LARGEST)
            inverse, rounded = F32(1) / scales[r], out[r]
            for i in range(width):
                rounded[i] = np.int32(np.floor(row[i] * inverse + F32(zero + 0.5)))
            for i in range(width, len(rounded)):
                rounded[i] = 0

    return _quantise


def mixed_together(width: int) -> int:
    """How many neighbouring columns `quantise` mixes."""
    return min(width & -width, 128)


def quantise(x: Tensor, factors: Tensor, zero: int) -> tuple[Tensor, Tensor]:
    """Scale each column, mix the columns by a Hadamard transform, and round each row to a scale of its own.

    The mixing spreads an outlier over many columns, where it no longer sets the scale. It is orthogonal up to a
    factor, so mixing the weights in the same way leaves the product unchanged.
    """
    rows, width = x.shape
    results = empty(rows, width + -width % INT8_STEP, dtype=torch.int8), empty(rows)
    _quantising(mixed_together(width))(rows, width / 4, x, factors, zero, *results)
    return results


_REFINE = "f2 f2 f2 f1 x n"


@native(_REFINE)
def _refine(arguments: int, rows: int, part: int, parts: int) -> None:
    out, x, weights, bias, scale, count = unpack(arguments, _REFINE)
    where, peaks = np.empty(out.shape[1], np.uint32), np.empty(LANES, F32)
    for r in range(*share(rows, part, parts)):
        floor, found = floor_of(out[r], count, peaks), 0
        for start in range(0, out.shape[1], LANES):
            bits = above(out[r], start, floor)
            while bits:
                o, bits = np.uint64(start + lowest_bit(bits)), bits & (bits - 1)
                if not out[r, o] <= floor:
                    where[found], found = o, found + 1
                    fetch(np.intp(weights[o].ctypes.data), 4 * x.shape[1])
        for j in range(found):
            o = where[j]
            exact, inputs, row = F32(0), x[r], weights[o]
            for i in range(len(row)):
                exact += inputs[i] * row[i]
            out[r, o] = exact * F32(scale) + bias[o]


def refine(out: Tensor, x: Tensor, weights: Tensor, bias: Tensor, scale: float, count: int) -> None:
    """Compute at least the `count` largest entries of each row of scale × x @ weights.T + bias again, in float32."""
    _refine(len(out), out.shape[1] / 4, out, x, weights, bias, scale, count)
