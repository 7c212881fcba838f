"""Where sentences end. A wrong cut does more harm than a missed one, so a doubtful place is left uncut.

These functions read masks (see spans.py) as well as plain text.
"""

import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache

import regex
import sentencex

from engine.documents.spans import CLOSING, MASKED, OPENING, ORNAMENT, REST, WRAP
from engine.languages.characters import UNSPACED

_SPACE = rf"(?:\s|{WRAP}{REST}*+)"
_FULL_WIDTH = "。｡！？"
_MARK = r"(?:(?!၊)[\p{Sentence_Terminal}…])"  # Unicode counts the Burmese comma among them
_END = regex.compile(
    rf"(?P<marks>{_MARK}++)"
    rf"""(?P<closers>(?:[\p{{Pe}}\p{{Pf}}"']|\p{{Pi}}(?!\w)|\s»(?!\S)|[{CLOSING}{ORNAMENT}]{REST}*+)*+)"""
    rf"(?P<space>{_SPACE}*+)"
)
_NEXT = regex.compile(
    rf"""(?P<openers>(?:[\p{{Ps}}\p{{Quotation_Mark}}¿¡\p{{Pd}}\p{{Sc}}#@*>＞\s]|[{OPENING}{ORNAMENT}]{REST}*+){{0,12}}+)"""
    rf"(?P<word>[\w{MASKED}]{{1,30}}+)(?P<stop>\.?)"
)
# Read backwards from a full stop. It takes in the "z. " of "z. B.".
_LAST_WORD = regex.compile(rf"(?r)(?:\b\p{{L}}\.\s?){{0,4}}(?:[\w{MASKED}]|\b[.,:'’]\b){{0,40}}")
_INITIALS = regex.compile(r"(?:\p{L}\p{M}*|(?:\p{L}{1,4}\.)+\p{L}{1,4})")  # "J", "U.S", "f.eks"
_ORDINAL = regex.compile(r"\d{1,3}|\d\d?\.\d\d?|[IVX]+")
_NO_VOWEL = regex.compile(r"[B-DF-HJ-NP-TV-XZb-df-hj-np-tv-xz][b-df-hj-np-tv-xz]+")  # "Mt", "Blvd", "vgl"
_QUOTATION_MARK = regex.compile(r"\p{Quotation_Mark}")
_CAPITAL = regex.compile(r"\p{Lu}")

# sentencex knows the common abbreviations of these. In any other language, a short word may be one too:
# up to three letters, or up to five that end in a consonant.
_WELL_KNOWN = {"en", "de", "es", "fr", "it", "nl", "pt"}
_SHORT = regex.compile(r"\d{1,4}|\p{LC}{1,3}|\p{LC}{3,4}[^aeiouyаеєиіїоуыэюяαεηιουω\P{LC}]", regex.IGNORECASE)

# Common abbreviations that neither library lists. Each may also end a sentence, as an abbreviation or as a word.
_ABBREVIATIONS = {
    "en": "Amb|[Aa]pprox|Assoc|Atty|Eq|Figs?|incl|Mon|Tues?|Thu|Thurs?|Fri",
    "de": r"Abb|Abs|ehem|eig|franz|Kap|Tab|techn|versch|\w*[Ss]tr|\w+(?:[gktz]|ch)l",
    "fr": "Mme|Mlle",
}

# Words that have a capital only at the start of a sentence, and so settle a doubt: "in the U.S. The next day".
_STARTERS = {
    "en": "After Also An And As At But By For He Her His How However If In It Its My Now On Our She So That The Their "
    "Then There These They This Those We What When While Why With You Your",
    "de": "Aber Als Am Auch Auf Bei Da Dabei Damit Danach Dann Das Dem Den Denn Der Die Dies Diese Dieser Doch Ein "
    "Eine Er Es Für Ich Im In Man Mit Nach Sie So Und Was Wenn Wie Wir",
}


def boundaries(text: str, language: str) -> Iterator[tuple[int, int]]:
    """For each pair of sentences in a paragraph, where the first ends and the second starts."""
    cased = _CAPITAL.search(text) is not None
    for end in _END.finditer(text):
        following = _NEXT.match(text, end.end())
        if following and end.start() and _is_boundary(text, end, following, language, cased):
            yield end.span("space")


def _is_boundary(text: str, end: regex.Match[str], following: regex.Match[str], language: str, cased: bool) -> bool:
    marks, closers, word = end["marks"], end["closers"].strip(CLOSING + ORNAMENT + REST), following["word"]
    if marks[-1] in _FULL_WIDTH:
        # 「行こう。」と言った is one sentence.
        return not closers or bool(following["openers"]) or not regex.match(r"\p{Hiragana}", word)
    if not end["space"]:
        return marks[-1] in "!?" and bool(regex.match(f"[{UNSPACED}]{{2}}", text[end.start() - 1] + word))
    if word[0].islower() and cased:
        return False
    starts = word in _starters(language) and not following["stop"]
    if marks.endswith(("..", "…")):
        return starts
    if marks[-1] != ".":
        # "Can we leave?" Anna asked.
        return not closers or starts or bool(_QUOTATION_MARK.search(following["openers"]))
    before = _LAST_WORD.match(text, max(0, end.start() - 60), end.start())
    last = "".join(before[0].split()) if before else ""
    if not last:  # after a bracket or a sign, or in ". . ."
        return text[max(0, end.start() - 2) : end.start()] != ". " or starts
    if _QUOTATION_MARK.search(closers):
        return True
    if last in _titles(language) and not (_ORDINAL.fullmatch(last) or len(last) == 1):
        return False
    unsure_of_word = language not in _WELL_KNOWN or word[0].isdigit() or word[0].islower()
    opens_text = len(last) == end.start()  # "Q. How does it work?"
    return (starts and not opens_text) or not _may_be_abbreviation(last, language, unsure_of_word)


@lru_cache(maxsize=4096)
def _may_be_abbreviation(word: str, language: str, if_short: bool) -> bool:
    if _ORDINAL.fullmatch(word):
        return language != "en" or not word.isdigit()
    if _INITIALS.fullmatch(word) or _NO_VOWEL.fullmatch(word):
        return True
    if if_short and _SHORT.fullmatch(regex.sub(r"\p{M}", "", unicodedata.normalize("NFD", word))):
        return True
    if regex.fullmatch(_ABBREVIATIONS.get(language, ""), word):
        return True
    return word.isalpha() and len(sentencex.segment(language, f"Xxxx xxxx {word}. Xxxx xxxx.")) == 1


@cache
def _starters(language: str) -> frozenset[str]:
    return frozenset(_STARTERS.get(language or "en", "").split())


@cache
def _titles(language: str) -> frozenset[str]:
    """Abbreviations that lead up to something, such as "Ms" and "e.g", from the lists of the Moses toolkit."""
    from sacremoses.corpus import NonbreakingPrefixes

    return frozenset(NonbreakingPrefixes().words(language))


# From the best place to cut a sentence that is too long, to the worst. Each pattern finds the last such place.
_PAUSES = [
    regex.compile(pattern)
    for pattern in (
        r"(?r)(?<=\p{Terminal_Punctuation})\s+|(?<=[、，；])",
        r"(?r)\s+",
        r"(?r)(?<=[\u200b\P{ASCII}])(?<=[\u200b\p{Po}])",
    )
]


def pauses(text: str, length: int) -> Iterator[tuple[int, int]]:
    """Like `boundaries`, for cutting a sentence at its marks or spaces into parts of at most `length` characters."""
    start = 0
    while start + length < len(text):
        found = (pause.search(text, start + length // 3 + 1, start + length) for pause in _PAUSES)
        if pause := next(filter(None, found), None):
            yield pause.span()
        start = pause.end() if pause else start + length - length // 3
