"""The OUTPUT.partial of `transcribe`. It has a row for each passage, in JSON, with a fingerprint of its recording.

Format speech 2 adds fields to each segment. A row of speech 1 gets their defaults.
"""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from engine.checkpoints.digest import digest
from engine.cli.partial import Partial
from engine.errors import WidebeamError
from engine.io.paths import is_stream
from engine.results import Hypothesis
from engine.speech.recordings import Recording
from engine.speech.results import Passage, Segment, of_one


class SpeechJournal(Partial):
    def __init__(self, output: Path, resume: bool, recordings: Sequence[Recording]) -> None:
        super().__init__(output, resume, ["speech 1", "speech 2"])
        self.recordings, self._finished = recordings, 0

    def remaining(self, settings: str) -> list[Recording]:
        """Check that the run is the same one, and return the recordings that it has not finished."""
        if any(self.rows()):
            self.check_settings([settings])
        self._settings, latest = settings, None
        for (stored, _, _), passage in zip(self.rows(), self.passages(), strict=True):
            if latest is None and stored not in map(_fingerprint, self.recordings[self._finished :][:1]):
                raise WidebeamError(
                    f"the input has changed at {passage.audio} since {self.path} was begun: delete that to restart"
                )
            self._finished, latest = self._finished + passage.last, None if passage.last else passage
        left = self.recordings[self._finished :]
        return [*(replace(recording, done=latest) for recording in left[:1]), *left[1:]]

    def fill(self, passages: Iterator[Passage], finish: Callable[[], None]) -> None:
        """Take and store the passages of the remaining recordings. `finish` then writes the output."""
        with self.rewriting(self._settings) as add:  # this drops a last row that was only half written
            for fingerprint, flags, text in self.rows():
                add(fingerprint, flags.split(), text)
        with self.adding(finish) as add:
            for recording in self.recordings[self._finished :]:
                fingerprint = _fingerprint(recording)
                for passage in of_one(passages):
                    add(fingerprint, passage.flags, json.dumps(asdict(passage)))

    def passages(self) -> Iterator[Passage]:
        for _, flags, text in self.rows():
            try:
                values = json.loads(text)
                segments = [_segment(**segment) for segment in values["segments"]]
                passage = Passage(**values | {"segments": segments, "flags": tuple(flags.split())})
            except (ValueError, TypeError, KeyError):
                raise WidebeamError(f"{self.path} is damaged: delete it to restart") from None
            yield passage


def _fingerprint(recording: Recording) -> str:
    """A digest of a recording's name and contents. A pipe can't be read twice, so its digest matches nothing."""
    assert recording.path is not None
    try:
        if is_stream(recording.path):
            return uuid.uuid4().hex
        with recording.path.open("rb") as file:
            return digest(recording.name, hashlib.file_digest(file, "sha256").hexdigest())[:16]
    except OSError:
        return digest(recording.name)[:16]


def _segment(hypotheses: list[dict[str, Any]], flags: list[str], **values: Any) -> Segment:
    return Segment(hypotheses=[Hypothesis(**each) for each in hypotheses], flags=tuple(flags), **values)
