"""The default way through a recording: cut it at its pauses, and decode all the windows side by side."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from engine.speech.audio import Reader
from engine.speech.cutting import Window, cut, seconds_of_speech
from engine.speech.features import HOP
from engine.speech.languages import pool_estimates
from engine.speech.recordings import RATE, Recording
from engine.speech.results import Passage
from engine.speech.tasks import TURN, Task
from engine.speech.voice import VoiceDetector
from engine.speech.windows import Detection, WindowJob, WindowTranscriber

_SPARE = RATE  # samples of a window that stay empty, because Whisper may leave out words at the very end of a full one
_MAX_PENDING_WINDOWS = 8  # bounds the memory and latency of waiting for a window with a reliable language


class RecordingState:
    """What the windows of one recording share: the latest language, and the point that an earlier run had reached."""

    def __init__(self, recording: Recording, language: str | None) -> None:
        self.before = recording.done or Passage(recording.name, 0.0, language=language, settled=language is not None)
        self.language = self.before.language if self.before.settled else None
        self.pending: list[Detection] = []  # windows whose language depends on a later window's

    def label_passage(self, passage: Passage) -> Passage:
        return replace(passage, language=self.language, settled=self.language is not None)

    def passage(self, end: float) -> Passage:
        return self.label_passage(Passage(self.before.audio, end))

    def last_passage(self, reader: Reader) -> Passage:
        flags = () if reader.error is None else ("damaged" if reader.count else "invalid",)
        return replace(self.passage(reader.count / RATE), flags=flags, error=reader.error, last=True)


@dataclass(frozen=True)
class SpeechPipeline(WindowTranscriber):
    """Makes the tasks that transcribe a recording. Each result of a task is a ranking's number and a passage."""

    detector: VoiceDetector

    def tasks(self, recording: Recording) -> Iterator[Task]:
        speech = self.decoder.speech
        state = RecordingState(recording, speech.language)
        reader, longest = Reader(recording, speech.audio_track), self.spectrograms.frames * HOP
        for window in cut(self.detector.listen(reader), longest, _SPARE, keep_all=not speech.vad):
            if window.start < state.before.end:  # an earlier run did all of it, or the part up to a language change
                window = window.after(state.before.end)
                if not seconds_of_speech(window.voice):
                    continue
            if speech.language is None:
                yield self._detect_and_transcribe(window, state)
            else:
                yield self._emit_passages(self.create_job(window, {}), speech.language, state)
        yield self._finish_recording(reader, state)

    def _detect_and_transcribe(self, window: Window, state: RecordingState) -> Task:
        detections = yield from self.detect_languages(window)
        for job, estimate in detections:  # speculative, so that retries overlap with other windows' searches
            yield from self.transcribe(job, estimate.select_language([state.language]), state.before.audio)
        yield TURN
        for job, estimate in detections:
            if estimate.is_reliable:
                language = estimate.select_language([state.language])
                yield from self._flush_pending(state, language)
                state.language = language
                yield from self._emit_passages(job, language, state)
                continue
            state.pending.append((job, estimate))
            # No later window can change the choice if the previous language is the most probable one.
            is_decided = len(state.pending) == 1 and estimate.language == state.language
            if is_decided or len(state.pending) >= _MAX_PENDING_WINDOWS:
                yield from self._flush_pending(state, None)

    def _flush_pending(self, state: RecordingState, next_language: str | None) -> Task:
        """Emit the pending windows. With no neighbour on either side, they share their most probable language."""
        pending, state.pending = state.pending, []
        if state.language is None and next_language is None:
            next_language = pool_estimates(estimate for _, estimate in pending)
        for job, estimate in pending:
            language = estimate.select_language([state.language, next_language])
            if estimate.speech_seconds:
                state.language = language
            yield from self._emit_passages(job, language, state)

    def _emit_passages(self, job: WindowJob, language: str, state: RecordingState) -> Task:
        passages = yield from self.transcribe(job, language, state.before.audio)
        yield from enumerate(map(state.label_passage, passages))

    def _finish_recording(self, reader: Reader, state: RecordingState) -> Task:
        yield TURN
        yield from self._flush_pending(state, None)
        yield from enumerate([state.last_passage(reader)] * len(self.decoder.rankings))
