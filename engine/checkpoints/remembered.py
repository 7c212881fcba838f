"""The task, the languages and the float16 flag that a fine-tuned model keeps in its config.json."""

from dataclasses import replace
from typing import Any

from engine.checkpoints.settings import ModelSettings
from engine.errors import WidebeamError

KEY, VERSION = "widebeam_tuning", 1

_PROMPT, _LANGUAGES = ("task", "source_prefix"), ("source_lang", "target_lang")


def record(settings: ModelSettings, overflows_float16: bool) -> dict[str, Any]:
    """The weights are saved in float32, so only `overflows_float16` shows that their origin was in bfloat16."""
    values = {key: getattr(settings, key) for key in (*_PROMPT, *_LANGUAGES)}
    return {KEY: {"format": VERSION, **values, "overflows_float16": overflows_float16}}


def get_overflows_float16(config: dict[str, Any]) -> bool:
    return isinstance(metadata := config.get(KEY), dict) and bool(metadata.get("overflows_float16"))


def applied(config: dict[str, Any], settings: ModelSettings) -> ModelSettings:
    """The settings, with what the model remembers wherever they say nothing. Another task or prompt drops it all."""
    kept = config.get(KEY)
    if kept is None:
        return settings
    if (version := kept.get("format") if isinstance(kept, dict) else None) != VERSION:
        raise WidebeamError(f"this model's {KEY} has format {version}, and this widebeam reads {VERSION}: upgrade it")
    if any(getattr(settings, key) not in (None, kept.get(key)) for key in _PROMPT):
        return settings
    return replace(
        settings, **{key: kept.get(key) for key in (*_PROMPT, *_LANGUAGES) if getattr(settings, key) is None}
    )
