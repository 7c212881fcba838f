"""Matrix products on x86-64 CPUs, with the weights packed in the order in which they are read.

A decoding step has few rows, so the weights come from memory at every step. Each panel of them is fetched while the
one before it is multiplied.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.cpu.calls import empty, native, unpack
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.tile import COLUMNS, FLOAT_ROWS, INT8_ROWS, LINE, SHORT, tile
from engine.kernels.jit import F32

INT8_STEP = 8  # a row of int8 inputs is padded to a multiple of this
_BLOCK = 1 << 18  # so many bytes of inputs stay in the cache while the weights pass


class Product:
    """x @ weight.T + bias, then a ReLU if asked. With `scales`, both sides are 7-bit integers: see `quantising`."""

    def __init__(self, weight: Tensor, bias: Tensor, relu: bool, scales: Tensor | None = None, zero: int = 0) -> None:
        self.outputs, self.floor, self.zero = len(weight), 0.0 if relu else -np.inf, zero
        spare = -self.outputs % COLUMNS
        words = (F.pad(weight, (0, 0, 0, spare)) if spare else weight.contiguous()).view(torch.int32)
        self.panels = (
            words.view(-1, COLUMNS, words.shape[1]).transpose(1, 2).clone(memory_format=torch.contiguous_format)
        )
        self.columns: list[Tensor | None] = [None, None, F.pad(bias, (0, spare))]
        if scales is not None:
            self.columns[:2] = F.pad(zero * weight.sum(1, dtype=torch.int32), (0, spare)), F.pad(scales, (0, spare))

    def __reduce__(self) -> tuple[Any, ...]:
        """The panels suit this CPU, so another process packs its own."""
        _, scales, bias = (None if column is None else column[: self.outputs] for column in self.columns)
        words = self.panels.transpose(1, 2).flatten(0, 1)[: self.outputs].contiguous()
        weight = words.view(torch.float32 if scales is None else torch.int8)
        return Product, (weight, bias, self.floor == 0, scales, self.zero)

    def __call__(self, x: Tensor, row_scales: Tensor | None = None) -> Tensor:
        out, cost = empty(len(x), self.outputs), self.panels.numel() / 64
        _product(len(x), cost, x.view(torch.int32), row_scales, self.panels, *self.columns, self.floor, out)
        return out


_PRODUCT = "i2 f1 i3 i1 f1 f1 x f2"


@native(_PRODUCT)
def _product(arguments: int, count: int, part: int, parts: int) -> None:
    x, row_scales, panels, zeros, scales, bias, floor, out = unpack(arguments, _PRODUCT)
    words, outputs, tall = x.shape[1], out.shape[1], INT8_ROWS if len(scales) else FLOAT_ROWS
    edge = np.empty((tall, COLUMNS), F32)  # takes a last panel that would overrun the rows of `out`
    blocks = -(-count * 4 * words // _BLOCK)
    block = max(1, -(-count // (blocks * tall))) * tall
    for first in range(0, count, block):
        end = min(first + block, count)
        tiles = -(-(end - first) // tall)
        stride = -(-LINE // tiles)
        for p in range(*share(len(panels), part, parts)):
            panel, left = np.int64(panels.ctypes.data) + p * words * LINE, p * COLUMNS
            whole = left + COLUMNS <= outputs
            for t in range(tiles):
                top = first + t * tall
                height = min(tall, end - top)
                rows = (
                    np.int64(x.ctypes.data) + 4 * top * words,
                    np.int64(row_scales.ctypes.data) + 4 * top,
                    np.int64(out.ctypes.data) + 4 * (top * outputs + left) if whole else np.int64(edge.ctypes.data),
                    4 * words,
                    4 * (outputs if whole else COLUMNS),
                    height,
                )
                weights = (
                    panel,
                    np.int64(zeros.ctypes.data) + 4 * left,
                    np.int64(scales.ctypes.data) + 4 * left,
                    np.int64(bias.ctypes.data) + 4 * left,
                    panel + words * (LINE + t * stride),  # this tile's share of the next panel
                    stride,
                )
                if len(scales) and height > SHORT:
                    tile(INT8_ROWS, True, F32(floor), rows, weights, (words, 4))
                elif len(scales):
                    tile(SHORT, True, F32(floor), rows, weights, (words, 4))
                elif height > SHORT:
                    tile(FLOAT_ROWS, False, F32(floor), rows, weights, (words, 4))
                else:
                    tile(SHORT, False, F32(floor), rows, weights, (words, 4))
                for r in range(0 if whole else height):
                    for c in range(outputs - left):
                        out[top + r, left + c] = edge[r, c]
