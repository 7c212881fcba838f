"""Each row's largest values, and its log-sum-exp."""

import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu.calls import empty, native, unpack
from engine.kernels.cpu.exponentials import exp
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.vectors import bits_where, count_at_most, lowest_bit, raise_to
from engine.kernels.jit import F32, Array, helper, inlined

LANES = 64


@helper
def floor_of(row: Array, k: int, peaks: Array) -> np.float32:
    """A value that k entries are sure to exceed: just below the k-th best of the maxima of 64 interleaved lanes.

    Where there is none, NaN, which nothing is <= to.
    """
    if k > LANES // 2 or len(row) < 4 * LANES:
        return F32(np.nan)
    peaks[:] = -np.inf
    raise_to(LANES, np.intp(peaks.ctypes.data), np.intp(row.ctypes.data), 4 * LANES, len(row) // LANES)
    floor = F32(-np.inf)
    for peak in peaks:
        below = peak - abs(peak) * F32(1e-6) - F32(1e-30)
        enough = LANES - count_at_most(LANES, np.intp(peaks.ctypes.data), below) >= k
        floor = below if enough & (below > floor) else floor
    return floor if floor > -np.inf else F32(np.nan)


@inlined
def above(row: Array, start: int, floor: np.float32) -> int:
    """A bit for each of the 64 entries from `start` that may be above the floor."""
    if start + LANES > len(row):
        return (1 << (len(row) - start)) - 1
    return bits_where(np.intp(row.ctypes.data) + 4 * start, ">", floor)


@helper
def select(row: Array, best: Array, where: Array, peaks: Array) -> None:
    """Fill `best` with the row's largest values, and `where` with their columns. `peaks` is scratch of LANES."""
    k = len(best)
    floor, held = floor_of(row, k, peaks), 0
    for start in range(0, len(row), LANES):
        bits = above(row, start, floor)
        while bits:
            i, bits = np.uint64(start + lowest_bit(bits)), bits & (bits - 1)
            if row[i] <= floor:
                continue
            place = min(held, k - 1)
            while place > 0 and best[place - 1] < row[i]:
                best[place], where[place] = best[place - 1], where[place - 1]
                place -= 1
            best[place], where[place] = row[i], i
            held += 1
            if held >= k:
                floor = best[k - 1]


@helper
def _sink(values: Array, columns: Array, size: int, place: int) -> None:
    """Restore a heap whose root is its worst entry: the lowest value, and of equal ones the last column."""
    value, column = values[place], columns[place]
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size:
            left, right = values[child], values[child + 1]
            child += (right < left) | ((right == left) & (columns[child + 1] > columns[child]))
        if not (values[child] < value or (values[child] == value and columns[child] > column)):
            break
        values[place], columns[place], place = values[child], columns[child], child
    values[place], columns[place] = value, column


@helper
def _select_many(row: Array, best: Array, where: Array) -> None:
    """As `select`, through a heap: inserting in order would cost k for each entry."""
    k = len(best)
    for i in range(k):
        best[i], where[i] = row[i], i
    for place in range(k // 2, -1, -1):
        _sink(best, where, k, place)
    for i in range(k, len(row)):
        if row[i] > best[0]:
            best[0], where[0] = row[i], i
            _sink(best, where, k, 0)
    for last in range(k - 1, 0, -1):
        best[0], where[0], best[last], where[last] = best[last], where[last], best[0], where[0]
        _sink(best, where, last, 0)


@helper
def log_sum_exp(row: Array, peak: np.float32) -> np.float32:
    mass = F32(0)
    for i in range(len(row)):
        mass += exp(row[i] - peak)
    return peak + np.log(mass)


_TOP_K = "f2 f2 l2 f1"


@native(_TOP_K)
def _top_k(arguments: int, rows: int, part: int, parts: int) -> None:
    x, values, columns, normalisers = unpack(arguments, _TOP_K)
    peaks = np.empty(LANES, F32)
    for r in range(*share(rows, part, parts)):
        if values.shape[1] > LANES:
            _select_many(x[r], values[r], columns[r])
        else:
            select(x[r], values[r], columns[r], peaks)
        normalisers[r] = log_sum_exp(x[r], values[r, 0])


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    results = empty(rows, k), empty(rows, k, dtype=torch.long), empty(rows)
    _top_k(rows, width / 4, x, *results)
    return results
