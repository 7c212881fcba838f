"""Attention of many queries to the same keys, as two matrix products: within a sequence, or from beams to a prompt.

The queries that share a head of keys are taken COLUMNS at a time, as the columns of a panel. That head's keys and
values are first gathered from wherever they lie, and then serve panel after panel.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from engine.kernels.cpu.calls import Native, native, unpack
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.softmax import unscaled_softmax
from engine.kernels.cpu.tile import COLUMNS, FLOAT_ROWS, LINE, tile
from engine.kernels.cpu.vectors import add_scaled, dots, fetch, load, store
from engine.kernels.jit import F32, Array, helper, inlined

_AHEAD = 8  # rows


class _Scratch(NamedTuple):
    keys: Array  # [T, D]
    values: Array  # [T, D]
    panel: Array  # [D, COLUMNS] the queries, and then the results
    weights: Array  # [T, COLUMNS]
    spare: Array  # [3, COLUMNS] zeros, the factors that the softmax leaves, and its scratch


@helper
def _scratch(span: int, depth: int) -> _Scratch:
    keys, values = np.empty((span, depth), F32), np.empty((span, depth), F32)
    weights, spare = _lined(span), np.zeros((3, COLUMNS), F32)
    return _Scratch(keys, values, _lined(depth), weights, spare)


@helper
def _lined(rows: int) -> Array:
    """[rows, COLUMNS], with no register's worth across two cache lines."""
    block = np.empty(rows * COLUMNS + 16, F32)
    first = -np.intp(block.ctypes.data) % 64 // 4
    return block[first : first + rows * COLUMNS].reshape(rows, COLUMNS)


@inlined
def _at(array: Array, row: int) -> np.intp:
    return np.intp(array.ctypes.data) + row * array.strides[0]


@helper
def _product(rows: int, count: int, apart: int, words: int, step: int, panel: Array, out: Array, zeros: Array) -> None:
    """out = `count` rows × panel. The rows are `apart` bytes from each other, and their numbers `step` bytes."""
    weights = _at(panel, 0), np.int64(0), np.int64(0), _at(zeros, 0), _at(panel, 0), np.int64(0)
    for top in range(0, count, FLOAT_ROWS):
        inputs = rows + top * apart, np.int64(0), _at(out, top), apart, np.int64(LINE), min(FLOAT_ROWS, count - top)
        tile(FLOAT_ROWS, False, F32(-np.inf), inputs, weights, (words, step))


@helper
def _score(queries: Array, head: int, group: int, first: int, span: int, scale: float, scratch: _Scratch) -> int:
    """Fill the weights with the scores of a panel, and say how many of its columns are in use.

    Query q of a head of keys is head q % `group` of its group, in row q // `group` of the queries [rows, X, D].
    """
    panel, depth = scratch.panel, queries.shape[2]
    columns = min(COLUMNS, len(queries) * group - first)
    if columns < COLUMNS:
        panel.reshape(-1)[:] = 0
    for c in range(columns):
        query = queries[(first + c) // group, head * group + (first + c) % group]
        for d in range(depth):
            panel[d, c] = query[d] * F32(scale)
    _product(_at(scratch.keys, 0), span, 4 * depth, depth, 4, panel, scratch.weights, scratch.spare)
    return columns


@helper
def _blend(out: Array, head: int, group: int, first: int, columns: int, span: int, scratch: _Scratch) -> None:
    """Write each query's weighted sum of the gathered values to its place in `out` [rows, H, D]."""
    panel, depth = scratch.panel, out.shape[2]
    _product(_at(scratch.values, 0), depth, 4, span, 4 * depth, scratch.weights, panel, scratch.spare)
    for c in range(columns):
        mixed = out[(first + c) // group, head * group + (first + c) % group]
        factor = scratch.spare[1, c]
        for d in range(depth):
            mixed[d] = panel[d, c] * factor


@helper
def _hide_future(weights: Array, group: int, first: int, span: int, value: float) -> None:
    for t in range(first // group + 1, span):
        for c in range(min(COLUMNS, t * group - first)):
            weights[t, c] = value


_WITHIN = "f3 l1 f2 x n f3"


@cache
def within(depth: int) -> Native:
    @native(_WITHIN)
    def _within(arguments: int, count: int, part: int, parts: int) -> None:
        projected, ends, bias, scale, causal, out = unpack(arguments, _WITHIN)
        heads, reach = out.shape[1], len(bias) // 2
        key_heads = (projected.shape[1] - heads) // 2
        group, start, longest, work = heads // key_heads, 0, 0, 0
        for end in ends:
            if start == count:  # a replay may have fewer sequences than its recording
                break
            start, longest, work = end, max(longest, end - start), work + key_heads * group * (end - start) ** 2
        scratch, (low, high), start, work = _scratch(longest, depth), share(work, part, parts), 0, 0
        weights = scratch.weights
        for end in ends:
            if start == count:
                break
            length, gathered = end - start, -1
            for head in range(key_heads):
                for first in range(0, length * group, COLUMNS):
                    before, work = work, work + length * min(COLUMNS, length * group - first)
                    if not low <= before < high:
                        continue
                    for t in range(length if head != gathered else 0):
                        key, value = projected[start + t, heads + head], projected[start + t, heads + key_heads + head]
                        load(depth, False, _at(scratch.keys, t), _at(key, 0))
                        load(depth, False, _at(scratch.values, t), _at(value, 0))
                    gathered, span = head, min(length, (first + COLUMNS - 1) // group + 1) if causal else length
                    columns = _score(projected[start:end], head, group, first, span, scale, scratch)
                    for c in range(columns if len(bias) else 0):
                        own, distance = head * group + (first + c) % group, reach + (first + c) // group
                        for t in range(span):
                            weights[t, c] += bias[np.uint64(max(0, min(distance - t, 2 * reach))), np.uint64(own)]
                    if causal:
                        _hide_future(weights, group, first, span, -np.inf)
                    unscaled_softmax(weights[:span], scratch.spare[1:])
                    if causal:  # the softmax leaves tiny numbers there, which some CPUs multiply slowly
                        _hide_future(weights, group, first, span, 0)
                    _blend(out[start:end], head, group, first, columns, span, scratch)
            start = end

    return _within


_BEAMS = "f4 c4 i3 i1 i1 i3 i1 x f4"


@cache
def from_beams(depth: int, half: bool) -> Native:
    @native(_BEAMS)
    def _from_beams(arguments: int, slots: int, part: int, parts: int) -> None:
        """Positions that all beams share go through the panel. The later ones are done one query at a time."""
        projected, pool, table, lengths, shared, prompts, prompt_lengths, scale, out = unpack(arguments, _BEAMS)
        (_, beams, heads, _), key_heads = out.shape, pool.shape[2]
        group, to_values, longest = heads // key_heads, pool.strides[1], 0
        panels = -(-beams * group // COLUMNS)
        for n in range(slots):
            longest = max(longest, prompt_lengths[n] + (lengths[n] if len(table) else 0))
        scratch, gathered = _scratch(longest, depth), -1
        weights = scratch.weights
        for item in range(*share(slots * key_heads * panels, part, parts)):
            n, head, first = item // panels // key_heads, item // panels % key_heads, item % panels * COLUMNS
            keys, prompt = _at(pool[0, 0], head), prompts[n, 0, : prompt_lengths[n]]
            length, common = (lengths[n], shared[n]) if len(table) else (0, 0)
            span = len(prompt) + common
            for t in range(span if item // panels != gathered else 0):
                if t + _AHEAD < len(prompt):
                    fetch(keys + pool.strides[0] * prompt[t + _AHEAD], pool.strides[2])
                    fetch(keys + pool.strides[0] * prompt[t + _AHEAD] + to_values, pool.strides[2])
                key = keys + pool.strides[0] * (prompt[t] if t < len(prompt) else table[n, 0, t - len(prompt)])
                load(depth, half, _at(scratch.keys, t), key)
                load(depth, half, _at(scratch.values, t), key + to_values)
            gathered, columns = item // panels, _score(projected[n], head, group, first, span, scale, scratch)

            weights[span : len(prompt) + length] = 0
            for c in range(columns if length else 0):
                b, own = divmod(first + c, group)
                if c == 0 or own == 0:
                    newest = keys + pool.strides[0] * table[n, b, length - 1]
                    store(depth, half, newest, _at(projected[n, b], heads + head))
                    store(depth, half, newest + to_values, _at(projected[n, b], heads + key_heads + head))
                for t in range(common, length):
                    query, key = _at(projected[n, b], head * group + own), keys + pool.strides[0] * table[n, b, t]
                    dots(1, 1, depth, half, query, key, _at(weights, len(prompt) + t) + 4 * c)
                    weights[len(prompt) + t, c] *= F32(scale)
            unscaled_softmax(weights[: len(prompt) + length], scratch.spare[1:])
            _blend(out[n], head, group, first, columns, span, scratch)
            for c in range(columns):
                b, own = divmod(first + c, group)
                for t in range(common, length):
                    weights[len(prompt) + t, c] *= scratch.spare[1, c]
                    mixed, value = _at(out[n, b], head * group + own), keys + pool.strides[0] * table[n, b, t]
                    add_scaled(1, 1, depth, half, mixed, value + to_values, _at(weights, len(prompt) + t) + 4 * c)
        scratch.spare[0, 0] = 0  # a last use, so that Numba does not free the scratch while its addresses are in use

    return _from_beams
