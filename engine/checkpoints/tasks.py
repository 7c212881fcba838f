"""The task, the prompt and the languages, which may be given when a model is loaded or at each call."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from engine.checkpoints.settings import MissingTask, ModelSettings
from engine.errors import WidebeamError
from engine.languages.codes import same_language
from engine.models.protocol import ModelInfo
from engine.tokenization.tokenizer import Tokenizer

TASK_KEYS = ("task", "source_prefix", "source_lang", "target_lang", "chat")
_SIZES = ("max_source", "max_steps", "source_cost", "step_cost", "overflows_float16")


class Describe(Protocol):
    def __call__(self, settings: ModelSettings) -> ModelInfo: ...

    def choices(self) -> dict[str, list[str]]:
        """The values that `task`, `source_lang` and `target_lang` can choose among."""


class Tasks:
    """Gives a model's `ModelInfo` for the task that it was loaded with, or for another that one call asks for."""

    def __init__(self, describe: Describe, tokenizer: Tokenizer, settings: ModelSettings) -> None:
        self._describe, self._tokenizer, self._settings = describe, tokenizer, settings
        self.choices = describe.choices()
        self.lacking: str | None = None  # what each call must still say
        try:
            self.info = self._under(settings)
        except MissingTask as error:
            self.info, self.lacking = error.info, str(error)

    def for_call(self, info: ModelInfo, given: dict[str, Any]) -> ModelInfo:
        """`info` is `self.info`, perhaps with the sizes of an ensemble. `given` has some of the `TASK_KEYS`."""
        if not given:
            if self.lacking:
                raise WidebeamError(self.lacking)
            return info
        if "task" in given or "source_prefix" in given:  # either one says anew what the model is to do
            given = {"task": None, "source_prefix": None} | given
        return replace(self._under(replace(self._settings, **given)), **{key: getattr(info, key) for key in _SIZES})

    def _under(self, settings: ModelSettings) -> ModelInfo:
        """`source_prefix` may hold control tokens, though text never becomes one. So up to the last, it becomes ids."""
        info, controls = self._describe(settings), getattr(self._tokenizer, "controls", {})
        if info.decoder_only:  # the prefix is encoded together with the prompt, or with the user's message
            return info
        pattern = "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
        *parts, rest = re.split(f"({pattern})", info.source_prefix)
        head = list(info.source_head)
        for text, control in zip(parts[::2], parts[1::2], strict=True):
            head += [*self._tokenizer.encode([text])[0], controls[control]]
        return replace(info, source_head=tuple(head), source_prefix=rest)


@dataclass(frozen=True)
class OneTask:
    """Describes a model that has no task table and no language tags: one that we trained, or a user's network."""

    info: ModelInfo
    origin: Path | str = "this model"

    def choices(self) -> dict[str, list[str]]:
        return {"task": [], "source_lang": [], "target_lang": []}

    def __call__(self, settings: ModelSettings) -> ModelInfo:
        if settings.task is not None:
            raise WidebeamError(f"task={settings.task}, but {self.origin} has no task table")
        if settings.chat:
            raise WidebeamError(f"chat=true, but {self.origin} has no chat template")
        for name in ("source_lang", "target_lang"):
            asked, trained = getattr(settings, name), getattr(self.info, name)
            if asked and trained and not same_language(asked, trained):
                raise WidebeamError(f"{name}={asked}, but {self.origin} was trained with {trained}")
        return self.info if settings.source_prefix is None else replace(self.info, source_prefix=settings.source_prefix)
