"""Finding places in a translation for the spans that have no stand-in in it.

An element such as `<b>new</b>` goes around the words that are most like its *guide*, which is its content translated
by itself. Any other span goes between the words most like its neighbours in the source, which helps with names, numbers
and marks. Where nothing is alike, a span goes as far into the translation as it was into the source.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import regex

from engine.documents.segments import LETTER, STAND_IN, TAG, Segment
from engine.documents.spans import CLOSING, OPENING, ORNAMENT, WRAP
from engine.languages.characters import UNSPACED

# Words, numbers and marks. In a script without spaces, each character counts as one.
_PART = rf"(?:(?![{UNSPACED}])\w)++"
_WORDS = regex.compile(rf"{_PART}(?:[-'’.,:]{_PART})*+|(?=\S)\X")

# A place scores 1 for each word that matches exactly, and loses these:
_DISTANCE = 0.04  # for each word between it and the expected place
_LENGTH = 0.2  # for each word that an element has more or fewer than its guide
_STRAY_MARK = 0.5  # for a punctuation mark at an element's edge that its content did not have
_EVIDENCE = 0.15  # Words that match less than this say nothing about a place.
_SLACK = 4  # the most words that an element may have more than its guide


@dataclass(frozen=True, slots=True)
class Element:
    """A pair of tags. A tag that is outside the segment, or that the model is shown, has no name here."""

    opening: str | None
    closing: str | None
    start: int  # where its content starts, in words of the source
    words: list[str]
    text: str  # its content without stand-ins, whose translation is its guide


def elements(segment: Segment) -> list[Element]:
    """The elements that need placing, each before those inside it."""
    tags = {name: TAG.findall(span.kinds) for name, span in segment.spans.items()}
    free = {name for name, span in segment.spans.items() if not span.shown and len(set(tags[name])) == 1}
    if not free:
        return []
    words, places = _words(segment, set(tags) - set(segment.shown))
    pairs: list[tuple[str | None, str | None]] = []
    stack: list[str] = []
    for name, kind in ((name, kind) for name, kinds in tags.items() for kind in kinds):
        if kind == OPENING:
            stack.append(name)
        else:
            pairs.append((stack.pop() if stack else None, name))
    found = []
    for opening, closing in reversed([*pairs, *((name, None) for name in reversed(stack))]):  # outermost first
        if opening in free or closing in free:
            first, last = places[opening] if opening else (0, 0), places[closing] if closing else (len(words), None)
            text = STAND_IN.sub(lambda m: "" if m[0] in tags else m[0], segment.marked[first[1] : last[1]])
            opening, closing = (name if name in free else None for name in (opening, closing))
            found.append(Element(opening, closing, first[0], words[first[0] : last[0]], text))
            free -= {opening, closing}
    return found


def add_missing(output: str, segment: Segment, missing: Sequence[str], guides: Sequence[str]) -> tuple[str, bool]:
    """Add these stand-ins to the output. Also say whether the place of any but an emoji or a line break is a guess."""
    found = list(_WORDS.finditer(output))
    words, (source, places) = [word[0] for word in found], _words(segment, set(missing))
    scale, guessed = len(words) / max(1, len(source)), False
    gaps: dict[str | None, int] = {}
    edges: set[int] = set()  # the edges of the elements so far, which a later one may not cross
    for element, guide in zip(elements(segment), guides, strict=True):
        start, end, evidence = _best_stretch(words, element, guide, element.start * scale, edges)
        gaps |= {element.opening: start, element.closing: end}
        edges |= {start, end}
        guessed = guessed or evidence < _EVIDENCE
    inserts = []
    for name in missing:
        kinds = segment.spans[name].kinds
        if name not in gaps:
            gaps[name] = _best_gap(words, source, places[name][0], scale)
            guessed = guessed or bool(kinds.strip(f"{ORNAMENT}{WRAP} "))
        gap = gaps[name]
        if kinds[-1] == OPENING and CLOSING not in kinds and gap < len(words):
            inserts.append((found[gap].start(), True, f"{name} "))
        else:
            place = found[gap - 1].end() if gap else 0
            inserts.append((place, False, f" {name}{' ' * bool(LETTER.match(output, place))}"))
    pieces, done = [], 0
    for place, _, stand_in in sorted(inserts, key=lambda insert: insert[:2]):
        pieces += [output[done:place], stand_in]
        done = place
    return "".join(pieces) + output[done:], guessed


def _words(segment: Segment, omit: Collection[str]) -> tuple[list[str], dict[str, tuple[int, int]]]:
    """The words of a source, but for some stand-ins; and how many words and characters come before each stand-in."""
    words: list[str] = []
    places, offset = {}, 0
    for piece in STAND_IN.split(segment.marked):
        if piece in segment.spans:
            places[piece] = len(words), offset
        words += [] if piece in omit else _WORDS.findall(piece)
        offset += len(piece)
    return words, places


def _best_stretch(
    words: Sequence[str], element: Element, guide: str, expected: float, edges: Collection[int]
) -> tuple[int, int, float]:
    """Where an element starts and ends among the words, and how well the words there match."""
    translated = [word for word in _WORDS.findall(guide) if LETTER.match(word)]
    copied = [word for word in element.words if not word.isalpha() or word in words]  # marks, numbers and names
    clues = list(dict.fromkeys([*translated, *copied]))
    length = len(clues) if translated else len(element.words)
    likeness = [[_likeness(clue, word) for clue in clues] for word in words]
    stray = [_STRAY_MARK * (not LETTER.match(word) and word not in clues) for word in words]

    def stretches() -> Iterator[tuple[float, int, int, float]]:
        for start in range(len(words)):
            matches = [0.0] * len(clues)
            for end in range(start + 1, min(len(words), start + length + _SLACK) + 1):
                matches = list(map(max, matches, likeness[end - 1]))
                cost = _DISTANCE * abs(start - expected) + _LENGTH * abs(end - start - length)
                yield sum(matches) - cost - stray[start] - stray[end - 1], start, end, sum(matches)
                if end in edges:
                    break

    return max(stretches(), default=(0.0, 0, 0, 0.0))[1:]


def _best_gap(words: Sequence[str], source: Sequence[str], place: int, scale: float) -> int:
    """The gap among the words that corresponds best to the one at this place in the source."""

    def score(gap: int) -> float:
        steps = [step for step in (-1, 0) if 0 <= gap + step < len(words) and 0 <= place + step < len(source)]
        return sum(_likeness(source[place + s], words[gap + s]) for s in steps) - _DISTANCE * abs(gap - place * scale)

    inner = range(place > 0, len(words) + (place == len(source)))  # a span inside the source stays inside
    return max(inner, key=score, default=len(words))


def _likeness(first: str, second: str) -> float:
    """How alike two words are, from 0 to 1. Forms of one word, such as "neu" and "neuen", score well above others."""
    a, b = _letter_pairs(first), _letter_pairs(second)
    return (2 * len(a & b) / (len(a) + len(b))) ** 2


@lru_cache(maxsize=4096)
def _letter_pairs(word: str) -> frozenset[str]:
    padded = f" {word.casefold()} "
    return frozenset(padded[start : start + 2] for start in range(len(padded) - 1))
