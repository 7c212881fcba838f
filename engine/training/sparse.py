"""A feed-forward block that skips the zeros after its ReLU, for training on a CPU.

In T5 about 4% of those values are not zero. Five of the block's six matrix products, all but the first, need only them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.models.layers import Linear
from engine.models.transformer import FeedForward, Stack

_WIDE = 1024  # in a narrower block, finding the zeros costs what it saves
_SPARSE = 0.2  # with a greater share of values, the dense products are quicker


def skip_zeros(network: nn.Module) -> None:
    """The parameters and their names stay as they are."""
    for stack in [module for module in network.modules() if isinstance(module, Stack)]:
        for place, block in enumerate(stack.blocks):
            is_relu = isinstance(block, FeedForward) and block.project.activation == "relu" and not block.project.gated
            if is_relu and stack.config.hidden >= _WIDE:
                stack.blocks[place] = SparseFeedForward(block.project, block.out)  # type: ignore[arg-type]


class SparseFeedForward(nn.Module):
    def __init__(self, project: Linear, out: Linear) -> None:
        super().__init__()
        self.project, self.out = project, out

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        hidden = self.project(x)
        if not torch.is_grad_enabled() or hidden.count_nonzero() > _SPARSE * hidden.numel():
            return self.out(hidden)
        y = _Products.apply(hidden.detach(), x, self.project.weight, self.project.bias, self.out.weight)
        return y if self.out.bias is None else y + self.out.bias


class _Products(torch.autograd.Function):
    """`hidden @ second.T`, where `hidden` is `relu(x @ first.T + bias)`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, x: Tensor, first: Tensor, bias: Tensor | None, second: Tensor) -> Tensor:
        rows, units = hidden.nonzero().T.contiguous()
        values, by_unit = hidden[rows, units], second.T.contiguous()
        ctx.save_for_backward(x, first, by_unit, rows, units, values)
        return _sums(by_unit, units, values, rows, len(x))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, first, by_unit, rows, units, values = ctx.saved_tensors
        dy = upstream[0].contiguous()
        # For each value, the dot product of its row of `dy` with its unit's weights.
        starts = torch.searchsorted(rows, torch.arange(len(x)))
        slopes = torch.ops.aten._embedding_bag_per_sample_weights_backward(dy, by_unit, units, starts, rows, 0)
        ordered, order = units.sort(stable=True)
        return (
            None,
            _sums(first, units, slopes, rows, len(x)),
            _sums(x, rows[order], slopes[order], ordered, len(first)),
            slopes.new_zeros(len(first)).index_add_(0, units, slopes) if ctx.needs_input_grad[3] else None,
            _sums(dy, rows[order], values[order], ordered, len(first)).T,
        )


def _sums(table: Tensor, indices: Tensor, factors: Tensor, owners: Tensor, count: int) -> Tensor:
    """For each of `count` owners, the sum of its factors times their rows of the table. `owners` ascends."""
    starts = torch.searchsorted(owners, torch.arange(count))
    return F.embedding_bag(indices, table.detach(), starts, mode="sum", per_sample_weights=factors)
