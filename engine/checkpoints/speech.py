"""A Whisper checkpoint's vocabulary and generation settings, which have little in common with a text model's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from engine.checkpoints import layout, pretrained
from engine.checkpoints.hub import base_of
from engine.checkpoints.pretrained import sections
from engine.errors import WidebeamError, check_choice
from engine.languages.codes import language_code
from engine.models.protocol import ModelInfo
from engine.models.transformer import Transformer
from engine.tokenization.tokenizer import Subwords

_ENGLISH_ONLY_VOCABULARY = 51864
_ENGLISH_ONLY_MESSAGE = "this model only transcribes English: use one whose name does not end in .en"
_TURBO_SHAPE = {"encoder_layers": 32, "decoder_layers": 4, "num_mel_bins": 128}


@dataclass(frozen=True)
class Controls:
    """The tokens that are not text. They start at `end`, and the timestamps follow `no_timestamps`."""

    end: int
    start: int
    languages: dict[str, int]  # by code, in order; none for a model that knows only English
    tasks: dict[str, int]
    previous: int  # earlier text follows it
    no_speech: int
    no_timestamps: int
    default_language: str | None = None  # a key of `languages`, or None to detect the language
    default_task: str = "transcribe"
    can_translate: bool = True

    @property
    def first_time(self) -> int:
        return self.no_timestamps + 1

    def resolve_task(self, task: str | None) -> str:
        """Return `task`, or the checkpoint's default for None. Raise if the model can't perform it."""
        if task == "translate" and not self.languages:
            raise WidebeamError(_ENGLISH_ONLY_MESSAGE)
        if task == "translate" and not self.can_translate:
            raise WidebeamError(
                "task=translate is not supported: Whisper turbo was not trained to translate, and would return the "
                "source language. Use another model, such as openai/whisper-large-v3"
            )
        return task or self.default_task

    def resolve_language(self, name: str | None) -> str | None:
        """Return the model's code for a language's code or name, or None if the language is to be detected.

        `name=None` selects the checkpoint's default, and `name="auto"` selects detection.
        """
        name = None if name == "auto" else self.default_language if name is None else name
        if not self.languages:
            if name and language_code(name) != "en":
                raise WidebeamError(_ENGLISH_ONLY_MESSAGE)
            return "en"
        if name is None or name in self.languages:
            return name
        if code := next((code for code in self.languages if language_code(code) == language_code(name)), None):
            return code
        raise WidebeamError(
            f"language={name} is not among this model's ({' '.join(sorted(self.languages))}): language=auto detects it"
        )


class SpeechModel(NamedTuple):
    network: Transformer
    tokenizer: Subwords  # it has no control tokens, so nothing that a user types can become one
    info: ModelInfo
    controls: Controls


def load(path: Path) -> SpeechModel:
    if layout.is_ours(path):
        raise WidebeamError(f"{path} is a model of text, and transcribing needs Whisper, such as openai/whisper-base")
    parts = pretrained.parts(path, base_of(path), is_speech=True)
    published = parts.config | {key: value for key, value in (parts.generation or {}).items() if value is not None}
    tokenizer, names = _vocabulary(parts.tokenizer)
    size = parts.config["vocab_size"]
    try:
        controls = _controls(names, published.get("is_multilingual", size != _ENGLISH_ONLY_VOCABULARY))
    except KeyError as error:
        raise WidebeamError(f"the tokeniser in {parts.tokenizer} is not Whisper's: it lacks {error}") from None
    try:
        controls = _apply_generation_defaults(controls, published)
    except WidebeamError as error:
        raise WidebeamError(f"the generation config in {path} is invalid: {error}") from None
    network = parts.network()
    steering = [controls.start, *range(min(controls.tasks.values()), controls.no_timestamps)]
    banned = sorted({*(published.get("suppress_tokens") or ()), *steering})
    shape = network.config
    info = ModelInfo(size, controls.start, controls.end, controls.end, **pretrained.sizes(network, parts.config))
    info = replace(
        info,
        max_source=shape.audio_positions + shape.max_positions,
        published_steps=shape.max_positions,
        defaults={"banned_tokens": banned},
        is_speech=True,
    )
    return SpeechModel(network, tokenizer, info, controls)


def _apply_generation_defaults(controls: Controls, config: dict[str, Any]) -> Controls:
    """Read the default language and task. As in transformers, either of those keys overrides `forced_decoder_ids`."""
    if not controls.languages:
        return controls
    language, task = config.get("language"), config.get("task")
    if language is None and task is None:
        try:
            forced_tokens = {token for _, token in config.get("forced_decoder_ids") or ()}
        except (TypeError, ValueError):
            raise WidebeamError("forced_decoder_ids must be a list of [position, token] pairs") from None
        language, task = (
            next((name for name, token in tokens.items() if token in forced_tokens), None)
            for tokens in (controls.languages, controls.tasks)
        )
    check_choice("task", task, [None, *controls.tasks])
    if isinstance(language, list):  # transformers takes one language for each item of a batch
        language = language[0] if language and language.count(language[0]) == len(language) else None
    # A checkpoint with turbo's shape that defaults to translating has been fine-tuned to translate.
    is_turbo = all(config.get(key) == value for key, value in _TURBO_SHAPE.items())
    return replace(
        controls,
        default_language=controls.resolve_language(str(language).strip("<|>")) if language else None,
        default_task=task or "transcribe",
        can_translate=task == "translate" or not is_turbo,
    )


def _vocabulary(path: Path) -> tuple[Subwords, dict[str, int]]:
    """The tokeniser, and the ids of the tokens that were added to it."""
    form = layout.tokenizer_form(path)
    if form not in ("tokenizers", "byte_level"):
        raise WidebeamError(layout.why_no_tokenizer(path))
    try:
        if form == "tokenizers":
            definition = (path / layout.TOKENIZER).read_text(encoding="utf-8")
            names = {entry["content"]: entry["id"] for entry in sections.read(definition, "added_tokens")}
            return Subwords(sections.replace(definition, "added_tokens", [])), names
        backend = tokenizers.ByteLevelBPETokenizer(str(path / "vocab.json"), str(path / "merges.txt"))
        return Subwords(backend.to_str()), backend.get_vocab() | layout.read_optional_json(path / layout.ADDED_TOKENS)
    except WidebeamError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise WidebeamError(f"cannot read the tokeniser in {path}: {error}") from None


def _controls(names: dict[str, int], multilingual: bool) -> Controls:
    start, tasks = names["<|startoftranscript|>"], {task: names[f"<|{task}|>"] for task in ("translate", "transcribe")}
    codes = sorted((token, name[2:-2]) for name, token in names.items() if start < token < tasks["translate"])
    return Controls(
        end=names["<|endoftext|>"],
        start=start,
        languages={code: token for token, code in codes if multilingual},
        tasks=tasks,
        previous=names["<|startofprev|>"],
        no_speech=names["<|notimestamps|>"] - 1,  # checkpoints call it nospeech or nocaptions
        no_timestamps=names["<|notimestamps|>"],
    )
