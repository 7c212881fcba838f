"""Connectionist temporal classification (Graves et al. 2006): a labelling's probability sums over its alignments."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.errors import WidebeamError, check_integer, check_parallel
from engine.lattice.frames import Labelling, Lengths, Scores, as_frames, unpadded, whole_numbers

Labels = Sequence[Sequence[int]] | Tensor | np.ndarray

MAX_ENUMERATED = 1_000_000  # V^T, per item
MAX_ALIGNED = 4_000_000_000  # items × frames × states. `ctc_align` keeps one byte for each

_TOLERANCE = 0.05  # how far the log of a frame's total may be from 0. Rounding to bfloat16 moves it by less


@dataclass(frozen=True, slots=True)
class Enumeration:
    log_prob: float
    count: int  # the number of alignments


def ctc_collapse(alignment: Iterable[Any], blank: Any = 0) -> Any:
    """Merge repeats, then drop blanks. A string gives a string: "hh_e_ll_lo" with blank "_" is "hello"."""
    symbols = alignment.tolist() if isinstance(alignment, Tensor | np.ndarray) else alignment
    if isinstance(alignment, str) and blank == 0:
        blank = "_"
    kept = [symbol for symbol, _ in itertools.groupby(symbols) if symbol != blank]
    return "".join(kept) if isinstance(alignment, str) else kept


def ctc_frames(log_probs: Scores, lengths: Lengths, blank: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `unpadded`, with padding made a certain blank, which changes no labelling's probability."""
    log_probs = as_frames("log_probs", log_probs)
    if log_probs.numel() and not _sums_to_one(log_probs[0, 0]) and _sums_to_one(log_probs[0, :, 0]):
        raise WidebeamError(
            f"log_probs of shape {list(log_probs.shape)} sums to 1 along its middle axis, but must be [N, T, V] and "
            "sum to 1 along the last: if it is [N, V, T], pass log_probs.swapaxes(1, 2)"
        )
    log_probs, lengths, counts = unpadded("log_probs", log_probs, lengths)
    check_integer("blank", blank, 0, log_probs.shape[2] - 1)
    if (wrong := counts & ~_sums_to_one(log_probs)).any():
        item, frame = wrong.nonzero()[0].tolist()
        raise WidebeamError(
            f"the probabilities of frame {frame} of item {item} sum to {log_probs[item, frame].exp().sum():.3g}, "
            "not 1: pass logits.log_softmax(-1) or probabilities.log(), with lengths if some frames are padding"
        )
    others = torch.arange(log_probs.shape[2], device=log_probs.device) != blank
    return log_probs.masked_fill_(~counts[:, :, None] & others, -torch.inf), lengths, counts


def _sums_to_one(log_probs: Tensor) -> Tensor:
    return log_probs.logsumexp(-1).abs() <= _TOLERANCE


def ctc_greedy(log_probs: Scores, lengths: Lengths = None, blank: int = 0) -> list[Labelling]:
    """The labelling of the likeliest alignment, with that one alignment's log-probability."""
    scores, paths = ctc_frames(log_probs, lengths, blank)[0].max(2)
    totals = scores.double().sum(1).tolist()
    return [Labelling(ctc_collapse(path, blank), total) for path, total in zip(paths.tolist(), totals, strict=True)]


def ctc_log_prob(log_probs: Scores, labels: Labels, lengths: Lengths = None, blank: int = 0) -> list[float]:
    """log P(labels | x) by the forward algorithm; -inf where the labels don't fit in the frames."""
    graph = _Graph(log_probs, labels, lengths, blank)
    return graph.forward(lambda ways: ways.logsumexp(0)).logsumexp(1).tolist()


def ctc_align(log_probs: Scores, labels: Labels, lengths: Lengths = None, blank: int = 0) -> list[Labelling]:
    """Forced alignment: the likeliest symbol for each frame, among the alignments of the labels."""
    graph = _Graph(log_probs, labels, lengths, blank)
    if (size := graph.symbols.numel() * graph.log_probs.shape[1]) > MAX_ALIGNED:
        raise WidebeamError(
            f"items × frames × states is {size:,}, over the limit of {MAX_ALIGNED:,}: align less at once"
        )
    moves = []  # for each frame, how many states back the best way into each state came from

    def best_way(ways: Tensor) -> Tensor:
        scores = ways.amax(0)
        moved = ways[0] != scores
        moves.append(moved.to(torch.uint8) + (moved & (ways[1] != scores)))
        return scores

    scores, state = graph.forward(best_way).max(1)
    if scores.isneginf().any():
        item = int(scores.isneginf().nonzero()[0])
        raise WidebeamError(f"item {item} has no possible alignment of its labels in {int(graph.lengths[item])} frames")
    states = [state[:, None]]
    for move in moves[:0:-1]:
        states.append(states[-1] - move.gather(1, states[-1]))
    paths = graph.symbols.gather(1, torch.cat(states[::-1], 1)).tolist()
    return [Labelling(p[:n], s) for p, n, s in zip(paths, graph.lengths.tolist(), scores.tolist(), strict=True)]


def ctc_enumerate(log_probs: Scores, labels: Labels, lengths: Lengths = None, blank: int = 0) -> list[Enumeration]:
    """`ctc_log_prob` straight from the definition, by trying all V^T paths. For teaching and for checking."""
    graph = _Graph(log_probs, labels, lengths, blank)
    symbols, results = graph.log_probs.shape[2], []
    if symbols ** min(longest := max(graph.lengths.tolist(), default=0), 64) > MAX_ENUMERATED:
        raise WidebeamError(f"{symbols}^{longest} paths are over the limit of {MAX_ENUMERATED:,}: use ctc_log_prob")
    for scores, wanted, length in zip(
        graph.log_probs.cpu().double(), graph.labels, graph.lengths.tolist(), strict=True
    ):
        paths = [p for p in itertools.product(range(symbols), repeat=length) if ctc_collapse(p, blank) == wanted]
        each = scores[torch.arange(length), torch.tensor(paths, dtype=torch.long).view(len(paths), length)].sum(1)
        results.append(Enumeration(float(each.logsumexp(0)), len(paths)))
    return results


class _Graph:
    """The S states of each labelling: its labels, with a blank before, between and after them."""

    def __init__(self, log_probs: Scores, labels: Labels, lengths: Lengths, blank: int) -> None:
        self.log_probs, self.lengths, _ = ctc_frames(log_probs, lengths, blank)
        items, _, size = self.log_probs.shape
        check_parallel("log_probs", items, "labels", len(labels))
        self.labels = []
        for item, given in enumerate(labels):
            row = whole_numbers(given, size)
            if row is None or blank in row:
                raise WidebeamError(f"the labels of item {item} must be a list of ids below {size}, without the blank")
            self.labels.append(row)
        self.symbols = self.lengths.new_full((items, 2 * max(map(len, self.labels), default=0) + 1), blank)
        for states, row in zip(self.symbols, self.labels, strict=True):
            states[1 : 2 * len(row) : 2] = torch.tensor(row, dtype=torch.long)
        self.last = self.lengths.new_tensor([2 * len(row) for row in self.labels])[:, None]
        # A blank may be skipped, except between two of the same label.
        self.no_skip = self.symbols == F.pad(self.symbols, (2, 0), value=blank)[:, :-2]

    def ways(self, scores: Tensor) -> Tensor:
        """[3, N, S]: reaching each state by staying, by moving on one, and by skipping a blank."""
        before = F.pad(scores, (2, 0), value=-torch.inf)
        return torch.stack([scores, before[:, 1:-1], before[:, :-2].masked_fill(self.no_skip, -torch.inf)])

    def forward(self, combine: Callable[[Tensor], Tensor]) -> Tensor:
        """The scores [N, S] of the states on which an alignment can end: the last label, and the blank after it.

        `combine` makes one score of the three `ways`. Sums are in float64, since float32 drifts over many frames.
        """
        scores = self.log_probs.new_full(self.symbols.shape, -torch.inf, dtype=torch.float64)
        scores[:, 0] = 0
        for frame in self.log_probs.unbind(1):
            scores = combine(self.ways(scores)) + frame.gather(1, self.symbols)
        states = torch.arange(scores.shape[1], device=scores.device)
        return scores.masked_fill((states > self.last) | (states < self.last - 1), -torch.inf)
