"""What the two protocols for text share: our extra fields, and one call to the `Translator`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.checkpoints.tasks import TASK_KEYS
from engine.results import Translation
from engine.server.bodies import Refusal
from engine.server.fields import BEAM_KEYS, Fields, within_limits
from engine.server.settings import ServerSettings
from engine.translator import Translator

_KEYS = [*BEAM_KEYS, "split_sentences", "protect", "truncate", "glossary", "allowed", "hotwords", "hotword_bonus"]
_PER_TEXT_KEYS = {"required", "target_prefix"}


@dataclass(frozen=True)
class TextModel:
    translator: Translator
    defaults: dict[str, Any]  # keywords of `translate`, from the command
    limits: ServerSettings

    def options(self, fields: Fields, count: int, is_list: bool) -> dict[str, Any]:
        """The extra fields of a request for so many texts. Those of a single text need no list around them."""
        options = fields.options([*_KEYS, "required"])
        if (prefix := fields.raw("target_prefix")) is not None:
            options["target_prefix"] = prefix
            most = self.limits.max_output  # a prefix is output too
            if any(len(str(each)) > most for each in (prefix if isinstance(prefix, list) else [prefix])):
                raise Refusal(413, f"a target_prefix may have {most:,} characters")
        for name in options.keys() & _PER_TEXT_KEYS:
            options[name] = options[name] if is_list else [options[name]]
            if not isinstance(options[name], list) or len(options[name]) != count:
                raise Refusal(400, f"{name} must be a list with an item for each of the {count} texts")
        return options

    def width(self, options: dict[str, Any]) -> int:
        """B, under these keywords."""
        keys = {key: value for key, value in (self.defaults | options).items() if key in (*BEAM_KEYS, *TASK_KEYS)}
        within_limits(settings := self.translator.settings(**keys), self.limits)
        return settings.B

    def translate(
        self, texts: list[str], options: dict[str, Any], outputs: int | None = None, indices: Sequence[int] = ()
    ) -> list[Translation]:
        """Translate, with `outputs` hypotheses for each text.

        If one text can't be translated, the whole request fails. If `texts` is a part of the request, `indices` has
        their indices in it, for the message.
        """
        width = self.width(options)
        if outputs is not None and outputs > 1:
            options = {"B": max(width, outputs)} | options | {"n_best": outputs}
        results = self.translator.translate(texts, **self.defaults | options)
        for index, result in zip(indices or range(len(texts)), results, strict=True):
            number = index + 1
            if "too_long" in result.flags:
                limit = self.translator.info.max_source
                raise Refusal(413, f"text {number} is over the model's limit of {limit} tokens: truncate=true cuts it")
            if result.error:
                raise Refusal(400 if "invalid" in result.flags else 500, f"text {number}: {result.error}")
        return results


def select_per_text_options(options: dict[str, Any], indices: Sequence[int]) -> dict[str, Any]:
    """The options of a call that translates only the texts at `indices`."""
    return options | {name: [options[name][index] for index in indices] for name in options.keys() & _PER_TEXT_KEYS}
