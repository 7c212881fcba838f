"""The end of a target prefix, which the model may spell in more than one way.

"Die Regierun" must be able to go on to "Die Regierung", which is one token. So its last tokens are not forced. The
output takes any of A choices in their place, each a series of up to D ranges of tokens.
"""

import numpy as np
import torch
from torch import Tensor

from engine import kernels
from engine.kernels.memory import upload
from engine.search.requests import LoadedModel, Room
from engine.search.settings import BeamSettings
from engine.search.state import Arrivals, Beam, Prefixes
from engine.search.terms import Term


class Openings(Term):
    capturable, max_gain = True, 0.0
    normalised = True  # the choices compete by their own probabilities, under every rule

    def __init__(self, model: LoadedModel, settings: BeamSettings, rows: int, room: Room) -> None:
        self.forced_is_free, self.until = settings.traits.forced_is_free, room.prefix + room.depth
        self.ranks = upload(model.spellings.ranks, model.device)  # [V]
        self.ranges = self.ranks.new_zeros(rows, room.choices, room.depth + 1, 2, dtype=torch.long)  # [N, A, D + 1, 2]
        # [N, 3] the steps at which the choices start and end, and the one up to which the rule leaves a prefix out of S
        self.steps = self.ranges.new_zeros(rows, 3)

    def admit(self, arrivals: Arrivals) -> None:
        requests, device = arrivals.requests, self.ranks.device
        ranges = np.zeros((len(requests), *self.ranges.shape[1:]), np.int64)
        for n, request in enumerate(requests):
            for a, choice in enumerate(request.openings or [()]):
                ranges[n, a] = 0, len(self.ranks)  # after its end, a choice allows every token
                for d, allowed in enumerate(choice):
                    ranges[n, a, d] = allowed.start, allowed.stop
        spans = [[0, max([r.unforced, *map(len, r.openings)]), r.unforced * self.forced_is_free] for r in requests]
        steps = np.array(spans) + [[len(request.forced)] for request in requests]
        homes = upload(arrivals.homes, device)
        self.ranges.index_copy_(0, homes, upload(ranges, device))
        self.steps.index_copy_(0, homes, upload(steps, device))

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        start, end, scored_from = self.steps[beam.homes].split(1, 1)  # [N, 1] each
        rows: Tensor | slice = slice(None)
        if kernels.runs_on_host(scores):  # at any one step, few sentences are choosing, so a CPU works on those alone
            rows = ((start <= beam.step) & (beam.step < end))[:, 0].nonzero()[:, 0]
        banned = ~self._covered(*(each[rows] for each in self._next_ranges(beam, start)))
        kept = scores[rows].masked_fill_(banned, -torch.inf)
        # The prefix outranks a ban that would leave it no token, as forced tokens do.
        stuck = kept.amax(2, keepdim=True).isneginf() & banned.any(2, keepdim=True)
        kept.masked_fill_(stuck & ~banned, 0)
        if isinstance(beam, Beam):
            # A prefix that adds nothing to S: the best way to spell it has S = 0, and the others trail as they did.
            best = (beam.scores[rows] + kept.amax(2)).amax(1, keepdim=True)
            kept -= torch.where((beam.step < scored_from)[rows], best, 0)[:, :, None]
        scores[rows] = kept

    def _next_ranges(self, beam: Prefixes, start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[N, B, A] each: where each choice's next range begins and ends, and 1 if the hypothesis has followed it."""
        low, high = self.ranges[beam.homes][:, None].unbind(4)  # [N, 1, A, D + 1] each
        width, depths = beam.tokens.shape[1], torch.arange(low.shape[3], device=low.device)
        places = (beam.lead + start + 1 + depths).clamp(max=beam.history.shape[2] - 1)[:, None].expand(-1, width, -1)
        taken = self.ranks[beam.history.gather(2, places)][:, :, None]  # [N, B, 1, D + 1]
        depth = (beam.step - start).clamp(0, len(depths) - 1)[:, :, None, None]
        followed = (((low <= taken) & (taken < high)) | (depths >= depth)).all(3).int()
        now = depth.expand(-1, -1, low.shape[2], -1)
        return low.gather(3, now)[..., 0].expand_as(followed), high.gather(3, now)[..., 0].expand_as(followed), followed

    def _covered(self, low: Tensor, high: Tensor, followed: Tensor) -> Tensor:
        """[N, B, V]: the tokens in those ranges. Their edges are marked, and a running sum counts the open ones."""
        marks = followed.new_zeros(*followed.shape[:2], len(self.ranks) + 1)
        marks.scatter_add_(2, low, followed).scatter_add_(2, high, -followed)
        return (marks.cumsum_(2) > 0).index_select(2, self.ranks)
