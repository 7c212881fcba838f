"""One segment as the model sees it.

The grammar of a sentence needs its placeholders, links and code, so the model is *shown* a stand-in such as `X1` for
each. Tags and emoji would only disturb it, so they are left out, and placement.py finds their places afterwards.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

import regex

from engine.documents.spans import BREAK, CLOSING, FOREIGN, LINK, MASKED, OPENING, ORNAMENT, REST, WRAP
from engine.languages.characters import UNSPACED

Show = Literal["all", "needed", "none"]

STAND_IN = regex.compile(r"(X\d++)")
STAND_IN_NAMES = [f"X{number}" for number in range(1, 65)]  # the first few, which are all that a sentence needs
TAG = regex.compile(f"[{OPENING}{CLOSING}]")
LETTER = regex.compile(r"[\p{L}\p{N}\p{M}]")

# Spans with only spaces or a joining sign between them share a stand-in, as in "<b>{first} {last}</b>" and "{h}:{m}".
# Two elements don't, since the translation may part them.
_SPAN = rf"(?!{WRAP})[{MASKED}]{REST}*+"
_NEXT_SPAN = rf"(?!(?<={CLOSING}{REST}*)[-/:. ]*+{OPENING})(?: *+|[-/:.]){_SPAN}"
RUN = regex.compile(rf"{WRAP}{REST}*+|(?:(?<! ) *+(?={BREAK}))?{_SPAN}(?:{_NEXT_SPAN})*+")

_SPACED_LETTER = regex.compile(rf"(?![{UNSPACED}]){LETTER.pattern}")
_HYPHEN = regex.compile(r"-\w")
_NEEDS_NO_SPACE = regex.compile(r"[\s\p{Terminal_Punctuation}\p{Pe}]")
# Names and numbers are rightly copied, so only words with no capital or digit show that a text was not translated.
_COMMON_WORD = regex.compile(rf"(?=\p{{L}})[{UNSPACED}]|\b[\p{{Ll}}\p{{Lo}}\p{{M}}]++\b")
_FEWEST_WORDS = 3
_OUTSIDE_GRAMMAR = f"{OPENING}{CLOSING}{ORNAMENT}{WRAP} "  # the kinds of span without which a sentence is still whole


@dataclass(frozen=True, slots=True)
class Side:
    """How one end of a span meets the text beside it."""

    kind: str
    joined: bool  # no space may come between them
    takes_hyphen: bool

    @classmethod
    def of(cls, kind: str, neighbour: str, facing: str) -> "Side":
        """`neighbour` is the character there in the source, and `facing` the kind of tag whose content is there."""
        if kind in (OPENING, CLOSING):
            return cls(kind, kind == facing and bool(neighbour.strip()), kind != facing or neighbour == "-")
        joined = kind in (BREAK, WRAP) or (kind != LINK and bool(_SPACED_LETTER.match(neighbour)))
        # Models build compounds on a stand-in, which suits "Dvořák-Konzert" but not "{count}-Dateien" or a link.
        return cls(kind, joined, kind == FOREIGN or neighbour == "-")

    def meet(self, text: str) -> str:
        """Mend the start of a text that runs away from this side. One that comes before the span is given reversed."""
        if not self.takes_hyphen and _HYPHEN.match(text):
            text = f" {text[1:]}"
        if self.joined:
            return text.lstrip()
        return f" {text}" if (LETTER if self.kind == LINK else _SPACED_LETTER).match(text) else text


@dataclass(frozen=True, slots=True)
class Span:
    """What one stand-in stands for."""

    text: str
    kinds: str  # a letter of the mask for each of the spans that share the stand-in
    shown: bool
    left: Side
    right: Side


@dataclass(frozen=True, slots=True)
class Segment:
    source: str  # what the model translates
    spans: dict[str, Span] = field(default_factory=dict)  # by stand-in, in the order of the text
    marked: str = ""  # the source with a stand-in for every span, shown or not
    taken: frozenset[str] = frozenset()  # the user's own words that look like stand-ins
    bare: str = ""  # the source with no stand-in

    @classmethod
    def of(cls, text: str, mask: str, instructions: str, show: Show, plain: Callable[[str], str]) -> "Segment":
        """Make the segment for a masked text. The stand-ins get names that occur in neither it nor the `instructions`.

        `plain` is applied to the text between the spans.
        """
        source, marked, bare, spans, done = "", "", "", {}, 0
        taken = frozenset(STAND_IN.findall(f"{text} {instructions}"))
        names = (name for number in count(1) if (name := f"X{number}") not in taken)
        for run, name in zip(RUN.finditer(mask), names, strict=False):
            start, end = run.span()
            kinds, before, after = run[0].replace(REST, "").strip(), text[start - 1 : start], text[end : end + 1]
            left, right = Side.of(kinds[0], before, CLOSING), Side.of(kinds[-1], after, OPENING)
            shown = kinds != WRAP and (show == "all" or (show == "needed" and bool(kinds.strip(_OUTSIDE_GRAMMAR))))
            spans[name] = Span(text[start:end], kinds, shown, left, right)
            between = plain(text[done:start])
            stand_in = " " * bool(left.joined or LETTER.match(before)) + name
            stand_in += " " * bool(right.joined or LETTER.match(after))
            marked += between + stand_in
            omitted = _before_omission(between, kinds, mask[end : end + 1])
            source += between + stand_in if shown else omitted
            bare += omitted
            done = end
        rest = plain(text[done:])
        return cls(source + rest, spans, marked + rest, taken, " ".join((bare + rest).split()))

    @property
    def shown(self) -> list[str]:
        """The stand-ins that the source has."""
        return [name for name, span in self.spans.items() if span.shown]

    def untranslated(self, output: str) -> float:
        """The share of the source's words that an output repeats, or 0 if there are too few words to tell."""
        words, repeated = _COMMON_WORD.findall(self.bare), set(_COMMON_WORD.findall(output))
        return sum(word in repeated for word in words) / len(words) if len(words) >= _FEWEST_WORDS else 0.0

    def hide(self, text: str) -> str:
        """Put stand-ins into a target prefix or a required term that repeats spans of the source."""
        pieces, unused = [], dict(self.spans)
        while found := [(text.find(s.text), -len(s.text), name) for name, s in unused.items() if s.text in text]:
            start, _, name = min(found)
            pieces += [text[:start], " " * bool(LETTER.match(text[start - 1 : start])), name]
            text = text[start + len(unused.pop(name).text) :]
            pieces.append(" " * bool(LETTER.match(text)))
        return "".join(pieces) + text

    def fill(self, text: str, names: Collection[str]) -> str:
        """Put these spans in place of their stand-ins, and change nothing else."""
        return STAND_IN.sub(lambda match: self.spans[match[0]].text if match[0] in names else match[0], text)


def _before_omission(text: str, kinds: str, following: str) -> str:
    """The text before a span that is left out, ending in a space only if the sentence needs one there."""
    if _NEEDS_NO_SPACE.match(following):
        return text.rstrip(" ")
    parts_words = kinds.strip(OPENING + CLOSING) or following == OPENING  # whereas one tag may lie inside a word
    return f"{text.rstrip(' ')} " if parts_words else text
