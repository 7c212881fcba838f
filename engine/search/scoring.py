"""From a step's logits to each beam's few continuations, without writing out a log-softmax."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from engine import kernels
from engine.kernels import top_k
from engine.kernels.arguments import Bans
from engine.kernels.fallback import KernelUnavailableError
from engine.models.slots import Shape, padded
from engine.policy import RUNNING
from engine.search.anti_lm import AntiLM
from engine.search.openings import Openings
from engine.search.requests import LoadedModel, Request, Room
from engine.search.selection import Selector
from engine.search.state import Beam, Prefixes
from engine.search.terms import BannedTokens, Term, terms_for
from engine.search.trie import InTrie
from engine.search.wide import best_blocks

MOST_FUSED_CHOICES, _MOST_FUSED_BANS = 64, 1000
WIDEST_DENSE = 32  # a wider beam's continuations are found together: see `wide`


class Continuations(NamedTuple):
    """The next tokens to consider. They are [N, B, K] if each beam has its own, or [N, W, 1] for a shortlist."""

    tokens: Tensor
    gains: Tensor  # what each adds to S, after bans and penalties
    log_probs: Tensor  # the unmodified model's
    parents: Tensor | None = None  # [N, W] of a shortlist


class Scorer:
    """Applies the terms to the logits. If they are only simple bans, one kernel does the work of `_in_torch`."""

    def __init__(self, model: LoadedModel, selector: Selector, rows: int, room: Room, shape: Shape | None) -> None:
        self.selector, self.rule, self.device = selector, selector.rule, model.device
        self.settings = settings = self.rule.settings
        self.terms = terms_for(settings, self.rule.ends, room.prefix, model.device)
        self.networks = []  # further networks, which the terms run
        if settings.anti_lm_weight and shape:
            self.terms.append(anti_lm := AntiLM(model, settings, shape))
            self.networks.append(anti_lm.network)
        if room.choices:
            self.terms.append(Openings(model, settings, rows, room))
        self.reads_history = any(term.reads_history for term in self.terms)
        self.rising = [term for term in self.terms if term.max_gain > 0]
        edges = list(accumulate((term.state_size for term in self.terms), initial=0))
        self._parts = {id(term): slice(*pair) for term, pair in zip(self.terms, pairwise(edges), strict=True)}
        self.state_size = edges[-1]
        self.renormalises = settings.renormalize or self.rule.penalises_logits
        self.forced_is_free = settings.traits.forced_is_free or self.renormalises
        self.prefix_steps = room.prefix
        plain = shape is not None and selector.is_plain_top_k
        tries = [term for term in self.terms if isinstance(term, InTrie) and plain and not self.renormalises]
        self._trie = tries[0] if tries else None  # a trie lists its tokens, so need not ban the others
        self.shortlists = self._trie is not None or (plain and self.rule.width > WIDEST_DENSE)
        self.bans = self._as_bans(model.device) if plain and not self.shortlists else None

    def _as_bans(self, device: torch.device) -> Bans | None:
        settings, selector = self.settings, self.selector
        simple = all(term.is_fusable for term in self.terms) and not self.rule.keeps_finished
        small = selector.per_beam <= MOST_FUSED_CHOICES and len(settings.banned_tokens) <= _MOST_FUSED_BANS
        if not (simple and small and len(self.rule.ends.tokens) == 1):
            return None
        last = -1 if settings.forced_last is None else settings.forced_last
        tokens = BannedTokens(settings.banned_tokens, device).tokens
        return Bans(tokens, self.rule.ends.first, settings.min_len, self.renormalises, last, self.forced_is_free)

    def start(self, requests: Sequence[Request]) -> Tensor:
        """[N, X]: the terms' states before any output."""
        states = [[number for term in self.terms for number in term.start(request)] for request in requests]
        return padded(states, 0, self.device)

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        """The terms' states [N, B, X] after these tokens [N, B]."""
        terms = [term for term in self.terms if term.state_size]
        return torch.cat([term.advance(state[:, :, self._parts[id(term)]], tokens) for term in terms], 2)

    def reachable(self, leader: Tensor, beam: Prefixes) -> Tensor:
        """[N, 1]: the most that S can rise to from the leader's, in the steps after this one."""
        for term in self.rising:
            steps = (beam.last + 1).clamp(max=min(term.until, RUNNING)) - (beam.step + 1)
            leader = torch.where((steps > 0) & (leader > -torch.inf), leader + steps * term.max_gain, leader)
        return leader

    def __call__(self, logits: Tensor, beam: Prefixes, youngest: int = 0) -> Continuations:
        """Find the continuations.

        `youngest` is the fewest steps that any sentence has had, so expired terms can be skipped.
        """
        logits = logits.contiguous()
        count, backend = 1 if self.shortlists else min(self.selector.per_beam, logits.shape[2]), kernels.backend(logits)
        if self.bans is not None and backend.HAS_FUSED_STEP:
            with suppress(KernelUnavailableError):
                return Continuations(*backend.propose(logits, beam, self.bans, count))
        return self._in_torch(logits, beam, count, youngest)

    def _in_torch(self, logits: Tensor, beam: Prefixes, count: int, youngest: int) -> Continuations:
        terms = [term for term in self.terms if term.until > youngest and term is not self._trie]
        _, best, normalisers = top_k(logits, 1 if terms else count)
        beam.watch(normalisers)
        forced = self._forced_tokens(beam, youngest)
        # Read now, since bans overwrite the logits.
        forced_log_probs = None if forced is None else logits.gather(2, forced.clamp(min=0)) - normalisers

        scores, shift = logits, normalisers  # a token's gain is its score less the shift
        if terms:
            scores, shift, best = self._apply(terms, logits, normalisers, best, count, beam)
        if self.shortlists:
            assert isinstance(beam, Beam)
            free = self._shortlist(logits, normalisers, scores, shift, forced, beam)
            return (
                free
                if forced is None or forced_log_probs is None
                else self._beside(free, forced, forced_log_probs, beam)
            )
        tokens = self.selector.propose(best, scores, beam)
        log_probs = logits.gather(2, tokens) - normalisers
        free = Continuations(tokens, scores.gather(2, tokens) - shift if terms else log_probs, log_probs)
        return free if forced is None or forced_log_probs is None else self._force(free, forced, forced_log_probs, beam)

    def _shortlist(
        self, logits: Tensor, normalisers: Tensor, scores: Tensor, shift: Tensor, forced: Tensor | None, beam: Beam
    ) -> Continuations:
        """The continuations of the beams that are not forced."""
        offsets = beam.scores - shift[:, :, 0]
        if forced is not None:
            offsets.masked_fill_(forced[:, :, 0] >= 0, -torch.inf)
        if self._trie is None:
            parents, tokens, real = best_blocks(scores, offsets, self.rule.candidates)
        else:
            parents, tokens, real = self._trie.shortlist(self._shown(self._trie, beam))
        places = parents * scores.shape[2] + tokens
        gains = scores.flatten(1).gather(1, places) - shift[:, :, 0].gather(1, parents)
        gains.masked_fill_(~real | offsets.gather(1, parents).isneginf(), -torch.inf)
        log_probs = logits.flatten(1).gather(1, places) - normalisers[:, :, 0].gather(1, parents)
        return Continuations(tokens[:, :, None], gains[:, :, None], log_probs[:, :, None], parents)

    def _beside(self, free: Continuations, tokens: Tensor, log_probs: Tensor, beam: Prefixes) -> Continuations:
        """A shortlist, with one more place for each beam's forced token."""
        assert free.parents is not None
        nothing = Continuations(tokens.clamp(min=0), torch.full_like(log_probs, -torch.inf), log_probs)
        beams = torch.arange(tokens.shape[1], device=tokens.device).expand(len(tokens), -1)
        forced = *self._force(nothing, tokens, log_probs, beam)[:3], beams
        return Continuations(*(torch.cat(pair, 1) for pair in zip(forced, (*free[:3], free.parents), strict=True)))

    def _shown(self, term: Term, beam: Prefixes) -> Prefixes:
        return replace(beam, state=beam.state[:, :, self._parts[id(term)]]) if term.state_size else beam

    def _apply(
        self, terms: list[Term], logits: Tensor, normalisers: Tensor, best: Tensor, count: int, beam: Prefixes
    ) -> tuple[Tensor, Tensor, Tensor]:
        if all(term.only_bans for term in terms):
            scores, shift = logits, normalisers
        elif self.rule.penalises_logits:
            scores, shift = logits.to(torch.float32, copy=True), normalisers
        else:
            scores, shift = logits - normalisers, torch.zeros_like(normalisers)
        for term in terms:
            if not term.normalised:
                term.apply(scores, self._shown(term, beam))
        late = [term for term in terms if term.normalised]
        if self.renormalises or not (late or self.shortlists):  # a shortlist does not use `best`
            _, best, new_normalisers = top_k(scores, count)
            shift = new_normalisers if self.renormalises else shift
        if late:
            scores -= shift
            for term in late:
                term.apply(scores, self._shown(term, beam))
            shift, best = torch.zeros_like(normalisers), top_k(scores, count)[1]
        return scores, shift, best

    def _forced_tokens(self, beam: Prefixes, youngest: int) -> Tensor | None:
        """[N, B, 1]: the only token that each beam may take, or -1."""
        if not (youngest < self.prefix_steps or self.rule.keeps_finished or self.settings.forced_last is not None):
            return None
        forced = beam.forced.gather(1, beam.step.clamp(max=beam.forced.shape[1] - 1))
        if self.settings.forced_last is not None:
            forced = forced.masked_fill(beam.step == beam.last, self.settings.forced_last)
        return torch.where(beam.live, forced, self.rule.ends.first)[:, :, None]

    def _force(self, free: Continuations, tokens: Tensor, log_probs: Tensor, beam: Prefixes) -> Continuations:
        """A finished hypothesis that stays in the beam is forced too: to repeat its EOS, at no cost."""
        log_probs = log_probs.masked_fill(~beam.live[:, :, None], 0)
        gains = torch.full_like(free.gains, -torch.inf)
        if self.forced_is_free:
            gains[:, :, :1].fill_(0)
        else:
            gains[:, :, :1].copy_(log_probs)
        forced = tokens, gains, log_probs
        return Continuations(*(torch.where(tokens >= 0, new, old) for new, old in zip(forced, free[:3], strict=True)))
