"""What a search is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from engine.models.protocol import ModelInfo
from engine.models.slots import joins
from engine.results import Hypothesis
from engine.search.phrases import Phrase
from engine.search.settings import BeamSettings, Ranking
from engine.tokenization.token_bytes import Spellings

NOT_A_NUMBER = (
    "the model gave NaN or infinite logits: its weights are damaged, or it overflows in this precision "
    "(try precision=bfloat16 or precision=float32)"
)


@dataclass(frozen=True)
class LoadedModel:
    """A network on its device, with all that a search needs to know of it."""

    network: Any  # one of ours, or anything that follows `models.protocol.Model`
    info: ModelInfo
    device: torch.device
    spellings: Spellings  # the search reads only its `kinds` and `ranks`, and only for terms and prefixes
    anti_lm: tuple[Any, Sequence[int]] | None = None  # a model of p(y), and the empty source that it is given

    @property
    def joins(self) -> bool:
        """Whether a sentence can join others that have begun."""
        return joins(self.network) and (self.anti_lm is None or joins(self.anti_lm[0]))


@dataclass(slots=True)
class Request:
    source: Sequence[int]
    steps: int  # the most tokens that it may get, forced ones and EOS included
    forced: Sequence[int] = ()  # what the output starts with
    uncounted: int = 0  # how many of those don't count towards its length
    required: Sequence[Phrase] = ()  # what the output must contain
    openings: Sequence[Sequence[range]] = ()  # what may follow the forced tokens: see `Openings`
    unforced: int = 0  # how many tokens of the prefix those stand for
    context: Sequence[int] = ()  # what the output follows, if not the start token. Its last token is the first input


@dataclass(slots=True)
class Outcome:
    hypotheses: list[Hypothesis]  # best first
    capped: bool  # the cap cut the best hypothesis short, or dropped one that was doing better
    evaluations: int  # decoder rows
    proven: bool | None = None  # set by exact search
    error: str | None = None  # why it has no hypotheses


class Entry(NamedTuple):
    """Requests with the settings that they were submitted under."""

    requests: Sequence[Request]
    settings: BeamSettings
    rankings: Sequence[Ranking]


class Room(NamedTuple):
    """The sizes of a slot's buffers, or the sizes that some requests need. `first | second` is the larger of each."""

    source: int  # tokens
    steps: int
    prefix: int = 0  # forced tokens
    phrases: int = 0  # required phrases
    states: int = 0  # the states of all the phrases' automata
    edges: int = 0
    choices: int = 0  # ways to end the prefix
    depth: int = 0  # tokens in one of those
    context: int = 0  # tokens before the first input

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "Room":
        def most(sizes: list[int]) -> int:
            return max(sizes, default=0)

        required = [request.required for request in requests if request.required]
        openings = [request.openings for request in requests if request.openings]
        return cls(
            most([len(request.source) for request in requests]),
            most([request.steps for request in requests]),
            most([len(request.forced) for request in requests]),
            most([len(phrases) for phrases in required]),
            most([sum(len(phrase.missing) for phrase in phrases) for phrases in required]),
            most([sum(len(phrase.edges) for phrase in phrases) for phrases in required]),
            most([len(choices) for choices in openings]),
            most([len(choice) for choices in openings for choice in choices]),
            most([len(request.context) - 1 for request in requests if request.context]),
        )

    @property
    def features(self) -> tuple[bool, bool]:
        """Whether the step needs the part for required terms, and the part for the end of a target prefix."""
        return self.phrases > 0, self.choices > 0

    def holds(self, other: "Room") -> bool:
        return self | other == self

    def rounded(self) -> "Room":
        """Each size rounded up to a power of two, so that buffers seldom have to grow."""
        return Room(*(size and 1 << (size - 1).bit_length() for size in self))

    def __or__(self, other: "Room") -> "Room":
        return Room(*map(max, self, other))
