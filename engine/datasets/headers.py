"""What the headings of a table of translations say, and which two columns they choose."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from engine.languages.codes import heading_language

Pair = tuple[str, str]
"""The codes of a source and a target language. One that is unknown is the empty string."""

SOURCE, TARGET = 0, 1

_SIDES = {
    **dict.fromkeys(["source", "src", "original", "quelle", "ausgangstext"], SOURCE),
    **dict.fromkeys(["target", "tgt", "trg", "translation", "ziel", "zieltext", "übersetzung"], TARGET),
}
_NOUNS = {"term", "terms", "text", "word", "phrase", "begriff"}  # alone, one of these means the source
_NUMBERING = {"id", "no", "nr"}  # more often that than Indonesian, Norwegian or Ndebele


class Heading(NamedTuple):
    side: int | None = None
    language: str = ""
    is_bare_code: bool = False  # the whole cell is like "it" or "es", which are words too


def read_heading(cell: str, model: Pair) -> Heading:
    """What a heading says about its column.

    Every word in it must be known: "Source term" and "Term (EN)" say something, but "source code" says nothing.
    """
    if language := _language(cell, model):
        return Heading(None, language, len(cell) <= 3)
    parts = re.findall(r"[\w-]+", cell.lower())
    words = [word for part in parts for word in ([part] if _language(part, model) else re.split("[_-]", part))]
    telling = [word for word in words if word not in _NOUNS]
    if not telling:
        return Heading(SOURCE if words else None)
    sides = [_SIDES[word] for word in telling if word in _SIDES]
    languages = [_language(word, model) for word in telling if word not in _SIDES]
    if len(sides) > 1 or len(languages) > 1 or not all(languages):
        return Heading()
    return Heading(sides[0] if sides else None, "".join(languages))


def _language(name: str, model: Pair) -> str:
    """Many words name some small language, so one with no two-letter code counts only if it is the model's."""
    code = heading_language(name) if len(name) < 60 else ""
    return code if code in model or (len(code) == 2 and name.lower() not in _NUMBERING) else ""


def are_headings(cells: Mapping[int, Heading], model: Pair) -> bool | None:
    """Whether a row's filled cells are headings rather than an entry. None if it could be either."""
    sides = {cell.side for cell in cells.values()} - {None}
    languages = {cell.language for cell in cells.values()} - {""}
    if len(sides) + len(languages) < 2 or sum(cell != Heading() for cell in cells.values()) < 2:
        return False
    if len(cells) > 2 or not all(cell.is_bare_code for cell in cells.values()) or languages == set(model):
        return True
    if not any(model):
        return True if "en" in languages else None
    return None if languages & set(model) or not all(model) else False


def choose(columns: Mapping[int, Heading], model: Pair) -> tuple[int, int] | None:
    """The source's column and the target's, if only one choice fits both the headings and the model."""

    def fits(heading: Heading, side: int) -> bool:
        return heading.side in (None, side) and (not model[side] or heading.language in ("", model[side]))

    found = [
        [column for column, heading in columns.items() if heading.language == model[side] != ""]
        or [column for column, heading in columns.items() if heading.side == side and fits(heading, side)]
        for side in (SOURCE, TARGET)
    ]
    # A side that nothing names takes what is left: in order, the other languages, or else the other columns.
    left = [column for column in columns if column not in found[SOURCE] + found[TARGET]]
    left = [column for column in left if columns[column].language] if len(columns) > 2 else left
    unnamed = [side for side in (SOURCE, TARGET) if not found[side]]
    if len(left) == len(unnamed):
        for side, column in zip(unnamed, left, strict=True):
            found[side] = [column] if fits(columns[column], side) else []
    if len(found[SOURCE]) == len(found[TARGET]) == 1 and found[SOURCE] != found[TARGET]:
        return found[SOURCE][0], found[TARGET][0]
    return None
