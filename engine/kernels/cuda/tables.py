"""Extending the block tables by one position."""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.arguments import Table


@triton.jit(do_not_specialize=["beams", "span", "last"])
def extend_kernel(
    rows, lengths, shared, parents, starts, last, free, cursor, positions, beams, span,
    BEAMS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program per slot. Columns that all beams share need no reordering."""
    slot = tl.program_id(0).to(tl.int64)
    beam = tl.arange(0, BEAMS)
    rows += slot * beams * span
    parent = tl.load(parents + slot * beams + beam, beam < beams, 0)
    origin = tl.load(starts + slot)
    in_use = origin >= 0
    position = tl.where(in_use, tl.minimum(tl.load(lengths + slot), span - 1), 0)
    common = tl.minimum(tl.load(shared + slot), position)
    for start in range(common, position, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = (beam < beams)[:, None] & (columns < position)[None, :]
        block = tl.load(rows + parent[:, None] * span + columns[None, :], inside, -1)
        alike = (tl.max(block, 0) == tl.min(tl.where(inside, block, 1 << 30), 0)) & (columns < position)
        common += tl.sum(alike.to(tl.int32), 0)
        tl.debug_barrier()  # every thread has read before any writes
        tl.store(rows + beam[:, None] * span + columns[None, :], block, inside)
    taken = tl.where(in_use, beams, 0)
    first = tl.atomic_add(cursor, taken.to(tl.int64))
    tl.debug_barrier()
    tl.store(rows + beam * span + position, tl.load(free + first + beam, beam < taken, 0), beam < beams)
    tl.store(
        positions + slot * beams + beam, tl.minimum(tl.maximum(origin, 0) + position, last).to(tl.int64), beam < beams
    )
    tl.store(lengths + slot, position + 1)
    tl.store(shared + slot, common)


def extend(past: Table, parents: Tensor, starts: Tensor, last: int, free: Tensor, cursor: Tensor) -> Tensor:
    slots, beams, span = past.rows.shape
    positions, padded = parents.new_empty(slots * beams), max(2, triton.next_power_of_2(beams))
    extend_kernel[(slots,)](
        *past, parents, starts, last, free, cursor, positions, beams, span,
        padded, min(32, max(2, 4096 // padded)), num_warps=1 if beams <= 16 else 8, enable_fp_fusion=True,
    )  # fmt: skip
    return positions
