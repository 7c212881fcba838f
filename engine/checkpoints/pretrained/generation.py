"""A checkpoint's generation settings and task table."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.checkpoints.pretrained import families
from engine.checkpoints.settings import ModelSettings
from engine.errors import WidebeamError
from engine.models.protocol import ModelInfo

_BEAM_KEYS = {
    "num_beams": "B",
    "length_penalty": "alpha",
    "early_stopping": "early_stopping",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "repetition_penalty": "repetition_penalty",
    "forced_bos_token_id": "forced_first",
    "forced_eos_token_id": "forced_last",
    "renormalize_logits": "renormalize",
    "min_new_tokens": "min_len",
}

# Settings that would change the output, with the value at which they don't.
_UNSUPPORTED = {
    "do_sample": False,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "remove_invalid_values": False,
}
_UNSUPPORTED_IF_SET = (
    "sequence_bias", "begin_suppress_tokens", "exponential_decay_length_penalty", "forced_decoder_ids",
    "force_words_ids", "constraints", "stop_strings", "watermarking_config", "dola_layers",
)  # fmt: skip

TRANSLATION_TASK = re.compile(r"translation_(\w+)_to_(\w+)")  # its source and target languages
_TRANSLATION_PROMPT = re.compile(r"translate (\w+ )+to \w+: ?", re.IGNORECASE)
NEW_TOKENS = 256  # a language model's cap, unless it publishes one
_LIBRARY_MAX_LENGTH = 20  # old configs spell out this fallback, which no author chose


def published(config: dict[str, Any], generation_config: dict[str, Any] | None) -> dict[str, Any]:
    """A checkpoint's generation settings. An older one has them in its config."""
    if generation_config is None:
        values = _present(config)
    else:
        tokens = {key: config.get(key) for key in ("decoder_start_token_id", "eos_token_id", "pad_token_id")}
        values = _present(tokens) | _present(generation_config)
    if values.get("force_bos_token_to_be_generated") and "bos_token_id" in values:  # the setting's name in old configs
        values["forced_bos_token_id"] = values["bos_token_id"]
    return values


def describe(
    published: dict[str, Any], config: dict[str, Any], settings: ModelSettings, origin: Path | str
) -> ModelInfo:
    task, family = _task(config, settings.task), families.of(config)
    values = published | task
    if family.decoder_only:  # most language models ask for sampling, which here is `beam.algorithm`'s to choose
        values.pop("do_sample", None)
    changed = [key for key, neutral in _UNSUPPORTED.items() if values.get(key, neutral) != neutral]
    for key in (*changed, *filter(values.get, _UNSUPPORTED_IF_SET)):
        raise WidebeamError(f"unsupported generation setting in {origin}: {key}={values[key]}")

    ends = _tokens(values, "eos_token_id")
    eos, pad = ends[0], values.get("pad_token_id", ends[0] if family.decoder_only else 0)
    if family.decoder_only:  # its published lengths include a prompt, so they say nothing about the output
        values |= {"decoder_start_token_id": eos, "max_length": _LIBRARY_MAX_LENGTH, "min_length": 0}
    values.setdefault("decoder_start_token_id", family.default_start(values, eos, pad))
    if "forced_eos_token_id" in values:
        values["forced_eos_token_id"] = _one_token(values, "forced_eos_token_id")
    length = values.get("max_length", _LIBRARY_MAX_LENGTH)  # counts the start token
    prefix = task.get("prefix", "") if settings.source_prefix is None else settings.source_prefix
    pair = TRANSLATION_TASK.fullmatch(settings.task or "")
    info = ModelInfo(
        vocab_size=config["vocab_size"],
        start=_one_token(values, "decoder_start_token_id"),
        eos=eos,
        pad=pad,
        source_prefix=prefix,
        published_steps=values.get("max_new_tokens", None if length == _LIBRARY_MAX_LENGTH else length - 1),
        defaults=_beam_defaults(values, ends),
        splits_sentences=family.splits_sentences or bool(pair or _TRANSLATION_PROMPT.fullmatch(prefix)),
        source_lang=pair[1] if pair else None,
        target_lang=pair[2] if pair else None,
    )
    if family.decoder_only:
        return replace(info, decoder_only=True, splits_sentences=False, cap_slope=0, cap_offset=NEW_TOKENS)
    return info


def prompts(config: dict[str, Any]) -> dict[str, str]:
    """The prompt of each task that has one. BART's table has none, since it only holds settings."""
    table = config.get("task_specific_params") or {}
    prefixes = {name: task.get("prefix") or "" for name, task in table.items() if isinstance(task, dict)}
    return {name: prefix for name, prefix in prefixes.items() if prefix.strip()}


def _beam_defaults(values: dict[str, Any], ends: list[int]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"rule": "transformers"} | ({"end_tokens": ends} if len(ends) > 1 else {})
    if values.get("min_length", 0) > 1:
        defaults["min_len"] = values["min_length"] - 1
    defaults |= {ours: values[theirs] for theirs, ours in _BEAM_KEYS.items() if theirs in values}
    banned = [words for words in values.get("bad_words_ids", []) if len(words) > 1 or words[0] not in ends]
    defaults["banned_tokens"] = [words[0] for words in banned if len(words) == 1] + values.get("suppress_tokens", [])
    defaults["banned_sequences"] = [words for words in banned if len(words) > 1]
    return defaults


def _task(config: dict[str, Any], name: str | None) -> dict[str, Any]:
    table = config.get("task_specific_params") or {}
    if name is not None and name not in table:
        raise WidebeamError(f"task={name} is not among this model's tasks ({', '.join(table) or 'it has none'})")
    return _present(table.get(name, {}))


def _tokens(values: dict[str, Any], key: str) -> list[int]:
    tokens: list[Any] = value if isinstance(value := values.get(key), list) else [value]
    if not tokens or not all(isinstance(token, int) for token in tokens):
        raise WidebeamError(f"unsupported generation setting: {key} must name a token id, not {value}")
    return tokens


def _one_token(values: dict[str, Any], key: str) -> int:
    token, *others = _tokens(values, key)
    if others:
        raise WidebeamError(f"unsupported generation setting: {key} must be one token id, not {values[key]}")
    return token


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
