"""The definition of each kernel, in plain torch. Runs on any device and type, and under autograd.

Shapes: N sentences, B beams each, T positions, and H heads of queries that share G heads of keys and values, all
of width D. A layer's projections are stacked as H + 2G heads: the queries, the keys and the values.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.arguments import Rotation, Table

HAS_FUSED_STEP = False

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's k largest values in float32, their columns, and the row's log-sum-exp.

    Equal values come in column order. A row with NaN has a log-sum-exp that is not finite.
    """
    x = x.float()
    # torch.topk leaves ties open, so rank on integers that order like (value, -column).
    bits = (x + 0.0).view(torch.int32)
    keys = (torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() << 32) - torch.arange(x.shape[1], device=x.device)
    columns = keys.topk(k).indices
    return x.gather(1, columns), columns, x.logsumexp(1)


def embed(tokens: Tensor, table: Tensor, scale: float, position_table: Tensor | None, positions: Tensor) -> Tensor:
    """Each token's embedding times `scale`, plus that of its position."""
    x = F.embedding(tokens, table)
    x = x if scale == 1 else x * scale
    return x if position_table is None else x + position_table.index_select(0, positions)


def add_norm(x: Tensor, delta: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """The float32 sum `x + delta`, and its layer norm in the type of `weight`. With no bias, its RMS norm."""
    x = x.float() if delta is None else x.float() + delta
    if bias is None:
        normed = F.rms_norm(x, weight.shape, weight.float(), eps)
    else:
        normed = F.layer_norm(x, weight.shape, weight.float(), bias.float(), eps)
    return x, normed.to(weight.dtype)


def activate(hidden: Tensor, activation: str, gated: bool) -> Tensor:
    """Apply `activation` to [rows, width]. If `gated`, apply it to the first half, and multiply by the second."""
    if not gated:
        return ACTIVATIONS[activation](hidden)
    gate, value = hidden.chunk(2, 1)
    return ACTIVATIONS[activation](gate) * value


def mix(logits: Tensor, weight: float, others: Tensor) -> Tensor:
    """log(`weight` × softmax(logits) + softmax(others)) for each row, in float32. It joins the members of an ensemble.

    Adding probabilities is several times faster than adding in log space. The price is that no result is below -87.
    """
    total = others.softmax(1, dtype=torch.float32).add_(logits.softmax(1, dtype=torch.float32), alpha=weight)
    return total.clamp_(min=torch.finfo(torch.float32).tiny).log_()


def rotate(projected: Tensor, heads: int, rotation: Rotation) -> Tensor:
    """Turn the queries and keys in [rows, H + 2G, D] by their positions. The argument may be overwritten."""
    groups, norms = (projected.shape[1] - heads) // 2, (rotation.query_norm, rotation.key_norm)
    *turned, values = projected.float().split([heads, groups, groups], 1)
    cosines, sines = rotation.table[rotation.positions].float()[:, None].chunk(2, 2)
    for index, (x, norm) in enumerate(zip(turned, norms, strict=True)):
        low, high = (x if norm is None else F.rms_norm(x, norm.shape, norm.float(), rotation.eps)).chunk(2, 2)
        turned[index] = torch.cat([low * cosines - high * sines, high * cosines + low * sines], 2)
    return torch.cat([*turned, values], 1).to(projected.dtype)


def extend(past: Table, parents: Tensor, starts: Tensor, last: int, free: Tensor, cursor: Tensor) -> Tensor:
    """Give each beam its parent's past and one new pool row, in place. Returns each beam's position [N × B].

    The new rows are taken from the list `free`, at `cursor` [1]. Positions count from `starts` [N], and never pass
    `last`. An empty slot starts at -1: it takes no rows, and stays at position 0 on row 0. A slot that has filled its
    table stays in the last column.
    """
    slots, beams, span = past.rows.shape
    position = past.lengths.clamp(max=span - 1).long() * (starts >= 0)
    rows = past.rows.gather(1, parents[:, :, None].expand(-1, -1, span))
    alike = (rows == rows[:, :1]).all(1) & (torch.arange(span, device=rows.device) < position[:, None])
    takes = (starts >= 0)[:, None].expand(slots, beams).flatten()
    new = free[cursor + takes.cumsum(0) - 1] * takes
    past.rows.copy_(rows.scatter_(2, position[:, None, None].expand(-1, beams, 1), new.view(slots, beams, 1)))
    past.lengths.copy_(position + 1)
    past.shared.copy_(alike.sum(1))
    cursor += takes.sum()
    return (starts + position).clamp(0, last).repeat_interleave(beams)


def store_rows(pool: Tensor, rows: Tensor, values: Tensor) -> None:
    """Write keys and values [count, 2G or H + 2G, D] to these int32 rows of a pool."""
    pool.index_put_((rows,), values[:, -2 * pool.shape[2] :].unflatten(1, (2, -1)).to(pool.dtype))


def attend(
    projected: Tensor, heads: int, pool: Tensor, table: Table, prompt: Table | None, bias: Tensor | None, scale: float
) -> Tensor:
    """Attention over the rows of a pool of keys and values that a table names. Returns [N, B, H, D].

    projected  [N, B, H or H + 2G, D]  the queries; and any keys and values of the last position, which are stored
    pool       [rows, 2, G, D]         keys and values
    prompt     rows [N, 1, P]          that come before the table's, for all beams
    bias       [R, H]                  float32, for each distance back from the last position; the last serves the rest
    """
    lengths, query = table.lengths.long(), projected[:, :, :heads]
    if projected.shape[2] > heads:
        newest = table.rows.gather(2, (lengths - 1)[:, None, None].expand(-1, table.rows.shape[1], 1))
        store_rows(pool, newest.flatten(), projected.flatten(0, 1))
    scores, values = [], []
    for rows, counts, _ in [table] if prompt is None else [prompt, table]:
        span = max(int(counts.max()), 1)
        unused = torch.arange(span, device=pool.device) >= counts[:, None]  # [N, T]
        keys, some = pool[rows[:, :, :span]].masked_fill_(unused[:, None, :, None, None, None], 0).unbind(3)
        products = torch.einsum("nbgqd,nbtgd->nbgqt", query.unflatten(2, (pool.shape[2], -1)), keys).flatten(2, 3)
        scores.append((products.float() * scale).masked_fill(unused[:, None, None], -torch.inf))  # [N, B, H, T]
        values.append(some)
    if bias is not None:
        distances = lengths[:, None] - 1 - torch.arange(span, device=pool.device)
        scores[-1] = scores[-1] + bias[distances.clamp(0, len(bias) - 1)].transpose(1, 2)[:, None]
    weights = torch.cat(scores, 3).softmax(3).to(query.dtype).unflatten(2, (pool.shape[2], -1))
    parts = zip(weights.split([each.shape[3] for each in scores], 4), values, strict=True)
    return torch.stack([torch.einsum("nbgqt,nbtgd->nbgqd", *pair) for pair in parts]).sum(0).flatten(2, 3)


def attend_within(
    projected: Tensor, heads: int, lengths: Sequence[int], ends: Tensor, causal: bool, bias: Tensor | None, scale: float
) -> Tensor:
    """Each token of several sequences attends to its own, or if `causal` to those up to itself. Returns [rows, H, D].

    The sequences lie end to end in `projected` [rows, H + 2G, D], and `ends` is the running sum of their lengths.
    `bias` [2R + 1, H] is float32, for each distance from -R to R of the key back from the query. It is never causal.
    """
    parts, groups = [], (projected.shape[1] - heads) // 2
    for rows in projected.split(list(lengths)):
        mask = None
        if bias is not None:
            positions, reach = torch.arange(len(rows), device=rows.device), len(bias) // 2
            mask = bias[(positions[:, None] - positions).clamp(-reach, reach) + reach].permute(2, 0, 1).to(rows.dtype)
        query, keys, values = rows.transpose(0, 1)[None].split([heads, groups, groups], 1)
        mixed = F.scaled_dot_product_attention(
            query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=groups < heads
        )
        parts.append(mixed[0].transpose(0, 1))
    return torch.cat(parts)
