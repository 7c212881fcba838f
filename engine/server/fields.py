"""From a request's fields to the keywords of a call. None of them can name a file or a model."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields as dataclass_fields
from typing import Any

from engine.errors import check_choice, check_integer, check_text
from engine.search.names import probably_meant
from engine.search.settings import BeamSettings
from engine.server.bodies import Refusal, Typed
from engine.server.settings import ServerSettings

# Left out: Python objects, a matrix for every output, and the budget of a search that holds up a whole worker.
BEAM_KEYS = [field.name for field in dataclass_fields(BeamSettings)]
BEAM_KEYS = [key for key in BEAM_KEYS if key not in ("terms", "attention", "node_budget")]

MOST_ITEMS, LONGEST_NGRAM = 1000, 32
_NOT_PATHS = {"glossary": dict, "allowed": list, "hotwords": list}  # the library would take text for a file's name


class Fields:
    """A request's fields. Reading one removes it, so that `finish` can refuse those that nothing has read."""

    def __init__(self, values: dict[str, Any], limits: ServerSettings) -> None:
        self._values, self._limits, self._known = values, limits, list[str]()

    def take(self, name: str, default: Any = None) -> Any:
        """A value of any type. In a form it is written as JSON, unless it is a word."""
        value = self.raw(name, default)
        if isinstance(value, Typed):
            with suppress(ValueError, RecursionError):
                return json.loads(value.lower() if value in ("True", "False") else value)
            return str(value)
        return value

    def raw(self, name: str, default: Any = None) -> Any:
        self._known.append(name)
        return self._values.pop(name, default)

    def text(self, name: str) -> str | None:
        if not isinstance(value := self.raw(name), str | None):
            raise Refusal(400, f"{name} must be text")
        return None if value is None else str(check_text(value, name))

    def read_boolean(self, name: str) -> bool:
        """False if the field is absent."""
        check_choice(name, value := self.take(name, False), [False, True])
        return bool(value)

    def texts(self, name: str) -> tuple[list[str], bool]:
        """One text or several, and whether they came as a list."""
        value, limits = self.raw(name), self._limits
        texts = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in texts):
            raise Refusal(400, f"{name} is missing" if value is None else f"{name} must be text, or a list of texts")
        if len(texts) > limits.max_texts:
            raise Refusal(413, f"{name} has {len(texts):,} texts, and the limit is {limits.max_texts:,}")
        if (size := sum(map(len, texts))) > limits.max_characters:
            raise Refusal(413, f"{name} has {size:,} characters, and the limit is {limits.max_characters:,}")
        return list(map(str, texts)), isinstance(value, list)

    def count(self, name: str, default: int | None, low: int, high: int) -> Any:
        if (value := self.take(name, default)) is not None:
            check_integer(name, value, low, high)
        return value

    def expect(self, name: str, *harmless: object) -> None:
        """A field of the protocol that we can't follow, unless it asks for nothing."""
        if (value := self.take(name)) is not None and value not in harmless:
            raise Refusal(400, f"{name} is not supported")

    def options(self, names: Collection[str]) -> dict[str, Any]:
        """Read those of the named fields that the request has, as keywords for the library."""
        given = {name: value for name in names if (value := self.take(name)) is not None}
        for name, value in given.items():
            if not isinstance(value, kind := _NOT_PATHS.get(name, object)):
                raise Refusal(400, f"{name} must be {'a list' if kind is list else 'an object'}")
            if _size(value) > MOST_ITEMS:
                raise Refusal(413, f"{name} has more than {MOST_ITEMS:,} items")
        check_choice("algorithm", given.get("algorithm", "beam"), ["beam", "sample"])
        check_integer("no_repeat_ngram", given.get("no_repeat_ngram", 0), 0, LONGEST_NGRAM)
        return given

    def finish(self) -> None:
        for name, value in self._values.items():
            meant = probably_meant(name, value if isinstance(value, int | float) else "", self._known)
            raise Refusal(400, f"there is no field {name[:100]!r}" + (f": did you mean {meant[0]}?" if meant else ""))


def within_limits(settings: BeamSettings, limits: ServerSettings) -> None:
    check_integer("B", settings.B, 1, limits.max_B)
    for name in ("max_len", "min_len"):
        check_integer(name, getattr(settings, name) or 0, 0, limits.max_output)


def _size(value: object) -> int:
    """The number of items in a list or an object, counting those of any lists directly inside it."""
    if isinstance(value, list | dict):
        return sum(max(1, len(item)) if isinstance(item, list) else 1 for item in value)
    return 0
