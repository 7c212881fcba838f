"""The beam step, for sentences in slots.

A step has fixed shapes, changes its state in place and never reads a tensor's value in Python, so it can be replayed.
Each slot has a clock of its own, so sentences can join and leave between steps: see `admit` and `keep`.

Its parts: a `Scorer` applies the terms, a `Selector` chooses among continuations, a `Rule` says what finishes and when
to stop, and the `Trellis` remembers every candidate. For the plain beam, one kernel does what `_advance` does.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine import kernels
from engine.kernels import top_k
from engine.kernels.fallback import KernelUnavailableError
from engine.kernels.graphs import CudaGraphCapturer
from engine.kernels.memory import Download, upload
from engine.models.pool import Pools
from engine.models.slots import Shape, padded
from engine.policy import RUNNING, Policy
from engine.search.coverage import Coverage
from engine.search.lanes import Lanes
from engine.search.ranking import final_score
from engine.search.readout import Readout
from engine.search.requests import Entry, LoadedModel, Request, Room
from engine.search.required import Required
from engine.search.rules import RULES, Rule
from engine.search.sampling import Sampler
from engine.search.scoring import Continuations, Scorer
from engine.search.selection import Diverse, Selector
from engine.search.settings import BeamSettings, Ranking
from engine.search.state import Ages, Arrivals, Beam, Candidates, inherit
from engine.search.trellis import Trellis

WIDEST_FUSED = 32  # a wider beam's step is long enough to hide the launches of the torch form


class BeamSearch:
    """Slots for one structure of search. The live beam never depends on α or β, so any number of rankings share it."""

    def __init__(
        self, model: LoadedModel, settings: BeamSettings, rankings: Sequence[Ranking], slots: int, room: Room,
        pools: Pools, capturer: CudaGraphCapturer | None,
    ) -> None:  # fmt: skip
        info, device, rows = model.info, model.device, slots * settings.lanes
        self.settings, self.room, self.lanes, self._start = settings, room, settings.lanes, info.start
        capturer = capturer if all(term.capturable for term in settings.terms) else None
        self.shape = Shape(slots, settings.B, room.source, room.steps, info.pad, device, capturer, pools)
        self.any_age = Ages(0, room.steps)
        self.rule = rule = RULES[settings.rule](settings, info.eos)
        self.network = Lanes(model.network, self.shape, settings, info.vocab_size)
        self.selector = _selector(rule, model, rows, room)
        self.scorer = Scorer(model, self.selector, rows, room, self.shape)
        self.trellis = Trellis(rows, room, rule, device)
        covers = settings.attention or any(ranking.beta for ranking in rankings)
        self.coverage = Coverage(rows, rule.width, room, device) if covers else None

        sizes = (
            rule.width,
            len(rankings),
            rule.pool,
            room,
            self.scorer.reads_history,
            self.scorer.state_size,
            info.start,
            device,
        )
        self.beam, self._blank = Beam.empty(rows, *sizes), Beam.empty(1, *sizes)
        if rule.sees_start:
            self._blank.history[:, :, :1].fill_(info.start)
        self._lead = room.context * rule.sees_start  # the most that any sentence has
        self._views: dict[int, Beam] = {}
        self._precedence = -torch.arange(rule.candidates, dtype=torch.float32, device=device)

        self._models = [self.network, *self.scorer.networks]
        self.pools = [pool for each in self._models for pool in each.state.pools]
        self.joins, self.native = all(each.state.joins for each in self._models), self.network.state.native
        policy = rule.policy()
        obstacle = self._find_fused_advance_obstacle(policy)
        self._policy = None if obstacle else policy
        self.unfused_reason = obstacle or (None if self.scorer.bans else "the logits processors have no fused kernel")

    def _find_fused_advance_obstacle(self, policy: Policy | None) -> str | None:
        """Return the reason why the `advance` kernel can't run this search, if there is one."""
        obstacles = {
            "the backend has no fused step": not kernels.backend(self.beam.scores).HAS_FUSED_STEP,
            f"it selects with {type(self.selector).__name__}": not self.selector.is_plain_top_k or self.lanes > 1,
            "it tracks attention": self.coverage is not None,
            f"the beam is wider than {WIDEST_FUSED}": self.rule.width > WIDEST_FUSED,
            "a logits processor can raise scores": bool(self.scorer.rising),
            "it selects from a shortlist": self.scorer.shortlists,
            "the rule has no fused form with these settings": policy is None,
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    def step(self, slots: int, ages: Ages) -> None:
        """Advance the first so many slots by one token."""
        self.select(self.predict(slots), ages)

    def predict(self, slots: int) -> Tensor:
        return self.network.step(self._view(slots * self.lanes))  # [N, B, V]

    def select(self, logits: Tensor, ages: Ages) -> None:
        beam = self._view(len(logits)).seen_up_to(self._lead + ages.oldest)
        offered = self.scorer(logits, beam, ages.youngest)  # [N, B, K]
        self._advance(offered, beam)
        if self.scorer.reads_history:
            beam.history.copy_(inherit(beam.history, beam.parents))
            beam.history.scatter_(2, beam.newest[:, None].expand(-1, self.rule.width, 1), beam.tokens[:, :, None])
        if self.scorer.state_size:
            beam.state.copy_(self.scorer.advance(inherit(beam.state, beam.parents), beam.tokens))
        for each in self._models:
            each.follow(beam)

    def _advance(self, offered: Continuations, beam: Beam) -> None:
        if self._policy is not None and (backend := kernels.backend(beam.scores)).HAS_FUSED_STEP:
            with suppress(KernelUnavailableError):
                return backend.advance(offered[:3], beam, self.trellis.nodes, self._policy)
        taken = self._take(offered, beam)  # [N, C]
        if self.coverage is not None:
            attention = self.network.attention(len(beam.homes))  # [N, B, I]
            taken.coverage = self.coverage.penalty(attention, taken, beam)
            self.trellis.record_attention(attention, taken, beam)
        finished = self.rule.finishes(taken, beam) & (taken.scores > -torch.inf)
        self.trellis.record(taken, self.selector.allows(finished), beam)
        self._count(taken, finished, beam)
        self._carry_on(taken, beam)

        leader = beam.scores.masked_fill(~beam.live, -torch.inf).amax(1, keepdim=True)  # [N, 1]
        hope = leader if self.settings.traits.counts_endings else self.scorer.reachable(leader, beam)
        stops = self.selector.may_stop(self.rule.stops(taken, beam, hope))  # [N, A]
        stops = stops | (beam.step == beam.last) | leader.isneginf()
        beam.stop.copy_(torch.where(stops, beam.stop.minimum(beam.step), beam.stop))
        # A sentence's lanes run until all have stopped, since each can steer the others.
        unstopped = (beam.stop == RUNNING).view(len(beam.stop) // self.lanes, -1).any(1, keepdim=True)
        beam.running.view(-1, self.lanes).logical_and_(unstopped)
        beam.live.logical_and_(beam.running)
        beam.step.add_(beam.running)

    def _take(self, offered: Continuations, beam: Beam) -> Candidates:
        before = beam.scores if offered.parents is None else beam.scores.gather(1, offered.parents)
        sums = (before[:, :, None] + offered.gains).nan_to_num(-torch.inf, -torch.inf, -torch.inf)  # [N, B, K]
        if (margin := self.settings.prune_margin) is not None:
            sums.masked_fill_(sums < sums.amax((1, 2), keepdim=True) - margin, -torch.inf)
        picks = self.selector.take(sums, offered.tokens, beam)  # [N, C]
        scores, tokens, log_probs = (x.flatten(1).gather(1, picks) for x in (sums, offered.tokens, offered.log_probs))
        parents = picks // sums.shape[2] if offered.parents is None else offered.parents.gather(1, picks)
        grows = beam.live if self.rule.keeps_finished else 1
        lengths = (beam.lengths + grows).gather(1, parents)
        ends = self.rule.ends.has(tokens)
        lengths = lengths if self.rule.counts_end else lengths - ends.long()
        return Candidates(tokens, parents, scores, lengths, log_probs, ends)

    def _count(self, taken: Candidates, finished: Tensor, beam: Beam) -> None:
        """Keep what the stop rules need to know of the finished. The hypotheses themselves are in the trellis."""
        beam.found.add_(finished.sum(1, keepdim=True))
        if self.rule.pool:
            sums, lengths = taken.scores.masked_fill(~finished, -torch.inf), taken.lengths.clamp(min=1)
            coverage = None if taken.coverage is None else beam.betas[:, :, None] * taken.coverage[:, None]
            scores = final_score(self.settings, beam.alphas[:, :, None], sums[:, None], lengths[:, None], coverage)
            beam.best.copy_(top_k(torch.cat([beam.best, scores], 2), self.rule.pool)[0])  # from [N, A, pool + C]

    def _carry_on(self, taken: Candidates, beam: Beam) -> None:
        """The first B candidates that go on become the beam."""
        scores = taken.scores.masked_fill(self.rule.leaves(taken, beam), -torch.inf)
        picks = top_k(torch.where(scores.isneginf(), scores, self._precedence), self.rule.width)[1]  # [N, B]
        torch.gather(scores, 1, picks, out=beam.scores)
        torch.gather(taken.tokens, 1, picks, out=beam.tokens)
        torch.gather(taken.parents, 1, picks, out=beam.parents)
        torch.gather(taken.lengths, 1, picks, out=beam.lengths)
        torch.add(picks, beam.step, alpha=self.rule.candidates, out=beam.nodes)
        torch.logical_and(beam.scores > -torch.inf, ~self.rule.ends.has(beam.tokens), out=beam.live)
        self.selector.advance(picks)
        if self.coverage is not None:
            self.coverage.advance(beam.parents)

    def _view(self, rows: int) -> Beam:
        if rows not in self._views:
            self._views[rows] = self.beam.rows(slice(rows))
        return self._views[rows]

    def admit(self, first: int, entries: Sequence[Entry], homes: NDArray[np.int64], tokens_at_once: int) -> None:
        """Start these requests in the slots from `first` on. Each has a row of the trellis that no other is using."""
        lanes = self.lanes
        requests = [request for entry in entries for request in entry.requests]
        self.network.admit(first, [request.source for request in requests], tokens_at_once)
        arrivals = Arrivals(
            slice(first * lanes, (first + len(requests)) * lanes),
            requests if lanes == 1 else [request for request in requests for _ in range(lanes)],
            [entry.rankings for entry in entries for _ in range(len(entry.requests) * lanes)],
            [entry.settings.seed for entry in entries for _ in range(len(entry.requests) * lanes)],
            self._rows_of(homes),
        )
        self.beam.admit(arrivals, self._blank, self._beginnings(arrivals.requests))
        for part in filter(None, (self.selector, self.coverage, *self.scorer.terms)):
            part.admit(arrivals)

    def _beginnings(self, requests: Sequence[Request]) -> dict[str, Tensor]:
        """The beam's first values that depend on these requests: their last input token, history and terms' states."""
        given, device = {}, self.shape.device
        if self.scorer.state_size:
            given["state"] = self.scorer.start(requests)[:, None]
        usual = (self._start,)
        if any(request.context != usual for request in requests):
            contexts = [request.context or usual for request in requests]
            given["tokens"] = padded([context[-1:] for context in contexts], 0, device)
            if self.rule.sees_start and self.scorer.reads_history:
                given["history"] = padded(contexts, -1, device, self.beam.history.shape[2])[:, None]
                given["lead"] = padded([[len(context) - 1] for context in contexts], 0, device)
        return given

    def keep(self, slots: NDArray[np.int64], filled: int, age: int) -> None:
        """Move these slots to the front, in order, and empty the others."""
        kept = upload(slots, self.shape.device)
        rows = kept if self.lanes == 1 else upload(self._rows_of(slots), self.shape.device)
        self.beam.seen_up_to(self._lead + age).keep(rows, filled * self.lanes)
        self.selector.keep(rows)
        if self.coverage is not None:
            self.coverage.keep(rows)
        for each in self._models:
            each.state.keep(kept, age)
            each.follow(self.beam)

    def reclaim(self, age: int) -> None:
        for each in self._models:
            each.state.reclaim(age)

    def running(self, slots: int) -> Download:
        """Start copying to the host which of the first `slots` slots are still running."""
        return Download(self.beam.running[: slots * self.lanes : self.lanes, 0])

    def read(self, slots: NDArray[np.int64], homes: NDArray[np.int64], steps: int, entry: Entry) -> Readout:
        """Start copying stopped sentences to the host. Their slots and homes can be used again at once."""
        rows, places = upload(np.stack([self._rows_of(slots), self._rows_of(homes)]), self.shape.device)
        ends = torch.cat([self.beam.stop.index_select(0, rows), self.beam.broken.index_select(0, rows)], 1)
        return Readout(self.rule, entry, Download(ends, private=True), *self.trellis.copy(places, steps))

    def _rows_of(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        return (slots[:, None] * self.lanes + np.arange(self.lanes)).ravel()


def _selector(rule: Rule, model: LoadedModel, rows: int, room: Room) -> Selector:
    if room.phrases:
        return Required(rule, model, rows, room)
    if rule.settings.algorithm == "sample":
        return Sampler(rule, rows, model.device)
    return Diverse(rule) if rule.settings.groups > 1 else Selector(rule)
