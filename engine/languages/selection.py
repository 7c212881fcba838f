"""Selecting one of a model's language tags by a user's name for it, and the shortest name that selects a tag."""

import re
from collections.abc import Collection

from engine.languages.codes import get_region, get_script_code, get_usual_region, language_code, matching

_SUBTAG_SEPARATOR = re.compile("[-_]")


def select_tag(name: str, tags: Collection[str]) -> str | None:
    """The tag that is spelt like `name`, or else the closest variety of its language in its script."""
    if name in tags:
        return name
    # Tags that still tie are synonyms or equally distant varieties, so the model's first is taken.
    return max(matching(name, tags), key=lambda tag: _rank_tag(name, tag), default=None)


def get_shortest_code(tag: str, tags: Collection[str]) -> str:
    """A code for which `select_tag` returns `tag`: `zh` for `zho_Hans`, `zh-Hant` for `zho_Hant`, `pt-BR` for `pob`."""
    if not (code := language_code(tag)):
        return tag
    suffixes = ["", *(f"-{subtag}" for subtag in (get_script_code(tag), get_region(tag)) if subtag)]
    candidates = (language + suffix for language in (code, _split_subtags(tag)[0]) for suffix in suffixes)
    return next((candidate for candidate in candidates if select_tag(candidate, tags) == tag), tag)


def _rank_tag(name: str, tag: str) -> tuple[bool, ...]:
    """How well `tag` fits `name`, which has the same language. The criteria are in order of priority."""
    name_subtags, tag_subtags = _split_subtags(name), _split_subtags(tag)
    region = get_region(tag)
    return (
        get_script_code(tag) == get_script_code(name),
        region == get_region(name),
        not region,
        region == get_usual_region(name),
        not {"hans", "hant"}.isdisjoint(tag_subtags),  # OPUS-MT's plain `cmn` mixes both scripts
        tag_subtags[0] == name_subtags[0],
        language_code(tag, prefer_macrolanguage=False) == language_code(name, prefer_macrolanguage=False),
    )


def _split_subtags(name: str) -> list[str]:
    return _SUBTAG_SEPARATOR.split(name.lower())
