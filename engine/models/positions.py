"""The position schemes that are computed, not learnt."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


def sinusoids(scheme: str, count: int, width: int) -> Tensor:
    """[count, width], sines then cosines, rounded as each family's own code rounds them."""
    half = width // 2
    if scheme == "m2m100":  # positions count from 2, and the last frequency is exactly 1/10000
        frequencies = torch.exp(torch.arange(half, dtype=torch.float32) * (-math.log(10000) / (half - 1)))
        angles = torch.arange(2, count + 2)[:, None] * frequencies
    else:
        angles = torch.arange(count)[:, None] / 10000 ** (torch.arange(half, dtype=torch.float64) / half)
    return torch.cat([angles.sin(), angles.cos()], 1).float()


def relative_buckets(buckets: int, reach: int, causal: bool) -> Tensor:
    """T5's bucket for each offset (key position minus query position) from -reach to reach.

    Half the buckets hold one short distance each; the rest widen logarithmically up to `reach`.
    Without `causal`, each direction has half of them.
    """
    offsets = torch.arange(-reach, reach + 1)
    if not causal:
        buckets //= 2
    distances = (-offsets).clamp(min=0) if causal else offsets.abs()
    exact = buckets // 2
    spread = torch.log(distances.clamp(min=exact).float() / exact) / math.log(reach / exact) * (buckets - exact)
    bucket = torch.where(distances < exact, distances, (exact + spread.long()).clamp(max=buckets - 1))
    return bucket if causal else bucket + buckets * (offsets > 0)


class Rotary(NamedTuple):
    """Rotary positions (Su et al. 2021). Waves longer than `slow` positions are stretched, and those shorter than
    `fast` are not; between the two, it is a blend. That is Llama 3's scaling, and with `fast` at 0 a linear one."""

    base: float = 10000.0
    stretch: float = 1.0
    fast: float = 0.0
    slow: float = 0.0

    def table(self, count: int, depth: int) -> Tensor:
        """[count, depth], cosines then sines."""
        frequencies = 1 / self.base ** (torch.arange(0, depth, 2, dtype=torch.float32) / depth)
        kept = torch.zeros_like(frequencies)
        if self.fast:
            kept = ((self.slow * frequencies / (2 * math.pi) - 1) / (self.slow / self.fast - 1)).clamp(0, 1)
        angles = torch.arange(count)[:, None] * ((1 - kept) * frequencies / self.stretch + kept * frequencies)
        return torch.cat([angles.cos(), angles.sin()], 1)
