"""The hotwords that a user gives, as a list or a file."""

import os
import unicodedata
from collections.abc import Iterable

from engine.errors import WidebeamError, check_number
from engine.io.files import read_lines
from engine.io.paths import expanded
from engine.languages.characters import visible

Phrases = Iterable[str] | str | os.PathLike[str]
"""Words or phrases, or the path of a file that has one on each line."""

MAX_HOTWORDS, MAX_HOTWORD_LENGTH = 100_000, 200


def check_bonus(bonus: float | None) -> None:
    if bonus is not None:
        check_number("hotword_bonus", bonus, 0, 100)


def read(given: Phrases | None) -> tuple[str, ...]:
    """The distinct phrases, in a fixed order."""
    if isinstance(given, str | os.PathLike):
        if not os.path.exists(expanded(given)):  # noqa: PTH110 (long text must not raise)
            raise WidebeamError(f"hotwords={given} is no file: name one with a phrase on each line, or give a list")
        given = read_lines(expanded(given), key=None)
    if not isinstance(given, Iterable | None) or isinstance(given, bytes | dict):
        raise WidebeamError(f"hotwords must be a list of phrases or a file, not {type(given).__name__}")
    phrases = set()
    for phrase in () if given is None else given:
        if not isinstance(phrase, str) or len(phrase) > MAX_HOTWORD_LENGTH:
            raise WidebeamError(f"a hotword must be text of up to {MAX_HOTWORD_LENGTH} characters, not {phrase!r:.60}")
        phrases.add(" ".join(unicodedata.normalize("NFC", visible(phrase)).split()))
        if len(phrases) > MAX_HOTWORDS:
            raise WidebeamError(f"there may be at most {MAX_HOTWORDS:,} hotwords")
    return tuple(sorted(phrases - {""}))
