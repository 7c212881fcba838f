"""Whisper's two terms: the grammar of its timestamps, and what an output without them may start with.

An output is a series of segments, each a timestamp, text and a timestamp. The vocabulary has the text tokens first,
then EOS and the other control tokens, and the timestamps last.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.search.requests import Request
from engine.search.state import Prefixes
from engine.search.terms import Ban

_START, _OPENED, _IN_TEXT, _CLOSED = range(4)


class Timestamps(Ban):
    """A hypothesis's state is its place in a segment, its latest time, and the time up to which it must finish any
    segment that it opens. The term must follow every other ban.

    Whisper opens a segment and then ends, when it thinks that the window cuts that segment short. A source that knows
    better gives `finishes_by`, which spares a second search for the rest.
    """

    reads_history, state_size = False, 3

    def __init__(self, eos: int, first: int, latest_start: int) -> None:
        """`first` is the token for time 0, and the token before it is the one that turns timestamps off."""
        self.eos, self.first, self.latest_start = eos, first, latest_start

    def start(self, request: Request) -> Sequence[int]:
        return _START, -1, getattr(request.source, "finishes_by", 0)

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        (place, latest, owed), is_time = state.unbind(2), tokens >= self.first
        place = torch.where(place == _IN_TEXT, _CLOSED, _OPENED).masked_fill_(~is_time, _IN_TEXT)
        return torch.stack([place, torch.where(is_time, tokens - self.first, latest), owed], 2)

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        place, latest, owed = beam.state.split(1, 2)  # [N, B, 1] each
        text, controls, times = scores.tensor_split([self.eos, self.first], 2)
        starts, closed = place == _START, place == _CLOSED
        controls[:, :, -1].fill_(-torch.inf)
        controls[:, :, :1].masked_fill_((place == _OPENED) & (latest < owed), -torch.inf)

        # Time never runs backwards, and a segment has text and a length. The next may start where the last ended.
        ticks = torch.arange(times.shape[2], device=scores.device)
        too_late = starts & (ticks > self.latest_start)
        times.masked_fill_((ticks < latest + ~closed) | too_late | (place == _OPENED), -torch.inf)

        # A timestamp must come next if all of them together are likelier than any other token.
        rival = text.amax(2, keepdim=True).masked_fill_(closed, -torch.inf).maximum(controls.amax(2, keepdim=True))
        due = starts | (times.float().logsumexp(2, keepdim=True) > rival)
        controls.masked_fill_(due, -torch.inf)
        text.add_(torch.zeros_like(rival).masked_fill_(due | closed, -torch.inf))  # far quicker than filling


class NoBlankStart(Ban):
    reads_history, until = False, 1

    def __init__(self, blanks: Sequence[int]) -> None:
        self.blanks = blanks

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        for token in self.blanks:
            scores[:, :, token].masked_fill_(beam.step == 0, -torch.inf)
