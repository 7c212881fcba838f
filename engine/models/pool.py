"""The rows that hold a Transformer's keys and values, and the list of those that are free.

Rows are taken from the list on the device, inside the steps. None is ever given back one at a time. When the list runs
low, `reclaim` makes a new one of all the rows that no table names, as a garbage collector would. The host only keeps a
lower bound on what is left, so it never has to wait to find out.
"""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from engine.kernels.arguments import Table
from engine.kernels.memory import Download, large_empty


class Pool:
    def __init__(self, size: int, layers: int, row: Tensor) -> None:
        """`row` is like one layer's keys and values for one position. Row 0 is spare: idle slots write there."""
        self.size = size
        self.layers = large_empty((layers, size + 1, *row.shape), row.dtype, row.device).unbind()
        self.free = row.new_empty(size + 1, dtype=torch.int32)
        self.cursor = row.new_zeros(1, dtype=torch.long)  # the next entry of `free` to take
        self.clear()

    def clear(self) -> None:
        torch.arange(1, self.size + 2, out=self.free)
        self.cursor.zero_()
        self.left = self.size  # a lower bound on the number of free rows
        self._counting: Download | None = None  # how many `reclaim` found
        self._spent = 0  # since then

    def spend(self, count: int) -> None:
        """Note that the device will take up to so many rows."""
        self.left, self._spent = self.left - count, self._spent + count

    def take(self, count: int) -> Tensor:
        rows = self.free.index_select(0, self.cursor + torch.arange(count, device=self.free.device))
        self.cursor += count
        self.spend(count)
        return rows

    def reclaim(self, tables: Iterable[Table]) -> None:
        """Free every row that these tables don't name. `left` shows the gain after `settle`."""
        used = torch.zeros_like(self.free, dtype=torch.uint8)
        used[:1].fill_(1)
        for rows, lengths, _ in tables:
            counts = torch.arange(rows.shape[2], device=rows.device) < lengths[:, None, None]
            used.index_fill_(0, (rows * counts).flatten().long(), 1)
        self.free.copy_(used.argsort(stable=True))
        self.cursor.zero_()
        self._counting, self._spent = Download(self.size + 1 - used.sum(), private=True), 0

    def settle(self) -> None:
        """Learn what the last `reclaim` found. The caller knows that the device is past it."""
        if self._counting is not None:
            self.left, self._counting = int(self._counting.wait()) - self._spent, None


class Pools:
    """One worker's pools, all of one size. They outlive its batches, which take turns with them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pools: dict[Hashable, Pool] = {}

    def get(self, owner: Hashable, layers: int, row: Tensor) -> Pool:
        if owner not in self._pools:
            self._pools[owner] = Pool(self.size, layers, row)
        return self._pools[owner]
