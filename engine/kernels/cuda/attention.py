"""Paged attention for a decoding step.

A program handles one KV head for a tile of (beam, query head) pairs, so it reads shared keys once for all of them.
If that gives too few programs for a long prompt or source, the keys are split among more, and a second kernel merges.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.arguments import Table
from engine.kernels.cuda.softmax import LOG2_E, MIN_SCORE, accumulate_block, compute_scores, pad_to_tile

MIN_PROGRAM_COUNT = 128  # about the number of multiprocessors
_MAX_UNSPLIT_SOURCE_LENGTH = 1024  # tokens. A text model's sources are mostly too short to repay the merge


class LaunchConfig(NamedTuple):
    block_m: int  # (beam, query head) pairs in a tile
    block_n: int  # keys in a block
    num_warps: int
    num_stages: int
    split_count: int


@triton.jit
def _get_split_range(key_count, BLOCK_N: tl.constexpr):
    chunk_size = tl.cdiv(key_count, tl.num_programs(1) * BLOCK_N) * BLOCK_N
    start = tl.program_id(1) * chunk_size
    return start, tl.minimum(start + chunk_size, key_count)


@triton.jit(do_not_specialize=["beams", "span", "prompt_span", "bias_length"])
def attend_kernel(
    projected, pool, table, lengths, shared, prompts, prompt_lengths, bias, out, partial_lses,
    scale, beams, span, prompt_span, bias_length,
    STORES_KV: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Axis 0 enumerates slots, tiles and KV heads. Axis 1 enumerates the splits of the keys."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    TILE_BEAMS: tl.constexpr = BLOCK_M // GROUP_SIZE
    Q_SIZE: tl.constexpr = HEADS * HEAD_DIM
    KV_SIZE: tl.constexpr = KV_HEADS * HEAD_DIM
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    slot = (tile // tl.cdiv(beams, TILE_BEAMS)).to(tl.int64)
    first_beam = tile % tl.cdiv(beams, TILE_BEAMS) * TILE_BEAMS
    beam_count = tl.minimum(beams - first_beam, TILE_BEAMS)

    pair = tl.arange(0, BLOCK_M)
    beam = first_beam + pair // GROUP_SIZE
    head = kv_head * GROUP_SIZE + pair % GROUP_SIZE
    row = slot * beams + beam
    is_pair = pair < beam_count * GROUP_SIZE
    dim = tl.arange(0, BLOCK_D)[None, :]
    pair_mask = is_pair[:, None] & (dim < HEAD_DIM)
    kv_columns = kv_head * HEAD_DIM + dim
    inputs = projected + row[:, None] * (Q_SIZE + 2 * KV_SIZE * STORES_KV)
    query = tl.load(inputs + head[:, None] * HEAD_DIM + dim, pair_mask, 0.0)

    maximum = tl.full([BLOCK_M], MIN_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    length = tl.load(lengths + slot)
    if STORES_KV:  # split 0 stores each beam's newest key and value, and starts its softmax from them
        table += slot * beams * span
        common_length = tl.load(shared + slot)
        key_count = common_length + (length - 1 - common_length) * beam_count
        is_first = tl.zeros_like(pair) == tl.program_id(1)
        key = tl.load(inputs + Q_SIZE + kv_columns, pair_mask & is_first[:, None], 0.0)
        value = tl.load(inputs + Q_SIZE + KV_SIZE + kv_columns, pair_mask & is_first[:, None], 0.0)
        newest = pool + tl.load(table + beam * span + length - 1, is_pair, 0).to(tl.int64)[:, None] * (2 * KV_SIZE)
        store_mask = pair_mask & (is_first & (pair % GROUP_SIZE == 0))[:, None]
        tl.store(newest + kv_columns, key, store_mask)
        tl.store(newest + KV_SIZE + kv_columns, value, store_mask)
        score = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
        if bias is not None:
            score += tl.load(bias + head)
        maximum = tl.where(is_first, score * LOG2_E, maximum)
        total = tl.where(is_first, 1.0, total)
        output = value.to(tl.float32)
    else:
        table += slot * span
        common_length = length
        key_count = length

    if prompts is not None:
        start, end = _get_split_range(tl.load(prompt_lengths + slot), BLOCK_N)
        for offset in range(start, end, BLOCK_N):
            index = offset + tl.arange(0, BLOCK_N)
            block_ids = tl.load(prompts + slot * prompt_span + index, index < end, 0).to(tl.int64)
            keys = pool + block_ids[:, None] * (2 * KV_SIZE) + kv_columns
            key_mask = (index < end)[:, None] & (dim < HEAD_DIM)
            scores = compute_scores(query, tl.load(keys, key_mask, 0.0), scale)
            scores = tl.where((index < end)[None, :], scores, -float("inf"))
            values = tl.load(keys + KV_SIZE, key_mask, 0.0)
            maximum, total, output = accumulate_block(scores, values, maximum, total, output)

    # The keys are the common positions, and then each later position once for each beam, which alone attends to it.
    start, end = _get_split_range(key_count, BLOCK_N)
    for offset in range(start, end, BLOCK_N):
        index = offset + tl.arange(0, BLOCK_N)
        is_visible = (index < end)[None, :]
        position = index
        table_offset = index
        if STORES_KV:
            private_index = tl.maximum(index - common_length, 0)
            owner = tl.where(index < common_length, 0, first_beam + private_index % beam_count)
            position = tl.minimum(index, common_length) + private_index // beam_count
            table_offset = owner * span + position
            is_visible = is_visible & ((index < common_length)[None, :] | (owner[None, :] == beam[:, None]))
        keys = pool + tl.load(table + table_offset, index < end, 0).to(tl.int64)[:, None] * (2 * KV_SIZE) + kv_columns
        key_mask = (index < end)[:, None] & (dim < HEAD_DIM)
        scores = compute_scores(query, tl.load(keys, key_mask, 0.0), scale)
        values = tl.load(keys + KV_SIZE, key_mask, 0.0)
        if bias is not None:
            biases = bias + tl.minimum(length - 1 - position, bias_length - 1)[None, :] * HEADS
            biases += kv_head if GROUP_SIZE == 1 else head[:, None]
            scores += tl.load(biases, (index < end)[None, :], 0.0) * LOG2_E
        scores = tl.where(is_visible, scores, -float("inf"))
        maximum, total, output = accumulate_block(scores, values, maximum, total, output)

    total = tl.maximum(total, 1e-30)  # a split, or an empty slot, may have no keys
    out_row = (row * HEADS + head) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + out_row[:, None] * HEAD_DIM + dim, (output / total[:, None]).to(out.dtype.element_ty), pair_mask)
    if partial_lses is not None:
        tl.store(partial_lses + out_row, maximum + tl.log2(total), is_pair)


@triton.jit
def merge_splits_kernel(
    partial_outputs, partial_lses, out, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, SPLIT_COUNT: tl.constexpr
):
    """One program per beam and query head. Each split's output is weighted by its share of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    splits = row * SPLIT_COUNT + tl.arange(0, SPLIT_COUNT)
    dim = tl.arange(0, BLOCK_D)
    lses = tl.load(partial_lses + splits)
    outputs = tl.load(partial_outputs + splits[:, None] * HEAD_DIM + dim[None, :], dim[None, :] < HEAD_DIM, 0.0)
    weights = tl.exp2(lses - tl.max(lses, 0))
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * HEAD_DIM + dim, merged.to(out.dtype.element_ty), dim < HEAD_DIM)


def select_launch_config(projected: Tensor, heads: int, kv_heads: int, has_long_keys: bool) -> LaunchConfig:
    slots, beams, _, head_dim = projected.shape
    group_size = heads // kv_heads
    block_m = pad_to_tile(group_size)
    block_n, num_warps, num_stages = 32, 2, 1
    # float32 multiplies without tensor cores, and large tiles of wide heads don't fit in shared memory.
    if has_long_keys and projected.itemsize == 2 and head_dim <= 128:
        block_m = max(block_m, min(64, pad_to_tile(beams * group_size)))
        block_n, num_warps, num_stages = 64, 4, 2
    program_count = slots * triton.cdiv(beams, block_m // group_size) * kv_heads
    split_count = triton.next_power_of_2(triton.cdiv(MIN_PROGRAM_COUNT, program_count)) if has_long_keys else 1
    return LaunchConfig(block_m, block_n, num_warps, num_stages, split_count)


def attend(
    projected: Tensor, heads: int, pool: Tensor, table: Table, prompt: Table | None, bias: Tensor | None, scale: float
) -> Tensor:
    slots, beams, stacked_heads, head_dim = projected.shape
    kv_heads, span, stores_kv = pool.shape[2], table.rows.shape[2], stacked_heads > heads
    has_long_keys = prompt is not None or (not stores_kv and span > _MAX_UNSPLIT_SOURCE_LENGTH)
    config = select_launch_config(projected, heads, kv_heads, has_long_keys)
    out = partial_outputs = projected.new_empty(slots, beams, heads, head_dim)
    partial_lses = None
    if config.split_count > 1:
        partial_lses = out.new_empty(slots * beams * heads, config.split_count, dtype=torch.float32)
        partial_outputs = partial_lses.new_empty(*partial_lses.shape, head_dim)
    tile_count = triton.cdiv(beams, config.block_m // (heads // kv_heads))
    attend_kernel[slots * tile_count * kv_heads, config.split_count](
        projected, pool, *table, *(prompt[:2] if prompt else (None, None)), bias, partial_outputs, partial_lses,
        scale, beams, span, prompt.rows.shape[2] if prompt else 0, 0 if bias is None else len(bias),
        int(stores_kv), heads, kv_heads, head_dim, pad_to_tile(head_dim), config.block_m, config.block_n,
        num_warps=config.num_warps, num_stages=config.num_stages, enable_fp_fusion=True,
    )  # fmt: skip
    if partial_lses is not None:
        merge_splits_kernel[(len(partial_lses),)](
            partial_outputs,
            partial_lses,
            out,
            head_dim,
            pad_to_tile(head_dim),
            config.split_count,
            num_warps=1,
            enable_fp_fusion=True,
        )
    return out
