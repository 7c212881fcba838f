"""What goes into translating, and what comes out. Nothing here needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_LINE_LENGTH = 1_000_000
"""The most characters in one line. A longer one is flagged `too_long` without being looked at."""

FLAGS = {
    "invalid": "could not be translated as given, and were left empty",
    "failed": "could not be decoded, and were left empty",
    "unknown": "had characters that the vocabulary lacks",
    "unknown_output": "lost a word that the model could not spell",
    "too_long": "were over the source limit, and were left empty",
    "truncated": "were cut to the source limit",
    "max_len": "reached the length cap",
    "empty_output": "came out empty",
    "missing_term": "lack a required term",
    "span_guessed": "have a link, tag or placeholder whose place in the translation is a guess",
    "unproven": "used up the node budget before their output was proven best",
}
"""Each flag, and what the lines that have it did."""


class Line(NamedTuple):
    """A source with instructions of its own. A plain string serves where there are none."""

    text: str
    target_prefix: str | None = None  # what the translation must start with
    required: Sequence[str] = ()  # terms that it must contain


@dataclass(slots=True)
class Hypothesis:
    tokens: list[int]  # without EOS
    log_prob: float  # the unmodified model's, with EOS
    score: float  # S / L^α
    token_log_probs: list[float]  # one per token, and one for EOS if it ended
    text: str = ""
    attention: list[list[float]] | None = None  # with beam.attention: per step, a weight for each source token
    end: int | None = None  # the token that ended it, or None if the cap did
    entry: int | None = None  # with a catalogue: its index there


@dataclass(slots=True)
class Translation:
    text: str = ""
    hypotheses: list[Hypothesis] = field(default_factory=list)  # best first; none if the model was not called
    flags: tuple[str, ...] = ()
    segments: list["Translation"] = field(default_factory=list)  # one per sentence, if the line was split
    missing_terms: tuple[str, ...] = ()
    proven: bool | None = None  # set by exact search
    evaluations: int = field(default=0, compare=False)  # decoder rows that the search needed: its cost
    error: str | None = None  # the cause, if the line is flagged `invalid` or `failed`


def in_order(flags: set[str]) -> tuple[str, ...]:
    return tuple(flag for flag in FLAGS if flag in flags)


def joined(segments: list[Translation], text: str) -> Translation:
    """A split line. Its one hypothesis strings the best of each sentence together, and sums their scores."""
    flags = in_order({flag for segment in segments for flag in segment.flags})
    if {"too_long", "invalid", "failed"} & set(flags):  # a translation with a hole would pass for a whole one
        return Translation(flags=flags, segments=segments, error=next((s.error for s in segments if s.error), None))
    best = [segment.hypotheses[0] for segment in segments if segment.hypotheses]
    whole = Hypothesis(
        tokens=[token for part in best for token in part.tokens],
        log_prob=sum(part.log_prob for part in best),
        score=sum(part.score for part in best),
        token_log_probs=[value for part in best for value in part.token_log_probs],
        text=text,
    )
    missing = tuple(term for segment in segments for term in segment.missing_terms)
    proven = None if all(segment.proven is None for segment in segments) else "unproven" not in flags
    return Translation(text, [whole], flags, segments, missing, proven, sum(s.evaluations for s in segments))
