"""Taking a text apart into the segments to translate and the material to copy, and putting it together again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import regex

from engine.documents import layout, sentences, spans
from engine.documents.alphabet import Alphabet
from engine.documents.segments import RUN, TAG, Segment, Show
from engine.documents.spans import BREAK, CLOSING, FOREIGN, OPENING, ORNAMENT, REST, WRAP
from engine.tokenization.tokenizer import Tokenizer, added_tokens

MOST_STAND_INS = 12
"""Models lose count of more than these in one segment, so a more crowded sentence is cut."""

_PART_TOKENS = 80  # the size of the parts of an over-long sentence: models drop content from far longer ones

_PARAGRAPH = regex.compile(rf"{BREAK}{REST}*+|([^{BREAK}]++)")
# Spans that play no part in the sentence need no stand-in at its edges.
_EDGE = rf"\s|[{OPENING}{CLOSING}{ORNAMENT}{BREAK}{WRAP}]{REST}*"
_LEAD, _TRAIL = regex.compile(f"(?:{_EDGE})*"), regex.compile(f"(?r)(?:{_EDGE})*")
_LAYOUT = regex.compile(rf"(?:\s|{BREAK}{REST}*)*")
_CLOSING = regex.compile(f"{CLOSING}{REST}*")
_LETTER, _DIGIT = regex.compile(r"\p{L}"), regex.compile(r"\d")
_QUOTE, _BRACKET = regex.compile(r"""["“”„«»「」『』]"""), regex.compile(r"[()\[\]（）]")


@dataclass(frozen=True, slots=True)
class Document:
    segments: list[Segment]
    copied: list[str]  # what comes before each segment, and after the last
    foreign: bool = False  # whether it has words that are copied because the vocabulary can't spell them

    def join(self, translations: Sequence[str]) -> str:
        return "".join(map(str.__add__, self.copied, [*translations, ""]))


@dataclass(frozen=True)
class Splitter:
    """Takes texts apart for one model."""

    tokenizer: Tokenizer
    alphabet: Alphabet
    room: int  # the most tokens in a segment
    language: str  # the language of the source
    unspaced_target: bool
    split: bool
    protect: bool
    reserved: str = ""  # names that no stand-in may have, since they mean something to a glossary

    def apart(self, text: str) -> Document:
        mask = layout.mask(self._mask(text), self.language)
        segments, copied, foreign, done = [], [], False, 0
        gap: list[str] = []  # what has been copied since the last segment
        for paragraph in _PARAGRAPH.finditer(mask):
            ranges = list(self._ranges(mask, *paragraph.span())) if paragraph[1] else []
            for index, (start, end) in enumerate(ranges):
                gap.append(self._between_sentences(text[done:start]) if index else text[done:start])
                done = start
                part = self.alphabet.mask(mask[start:end]) if self.protect else mask[start:end]
                foreign = foreign or _has_foreign_word(text[start:end], part)
                for first, last in _cores(part, several=len(ranges) > 1):
                    copied.append("".join(gap) + text[done : start + first])
                    segments.append(self._segment(text[start + first : start + last], part[first:last], "needed"))
                    gap, done = [], start + last
                gap.append(text[done:end])
                done = end
        return Document(segments, [*copied, "".join(gap) + text[done:]], foreign)

    def paragraphs(self, text: str) -> list[str]:
        """The text in pieces that each hold one paragraph of words, with the layout that comes before it."""
        mask = layout.mask(self._mask(text), self.language)
        ends = [found.end() for found in _PARAGRAPH.finditer(mask) if found[1] and _LETTER.search(found[1])]
        return [text[start:end] for start, end in pairwise([0, *ends[:-1], len(text)])] if self.split else [text]

    def whole(self, text: str, prefix: str | None, terms: Iterable[str]) -> Document:
        """One segment, for a line whose target prefix or required terms are about all of it."""
        mask = self._mask(text)
        if self.protect:
            mask = self.alphabet.mask(layout.mask(mask, self.language))
        start, end = _trimmed(mask, 0, len(mask))
        if prefix:  # only a list mark or a block's tag comes before it, and other spans get stand-ins
            start = _skip(_LAYOUT, mask, 0, len(mask)).end()
        if start >= end:
            return Document([], [text])
        segment = self._segment(text[start:end], mask[start:end], "all", " ".join([prefix or "", *terms]))
        lead = "" if prefix and text[:start].isspace() else text[:start]
        return Document([segment], [lead, text[end:]], _has_foreign_word(text, mask))

    def _mask(self, text: str) -> str:
        return spans.mask(text, added_tokens(self.tokenizer)) if self.protect else spans.ANY.sub(ORNAMENT, text)

    def _ranges(self, mask: str, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The sentences of a paragraph, with any that is over the source limit in parts."""
        if not self.split:
            yield start, end
            return
        for first, last in _between(sentences.boundaries(mask[start:end], self.language), start, end):
            sentence = mask[first:last]
            # No tokeniser makes more tokens than there are bytes, so most sentences need no counting.
            tokens = self._count(sentence) if len(sentence.encode()) >= self.room else 0
            if tokens > self.room:
                length = max(3, len(sentence) * min(_PART_TOKENS, self.room // 2) // tokens)
                yield from _between(sentences.pauses(sentence, length), first, last)
            else:
                yield first, last

    def _count(self, mask: str) -> int:
        if self.protect:
            mask = RUN.sub(" X10 ", self.alphabet.mask(mask))
        return len(self.tokenizer.encode([mask])[0]) + 1  # one more may follow a prompt than stand alone

    def _between_sentences(self, space: str) -> str:
        if space in ("", " "):
            return "" if self.unspaced_target else " "
        return space

    def _segment(self, text: str, mask: str, show: Show, instructions: str = "") -> Segment:
        if not spans.ANY.search(mask):
            return Segment(self.alphabet.plain(text) if self.protect else text)
        show = show if self.alphabet.has_stand_ins else "none"
        return Segment.of(text, mask, f"{instructions} {self.reserved}", show, self.alphabet.plain)


def _between(cuts: Iterable[tuple[int, int]], start: int, end: int) -> Iterator[tuple[int, int]]:
    """The ranges that remain between cuts, whose places count from `start`."""
    first = start
    for before, after in cuts:
        yield first, start + before
        first = start + after
    yield first, end


def _cores(mask: str, several: bool) -> Iterator[tuple[int, int]]:
    """The ranges of a sentence that go to the model: one, unless it has nothing to translate or too many spans."""
    cuts = [run.span() for run in RUN.finditer(mask) if run[0][0] != WRAP] if spans.ANY.search(mask) else []
    for outer in _between(cuts[MOST_STAND_INS :: MOST_STAND_INS + 1], 0, len(mask)):
        start, end = _trimmed(mask, *outer)
        if several:
            start, end = _without_lone_marks(mask, start, end)
        # A number by itself is translated, since languages write numbers differently.
        if _LETTER.search(mask, start, end) or (not cuts and _DIGIT.search(mask, start, end)):
            yield _with_partner_tags(mask, start, end, outer) if cuts else (start, end)


def _with_partner_tags(mask: str, start: int, end: int, outer: tuple[int, int]) -> tuple[int, int]:
    """Take back the edge tags whose partners are inside: the words of "<b>He</b> also left" may not stay in front."""
    unclosed = 0
    for tag in TAG.findall(mask, start, end):
        if tag == OPENING or unclosed:
            unclosed += 1 if tag == OPENING else -1
        elif (partner := mask.rfind(OPENING, outer[0], start)) >= 0:
            start = partner
    for partner_span in islice(_CLOSING.finditer(mask, end, outer[1]), unclosed):
        end = partner_span.end()
    return start, end


def _trimmed(mask: str, start: int, end: int) -> tuple[int, int]:
    start = _skip(_LEAD, mask, start, end).end()
    return start, max(start, _skip(_TRAIL, mask, start, end).start())


def _skip(pattern: regex.Pattern[str], mask: str, start: int, end: int) -> regex.Match[str]:
    match = pattern.match(mask, start, end)
    assert match, "the pattern matches the empty string"
    return match


def _without_lone_marks(mask: str, start: int, end: int) -> tuple[int, int]:
    """Leave out a quotation mark or bracket whose partner is in another sentence, or the model would supply one."""
    for marks in (_QUOTE, _BRACKET):
        places = [mark.start() for mark in marks.finditer(mask, start, end)]
        if len(places) % 2 and places[0] == start:
            start, end = _trimmed(mask, start + 1, end)
        elif len(places) % 2 and places[-1] == end - 1:
            start, end = _trimmed(mask, start, end - 1)
    return start, end


def _has_foreign_word(text: str, mask: str) -> bool:
    return FOREIGN in mask and any(
        _LETTER.search(text, *span.span()) for span in regex.finditer(f"{FOREIGN}{REST}*", mask)
    )
