"""Transcribes one window of a recording: detects its language, splits it where that changes, and builds its passage."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from engine.speech import cutting
from engine.speech.cutting import Window, end_of_speech, seconds_of_speech
from engine.speech.decoding import Searched, WindowDecoder, WindowInput, WindowOutput
from engine.speech.features import Spectrograms
from engine.speech.languages import MIN_SPEECH_SECONDS, LanguageEstimate, has_language_change
from engine.speech.results import Passage, Segment
from engine.speech.segments import Segmenter, Span
from engine.speech.tasks import Search

_MIN_PROGRESS_SECONDS = 1.0
# Seconds of speech after the last timestamp that are worth another search: if the output broke off, and if it ended.
_WORTH_FINISHING, _WORTH_DOUBTING = 0.3, 2.0
_MAX_SPLIT_DEPTH = 2


@dataclass
class WindowJob:
    """A window and the work done on it so far."""

    window: Window
    input: WindowInput  # with `language=None`
    searched: Searched
    passages: dict[str, list[Passage]] = field(default_factory=dict)  # by language, one for each ranking


Detection = tuple[WindowJob, LanguageEstimate]


@dataclass(frozen=True)
class WindowTranscriber:
    """Its generator methods yield searches, and are parts of a `tasks.Task`."""

    decoder: WindowDecoder
    segmenter: Segmenter
    spectrograms: Spectrograms
    prompt: list[int]

    def create_job(self, window: Window, searched: Searched) -> WindowJob:
        features = cache(partial(self.spectrograms.of_window, window.samples))
        finishes_by = end_of_speech(window.voice) - _WORTH_FINISHING
        faint = self.decoder.speech.vad and cutting.is_faint(window.voice)
        return WindowJob(window, WindowInput(window.first, features, None, self.prompt, finishes_by, faint), searched)

    def detect_languages(self, window: Window, depth: int = 0) -> Generator[Search, Any, list[Detection]]:
        """Return the window, or its parts if it has speech in several languages with pauses between them."""
        job = self.create_job(window, {})
        estimate = yield from self._estimate_language(job)
        if estimate.may_be_mixed and depth < _MAX_SPLIT_DEPTH:
            parts = []
            for part in cutting.split_at_longest_pause(window, MIN_SPEECH_SECONDS):
                parts += yield from self.detect_languages(part, depth + 1)
            if has_language_change([estimate for _, estimate in parts]):
                return parts
        return [(job, estimate)]

    def transcribe(self, job: WindowJob, language: str, name: str) -> Generator[Search, Any, list[Passage]]:
        """Return a passage for each ranking. `name` is the recording's."""
        if language not in job.passages:
            job.passages[language] = [Passage(name, job.window.end) for _ in self.decoder.rankings]
            for ranking, passage in enumerate(job.passages[language]):
                yield from self._fill_passage(passage, job, language, ranking)
        return job.passages[language]

    def build_segments(
        self, spans: list[Span], output: WindowOutput, start: float, end: float, flags: tuple[str, ...]
    ) -> list[Segment]:
        """Return the segments of a window that runs from `start` to `end`, in seconds."""
        return [
            replace(
                segment,
                language=output.language,
                window_start=start,
                temperature=output.temperature,
                compression_ratio=output.compression_ratio,
                no_speech_prob=output.no_speech,
            )
            for segment in self.segmenter.segments(spans, output.hypotheses, start, end, flags)
        ]

    def _estimate_language(self, job: WindowJob) -> Generator[Search, Any, LanguageEstimate]:
        """The search is cached, so it is not repeated if the window is then transcribed in the detected language."""
        output = yield from self.decoder.attempt(job.input, 0.0, 0, job.searched)
        window = job.window
        seconds = seconds_of_speech(window.voice) or window.end - window.start  # vad=false also keeps singing
        return LanguageEstimate(output.language_probabilities, 0.0 if output.error or output.silent else seconds)

    def _fill_passage(
        self, passage: Passage, job: WindowJob, language: str, ranking: int
    ) -> Generator[Search, Any, None]:
        """Whisper may stop before the speech does. The remainder is then decoded as a window of its own."""
        window = job.window
        output = yield from self.decoder.decode(job.input._replace(language=language), ranking, job.searched)
        passage.evaluations += output.evaluations
        if output.error:
            passage.flags, passage.error = (*passage.flags, *output.flags), f"{passage.audio}: {output.error}"
            return
        segments, remainder = [], None
        if not output.silent:
            spans, capped = self.decoder.spans(output), output.hypotheses[0].end is None
            if remainder := self._find_remainder(window, spans, capped):
                spans = [span for span in spans if span.end is not None]
            flags = output.flags + ("max_len",) * (capped and not remainder)
            segments = self.build_segments(spans, output, window.start, window.end, flags)
            passage.segments += segments
            passage.flags += flags
        covered: list[Segment | Window] = [*segments, remainder] if remainder else [*segments]
        if cutting.has_speech_outside(window, [(part.start, part.end) for part in covered]):
            passage.flags += ("skipped",)
        if remainder:
            job = self.create_job(remainder, job.searched)
            if self.decoder.speech.language is None:
                language = (yield from self._estimate_language(job)).select_language([language])
            yield from self._fill_passage(passage, job, language, ranking)

    def _find_remainder(self, window: Window, spans: list[Span], capped: bool) -> Window | None:
        """Return the part of the window after the last timestamp, if it has speech that the output lacks."""
        if not spans:
            return None
        reached, is_open = max(span.end or 0.0 for span in spans), spans[-1].end is None
        if is_open and len(spans[-1].tokens) > 1 and not capped:
            return None
        remainder = window.after(window.start + reached)
        seconds, is_unfinished = seconds_of_speech(remainder.voice), is_open or capped
        if is_unfinished and not self.decoder.speech.vad:
            seconds = remainder.end - remainder.start
        if reached >= _MIN_PROGRESS_SECONDS and seconds >= (_WORTH_FINISHING if is_unfinished else _WORTH_DOUBTING):
            return remainder
        return cutting.find_next_utterance(window, reached) if reached else None
