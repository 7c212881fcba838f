"""The best path through a first-order lattice, in O(T·V²)."""

import torch
from torch import Tensor

from engine.errors import WidebeamError
from engine.lattice.frames import Labelling, Lengths, Scores, as_frames, as_tensor, check_scores, unpadded

# The most numbers in one step's [items, V, V]. On a CPU they should fit in its cache.
_MOST_ON_A_CPU, _MOST_ON_A_GPU = 1 << 19, 1 << 23


def viterbi(emissions: Scores, transitions: Scores, lengths: Lengths = None) -> list[Labelling]:
    """For each item, the path with the highest sum of emissions [N, T, V] and transitions [V, V] (from, to).

    Ties go to the lower symbol, from the last frame backwards. If every path is impossible, `log_prob` is -inf.
    """
    emissions, lengths, counts = unpadded("emissions", as_frames("emissions", emissions), lengths)
    items, steps, symbols = emissions.shape
    transitions = as_tensor("transitions", transitions)
    if transitions.shape != (symbols, symbols):
        raise WidebeamError(f"transitions must have the shape [{symbols}, {symbols}], to match the emissions")
    check_scores("transitions", transitions)
    if not steps or not items:
        return [Labelling([], 0.0) for _ in range(items)]
    # Sums are kept in float64. Over many frames, float32 would round away the differences between paths.
    into = transitions.to(emissions.device, torch.float64).T.contiguous()  # (to, from)
    size = max(1, (_MOST_ON_A_CPU if emissions.is_cpu else _MOST_ON_A_GPU) // symbols**2)
    parts = [
        _best_paths(some, into, active) for some, active in zip(emissions.split(size), counts.split(size), strict=True)
    ]
    paths, scores = (torch.cat(columns).tolist() for columns in zip(*parts, strict=True))
    return [
        Labelling(path[:length], score) for path, length, score in zip(paths, lengths.tolist(), scores, strict=True)
    ]


def _best_paths(emissions: Tensor, into: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    # Only the best scores are kept. The way back is worked out again along the one path that needs it.
    best = [emissions[:, 0].double()]
    for t in range(1, emissions.shape[1]):
        reached = (best[-1][:, None] + into).amax(2) + emissions[:, t]
        best.append(torch.where(counts[:, t, None], reached, best[-1]))
    scores, symbol = best[-1].max(1)
    path = [symbol]
    for t in range(emissions.shape[1] - 1, 0, -1):
        path.append(torch.where(counts[:, t], (best[t - 1] + into[path[-1]]).argmax(1), path[-1]))
    return torch.stack(path[::-1], 1), scores
