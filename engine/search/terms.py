"""Scoring terms: changes to the scores of the next token. `Term` is public, and the rest are the built-in bans."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.kernels.memory import upload
from engine.models.slots import padded
from engine.search.ends import Ends
from engine.search.requests import Request
from engine.search.settings import BeamSettings
from engine.search.state import Arrivals, Prefixes


class Term(ABC):
    """A change to the scores of the next token.

    One instance may serve many searches at once, so keep whatever changes during a search in the beam's `state`.
    """

    capturable = False  # its methods keep fixed shapes and never read a tensor's value, so a GPU can replay them
    max_gain = math.inf  # the most that it adds to a token's score. The lower this is, the sooner a search can stop
    until = math.inf  # from this step on it changes nothing
    reads_history = True
    state_size = 0  # whole numbers that it keeps for each hypothesis

    only_bans = False  # it only sets scores to -inf, so it works on logits and on log-probabilities alike
    normalised = False  # it needs log-probabilities, so comes after the other terms and any renormalising
    is_fusable = False  # the `propose` kernel applies it, from the settings

    @abstractmethod
    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        """Change the scores [N, B, V] in place."""

    def start(self, request: Request) -> Sequence[int]:
        """The state before any output."""
        return [0] * self.state_size

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        """The states [N, B, state_size] once each hypothesis has taken its token [N, B]."""
        return state

    def fitted(self, ends: Ends, width: int, device: torch.device) -> "Term":
        """The term to use in one set of slots, whose beams have this width. Return a copy to give it buffers."""
        return self

    def admit(self, arrivals: Arrivals) -> None:  # noqa: B027
        """Prepare for new sentences.

        A term with buffers of its own fills rows `arrivals.homes`, and reads `beam.homes`.
        """


class Ban(Term):
    capturable, max_gain, only_bans = True, 0.0, True


class MinLength(Ban):
    is_fusable = True
    reads_history = False

    def __init__(self, length: int, ends: Ends, most_uncounted: int) -> None:
        self.length, self.ends, self.until = length, ends, length + most_uncounted

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        for token in self.ends.tokens:
            scores[:, :, token].masked_fill_(beam.lengths < self.length, -torch.inf)


class BannedTokens(Ban):
    is_fusable = True
    reads_history = False

    def __init__(self, tokens: Sequence[int], device: torch.device) -> None:
        self.tokens = upload(np.unique(np.array(tokens, np.int64)), device)

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        scores.index_fill_(2, self.tokens, -torch.inf)


class BannedSequences(Ban):
    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        backwards = padded([sequence[::-1] for sequence in sequences], -1, device)
        self.last, self.before = backwards[:, 0], backwards[:, 1:]  # [M], [M, longest - 1]

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        count = self.before.shape[1]
        reaches_start = torch.arange(count, device=scores.device) > beam.newest[:, None]
        recent = _latest(beam, count).masked_fill(reaches_start, -1)
        matches = ((recent[:, :, None] == self.before) | (self.before < 0)).all(3)  # [N, B, M]
        ban(scores, self.last.expand_as(matches), matches)


class NoRepeatNgram(Ban):
    def __init__(self, size: int) -> None:
        self.size = size

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        if beam.history.shape[2] < self.size:
            return
        recent = _latest(beam, self.size - 1).flip(2)
        ngrams = beam.history.unfold(2, self.size, 1)  # [N, B, T, size]
        matches = (ngrams[..., :-1] == recent[:, :, None]).all(3) & (ngrams[..., 0] >= 0) & (ngrams[..., -1] >= 0)
        ban(scores, ngrams[..., -1].clamp(min=0), matches)


class RepetitionPenalty(Term):
    """A factor below 1 raises a log-probability, but never above 0, so S still can't rise."""

    capturable, max_gain = True, 0.0

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        # Unused places repeat the last token, so that every write to one column carries the same value.
        seen = torch.where(beam.history < 0, beam.tokens[:, :, None], beam.history)
        old = scores.gather(2, seen)
        new = torch.where(old < 0, old * self.factor, old / self.factor)
        scores.scatter_(2, seen, torch.where(_latest(beam, 1) < 0, old, new))


def _latest(beam: Prefixes, count: int) -> Tensor:
    """[N, B, count]: the end of each history, backwards."""
    places = (beam.newest - torch.arange(count, device=beam.step.device)).clamp(min=0)
    return beam.history.gather(2, places[:, None].expand(-1, beam.history.shape[1], -1))


def ban(scores: Tensor, tokens: Tensor, where: Tensor) -> None:
    scores.scatter_add_(2, tokens, torch.zeros_like(where, dtype=scores.dtype).masked_fill_(where, -torch.inf))


def terms_for(settings: BeamSettings, ends: Ends, most_uncounted: int, device: torch.device) -> list[Term]:
    terms: list[Term] = []
    if settings.repetition_penalty != 1:
        terms.append(RepetitionPenalty(settings.repetition_penalty))
    if settings.no_repeat_ngram:
        terms.append(NoRepeatNgram(settings.no_repeat_ngram))
    if settings.banned_sequences:
        terms.append(BannedSequences(settings.banned_sequences, device))
    if settings.banned_tokens:
        terms.append(BannedTokens(settings.banned_tokens, device))
    if settings.min_len:
        terms.append(MinLength(settings.min_len, ends, most_uncounted))
    return terms + [term.fitted(ends, settings.B // settings.lanes, device) for term in settings.terms]
