"""What a user may say about a checkpoint when loading it."""

from dataclasses import dataclass, fields
from pathlib import PurePath
from typing import Any

from engine.errors import WidebeamError, check_choice, check_integer, check_text

# The other string fields are paths, in which a lone surrogate stands for a byte that is not UTF-8.
_TEXT_FIELDS = ("revision", "task", "source_prefix", "source_lang", "target_lang", "reverse_prefix")


class MissingTask(WidebeamError):
    """The model needs a task or a language that has not been given. `info` is its `ModelInfo` without that."""

    def __init__(self, message: str, info: Any = None) -> None:
        super().__init__(message)
        self.info = info


@dataclass(frozen=True)
class ModelSettings:
    revision: str | None = None  # a branch, tag or commit of a checkpoint on the hub
    subfolder: str | None = None  # where the model is inside the checkpoint's folder or repository
    task: str | None = None  # an entry of the checkpoint's task table
    source_prefix: str | None = None  # text put before every source
    source_lang: str | None = None
    target_lang: str | None = None
    chat: bool | None = None  # each line is a user's message in the model's chat template
    max_source_len: int | None = None  # in tokens; unset, the model's own limit
    anti_lm: str | None = None  # a checkpoint that gives p(y) for an empty source
    reverse: str | None = None  # a checkpoint that gives p(x|y)
    reverse_prefix: str | None = None  # the reverse model's `source_prefix`

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name not in ("max_source_len", "chat") and not isinstance(getattr(self, field.name), str | None):
                raise WidebeamError(f"{field.name} must be text, not {getattr(self, field.name)!r}")
        for name in _TEXT_FIELDS:
            check_text(getattr(self, name) or "", name)
        check_choice("chat", self.chat, [None, False, True])
        if self.max_source_len is not None:
            check_integer("max_source_len", self.max_source_len, 4, 16384)
        for name, value in (("revision", self.revision), ("subfolder", self.subfolder)):
            if value is not None and (PurePath(value).anchor or ".." in PurePath(value).parts):
                raise WidebeamError(f"{name}={value} must not be an absolute path or contain ..")
        if self.revision == "":
            raise WidebeamError("revision is empty: name a branch, tag or commit, or leave it out")


def check_helpers(anti_lm_weight: object, reverse_weight: object, has_anti_lm: bool, has_reverse: bool) -> None:
    for name, weight, loaded in (("anti_lm", anti_lm_weight, has_anti_lm), ("reverse", reverse_weight, has_reverse)):
        if weight and not loaded:
            raise WidebeamError(f"beam.{name}_weight needs a second model: add {name}=CHECKPOINT")


def helper_defaults(has_anti_lm: bool, has_reverse: bool) -> dict[str, float]:
    """A helper that is loaded is used, unless its weight is set to 0."""
    return {"anti_lm_weight": 0.5 * has_anti_lm, "reverse_weight": 0.5 * has_reverse}
