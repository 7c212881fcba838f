"""What a language's code or name means. `langcodes` has the data, and is imported when it is first needed."""

import re
from collections import ChainMap
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langcodes import Language

HAN = "Hani"
"""The script of Chinese, whether simplified or traditional."""

_UNSPACED_SCRIPTS = {HAN, "Jpan", "Hira", "Kana", "Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Yiii"}

# Codes that corpora and checkpoints use although no standard has them. Written Norwegian is Bokmål unless stated.
_CUSTOMARY = {"jap": "ja", "jp": "ja", "cn": "zh", "no": "nb", "nor": "nb", "tl": "fil"}
_CUSTOMARY |= {"pb": "pt-BR", "pob": "pt-BR", "zt": "zh-Hant", "zht": "zh-Hant", "zhs": "zh-Hans"}
# The varieties by which NLLB and OPUS-MT represent these macrolanguages. CLDR picks others, which they lack.
_CUSTOMARY |= {"pbt": "ps", "quy": "qu", "fuv": "ff", "zlm": "ms"}

# These are valid codes, but they stand for "source", "target", "several languages" and "none".
_NOT_LANGUAGES = {"src", "tgt", "trg", "mul", "und", "zxx"}

_CODE = re.compile(r"([a-z]{2,3})((?:[-_][a-z0-9]{2,4}){0,3})")


def language_code(name: str | None, prefer_macrolanguage: bool = True) -> str:
    """The shortest standard code of a language, such as `de` for `deu_Latn`, `de-CH`, `ger` or `German`.

    It is the empty string for None, and for a name that is no language, such as `question`. Without
    `prefer_macrolanguage`, a variety such as `cmn` keeps its own code.
    """
    if (language := _parse(name)) is None:
        return ""
    code = (language.prefer_macrolanguage() if prefer_macrolanguage else language).language or ""
    return _CUSTOMARY.get(code, code)


def same_language(first: str | None, second: str | None) -> bool:
    """Whether two names mean one language, in any region or script. Names of no language must be spelt alike."""
    if not first or not second:
        return False
    return (language_code(first) or first.casefold()) == (language_code(second) or second.casefold())


def matching(name: str, choices: Iterable[str]) -> list[str]:
    """The choices that mean the same language in the same script: `zho_Hant`, but not `zho_Hans`, for `zh-TW`."""
    return [other for other in choices if same_language(name, other) and _scripts_match(name, other)]


def get_region(name: str) -> str:
    """The region that the name states or implies, such as `BR` for `pob`, or the empty string."""
    language = _parse(name)
    return (language and language.territory) or ""


def get_usual_region(name: str) -> str:
    language = _parse(name)
    return (language and language.maximize().territory) or ""


def get_display_name(name: str) -> str:
    """The language's name in English. A name that is no language is returned unchanged."""
    language = _parse(name)
    return language.display_name() if language else name


def is_one_language(name: str) -> bool:
    """Whether the name is that of a single language, unlike OPUS-MT's `ROMANCE`, `fr+es` or `gem` (Germanic)."""
    code = language_code(name)
    return bool(code) and code not in _list_language_groups()


def script(name: str | None) -> str:
    """The ISO 15924 code of the script that the name states, or else of the language's usual one, such as `Latn`.

    It is `HAN` for every kind of Chinese, and the empty string if the name is no language.
    """
    code = get_script_code(name)
    return HAN if code in ("Hans", "Hant") else code


def is_unspaced(name: str | None) -> bool:
    """Whether the language is written with no spaces between words, as Chinese, Japanese and Thai are."""
    return script(name) in _UNSPACED_SCRIPTS


def heading_language(heading: str) -> str:
    """The code of the language that a column heading names (`EN`, `deu_Latn`, `Deutsch`), or the empty string.

    Thousands of small languages have a three-letter code, so that most short words are one. A bare three-letter
    code therefore counts only for a major language. Some remain ambiguous: `id` and `it` are taken as languages.
    """
    heading = heading.strip()
    code = language_code(heading)
    return "" if len(heading) == 3 and len(code) == 3 and script(heading) != HAN else code


def get_script_code(name: str | None) -> str:
    """As `script`, but Chinese is `Hans` or `Hant`."""
    language = _parse(name)
    code = (language and language.maximize().script) or ""
    return "Hang" if code == "Kore" else code  # both are used for Korean


def _scripts_match(first: str, second: str) -> bool:
    return get_script_code(first) == get_script_code(second) or any(map(_is_script_unknown, (first, second)))


def _is_script_unknown(name: str) -> bool:
    """Whether neither the name nor CLDR gives a script, as for `azb`. `maximize` then falls back on Latin."""
    from langcodes.data_dicts import LIKELY_SUBTAGS

    language = _parse(name)
    return language is not None and not language.script and language_code(name) not in LIKELY_SUBTAGS


@lru_cache(maxsize=1024)
def _parse(name: str | None) -> "Language | None":
    if not name or not name.isprintable():
        return None
    import langcodes
    from language_data.names import normalize_name

    name = name.strip().lower()
    if match := _CODE.fullmatch(name):
        code, subtags = _CUSTOMARY.get(match[1], match[1]), match[2]
        if code in _NOT_LANGUAGES or not langcodes.tag_is_valid(code):
            return None
        return langcodes.get(code + subtags if langcodes.tag_is_valid(code + subtags) else code)
    # `find` also takes any word that starts with a language's name, so first check that this is a whole name.
    name, _, qualifier = name.removesuffix(")").partition("(")
    if normalize_name(name) not in _names():
        return None
    language = langcodes.find(name)
    for subtag_type in ("script", "territory") if qualifier.strip() else ():  # as in "Portuguese (Brazil)"
        with suppress(LookupError):
            return language.update(langcodes.find_name(subtag_type, qualifier))
    return language


@cache
def _list_language_groups() -> Container[str]:
    from langcodes.registry_parser import parse_registry

    return {entry["Subtag"] for entry in parse_registry() if entry.get("Scope") == "collection"}


@cache
def _names() -> Container[str]:
    """The names of languages, in every language."""
    from language_data.names import load_trie
    from language_data.util import data_filename

    # The multilingual index omits names that are ambiguous across languages, such as "Hindi".
    return ChainMap(*(load_trie(data_filename(f"trie/{locale}/name_to_language.marisa")) for locale in ("und", "en")))
