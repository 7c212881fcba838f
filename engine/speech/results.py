"""What comes out of transcribing. Nothing here needs torch."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from engine.results import Hypothesis

FLAGS = {
    "invalid": "could not be read",
    "damaged": "are cut short or damaged, and were transcribed as far as they could be read",
    "failed": "have a part that could not be decoded",
    "no_speech": "have no speech",
    "skipped": "have a stretch of voice for which the model gave no text",
    "loops": "have text that still repeats itself after every retry",
    "uncertain": "have text that the model finds unlikely",
    "max_len": "have a part that reached the length cap",
}
"""Each flag, and what is true of the recordings that have it."""


@dataclass(slots=True)
class Segment:
    start: float  # seconds from the start of the recording
    end: float
    hypotheses: list[Hypothesis]  # best first
    flags: tuple[str, ...] = ()
    spaced: bool = True  # a space parts it from the text before, as it does not in Chinese
    # The rest describe the search of its window. They are None in a segment from a journal of format speech 1.
    language: str | None = None
    window_start: float | None = None  # seconds from the start of the recording
    temperature: float | None = None  # 0 for the beam search, and otherwise that of the retry
    compression_ratio: float | None = None
    no_speech_prob: float | None = None

    @property
    def text(self) -> str:
        return self.hypotheses[0].text


@dataclass(slots=True)
class Passage:
    """What one window of a recording held. A recording's last passage only says that it is over, and how it ended."""

    audio: str  # its path, "file N" or "array N"
    end: float  # the recording is done up to this second
    segments: list[Segment] = field(default_factory=list)
    language: str | None = None
    settled: bool = False  # a resumed run takes `language` as that of the preceding window
    context: list[int] = field(default_factory=list)  # with `sequential`, the tokens that prompt the next window
    flags: tuple[str, ...] = ()
    error: str | None = None
    evaluations: int = 0
    last: bool = False


@dataclass(slots=True)
class Transcript:
    audio: str
    text: str
    segments: list[Segment]
    language: str | None  # Whisper's code for what is spoken longest; None if it was not given and nothing is
    duration: float  # seconds
    flags: tuple[str, ...] = ()
    error: str | None = None  # the cause, if it is flagged `invalid`, `damaged` or `failed`
    evaluations: int = field(default=0, compare=False)  # decoder rows that its searches needed: their cost

    @classmethod
    def of(cls, passages: list[Passage]) -> "Transcript":
        """Join all the passages of one recording."""
        segments, last = [segment for passage in passages for segment in passage.segments], passages[-1]
        text = "".join(" " * segment.spaced + segment.text for segment in segments).strip()
        flags = recording_flags({flag for passage in passages for flag in passage.flags}, bool(segments))
        error = next((passage.error for passage in reversed(passages) if passage.error), None)
        seconds = defaultdict[str | None, float](float)
        for segment in segments:
            seconds[segment.language] += segment.end - segment.start
        language = max(seconds, key=seconds.__getitem__, default=None) or last.language
        return cls(last.audio, text, segments, language, last.end, flags, error, sum(p.evaluations for p in passages))


def recording_flags(of_passages: Collection[str], has_text: bool) -> tuple[str, ...]:
    return tuple(flag for flag in FLAGS if flag in of_passages) or ("no_speech",) * (not has_text)


def of_one(passages: Iterator[Passage]) -> Iterator[Passage]:
    """Take those of the next recording."""
    for passage in passages:
        yield passage
        if passage.last:
            return
