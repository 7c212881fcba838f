"""Each row's largest values, and its log-sum-exp, from one read of the row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import plain

MOST_PICKS = 64  # for a larger k, ranking the whole row is faster than picking one value at a time
_MAX_RANKED_WIDTH = 1 << 16  # for a wider row, torch's radix selection is faster than ranking
_RANKED_COLUMNS, _COMPARED_COLUMNS = 8, 1024  # in one program of `rank_kernel`, and in one of its iterations


def lanes_for(width: int) -> tuple[int, int, int]:
    """LANES, the columns in each (DEPTH), and the warps that a row gets. Lane j has columns j, j + LANES and so on."""
    lanes = 1024 if width > 128 else 128
    return lanes, max(2, triton.next_power_of_2(triton.cdiv(width, lanes))), 4 if width > 128 else 1


@triton.jit
def scan(x, width, LANES: tl.constexpr):
    """Each lane's best value and its column, and the row's log-sum-exp."""
    lanes = tl.arange(0, LANES)
    best = tl.full([LANES], -float("inf"), tl.float32)
    where = lanes  # a column past the width marks a lane that has nothing left
    mass = tl.zeros([LANES], tl.float32)
    for start in range(0, width, LANES):
        new = tl.load(x + start + lanes, start + lanes < width, -float("inf")).to(tl.float32)
        rises = new > best
        ratio = tl.where(new == -float("inf"), 0.0, tl.exp(-tl.abs(new - best)))
        mass = tl.where(rises, mass * ratio + 1, mass + ratio)
        where = tl.where(rises, start + lanes, where)
        best = tl.where(rises, new, best)
    peak = tl.max(best, 0)
    return best, where, peak + tl.log(tl.sum(mass * tl.exp(best - tl.where(peak == -float("inf"), 0.0, peak)), 0))


@triton.jit
def pick(x, width, best, where, LANES: tl.constexpr, DEPTH: tl.constexpr):
    """Take the best value that is left, and its column. Also returns the lanes without it."""
    value = tl.max(best, 0)
    column = tl.min(tl.where(best == value, where, width), 0)
    # Only the winning lane needs a new best: the first of its columns that come after this pick.
    others = column % LANES + LANES * tl.arange(0, DEPTH)
    rest = tl.load(x + others, others < width, -float("inf")).to(tl.float32)
    left = (others < width) & ((rest < value) | ((rest == value) & (others > column)))
    runner_up = tl.max(tl.where(left, rest, -float("inf")), 0)
    place = tl.min(tl.where(left & (rest == runner_up), others, width), 0)
    won = tl.arange(0, LANES) == column % LANES
    return value, tl.minimum(column, width - 1), tl.where(won, runner_up, best), tl.where(won, place, where)


@triton.jit(do_not_specialize=["k"])
def top_k_kernel(x, values, columns, normalisers, width, k, LANES: tl.constexpr, DEPTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x += row * width
    best, where, normaliser = scan(x, width, LANES)
    tl.store(normalisers + row, normaliser)
    for place in range(k):
        value, column, best, where = pick(x, width, best, where, LANES, DEPTH)
        tl.store(values + row * k + place, value)
        tl.store(columns + row * k + place, column.to(tl.int64))


@triton.jit
def _to_sort_key(values):
    """Return int32 keys in the order of the float32 `values`. Unlike the values, they are totally ordered."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit(do_not_specialize=["k"])
def rank_kernel(x, values, columns, normalisers, width, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Each program counts the values that precede its columns, and stops once none of them can be in the top k.

    The first program of a row computes the row's log-sum-exp instead.
    """
    row = tl.program_id(0).to(tl.int64)
    x += row * width
    if tl.program_id(1) == 0:
        tl.store(normalisers + row, scan(x, width, BLOCK_N)[2])
    else:
        own_columns = (tl.program_id(1) - 1) * BLOCK_M + tl.arange(0, BLOCK_M)
        own_values = tl.load(x + own_columns, own_columns < width, 0.0).to(tl.float32)
        own_keys = _to_sort_key(own_values)[:, None]
        ranks = tl.where(own_columns < width, 0, k)
        start = 0
        while (start < width) & (tl.min(ranks, 0) < k):
            others = start + tl.arange(0, BLOCK_N)[None, :]
            keys = _to_sort_key(tl.load(x + others, others < width, 0.0).to(tl.float32))
            precedes = tl.where(others < own_columns[:, None], keys >= own_keys, keys > own_keys) & (others < width)
            ranks += tl.sum(precedes.to(tl.int32), 1)
            start += BLOCK_N
        tl.store(values + row * k + ranks, own_values, ranks < k)
        tl.store(columns + row * k + ranks, own_columns.to(tl.int64), ranks < k)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    if k > MOST_PICKS and width > _MAX_RANKED_WIDTH:
        return plain.top_k(x, k)
    values, normalisers = x.new_empty(rows, k, dtype=torch.float32), x.new_empty(rows, dtype=torch.float32)
    columns = x.new_empty(rows, k, dtype=torch.long)
    arguments = x, values, columns, normalisers, width, k
    if k > MOST_PICKS:
        grid = rows, 1 + triton.cdiv(width, _RANKED_COLUMNS)
        rank_kernel[grid](*arguments, _RANKED_COLUMNS, _COMPARED_COLUMNS, enable_fp_fusion=True)
    else:
        *lanes, warps = lanes_for(width)
        top_k_kernel[(rows,)](*arguments, *lanes, num_warps=warps, enable_fp_fusion=True)
    return values, columns, normalisers
