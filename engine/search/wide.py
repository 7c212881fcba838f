"""The best continuations of a wide beam, found among all its beams at once.

Keeping each beam's own B best would give B² candidates. But the best C of all lie in the C blocks of tokens that have
the highest maxima, so one pass over the scores finds those blocks, and only they are looked into.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels import top_k

_BLOCK = 64  # tokens


class Shortlist(NamedTuple):
    """W continuations of each sentence, ordered by beam and then by token. All are [N, W]."""

    parents: Tensor
    tokens: Tensor
    real: Tensor  # False in the places that only fill out the shape


def best_blocks(scores: Tensor, offsets: Tensor, count: int) -> Shortlist:
    """A shortlist that has the `count` highest of scores [N, B, V] plus offsets [N, B]."""
    size = scores.shape[2]
    block = min(_BLOCK, size)
    peaks = _get_block_maxima(scores, block)
    sums = (peaks + offsets[:, :, None]).nan_to_num_(-torch.inf, -torch.inf, -torch.inf).flatten(1)
    blocks = _find_top_indices(sums, count)[:, :, None]
    tokens = (blocks % peaks.shape[2] * block + torch.arange(block, device=scores.device)).flatten(1)
    parents = (blocks // peaks.shape[2]).expand(-1, -1, block).flatten(1)
    return Shortlist(parents, tokens.clamp(max=size - 1), tokens < size)


def _get_block_maxima(scores: Tensor, block_size: int) -> Tensor:
    maxima = scores.unfold(-1, block_size, block_size).amax(-1)
    if remainder := scores.shape[-1] % block_size:
        maxima = torch.cat([maxima, scores[..., -remainder:].amax(-1, keepdim=True)], -1)
    return maxima


def _find_top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the ascending indices of the `count` highest scores [N, W]. A long row is narrowed by blocks first."""
    width = scores.shape[1]
    if width <= 2 * count * _BLOCK:
        return top_k(scores, min(count, width))[1].sort(1).values
    blocks = _find_top_indices(_get_block_maxima(scores, _BLOCK), count)
    indices = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=scores.device)).flatten(1)
    candidates = scores.gather(1, indices.clamp(max=width - 1)).masked_fill_(indices >= width, -torch.inf)
    return indices.gather(1, _find_top_indices(candidates, count))
