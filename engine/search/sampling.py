"""Sampling, with a lane per sample. Its noise is a hash of the seed, the source, the lane and the step."""

import hashlib
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine import kernels
from engine.kernels import top_k
from engine.kernels.memory import upload
from engine.models.slots import compact
from engine.search.rules import Rule
from engine.search.selection import Selector
from engine.search.state import Arrivals, Prefixes

_BLOCK = 128
_MASK = (1 << 32) - 1


class Sampler(Selector):
    def __init__(self, rule: Rule, rows: int, device: torch.device) -> None:
        super().__init__(rule)
        self.keys = torch.zeros(rows, 1, dtype=torch.long, device=device)

    def admit(self, arrivals: Arrivals) -> None:
        rows = enumerate(zip(arrivals.seeds, arrivals.requests, strict=True))
        texts = (f"{seed} {row % self.rule.settings.B} {list(request.source)}" for row, (seed, request) in rows)
        keys = [[int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())] for text in texts]
        self.keys[arrivals.rows] = upload(np.array(keys, np.int64), self.keys.device)

    def propose(self, best: Tensor, scores: Tensor, beam: Prefixes) -> Tensor:
        settings, rows = self.rule.settings, scores[:, 0]
        tokens = None
        if 0 < settings.top_k < rows.shape[1]:
            rows, tokens, _ = top_k(rows, settings.top_k)
        weights = (rows if settings.temperature == 1 else rows / settings.temperature).softmax(1, dtype=torch.float32)
        if settings.top_p < 1:
            weights = weights * (weights >= _nucleus_floor(weights, settings.top_p))
            weights = weights / weights.sum(1, keepdim=True) if settings.epsilon else weights
        if settings.epsilon:  # the likeliest token always stays
            weights = weights * (weights >= weights.amax(1, keepdim=True).clamp(max=settings.epsilon))
        drawn = self._draw(weights, beam.step)
        return (drawn if tokens is None else tokens.gather(1, drawn))[:, :, None]

    def _draw(self, weights: Tensor, step: Tensor) -> Tensor:
        """[N, 1], by a race among blocks of tokens and then one within the winning block.

        A race needs a random number per runner, so two small ones are cheaper than one large one. And unlike a
        cumulative sum, it is all but immune to the rounding that differs between batches.
        """
        size = weights.shape[1]
        blocks = F.pad(weights, (0, -size % _BLOCK)).view(len(weights), -1, _BLOCK)
        counters = torch.arange(_BLOCK + math.ceil(size / _BLOCK), device=weights.device)
        keys = self.keys[: len(weights)]
        hashed = _mix(_mix(_mix(_mix(step) ^ (keys & _MASK)) ^ (keys >> 32)) ^ _mix(counters + 1))
        waits = -torch.log((hashed.double() + 0.5) / (_MASK + 1))
        block = (blocks.sum(2) / waits[:, _BLOCK:]).argmax(1, keepdim=True)
        inside = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
        return (block * _BLOCK + (inside / waits[:, :_BLOCK]).argmax(1, keepdim=True)).clamp(max=size - 1)

    def keep(self, rows: Tensor) -> None:
        compact(rows, self.keys)


def _mix(x: Tensor) -> Tensor:
    """Scramble 32-bit numbers."""
    for factor in (0x21F0AAAD, 0x735A2D97):
        x = (x ^ (x >> 15)) * factor & _MASK
    return x ^ (x >> 15)


def _nucleus_floor(weights: Tensor, mass: float) -> Tensor:
    """[N, 1]: the least probability in the smallest set of likeliest tokens that has this mass."""
    if not kernels.runs_on_host(weights):
        return _floor_among(weights.sort(1, descending=True).values, mass)
    # On a CPU it pays to look at the values: the few likeliest tokens nearly always suffice.
    top = top_k(weights, min(32, weights.shape[1]))[0]
    floor = _floor_among(top, mass)
    if len(flat := (top.sum(1) < mass).nonzero()[:, 0]):
        ascending = weights[flat].numpy()
        ascending.sort(1)
        floor[flat] = _floor_among(torch.from_numpy(ascending).flip(1), mass)
    return floor


def _floor_among(descending: Tensor, mass: float) -> Tensor:
    short = (descending.cumsum(1) < mass).sum(1, keepdim=True)
    return descending.gather(1, short.clamp(max=descending.shape[1] - 1))
