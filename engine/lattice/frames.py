"""What the lattice searches take and return."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import WidebeamError

Scores = Tensor | np.ndarray
Lengths = Tensor | np.ndarray | Sequence[int] | None


@dataclass(frozen=True, slots=True)
class Labelling:
    tokens: list[int]
    log_prob: float


def as_tensor(name: str, scores: Scores) -> Tensor:
    """The scores as a tensor of float32 or float64. It may share the caller's memory, so it must not be changed."""
    if isinstance(scores, np.ndarray) and scores.dtype.kind in "fiu":
        # torch takes only arrays that are writable, in this machine's byte order, and not reversed.
        scores = torch.from_numpy(np.array(scores, np.float32 if scores.itemsize <= 4 else np.float64, order="C"))
    if not isinstance(scores, Tensor) or scores.is_complex():
        kind = getattr(scores, "dtype", type(scores).__name__)
        raise WidebeamError(f"{name} must be a tensor or a NumPy array of real numbers, not {kind}")
    return scores.detach().to(torch.promote_types(scores.dtype, torch.float32))


def as_frames(name: str, scores: Scores) -> Tensor:
    scores = as_tensor(name, scores)
    if scores.dim() != 3 or not scores.shape[2]:
        advice = f": for one item, pass {name}[None]" if scores.dim() == 2 else ""
        raise WidebeamError(f"{name} must have the shape [N, T, V], not {list(scores.shape)}{advice}")
    return scores


def whole_numbers(values: object, below: int) -> list[int] | None:
    """A list, array or tensor of whole numbers from 0 to `below` - 1 as a list, or None if it is anything else."""
    if not isinstance(values, Tensor | np.ndarray | Sequence) or getattr(values, "ndim", 1) != 1:
        return None
    listed = values if isinstance(values, Sequence) else values.tolist()
    numbers: list[Any] = [x.tolist() if isinstance(x, Tensor) else x for x in listed]
    return list(map(int, numbers)) if all(isinstance(x, Integral) and 0 <= int(x) < below for x in numbers) else None


def check_scores(name: str, scores: Tensor) -> None:
    if (scores.isnan() | scores.isposinf()).any():
        raise WidebeamError(f"{name} has NaN or +inf")


def unpadded(name: str, scores: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor, Tensor]:
    """A copy of the scores [N, T, V] with their padding zeroed, the lengths [N], and which frames count [N, T]."""
    items, steps, _ = scores.shape
    numbers = [steps] * items if lengths is None else whole_numbers(lengths, steps + 1)
    if numbers is None or len(numbers) != items:
        raise WidebeamError(f"lengths must be {items} whole numbers from 0 to {steps}, one per item of {name}")
    lengths = torch.tensor(numbers, dtype=torch.long, device=scores.device)
    counts = torch.arange(steps, device=scores.device) < lengths[:, None]
    scores = scores.masked_fill(~counts[:, :, None], 0)
    check_scores(name, scores)
    return scores, lengths, counts
