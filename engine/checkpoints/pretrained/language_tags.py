"""Choosing a multilingual model's languages by their tags, which are control tokens such as `__de__`."""

from dataclasses import dataclass
from typing import Any

from engine.checkpoints.settings import MissingTask, ModelSettings
from engine.errors import WidebeamError
from engine.languages.codes import is_one_language, same_language
from engine.languages.selection import select_tag
from engine.models.protocol import ModelInfo


@dataclass(frozen=True)
class LanguageChoice:
    """The languages that the user asked for, and what the checkpoint offers."""

    settings: ModelSettings
    tags: dict[str, int]  # the token id for each language, under the checkpoint's own name for it
    config: dict[str, Any]  # config.json
    options: dict[str, Any]  # tokenizer_config.json

    def tag(self, key: str, info: ModelInfo, default: str | None = None) -> int:
        """The tag for `source_lang` or `target_lang`: the one spelt like it, or else its closest variety."""
        language, tags = getattr(self.settings, key) or default, self.tags
        if language is None:
            raise MissingTask(f"this model needs {key}=: it has {', '.join(list(tags)[:12])}, ...", info)
        if (selected := select_tag(language, tags)) is not None:
            return tags[selected]
        close = [tag for tag in tags if same_language(tag, language)]
        close = close or [tag for tag in tags if tag[:2] == language[:2].lower()]
        listed = ", ".join(close[:12] or [*list(tags)[:12], "..."])
        raise WidebeamError(f"{key}={language} is not known to this model: it has {listed}")

    def check_fixed(self, info: ModelInfo, keys: tuple[str, ...] = ("source_lang", "target_lang")) -> None:
        """For a model whose languages can't be chosen. Refuse to take a language that would then be ignored."""
        for key in keys:
            asked, fixed = getattr(self.settings, key), getattr(info, key) or self.options.get(key)
            if asked and fixed and not same_language(asked, fixed) and is_one_language(fixed):
                raise WidebeamError(f"{key}={asked}, but this model or task has {fixed}")
            if asked and not fixed and not (info.splits_sentences or info.source_prefix or info.decoder_only):
                raise WidebeamError(f"{key}={asked}, but this model has no language tags: use task= or source_prefix=")
