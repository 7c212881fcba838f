"""Words that must not appear in the output, however it would cut them into tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.datasets.glossary import MAX_TERM_LENGTH
from engine.errors import WidebeamError
from engine.kernels.memory import upload
from engine.models.slots import padded
from engine.pipeline import automata, inputs
from engine.search.ends import Ends
from engine.search.phrases import Phrase, Phrases
from engine.search.requests import LoadedModel, Request, Room
from engine.search.settings import BeamSettings
from engine.search.state import Prefixes
from engine.search.terms import Ban, ban
from engine.tokenization.token_bytes import Ending, Spellings

MAX_WORDS = 1000


def as_term(beam: BeamSettings, model: LoadedModel) -> BeamSettings:
    """The settings, with their banned words replaced by a term that bans them."""
    if not beam.banned_words:
        return beam
    words = tuple(dict.fromkeys(inputs.check_text(word, "a banned word").strip() for word in beam.banned_words))
    if len(words) > MAX_WORDS or not all(0 < len(word) <= MAX_TERM_LENGTH for word in words):
        raise WidebeamError(f"a search may ban {MAX_WORDS:,} words, of 1 to {MAX_TERM_LENGTH} characters each")
    term = _term(words, model.spellings)
    return replace(beam.without_words(), terms=[*filter(None, [term]), *beam.terms])


@lru_cache(maxsize=8)
def _term(words: tuple[str, ...], spellings: Spellings) -> "BannedWords | None":
    """The same words give the same term, and so the same slots. A word that can't be spelt needs no ban."""
    phrases = [phrase for word in words if (phrase := automata.phrase(word, spellings))]
    return BannedWords(phrases, spellings.kinds) if phrases else None


class BannedWords(Ban):
    """A hypothesis's state is that of each word's automaton. Its last two are: spelt, and then followed by a gap.

    A beam may spell a word as the start of a longer one, since it can fall back on its other hypotheses. Greedy search
    and sampling could only go on with nonsense, and near the cap the end may be forced. So there the spelling
    is banned too.
    """

    reads_history = False

    def __init__(self, words: Sequence[Phrase], kinds: NDArray[np.int64]) -> None:
        self._words, self._kinds, self.state_size = words, kinds, len(words)

    def fitted(self, ends: Ends, width: int, device: torch.device) -> "BannedWords":
        fitted = BannedWords(self._words, self._kinds)
        fitted._make_tables(ends, width, device)
        return fitted

    def _make_tables(self, ends: Ends, width: int, device: torch.device) -> None:
        phrases, kinds, room = self._words, upload(self._kinds, device), Room.of([Request((), 0, required=self._words)])
        self.greedy = width == 1
        self.gaps = (kinds >= len(Ending)) | ends.has(torch.arange(len(kinds), device=device))  # [V] they end a word
        self.phrases = Phrases(1, room.phrases, room.states, room.edges, kinds)
        self.phrases.admit(slice(1), [phrases])
        sizes = np.array([len(phrase.missing) for phrase in phrases])
        self._starts, self.done = (1 + sizes.cumsum() - sizes).tolist(), upload(sizes.cumsum(), device)  # [P]
        tokens, completes = [[-1]], [[0]]  # for each state, the tokens that spell the word, and whether they end it
        for phrase, size in zip(phrases, sizes, strict=True):
            last = phrase.edges[phrase.edges[:, 2] >= size - 2]
            for edges in np.split(last, last[:, 0].searchsorted(np.arange(1, size))):
                tokens.append(edges[:, 1].tolist())
                completes.append((edges[:, 2] == size - 1).tolist())
        self.tokens, self.completes = padded(tokens, -1, device), padded(completes, 0, device).bool()

    def start(self, request: Request) -> Sequence[int]:
        return self._starts

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        after = self.phrases.after(state.reshape(1, -1, self.state_size), tokens.reshape(1, -1))
        return torch.where(after == self.done, self.phrases.starts, after).view(state.shape)  # if forced, start anew

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        tokens, early = self.tokens[beam.state].flatten(2), (beam.step >= beam.last - 1)[:, :, None] | self.greedy
        ban(scores, tokens.clamp(min=0), (tokens >= 0) & (self.completes[beam.state].flatten(2) | early))
        scores.masked_fill_((beam.state == self.done - 1).any(2, keepdim=True) & self.gaps, -torch.inf)
