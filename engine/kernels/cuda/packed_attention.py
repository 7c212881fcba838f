"""Self-attention over packed sequences, for the encoder and for prefill.

A tile of queries may span several sequences. The grid then depends only on the token count, so a graph of the encoder
serves any sequence lengths.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.softmax import LOG2_E, MIN_SCORE, accumulate_block, compute_scores, pad_to_tile


class LaunchConfig(NamedTuple):
    block_m: int  # queries in a tile
    block_n: int  # keys in a block
    num_warps: int
    num_stages: int


@triton.jit
def _find_sequence_bounds(ends, sequence_count, search_steps, rows):
    """Return the first row of each row's sequence and the row after its last, by binary search in `ends`."""
    sequence = tl.zeros_like(rows)
    for step in range(search_steps):
        candidate = sequence + (1 << (search_steps - 1 - step))
        end = tl.load(ends + tl.minimum(candidate, sequence_count) - 1)
        sequence = tl.where(end <= rows, candidate, sequence)
    return tl.load(ends + sequence - 1, sequence > 0, 0).to(tl.int32), tl.load(ends + sequence).to(tl.int32)


@triton.jit
def _load_bias(bias, max_distance, rows, keys, HEADS: tl.constexpr):
    distances = tl.minimum(tl.maximum(rows[:, None] - keys[None, :], -max_distance), max_distance)
    return tl.load(bias + (max_distance + distances) * HEADS + tl.program_id(1)) * LOG2_E


@triton.jit(
    do_not_specialize=["row_count", "sequence_count", "search_steps", "max_distance"],
    do_not_specialize_on_alignment=["ends"],
)
def attend_within_kernel(
    projected, ends, bias, out, scale, row_count, sequence_count, search_steps, max_distance,
    CAUSAL: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Axis 0 enumerates tiles of queries, from the last, which has the most causal keys. Axis 1 is the query head."""
    Q_SIZE: tl.constexpr = HEADS * HEAD_DIM
    KV_SIZE: tl.constexpr = KV_HEADS * HEAD_DIM
    ROW_SIZE: tl.constexpr = Q_SIZE + 2 * KV_SIZE
    head = tl.program_id(1)
    tile_rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.minimum(tile_rows, row_count - 1)
    row_starts, row_ends = _find_sequence_bounds(ends, sequence_count, search_steps, rows)
    if CAUSAL:
        row_ends = rows + 1
    dim = tl.arange(0, BLOCK_D)[None, :]
    query = tl.load(projected + rows.to(tl.int64)[:, None] * ROW_SIZE + head * HEAD_DIM + dim, dim < HEAD_DIM, 0.0)
    block = tl.arange(0, BLOCK_N)
    start, end = tl.min(row_starts, 0), tl.max(row_ends, 0)
    first_keys = projected + Q_SIZE + head // (HEADS // KV_HEADS) * HEAD_DIM + block[:, None] * ROW_SIZE + dim

    maximum = tl.full([BLOCK_M], MIN_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    # If the tile lies in one sequence, the blocks that all its queries attend to need no mask.
    unmasked_end = tl.where(tl.max(row_starts, 0) == start, tl.min(row_ends, 0), start)
    unmasked_end = start + (unmasked_end - start) // BLOCK_N * BLOCK_N
    for offset in range(start, unmasked_end, BLOCK_N):
        keys = first_keys + tl.cast(offset, tl.int64) * ROW_SIZE
        scores = compute_scores(query, tl.load(keys, dim < HEAD_DIM, 0.0), scale)
        if bias is not None:
            scores += _load_bias(bias, max_distance, rows, offset + block, HEADS)
        values = tl.load(keys + KV_SIZE, dim < HEAD_DIM, 0.0)
        maximum, total, output = accumulate_block(scores, values, maximum, total, output)

    # A NaN value must reach only its own sequence, but 0 × NaN is NaN. So it is zeroed, and its score is made NaN.
    for offset in range(unmasked_end, end, BLOCK_N):
        keys = first_keys + tl.cast(offset, tl.int64) * ROW_SIZE
        index = offset + block
        key_mask = (index < end)[:, None] & (dim < HEAD_DIM)
        scores = compute_scores(query, tl.load(keys, key_mask, 0.0), scale)
        if bias is not None:
            scores += _load_bias(bias, max_distance, rows, index, HEADS)
        values = tl.load(keys + KV_SIZE, key_mask, 0.0)
        is_finite = tl.abs(values.to(tl.float32)) < float("inf")
        scores = tl.where(tl.min(is_finite.to(tl.int32), 1)[None, :] > 0, scores, float("nan"))
        is_visible = (index[None, :] >= row_starts[:, None]) & (index[None, :] < row_ends[:, None])
        scores = tl.where(is_visible, scores, -float("inf"))
        values = tl.where(is_finite, values, 0.0).to(values.dtype)
        maximum, total, output = accumulate_block(scores, values, maximum, total, output)

    outputs = out + rows.to(tl.int64)[:, None] * Q_SIZE + head * HEAD_DIM + dim
    output_mask = (tile_rows < row_count)[:, None] & (dim < HEAD_DIM)
    tl.store(outputs, (output / total[:, None]).to(out.dtype.element_ty), output_mask)


def select_launch_config(projected: Tensor, has_bias: bool) -> LaunchConfig:
    # float32 multiplies without tensor cores, and large tiles of wide heads don't fit in shared memory.
    if projected.itemsize > 2 or projected.shape[2] > 128 or has_bias:
        return LaunchConfig(32, 32, 2, 1)
    return LaunchConfig(64, 64, 4, 2)


def attend_within(
    projected: Tensor, heads: int, lengths: Sequence[int], ends: Tensor, causal: bool, bias: Tensor | None, scale: float
) -> Tensor:
    row_count, stacked_heads, head_dim = projected.shape
    assert ends.dtype == torch.long
    config = select_launch_config(projected, bias is not None)
    out = projected.new_empty(row_count, heads, head_dim)
    attend_within_kernel[triton.cdiv(row_count, config.block_m), heads](
        projected, ends, bias, out, scale, row_count, len(ends), (len(ends) - 1).bit_length(),
        0 if bias is None else len(bias) // 2, causal, heads, (stacked_heads - heads) // 2, head_dim,
        pad_to_tile(head_dim), config.block_m, config.block_n, num_warps=config.num_warps, num_stages=config.num_stages,
        enable_fp_fusion=True,
    )  # fmt: skip
    return out
