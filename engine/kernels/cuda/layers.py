"""The residual sum and its norm, activations, and rotary positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.arguments import Rotation

_ACTIVATION_BLOCK_SIZE = 1024


@triton.jit
def add_norm_kernel(x, delta, weight, bias, summed, normed, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if delta is not None:
        row += tl.load(delta + at, inside, 0.0).to(tl.float32)
    tl.store(summed + at, row, inside)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row, 0) / WIDTH, 0.0)
    row = row / tl.sqrt(tl.sum(row * row, 0) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(normed + at, row.to(normed.dtype.element_ty), inside)


def add_norm(x: Tensor, delta: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    summed, normed = x.new_empty(rows, width, dtype=torch.float32), weight.new_empty(rows, width)
    delta = None if delta is None else delta.contiguous()
    add_norm_kernel[(rows,)](
        x.contiguous(),
        delta,
        weight,
        bias,
        summed,
        normed,
        eps,
        width,
        triton.next_power_of_2(width),
        enable_fp_fusion=True,
    )
    return summed, normed


@triton.jit
def activate_kernel(
    hidden, out, ACTIVATION: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """One program per row and block of output columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inputs = hidden + row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(inputs, columns < WIDTH, 0.0).to(tl.float32)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh z) / 2 is the sigmoid of 2z
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(ACTIVATION == "silu")
        x *= tl.sigmoid(x)
    if GATED:
        x *= tl.load(inputs + WIDTH, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x.to(out.dtype.element_ty), columns < WIDTH)


def activate(hidden: Tensor, activation: str, gated: bool) -> Tensor:
    row_count = len(hidden)
    width = hidden.shape[1] // 2 if gated else hidden.shape[1]
    out = hidden.new_empty(row_count, width)
    activate_kernel[row_count, triton.cdiv(width, _ACTIVATION_BLOCK_SIZE)](
        hidden.contiguous(), out, activation, gated, width, _ACTIVATION_BLOCK_SIZE, enable_fp_fusion=True
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["positions"])
def rotate_kernel(
    projected, table, positions, query_norm, key_norm, eps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per token."""
    row = tl.program_id(0).to(tl.int64)
    head, index = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS + KEY_HEADS) & (index < HALF)
    at = projected + (row * (HEADS + 2 * KEY_HEADS) + head) * (2 * HALF) + index
    low, high = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if query_norm is not None:
        factor = 1 / tl.sqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= factor * _weights(query_norm + index, key_norm + index, index < HALF, head < HEADS)
        high *= factor * _weights(query_norm + HALF + index, key_norm + HALF + index, index < HALF, head < HEADS)
    angles = table + tl.load(positions + row) * (2 * HALF) + index
    cosines, sines = (
        tl.load(angles, index < HALF, 0.0).to(tl.float32),
        tl.load(angles + HALF, index < HALF, 0.0).to(tl.float32),
    )
    tl.store(at, (low * cosines - high * sines).to(projected.dtype.element_ty), inside)
    tl.store(at + HALF, (high * cosines + low * sines).to(projected.dtype.element_ty), inside)


@triton.jit
def _weights(for_queries, for_keys, inside, is_query):
    return tl.where(is_query, tl.load(for_queries, inside, 0.0), tl.load(for_keys, inside, 0.0)).to(tl.float32)


def rotate(projected: Tensor, heads: int, rotation: Rotation) -> Tensor:
    rows, stacked, depth = projected.shape
    key_heads = (stacked - heads) // 2
    sizes = triton.next_power_of_2(heads + key_heads), triton.next_power_of_2(depth // 2)
    rotate_kernel[(rows,)](projected, *rotation, heads, key_heads, depth // 2, *sizes, enable_fp_fusion=True)
    return projected
