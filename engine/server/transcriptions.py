"""OpenAI's `/v1/audio/transcriptions`, and `/v1/audio/translations`, which answers in English."""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import langcodes
from starlette.datastructures import UploadFile
from starlette.responses import JSONResponse, PlainTextResponse, Response

from engine.errors import check_choice
from engine.server.bodies import Refusal
from engine.server.fields import BEAM_KEYS, Fields, within_limits
from engine.server.gate import Endpoint
from engine.server.settings import ServerSettings
from engine.speech import settings, subtitles
from engine.speech.containers import estimate_duration
from engine.speech.features import HOP
from engine.speech.recordings import RATE, Recording
from engine.speech.results import Segment, Transcript
from engine.transcriber import Transcriber

_BEAM_KEYS = [key for key in settings.BEAM_KEYS if key in BEAM_KEYS]
_KEYS = [*_BEAM_KEYS, "timestamps", "sequential", "vad", "retry", "hotwords", "hotword_bonus", "audio_track"]


def endpoints(transcriber: Transcriber, defaults: dict[str, Any], limits: ServerSettings) -> list[Endpoint]:
    def transcribe(task: str, fields: Fields) -> Response:
        upload, form = fields.raw("file"), fields.text("response_format") or "json"
        if not isinstance(upload, UploadFile):
            raise Refusal(400, "file must be the recording itself, sent as multipart/form-data")
        check_choice("response_format", form, ["json", "verbose_json", "text", *subtitles.FORMATS])
        for name, harmless in (("temperature", 0), ("stream", False), ("timestamp_granularities", "segment")):
            fields.expect(name, harmless)
        fields.raw("model")
        options: dict[str, Any] = defaults | {key: text for key in ("language", "prompt") if (text := fields.text(key))}
        options |= fields.options(_KEYS)
        fields.finish()
        within_limits(transcriber.settings(**{key: options[key] for key in _BEAM_KEYS if key in options}), limits)
        with TemporaryDirectory(prefix="widebeam-") as folder:
            recording = Recording("the file", Path(folder, "upload"), longest=60 * limits.max_audio_minutes)
            with Path(folder, "upload").open("wb") as file:
                shutil.copyfileobj(upload.file, file)
            if (estimate_duration(recording) or 0) > 60 * limits.max_audio_minutes:
                raise Refusal(413, f"the recording is over the limit of {limits.max_audio_minutes} minutes")
            (transcript,) = transcriber.transcribe(recording, task=task, **options)
        if transcript.error:  # a part of it would pass for the whole
            raise Refusal(500 if "failed" in transcript.flags else 400, transcript.error)
        return _response(transcript, task, form)

    paths = {"transcribe": "/v1/audio/transcriptions", "translate": "/v1/audio/translations"}
    return [Endpoint(path, partial(transcribe, task), uploads=True) for task, path in paths.items()]


def _response(transcript: Transcript, task: str, form: str) -> Response:
    if form == "text":
        return PlainTextResponse(f"{transcript.text}\n")
    if form in subtitles.FORMATS:
        return PlainTextResponse("".join(f"{line}\n" for line in subtitles.lines(transcript.segments, form)))
    answer: dict[str, Any] = {"text": transcript.text, "flags": transcript.flags}
    if form == "verbose_json":
        code = "en" if task == "translate" else transcript.language  # the protocol specifies the language of the text
        language = langcodes.get(code).display_name().lower() if code else ""
        answer |= {"task": task, "language": language, "duration": transcript.duration}
        answer["segments"] = [_segment(number, segment) for number, segment in enumerate(transcript.segments)]
    return JSONResponse(answer)


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    best, *others = segment.hypotheses
    return {
        "id": number, "start": segment.start, "end": segment.end, "text": best.text, "tokens": best.tokens,
        "avg_logprob": best.log_prob / max(1, len(best.token_log_probs)), "flags": segment.flags,
        "seek": round((segment.window_start or 0.0) * RATE / HOP), "temperature": segment.temperature,
        "compression_ratio": segment.compression_ratio, "no_speech_prob": segment.no_speech_prob,
        "alternatives": [{"text": other.text, "score": other.score} for other in others],
    }  # fmt: skip
