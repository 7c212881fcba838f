"""openai-whisper's way through a recording: each window starts at the last timestamp of the one before, and is
prompted with the text so far. Positions here are in the spectrogram's frames.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.io.paths import is_stream
from engine.runtime.threads import use_one_torch_thread
from engine.speech.audio import Reader, Samples
from engine.speech.cutting import seconds_of_speech
from engine.speech.decoding import WindowInput
from engine.speech.features import HOP, SPAN, Spectrograms, scaled
from engine.speech.languages import MIN_RELIABLE_PROBABILITY
from engine.speech.pipeline import RecordingState, SpeechPipeline
from engine.speech.recordings import RATE, Recording
from engine.speech.segments import Span
from engine.speech.tasks import Task
from engine.speech.voice import FRAME

_PER_SECOND = RATE // HOP
_HOTTEST_CONTEXT = 0.5  # text that was sampled at a higher temperature prompts nothing


class _Frames:
    """A recording's spectrogram, to be read from start to end. Its scale needs the peak, which a first pass finds."""

    def __init__(self, recording: Recording, pipeline: SpeechPipeline) -> None:
        create_reader = partial(Reader, recording, pipeline.decoder.speech.audio_track)
        self.reader, self._spectrograms, voices = create_reader(), pipeline.spectrograms, list[Samples]()

        def blocks() -> Iterator[Samples]:
            for block, voice in pipeline.detector.listen(self.reader):
                voices.append(voice)
                yield block

        self._peak = max(float(block.max()) for block in _log_powers(blocks(), self._spectrograms))
        self.count, self._voice = self.reader.count // HOP, np.concatenate([np.empty(0, np.float32), *voices])
        self._blocks, self._first = _log_powers(create_reader(), self._spectrograms), 0
        self._held = next(self._blocks)

    def has_speech(self, start: float, end: float) -> bool:
        return seconds_of_speech(self._voice[int(start * RATE / FRAME) : int(end * RATE / FRAME) + 1]) > 0

    def window(self, first: int, count: int) -> Tensor:
        with use_one_torch_thread():
            while True:
                passed = min(first - self._first, len(self._held))
                self._held, self._first = self._held[passed:], self._first + passed
                if len(self._held) >= count or (block := next(self._blocks, None)) is None:
                    features = scaled(self._held[:count], self._peak)
                    return F.pad(features, (0, 0, 0, self._spectrograms.frames - len(features)))
                self._held = torch.cat([self._held, block])


def _log_powers(blocks: Iterable[Samples], spectrograms: Spectrograms) -> Iterator[Tensor]:
    held = None
    for block in itertools.chain(blocks, [np.zeros(SPAN, np.float32)]):
        held = np.pad(block, (SPAN // 2, 0), "reflect") if held is None else np.r_[held, block]
        if len(held) >= SPAN:
            yield (powers := spectrograms.log_powers(held))
            held = held[len(powers) * HOP :]


def task(pipeline: SpeechPipeline, recording: Recording) -> Task:
    """Transcribe one recording, window after window. It yields what a `SpeechPipeline`'s tasks do, for one ranking."""
    state = RecordingState(recording, pipeline.decoder.speech.language)
    if recording.path is not None and is_stream(recording.path):
        error = f"cannot read {recording.name}: sequential=true reads a recording twice, so it needs a file"
        yield 0, replace(state.passage(0.0), flags=("invalid",), error=error, last=True)
        return
    decoder, frames = pipeline.decoder, _Frames(recording, pipeline)
    seek, context = (
        round(state.before.end * _PER_SECOND),
        state.before.context if state.before.end else pipeline.prompt,
    )
    while seek < frames.count:
        size = min(pipeline.spectrograms.frames, frames.count - seek)
        start, end = seek / _PER_SECOND, (seek + size) / _PER_SECOND
        if decoder.speech.vad and not frames.has_speech(start, end):
            seek += size
            continue
        given = WindowInput(seek, partial(frames.window, seek, size), state.language, context)
        output = yield from decoder.decode(given, 0, {})
        is_reliable = output.language_probabilities[output.language] >= MIN_RELIABLE_PROBABILITY
        if is_reliable and not (output.doubts_speech or output.error):
            state.language = output.language  # openai-whisper keeps one language for the whole recording
        passage = replace(state.passage(end), evaluations=output.evaluations)
        if output.error:
            passage.flags, passage.error = output.flags, f"{passage.audio}: {output.error}"
        elif not output.silent:
            spans = decoder.spans(output)
            unfinished = len(spans) > 1 and spans[-1].end is None
            if unfinished:
                spans.pop()
                passage.end = (seek + round((spans[-1].end or 0.0) * _PER_SECOND)) / _PER_SECOND
            passage.flags = output.flags + ("max_len",) * (output.hypotheses[0].end is None and not unfinished)
            segments = pipeline.build_segments(spans, output, start, end, passage.flags)
            passage.segments = [s for s in segments if not decoder.speech.vad or frames.has_speech(s.start, s.end)]
            context = [*context, *_spoken(spans, pipeline)] if output.temperature <= _HOTTEST_CONTEXT else []
        if not (passage.segments or passage.error) and frames.has_speech(start, passage.end):
            passage.flags += ("skipped",)
        passage.context = context = context[-(decoder.positions // 2) :]
        seek = round(passage.end * _PER_SECOND)
        yield 0, passage
    yield 0, state.last_passage(frames.reader)


def _spoken(spans: list[Span], pipeline: SpeechPipeline) -> Iterator[int]:
    """The tokens of those that have text."""
    return (token for span in spans if pipeline.decoder.text_of(span.tokens) for token in span.tokens)
