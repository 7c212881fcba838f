"""CTC prefix beam search: each of B labellings sums over all of its alignments that stayed in the beam."""

import numpy as np
import torch
from torch import Tensor

from engine.errors import check_integer
from engine.kernels import top_k
from engine.kernels.alignments import total_log_prob
from engine.lattice.ctc import ctc_frames
from engine.lattice.frames import Labelling, Lengths, Scores
from engine.search.settings import MAX_B

_ODD = -0x61C8864680B583EB  # any large odd number
_REBASE_EVERY = 32  # frames


@torch.inference_mode()
def ctc_beam_search(log_probs: Scores, lengths: Lengths = None, B: int = 8, blank: int = 0) -> list[list[Labelling]]:
    """For each item of log_probs [N, T, V], up to B distinct labellings with their log P(y|x), best first."""
    check_integer("B", B, 1, MAX_B)
    log_probs, lengths, _ = ctc_frames(log_probs, lengths, blank)
    log_probs = log_probs.float()
    items, steps, symbols = log_probs.shape
    if not items:
        return []
    # A prefix loses at most B of its extensions to merging or to a repeat, so the best 2B + 1 labels are enough.
    labels = log_probs.index_fill(2, torch.tensor([blank], device=log_probs.device), -torch.inf)
    label_scores, label_ids, _ = top_k(labels, min(2 * B + 1, symbols))  # [N, T, K]

    prefixes = _Prefixes(items, B, blank, log_probs.device)
    moves = []
    for t in range(steps):
        moves.append(prefixes.advance(log_probs[:, t], label_scores[:, t], label_ids[:, t]))
        if t % _REBASE_EVERY == 0:
            prefixes.rebase()

    slots = torch.arange(B, device=log_probs.device).expand(items, B)
    emitted = slots.new_empty(items, B, steps)
    for t in reversed(range(steps)):
        parents, tokens = moves[t]
        emitted[:, :, t], slots = tokens.gather(1, slots), parents.gather(1, slots)
    totals = prefixes.total + prefixes.offset
    beams = zip(log_probs, lengths.tolist(), emitted.cpu().numpy(), totals.tolist(), strict=True)
    return [_rescored(frames[:length], rows, kept, blank) for frames, length, rows, kept in beams]


def _rescored(frames: Tensor, emitted: np.ndarray, totals: list[float], blank: int) -> list[Labelling]:
    """One item's labellings. On speech the beam loses about two thirds of each one's alignments, and unevenly enough
    to misorder them, so each is scored again over all of its alignments."""
    used = np.union1d(emitted[emitted >= 0], [blank])
    probabilities = frames[:, torch.from_numpy(used)].cpu().double().exp().contiguous().numpy()
    found = []
    for row, kept in zip(emitted, totals, strict=True):
        if kept > -torch.inf:
            tokens = row[row >= 0]
            states = np.full(2 * len(tokens) + 1, blank)
            states[1::2] = tokens
            whole = total_log_prob(probabilities, np.searchsorted(used, states).astype(np.uint32))
            found.append(Labelling(tokens.tolist(), max(whole, kept)))  # `kept` stands if that underflows
    return sorted(found, key=lambda labelling: -labelling.log_prob)


class _Prefixes:
    """The beam. All tensors are [N, B]. A prefix is known by a 64-bit hash of its labels."""

    def __init__(self, items: int, width: int, blank: int, device: torch.device) -> None:
        self.blank = blank
        self.total = torch.full((items, width), -torch.inf, dtype=torch.float32, device=device)
        self.offset = torch.zeros(items, 1, dtype=torch.float64, device=device)  # what `rebase` has taken off
        self.total[:, 0] = 0
        self.in_blank = self.total.clone()  # the alignments that end in a blank
        self.in_label = torch.full_like(self.total, -torch.inf)  # and the others
        self.last = torch.full((items, width), blank, device=device)
        self.name = torch.ones_like(self.last)
        self.parent_name = torch.zeros_like(self.last)

    def rebase(self) -> None:
        """Bring the best score back to 0, where float32 can still tell close prefixes apart."""
        best = self.total.amax(1, keepdim=True)
        self.offset += best
        self.total, self.in_blank, self.in_label = self.total - best, self.in_blank - best, self.in_label - best

    def advance(self, frame: Tensor, label_scores: Tensor, label_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Take in one frame [N, V]. Returns each new slot's old slot, and the label that it added or -1."""
        width, choices = self.last.shape[1], label_ids.shape[1]
        repeat = frame.gather(1, self.last)

        # Each prefix stays as it is by a blank or a repeat, and is also reached from its parent if that is in the beam.
        names = self.name.masked_fill(self.total.isneginf(), -1)
        has_parent, parent = (self.parent_name[:, :, None] == names[:, None]).max(2)
        has_parent &= names != -1
        doubled = self.last.gather(1, parent) == self.last  # a label follows itself only across a blank
        inflow = torch.where(doubled, self.in_blank.gather(1, parent), self.total.gather(1, parent))
        in_label = torch.logaddexp(self.in_label, inflow.masked_fill(~has_parent, -torch.inf)) + repeat
        in_blank = self.total + frame[:, self.blank, None]

        # The new prefixes [N, B, K], leaving out those that were just counted.
        same = self.last[:, :, None] == label_ids[:, None]
        grown = torch.where(same, self.in_blank[:, :, None], self.total[:, :, None]) + label_scores[:, None]
        offered, column = same.max(2)
        counted = torch.zeros_like(repeat).masked_fill_(has_parent & offered, -torch.inf)
        grown = grown.flatten(1).scatter_add_(1, parent * choices + column, counted)

        self.total, picks, _ = top_k(torch.cat([torch.logaddexp(in_blank, in_label), grown], 1), width)
        stays, place = picks < width, (picks - width).clamp(min=0)
        slots = torch.where(stays, picks, place // choices)
        tokens, name = label_ids.gather(1, place % choices), self.name.gather(1, slots)
        self.in_blank = in_blank.gather(1, slots).masked_fill(~stays, -torch.inf)
        self.in_label = torch.where(stays, in_label.gather(1, slots), self.total)
        self.last = torch.where(stays, self.last.gather(1, slots), tokens)
        self.parent_name = torch.where(stays, self.parent_name.gather(1, slots), name)
        self.name = torch.where(stays, name, (name ^ (name >> 31 & 0xFFFFFFFF)) * _ODD + tokens + 1)
        return slots, tokens.masked_fill(stays, -1)
