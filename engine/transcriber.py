"""Speech in, text out."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

from engine.checkpoints import speech as checkpoints
from engine.checkpoints.hub import locate
from engine.checkpoints.settings import ModelSettings
from engine.core import Engine
from engine.errors import WidebeamError, check_integer
from engine.pipeline import banned_words, inputs
from engine.pipeline.hotwords import with_hotwords
from engine.runtime import devices
from engine.runtime.settings import RuntimeSettings
from engine.search.names import refuse_unknown
from engine.search.settings import BeamSettings
from engine.search.timestamps import NoBlankStart, Timestamps
from engine.speech import sequential
from engine.speech.decoding import WindowDecoder
from engine.speech.features import Spectrograms
from engine.speech.pipeline import SpeechPipeline
from engine.speech.recordings import Audio, check_installed, recordings
from engine.speech.results import Passage, Transcript
from engine.speech.segments import Segmenter
from engine.speech.settings import BEAM_KEYS, SpeechSettings, beam_settings
from engine.speech.tasks import results_of
from engine.speech.voice import VoiceDetector

Progress = Callable[[int], object]

_SPEECH_KEYS = [field.name for field in fields(SpeechSettings)]
_LATEST_START = 50  # in steps of 20 ms: a window's first timestamp must be within its first second
_WINDOWS, _GPU_WINDOWS = 10, 128  # under way at once, for each CPU worker and for a GPU


class Transcriber:
    """A Whisper model. One instance may be called from several threads.

    The transcribing methods take the fields of `SpeechSettings`, and the `beam.*` settings that apply to speech.
    """

    def __init__(self, model: checkpoints.SpeechModel, runtime: RuntimeSettings) -> None:
        """Use `load`."""
        self.model, self.tokenizer, self.info, self.controls = model
        self.engine = Engine(self.model, self.info, runtime, tokenizer=self.tokenizer, convert_weights=True)
        self.device = self.engine.model.device
        self.precision = self.engine.precision
        self._detector = VoiceDetector(self.device)
        self._spectrograms = Spectrograms(
            self.model.config.mel_bins, 2 * self.model.config.audio_positions, self.device
        )
        self._timestamps = Timestamps(self.controls.end, self.controls.first_time, _LATEST_START)
        self._no_blank_start = NoBlankStart([*self.tokenizer.encode([" "])[0], self.controls.end])

    @classmethod
    def load(
        cls,
        checkpoint: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str | None = None,
        **options: Any,
    ) -> "Transcriber":
        """Load a Hugging Face folder or a hub name. The options are the fields of `RuntimeSettings`."""
        check_installed()
        runtime = RuntimeSettings(**_known(options, RuntimeSettings))
        place = ModelSettings(revision, subfolder and os.fspath(subfolder))
        devices.choose_device(str(runtime.device))
        return cls(checkpoints.load(locate(os.fspath(checkpoint), place.revision, place.subfolder)), runtime)

    def settings(self, **beam: Any) -> BeamSettings:
        """The settings that these keywords come to for this model."""
        settings = beam_settings(_known(beam, BeamSettings), self.info.defaults)
        settings.check_tokens(self.info.vocab_size, self.info.eos)
        if settings.max_len is not None:
            check_integer("beam.max_len", settings.max_len, 1, self.info.max_steps)
        return settings

    def signature(self, **beam: Any) -> str:
        settings = self.settings(**beam)
        added = list(settings.banned_tokens[len(self.info.defaults["banned_tokens"]) :])
        return (
            f"{replace(settings, banned_tokens=added).signature()}|device:{self.device.type}|precision:{self.precision}"
        )

    def transcribe(self, audio: Audio, *, progress: Progress | None = None, **options: Any) -> list[Transcript]:
        """One result for each recording, in order. `progress` is called with 1 as each is finished."""
        return self._transcripts(self._passages(audio, [options.pop("alpha", None)], options), 1, progress)[0]

    def transcribe_ranked(
        self,
        audio: Audio,
        rankings: Sequence[tuple[float | None, float]],
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> list[list[Transcript]]:
        """For each (α, β), what `transcribe` would return. They share their searches, unless `sequential` is on."""
        if not rankings:
            raise WidebeamError("rankings must have at least one (alpha, beta)")
        beam = {key: value for key, value in options.items() if key not in _SPEECH_KEYS}
        formulas = [self.settings(**beam | {"alpha": alpha, "beta": beta}).length_penalty for alpha, beta in rankings]
        groups: dict[object, list[int]] = {}
        for number, formula in enumerate(formulas):
            groups.setdefault(number if options.get("sequential") else formula, []).append(number)
        audio, found = list(recordings(audio)), dict[int, list[Transcript]]()
        for group in groups.values():
            passages = self._passages(audio, [rankings[number][0] for number in group], options)
            found |= dict(zip(group, self._transcripts(passages, len(group), None if found else progress), strict=True))
        return [found[number] for number in range(len(rankings))]

    def transcribe_iter(self, audio: Audio, **options: Any) -> Generator[Passage, None, None]:
        """The lazy form of `transcribe`, in flat memory: a passage for each window, and one to end each recording."""
        return (passage for _, passage in self._passages(audio, [options.pop("alpha", None)], options))

    def _transcripts(
        self, passages: Generator[tuple[int, Passage], None, None], count: int, progress: Progress | None
    ) -> list[list[Transcript]]:
        found, held = [list[Transcript]() for _ in range(count)], [list[Passage]() for _ in range(count)]
        with closing(passages):
            for ranking, passage in passages:
                held[ranking].append(passage)
                if passage.last:
                    found[ranking].append(Transcript.of(held[ranking]))
                    held[ranking].clear()
                    if progress and not ranking:
                        progress(1)
        return found

    def _passages(
        self, audio: Audio, alphas: Sequence[float | None], options: dict[str, Any]
    ) -> Generator[tuple[int, Passage], None, None]:
        pipeline, engine = self.pipeline(alphas, options), self.engine
        if pipeline.decoder.speech.sequential:
            tasks = (sequential.task(pipeline, recording) for recording in recordings(audio))
        else:
            tasks = (task for recording in recordings(audio) for task in pipeline.tasks(recording))
        return results_of(
            tasks, engine, _GPU_WINDOWS if engine.config.is_gpu else _WINDOWS * engine.worker_pool.worker_count
        )

    def pipeline(self, alphas: Sequence[float | None], options: dict[str, Any]) -> SpeechPipeline:
        """The parts that a call with these options decodes with."""
        _known(options, SpeechSettings, BeamSettings)
        speech = SpeechSettings(**{key: options[key] for key in _SPEECH_KEYS if options.get(key) is not None})
        keys = {key: value for key, value in options.items() if key not in _SPEECH_KEYS}
        beam, *_ = each = [self.settings(**keys | {"alpha": alpha}) for alpha in alphas]
        beam, n_best = banned_words.as_term(beam, self.engine.model), int(beam.n_best)
        timestamps = (n_best == 1 or speech.sequential) if speech.timestamps is None else speech.timestamps
        language, task = self.controls.resolve_language(speech.language), self.controls.resolve_task(speech.task)
        speech = replace(speech, language=language, task=task, timestamps=timestamps)
        beam = with_hotwords(beam, speech.hotwords, speech.hotword_bonus, self.engine.model)
        terms = [*beam.terms, self._timestamps if timestamps else self._no_blank_start]
        # Hypotheses may differ only in their timestamps or their tokens, so it may take all B to find n_best texts.
        beam = replace(beam, terms=terms, n_best=1 if n_best == 1 else beam.B)
        rankings = [settings.ranking for settings in each]
        decoder = WindowDecoder(self.tokenizer, self.controls, speech, beam, rankings, self.info.max_steps)
        text = inputs.check_text(speech.prompt or "", "prompt").strip()
        prompt = self.tokenizer.encode([f" {text}"])[0] if text else []
        segmenter = Segmenter(self.tokenizer, self.controls, n_best)
        return SpeechPipeline(decoder, segmenter, self._spectrograms, prompt, self._detector)


def _known(options: dict[str, Any], *groups: Any) -> dict[str, Any]:
    calls = {field.name: "Transcriber.load" for field in fields(RuntimeSettings)}
    calls |= dict.fromkeys([*_SPEECH_KEYS, *BEAM_KEYS], "transcribe")
    refuse_unknown(options, [field.name for group in groups for field in fields(group)], calls)
    return options
