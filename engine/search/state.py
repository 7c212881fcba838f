"""What a search knows between steps: a row of each tensor for each slot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.memory import upload
from engine.models.slots import compact, padded
from engine.policy import RUNNING
from engine.search.requests import Request, Room
from engine.search.settings import Ranking


class Ages(NamedTuple):
    """Bounds on how many steps the sentences in the slots have had. They let an eager step skip idle work."""

    youngest: int
    oldest: int


class Arrivals(NamedTuple):
    """Requests that are being admitted. Each list has one item for each of their rows."""

    rows: slice
    requests: Sequence[Request]
    rankings: Sequence[Sequence[Ranking]]
    seeds: Sequence[int]
    homes: NDArray[np.int64]


@dataclass
class Prefixes:
    """Unfinished outputs, as the scoring terms see them."""

    tokens: Tensor  # [N, B] the last token
    live: Tensor  # [N, B] False in an empty place, and for a finished hypothesis that stays in the beam
    lengths: Tensor  # [N, B] L
    history: Tensor  # [N, B, T] the context or one -1, the output, then -1; empty unless a term reads it
    step: Tensor  # [N, 1] how many tokens they have: each slot's own clock
    last: Tensor  # [N, 1] the sentence's last step
    forced: Tensor  # [N, P + 1] the token forced at each step, then -1
    broken: Tensor  # [N, 1] the model gave NaN
    homes: Tensor  # [N] the sentence's row in tables that stay put when it moves to another slot
    lead: Tensor  # [N, 1] the place in the history after which the output starts
    state: Tensor  # [N, B, X] what the terms keep for each hypothesis. Each term is shown its own part

    @property
    def newest(self) -> Tensor:
        """[N, 1]: where the history has the last token."""
        return self.lead + self.step

    def watch(self, normalisers: Tensor) -> None:
        """Note if a live beam's log-sum-exp [N, B, 1] is not finite."""
        self.broken |= ((normalisers - normalisers).isnan()[:, :, 0] & self.live).any(1, keepdim=True)


@dataclass
class Beam(Prefixes):
    """A step changes these tensors in place, so that it can be replayed."""

    scores: Tensor  # [N, B] S; -inf marks an empty place
    parents: Tensor  # [N, B] the place that each hypothesis had a step ago
    nodes: Tensor  # [N, B] where the trellis has it

    alphas: Tensor  # [N, A]
    betas: Tensor  # [N, A]
    uncounted: Tensor  # [N, 1] forced tokens that are no part of L
    best: Tensor  # [N, A, pool] the best final scores so far, for the stop rule
    found: Tensor  # [N, 1] how many have finished
    top_ended: Tensor  # [N, 1] a step's best candidate has been one of them
    stop: Tensor  # [N, A] the step at which each ranking stopped, or RUNNING
    running: Tensor  # [N, 1] False in an empty slot, and once every ranking has stopped. Its clock then stands still

    @classmethod
    def empty(
        cls,
        slots: int,
        width: int,
        rankings: int,
        pool: int,
        room: Room,
        history: bool,
        state_size: int,
        start: int,
        device: torch.device,
    ) -> "Beam":
        """Slots that are not running. Each holds one empty hypothesis, as it does again when it is admitted to."""

        def filled(value: float, *shape: int) -> Tensor:
            dtype = {float: torch.float32, int: torch.long, bool: torch.bool}[type(value)]
            return torch.full((slots, *shape), value, dtype=dtype, device=device)

        scores = filled(-torch.inf, width)
        scores[:, 0].zero_()
        return cls(
            tokens=filled(start, width),
            live=filled(False, width),
            lengths=filled(0, width),
            history=filled(-1, width, (room.context + room.steps + 1) * history),
            step=filled(0, 1),
            last=filled(0, 1),
            forced=filled(-1, room.prefix + 1),
            broken=filled(False, 1),
            homes=filled(0),
            lead=filled(0, 1),
            state=filled(0, width, state_size),
            scores=scores,
            parents=filled(0, width),
            nodes=filled(-1, width),
            alphas=filled(0.0, rankings),
            betas=filled(0.0, rankings),
            uncounted=filled(0, 1),
            best=filled(-torch.inf, rankings, pool),
            found=filled(0, 1),
            top_ended=filled(False, 1),
            stop=filled(RUNNING, rankings),
            running=filled(False, 1),
        )

    def rows(self, rows: slice) -> "Beam":
        """A view of some slots."""
        return Beam(**{name: tensor[rows] for name, tensor in vars(self).items()})

    def seen_up_to(self, place: int) -> "Beam":
        """A view that leaves out the history that the next step can't reach, if no token is past this place."""
        return replace(self, history=self.history[:, :, : place + 2]) if self.history.numel() else self

    def admit(self, arrivals: Arrivals, blank: "Beam", given: dict[str, Tensor]) -> None:
        """`blank` is one empty slot, and `given` has the first values of any other tensors that differ from it."""
        new, requests, device = self.rows(arrivals.rows), arrivals.requests, self.homes.device
        numbers = np.array([[r.steps - 1 for r in requests], [r.uncounted for r in requests], arrivals.homes])
        last, uncounted, homes = upload(numbers, device)
        alphas, betas = upload(_as_array(arrivals.rankings), device).unbind(2)
        own = {"last": last[:, None], "uncounted": uncounted[:, None], "lengths": -uncounted[:, None], "homes": homes}
        own |= {"alphas": alphas, "betas": betas, "live": blank.scores == 0, "running": ~blank.running} | given
        if self.forced.shape[1] > 1:
            own["forced"] = padded([request.forced for request in requests], -1, device, self.forced.shape[1])
        for name, tensor in vars(new).items():
            if tensor.numel():
                tensor.copy_(own.get(name, getattr(blank, name)))

    def keep(self, kept: Tensor, filled: int) -> None:
        if len(kept):
            compact(kept, *(tensor for tensor in vars(self).values() if tensor.numel()))
        self.running[len(kept) : filled].zero_()
        self.live[len(kept) : filled].zero_()


def _as_array(rankings: Sequence[Sequence[Ranking]]) -> NDArray[np.float32]:
    """[N, A, 2]. Most rows share one list, which is converted once."""
    distinct = {id(each): each for each in rankings}
    numbers = {key: number for number, key in enumerate(distinct)}
    return np.array(list(distinct.values()), np.float32)[[numbers[id(each)] for each in rankings]]


@dataclass
class Candidates:
    """The C continuations of each sentence's beam that one step takes, in order of precedence. All are [N, C]."""

    tokens: Tensor
    parents: Tensor
    scores: Tensor
    lengths: Tensor
    log_probs: Tensor  # the model's own log-probability of the last token, before any term
    ends: Tensor  # the token is EOS
    coverage: Tensor | None = None


def inherit(values: Tensor, parents: Tensor) -> Tensor:
    """[N, B, X] to [N, C, X]: each child gets its parent's row."""
    return values.gather(1, parents[:, :, None].expand(-1, -1, values.shape[2]))
