"""Filling a pool's rows, and extending the table of them by a step."""

import numpy as np
import torch
from torch import Tensor

from engine.kernels.arguments import Table
from engine.kernels.cpu.calls import empty, native, unpack
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.vectors import store

_EXTEND = "i3 i1 i1 l2 i1 n i1 l1 l1"


@native(_EXTEND)
def _extend(arguments: int, slots: int, part: int, parts: int) -> None:
    rows, lengths, shared, parents, starts, last, free, cursor, positions = unpack(arguments, _EXTEND)
    _, beams, span = rows.shape
    column = np.empty(beams, np.int32)
    for n in range(slots):
        occupied = starts[n] >= 0
        position = min(lengths[n], span - 1) if occupied else 0
        common = min(shared[n], position)
        for t in range(common, position):
            alike = True
            for b in range(beams):
                column[b] = rows[n, parents[n, b], t]
                alike &= column[b] == column[0]
            for b in range(beams):
                rows[n, b, t] = column[b]
            common += alike
        for b in range(beams):
            rows[n, b, position] = free[cursor[0] + b] if occupied else 0
            positions[n * beams + b] = min(starts[n] + position, last) if occupied else 0
        cursor[0] += beams if occupied else 0
        lengths[n], shared[n] = position + 1, common


def extend(past: Table, parents: Tensor, starts: Tensor, last: int, free: Tensor, cursor: Tensor) -> Tensor:
    positions = empty(parents.numel(), dtype=torch.long)
    _extend(len(parents), 0, *past, parents, starts, last, free, cursor, positions)  # no cost, so never in parts
    return positions


_STORE = "c2 i1 f2 n"


@native(_STORE)
def _store_rows(arguments: int, count: int, part: int, parts: int) -> None:
    pool, rows, values, width = unpack(arguments, _STORE)
    skipped = values.shape[1] - width
    whole = width - width % 16
    for r in range(*share(count, part, parts)):
        target, source = np.intp(pool[rows[r]].ctypes.data), np.intp(values[r].ctypes.data) + 4 * skipped
        if pool.shape[1] == 2 * width:
            for i in range(0, whole, 16):
                store(16, True, target + 2 * i, source + 4 * i)
            for i in range(whole, width):
                store(1, True, target + 2 * i, source + 4 * i)
        else:
            row = pool[rows[r]].view(np.float32)
            for i in range(width):
                row[i] = values[r, np.uint64(skipped + i)]


def store_rows(pool: Tensor, rows: Tensor, values: Tensor) -> None:
    width = pool[0].numel()
    _store_rows(len(rows), width / 4, pool.flatten(1).view(torch.int8), rows, values.flatten(1), width)
