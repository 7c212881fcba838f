"""Cutting a recording at its pauses into windows that the model can hear whole. Long pauses are left out.

Lengths here are in the voice detector's frames of 32 ms.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.speech.audio import Samples
from engine.speech.recordings import RATE
from engine.speech.voice import FRAME

Runs = NDArray[np.int64]
"""[runs, 2]: the first frame of each stretch of speech, and the one after its last."""

_SURE, _STILL = 0.5, 0.35  # speech reaches the first probability somewhere, and lasts while it stays over the second
_SHORTEST = 6  # a shorter stretch is a click or a note
_CERTAIN_PROBABILITY, _MIN_CERTAIN_FRAMES = 0.9, 2  # unless this many frames exceed that probability, as in a word
_MAX_FAINT_SECONDS = 1.5
_MIN_UTTERANCE_PAUSE = 16  # a pause this long separates two utterances
_MARGIN = 13  # kept on each side of speech
_LONG_PAUSE = 156  # a pause this long always ends a window
_CLEAR_PAUSE, _PAUSE_WORTH = 12, 15  # up to that length, a frame of pause makes up for so many unused in the window


@dataclass(frozen=True)
class Window:
    first: int  # its first sample's place in the recording
    samples: Samples
    voice: Samples  # the detector's probability for each frame

    @property
    def start(self) -> float:
        return self.first / RATE

    @property
    def end(self) -> float:
        return (self.first + len(self.samples)) / RATE

    def after(self, seconds: float) -> "Window":
        """The rest of the window from this time in the recording."""
        skipped = min(round(seconds * RATE) - self.first, len(self.samples))
        return Window(self.first + skipped, self.samples[skipped:], self.voice[skipped // FRAME :])

    def slice_frames(self, start: int, stop: int) -> "Window":
        return Window(self.first + start * FRAME, self.samples[start * FRAME : stop * FRAME], self.voice[start:stop])


def _speech_runs(voice: Samples) -> Runs:
    runs = np.flatnonzero(np.diff(voice > _STILL, prepend=False, append=False)).reshape(-1, 2)
    is_long = (_count_frames_above(voice, runs, _SURE) > 0) & (runs[:, 1] - runs[:, 0] >= _SHORTEST)
    return runs[is_long | _is_certain(voice, runs)]


def _count_frames_above(voice: Samples, runs: Runs, probability: float) -> NDArray[np.int64]:
    return np.diff(np.r_[0, np.cumsum(voice > probability)][runs])[:, 0]


def _is_certain(voice: Samples, runs: Runs) -> NDArray[np.bool_]:
    return _count_frames_above(voice, runs, _CERTAIN_PROBABILITY) >= _MIN_CERTAIN_FRAMES


def seconds_of_speech(voice: Samples) -> float:
    return int(np.diff(_speech_runs(voice)).sum()) * FRAME / RATE


def end_of_speech(voice: Samples) -> float:
    return int(_speech_runs(voice).max(initial=0)) * FRAME / RATE


def is_faint(voice: Samples) -> bool:
    """Whether the detected speech is short and uncertain. Whisper transcribes a few such notes as "Thank you."."""
    return seconds_of_speech(voice) < _MAX_FAINT_SECONDS and not _is_certain(voice, _speech_runs(voice)).any()


def find_next_utterance(window: Window, seconds: float) -> Window | None:
    """Return the window from the first utterance that starts well after `seconds` into it, if there is one."""
    runs, first_frame = _speech_runs(window.voice), round(seconds * RATE / FRAME)
    starts = runs[1:, 0]
    starts = starts[starts - np.maximum(runs[:-1, 1], first_frame) >= _MIN_UTTERANCE_PAUSE]
    return window.slice_frames(int(starts[0]) - _MARGIN, len(window.voice)) if len(starts) else None


def has_speech_outside(window: Window, intervals: Iterable[tuple[float, float]]) -> bool:
    """Whether any run of speech is well clear of all the (start, end) `intervals`, in seconds of the recording."""
    runs, tolerance = window.start + _speech_runs(window.voice) * FRAME / RATE, _MIN_UTTERANCE_PAUSE * FRAME / RATE
    for start, end in intervals:
        runs = runs[(runs[:, 1] < start - tolerance) | (runs[:, 0] > end + tolerance)]
    return len(runs) > 0


def split_at_longest_pause(window: Window, min_speech_seconds: float) -> list[Window]:
    """Return the parts before and after a pause, each with `min_speech_seconds`. Return [] if no pause qualifies."""
    runs = _speech_runs(window.voice)
    pauses, seconds = runs[1:, 0] - runs[:-1, 1], np.diff(runs)[:, 0] * FRAME / RATE
    seconds_before = seconds.cumsum()[:-1]
    pauses *= np.minimum(seconds_before, seconds.sum() - seconds_before) >= min_speech_seconds
    if pauses.max(initial=0) < _MIN_UTTERANCE_PAUSE:
        return []
    index, margin = pauses.argmax(), min(int(pauses.max()) // 2, _MARGIN)
    first_stop, second_start = int(runs[index, 1]) + margin, int(runs[index + 1, 0]) - margin
    return [window.slice_frames(0, first_stop), window.slice_frames(second_start, len(window.voice))]


def cut(heard: Iterable[tuple[Samples, Samples]], longest: int, spare: int, keep_all: bool) -> Iterator[Window]:
    """Windows of at most `longest` samples, from blocks of samples and their frames' probabilities of speech.

    One that has to be cut out of longer speech is at least `spare` samples shorter.
    """
    blocks, more = iter(heard), True
    held = Window(0, np.empty(0, np.float32), np.empty(0, np.float32))
    while more or len(held.samples):
        if more and len(held.voice) < longest // FRAME + _LONG_PAUSE:
            if block := next(blocks, None):
                held = Window(held.first, np.r_[held.samples, block[0]], np.r_[held.voice, block[1]])
            more = block is not None
            continue
        runs = _speech_runs(held.voice)
        # Speech may be just beginning where the blocks so far end.
        used = runs[0, 0] - _MARGIN if len(runs) else len(held.voice) - more * (_MARGIN + _SHORTEST)
        if keep_all or used <= 0:
            used = _end(held, runs, longest, spare, keep_all)
            yield Window(held.first, held.samples[: used * FRAME].copy(), held.voice[:used])
        held = held.after((held.first + int(used) * FRAME) / RATE)


def _end(held: Window, runs: Runs, longest: int, spare: int, keep_all: bool) -> int:
    """How many of the frames go in the next window."""
    limit, count = (longest - spare) // FRAME, len(held.voice)
    if keep_all and len(held.samples) <= longest:
        return count
    stops = runs[:, 1]
    pauses = np.r_[runs[1:, 0], count + _LONG_PAUSE][: len(runs)] - stops
    if not keep_all:
        last = int(stops[np.argmax(pauses >= _LONG_PAUSE)])
        if len(held.samples) <= longest or last < limit:
            return min(last + _MARGIN, count if len(held.samples) <= longest else limit)
    places = np.minimum(stops + np.minimum(pauses // 2, _MARGIN), limit)
    usable = (stops < limit) & (places > limit // 3)
    if usable.any():
        return int(places[np.argmax((places + _PAUSE_WORTH * np.minimum(pauses, _CLEAR_PAUSE)) * usable)])
    loudness = np.square(held.samples[: limit * FRAME]).reshape(limit, FRAME).sum(1)[::-1][: limit // 3]
    return limit - 1 - int(np.convolve(loudness, np.ones(3), "valid").argmin())  # no pause, so the quietest moment
