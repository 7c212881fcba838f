"""What a user may say about transcribing. Nothing here needs torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.datasets.hotwords import check_bonus
from engine.errors import WidebeamError, check_choice, check_integer
from engine.search.settings import BeamSettings, resolve

BEAM_KEYS = (
    "B", "n_best", "alpha", "length_penalty", "patience", "max_len", "min_len", "no_repeat_ngram",
    "repetition_penalty", "banned_tokens", "banned_sequences", "prune_margin", "terms",
)  # fmt: skip
"""The beam settings that apply to speech."""

_FIXED = {"rule": "whisper", "algorithm": "beam", "beta": 0, "attention": False}


@dataclass(frozen=True)
class SpeechSettings:
    """docs/speech.md explains each."""

    language: str | None = None  # None: the checkpoint's default, or else "auto", which detects it
    task: str | None = None  # None: the checkpoint's default, or else "transcribe"
    prompt: str | None = None
    timestamps: bool | None = None  # None: on, unless alternatives are asked for
    sequential: bool = False
    vad: bool = True
    retry: bool = True
    hotwords: Any = None  # a list of phrases, or a file of them
    hotword_bonus: float | None = None
    audio_track: int | None = None  # None: the first that is marked default, or else the first

    def __post_init__(self) -> None:
        for name in ("language", "prompt"):
            if not isinstance(getattr(self, name), str | None):
                raise WidebeamError(f"{name} must be text, not {getattr(self, name)!r}")
        if self.task is not None:
            check_choice("task", self.task, ["transcribe", "translate"])
        check_choice("timestamps", self.timestamps, [None, False, True])
        for name in ("sequential", "vad", "retry"):
            check_choice(name, getattr(self, name), [False, True])
        check_bonus(self.hotword_bonus)
        if self.audio_track is not None:
            check_integer("audio_track", self.audio_track, 0)


def beam_settings(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> BeamSettings:
    """Resolve the beam settings under Whisper's rule. The user's banned tokens are added to the model's own."""
    given = {key: value for key, value in given.items() if value is not None and _FIXED.get(key) != value}
    if other := next((key for key in given if key not in BEAM_KEYS), None):
        raise WidebeamError(
            f"beam.{other}={given[other]} does not apply to speech, whose keys are {', '.join(BEAM_KEYS[:-1])}"
        )
    if isinstance(bans := given.get("banned_tokens"), list | tuple):
        given["banned_tokens"] = [*defaults.get("banned_tokens", ()), *bans]
    return resolve(given, {**defaults, "rule": "whisper"})
