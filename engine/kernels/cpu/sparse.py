"""A matrix product that reads only the weights that meet a nonzero input. After T5's ReLU, that is 4% of them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.cpu.calls import empty, native, unpack
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.vectors import add_rows, bits_where, fetch, lowest_bit
from engine.kernels.jit import F32, Array, helper

_COLUMNS = 64  # the width of a panel of weights, which stays in the cache while a block of rows uses it
_BLOCK = 128


class SparseProduct:
    """x @ weight.T + bias, in float32. The weights may be stored as float16."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.outputs, spare = len(weight), -len(weight) % _COLUMNS
        self.panels = F.pad(weight, (0, 0, 0, spare)).view(-1, _COLUMNS, weight.shape[1]).transpose(1, 2).contiguous()
        self.bias = F.pad(bias, (0, spare))

    def __call__(self, x: Tensor) -> Tensor:
        out = empty(len(x), self.outputs)
        _sparse_product(len(x), self.panels.numel() / 256, x, self.panels.view(torch.int8), self.bias, out)
        return out


@helper
def _list_nonzeros(row: Array, places: Array, values: Array, end: int) -> int:
    """Append the row's nonzeros and their places to the lists, which so far end at `end`."""
    whole = len(row) - len(row) % 64
    for start in range(0, whole, 64):
        bits = bits_where(np.intp(row.ctypes.data) + 4 * start, "!=", F32(0))
        while bits:
            place = np.uint64(start + lowest_bit(bits))
            places[np.uint64(end)], values[np.uint64(end)] = place, row[place]
            bits, end = bits & (bits - 1), end + 1
    for i in range(whole, len(row)):
        places[end], values[end] = i, row[i]
        end += 1
    return end


_SPARSE = "f2 c3 f1 f2"


@native(_SPARSE)
def _sparse_product(arguments: int, rows: int, part: int, parts: int) -> None:
    x, panels, bias, out = unpack(arguments, _SPARSE)
    start, stop = share(rows, part, parts)
    most = min(_BLOCK, stop - start) * x.shape[1]
    places, values, ends = np.empty(most, np.int32), np.empty(most, F32), np.zeros(_BLOCK + 1, np.intp)
    total = np.empty(_COLUMNS, F32)
    sums = np.intp(total.ctypes.data)
    for first in range(start, stop, _BLOCK):
        count = min(_BLOCK, stop - first)
        for r in range(count):
            ends[r + 1] = _list_nonzeros(x[first + r], places, values, ends[r])
        # If the rows will use most of a panel, the next one is fetched meanwhile.
        ahead = -(-panels.strides[0] // (64 * count)) * 64 if ends[count] > x.shape[1] else 0
        for p in range(len(panels)):
            panel, offsets = np.intp(panels[p].ctypes.data), bias[p * _COLUMNS :]
            for r in range(count):
                fetch(panel + panels.strides[0] + r * ahead, ahead)
                for c in range(_COLUMNS):
                    total[c] = offsets[c]
                numbers, factors = np.intp(places.ctypes.data) + 4 * ends[r], np.intp(values.ctypes.data) + 4 * ends[r]
                if panels.shape[2] == 2 * _COLUMNS:
                    add_rows(_COLUMNS, True, sums, panel, numbers, factors, ends[r + 1] - ends[r])
                else:
                    add_rows(_COLUMNS, False, sums, panel, numbers, factors, ends[r + 1] - ends[r])
                target = out[first + r, p * _COLUMNS : (p + 1) * _COLUMNS]
                for c in range(len(target)):
                    target[c] = total[c]
