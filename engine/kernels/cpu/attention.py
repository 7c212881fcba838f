"""Attention through a table of pool rows, a position at a time. The pool may be float16.

Where many queries share their keys, the kernels of `panels` and `few_beams` are faster.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from engine.kernels.arguments import Table
from engine.kernels.cpu import few_beams, panels
from engine.kernels.cpu.calls import Native, empty, native, unpack
from engine.kernels.cpu.machine import LANES
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.softmax import softmax
from engine.kernels.cpu.vectors import add_scaled, combine, dots, prefetch, store
from engine.kernels.jit import F32, Array, inlined

_AHEAD = 4  # positions
_MANY_TO_PROMPT, _MANY_TO_SOURCE = 6, 32  # queries for each head of keys. A source is usually the shorter


@inlined
def _row(prompt: Array, rows: Array, b: int, t: int) -> np.intp:
    """Unsigned indices spare the check for negative ones."""
    if t < len(prompt):
        return np.intp(prompt[np.uint64(t)])
    return np.intp(rows[np.uint64(min(b, len(rows) - 1)), np.uint64(t - len(prompt))])


@inlined
def _fetch_rows(prompt: Array, rows: Array, t: int, first: int, step: int, size: int) -> None:
    """Ask for each distinct row at a position."""
    last = np.intp(-1)
    for b in range(len(rows)):
        if _row(prompt, rows, b, t) != last:
            last = _row(prompt, rows, b, t)
            for line in range(0, size, 64):
                prefetch(first + step * last + line)


@inlined
def _mix(
    heads: int, group: int, depth: int, half: bool, queries: Array, pool: Array, prompt: Array, rows: Array,
    length: int, bias: Array, scale: float, out: Array,
) -> None:  # fmt: skip
    """Attention of one slot's queries [B, X, D] to the pool rows of its prompt [P], and then its own [B or 1, T].

    Each position is done for all queries while it is in the cache.
    """
    beams, keys, step, size = len(queries), np.intp(pool.ctypes.data), pool.strides[0], pool.strides[1]
    width = -(-beams * heads // LANES) * LANES
    scratch = np.zeros((length + 2, width), F32)
    weights = scratch[:length]
    first, flat = np.intp(weights.ctypes.data), weights.reshape(-1)
    for t in range(length):
        later, ahead = t + _AHEAD, keys
        if later >= length:  # past the last keys come the first values
            later, ahead = min(later - length, length - 1), keys + size
        _fetch_rows(prompt, rows, later, ahead, step, size)
        for b in range(beams):
            query = np.intp(queries.ctypes.data) + b * queries.strides[0]
            key = keys + step * _row(prompt, rows, b, t)
            dots(heads, group, depth, half, query, key, first + 4 * (t * width + b * heads))
    for i in range(len(flat)):
        flat[i] *= F32(scale)
    for t in range(length if len(bias) else 0):
        offsets = np.intp(bias.ctypes.data) + 4 * heads * min(length - 1 - t, len(bias) - 1)
        for b in range(beams):
            combine(heads, "fadd", first + 4 * (t * width + b * heads), offsets)
    softmax(weights, scratch[length:])
    mixed = out.reshape(-1)
    for i in range(len(mixed)):
        mixed[i] = 0
    for t in range(length):
        if t + _AHEAD < length:
            _fetch_rows(prompt, rows, t + _AHEAD, keys + size, step, size)
        for b in range(beams):
            value = keys + size + step * _row(prompt, rows, b, t)
            target = np.intp(mixed.ctypes.data) + 4 * b * heads * depth
            add_scaled(heads, group, depth, half, target, value, first + 4 * (t * width + b * heads))
    flat[:1] = 0  # a last use, so that Numba does not free the array while its address is in use


_ATTEND = "f4 c4 i3 i1 i3 i1 f2 x f4"


@cache
def _attention(heads: int, group: int, depth: int, half: bool) -> Native:
    @native(_ATTEND)
    def _attend(arguments: int, slots: int, part: int, parts: int) -> None:
        projected, pool, table, lengths, prompts, prompt_lengths, bias, scale, out = unpack(arguments, _ATTEND)
        for n in range(*share(slots, part, parts)):
            length = lengths[n]
            for b in range(projected.shape[1] if projected.shape[2] > heads else 0):
                new = np.intp(projected[n, b, heads].ctypes.data)
                stored = np.intp(pool.ctypes.data) + pool.strides[0] * table[n, b, length - 1]
                for h in range(2 * heads // group):
                    store(depth, half, stored + h * pool.strides[2], new + 4 * h * depth)
            prompt = prompts[n, 0, : prompt_lengths[n]] if len(prompts) else table[n, 0, :0]
            length += len(prompt)
            _mix(heads, group, depth, half, projected[n], pool, prompt, table[n], length, bias, scale, out[n])

    return _attend


def attend(
    projected: Tensor, heads: int, pool: Tensor, table: Table, prompt: Table | None, bias: Tensor | None, scale: float
) -> Tensor:
    (slots, beams, stacked, depth), half = projected.shape, pool.dtype == torch.float16
    out, group, raw = empty(slots, beams, heads, depth), heads // pool.shape[2], pool.view(torch.int8)
    cost = beams * heads * depth * (1 + (prompt or table).rows.shape[2] // 256)
    if bias is None and prompt is not None and beams * group >= _MANY_TO_PROMPT:
        panels.from_beams(depth, half)(slots, 4 * cost, projected, raw, *table, *prompt[:2], scale, out)
    elif bias is None and stacked == heads and beams * group >= _MANY_TO_SOURCE:
        panels.from_beams(depth, half)(slots, cost, projected, raw, None, None, None, *table[:2], scale, out)
    elif bias is None and stacked == pool.shape[2] and few_beams.suits(beams, depth, table.rows.shape[2]):
        few_beams.to_source(beams, heads, depth, half)(slots, cost, projected, raw, *table[:2], scale, out)
    else:
        kernel, before = _attention(heads, group, depth, half), prompt[:2] if prompt else (None, None)
        kernel(slots, cost, projected, raw, table.rows, table.lengths, *before, bias, scale, out)
    return out


def attend_within(
    projected: Tensor, heads: int, lengths: Sequence[int], ends: Tensor, causal: bool, bias: Tensor | None, scale: float
) -> Tensor:
    rows, _, depth = projected.shape
    out = empty(rows, heads, depth)
    panels.within(depth)(rows, heads * depth, projected, ends, bias, scale, causal, out)
    return out
