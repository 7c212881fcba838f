"""From a window's tokens to its segments, each with the distinct ways in which the hypotheses have it."""

import itertools
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from engine.checkpoints.speech import Controls
from engine.languages.words import is_unspaced
from engine.results import Hypothesis
from engine.speech.results import Segment
from engine.tokenization.tokenizer import Tokenizer

TICK = 0.02  # seconds from one timestamp to the next


class Span(NamedTuple):
    """A part of an output: a timestamp, text and a closing timestamp. The last part may lack its text or its close."""

    start: float  # seconds into the window
    end: float | None  # None if no timestamp closes it
    tokens: list[int]


def spans_of(tokens: Sequence[int], first_time: int) -> list[Span]:
    """A new span starts between two timestamps."""
    times = [(token - first_time) * TICK if token >= first_time else None for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if times[at - 1] is not None and times[at] is not None]
    bounds = itertools.pairwise([0, *cuts, len(tokens)])
    return [Span(times[a] or 0.0, times[b - 1] if b - a > 1 else None, list(tokens[a:b])) for a, b in bounds if b > a]


class Segmenter(NamedTuple):
    tokenizer: Tokenizer
    controls: Controls
    n_best: int

    def segments(
        self, spans: Sequence[Span], found: Sequence[Hypothesis], start: float, end: float, flags: tuple[str, ...]
    ) -> list[Segment]:
        """A segment for each span that has text.

        The `spans` are the best hypothesis's, perhaps without its last. The window runs from `start` to `end`.
        """
        words = [
            [pair for pair in zip(h.tokens, h.token_log_probs, strict=False) if self._is_text(pair[0])] for h in found
        ]
        best = [token for token, _ in words[0]]
        bounds = list(itertools.accumulate((sum(map(self._is_text, span.tokens)) for span in spans), initial=0))
        readings = [
            [self._reading(own[a:b], whole) for a, b in itertools.pairwise(_aligned(bounds, best, own))]
            for own, whole in zip(words, found, strict=True)
        ]
        segments = []
        for span, *each in zip(spans, *readings, strict=True):
            spaced = each[0].text[:1].isspace() or not (span.start or is_unspaced(each[0].text[:1]))
            for reading in each:
                reading.text = reading.text.strip()
            distinct = [reading for at, reading in enumerate(each) if all(reading.text != r.text for r in each[:at])]
            times = (round(min(start + time, end), 3) for time in (span.start, span.end or end))
            if each[0].text:
                segments.append(Segment(next(times), next(times), distinct[: self.n_best], flags, spaced))
        return segments

    def _is_text(self, token: int) -> bool:
        return token < self.controls.end

    def _reading(self, words: Sequence[tuple[int, float]], whole: Hypothesis) -> Hypothesis:
        tokens, log_probs = [token for token, _ in words], [value for _, value in words]
        return Hypothesis(tokens, sum(log_probs), whole.score, log_probs, self.tokenizer.decode([tokens])[0])


def _aligned(bounds: list[int], best: list[int], words: Sequence[tuple[int, float]]) -> list[int]:
    """The places in another hypothesis's text that answer to these in the best one's."""
    other = [token for token, _ in words]
    if other == best:
        return bounds
    places = dict.fromkeys([len(best)], len(other))
    for _, a, b, c, d in SequenceMatcher(None, best, other, autojunk=False).get_opcodes():
        places |= {at: min(c + at - a, d) for at in range(a, b)}
    return [0, *(places[bound] for bound in bounds[1:])]
