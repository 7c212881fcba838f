"""The characters that a vocabulary cannot encode, which must be masked or replaced."""

from functools import cached_property

import regex

from engine.documents.spans import ANY, ESCAPED_APOSTROPHE, FOREIGN, MASKED, cover
from engine.languages.characters import UNSPACED
from engine.tokenization.tokenizer import Tokenizer

# What is copied as a whole when a part of it can't be spelt: something like `<extra_id_0>`, a word, or one sign.
_UNIT = regex.compile(rf"<[^<>\s{MASKED}]++>|(?:(?![{UNSPACED}])[\w\p{{No}}])++|(?![\s{MASKED}])\X")
# Tokenisers turn 10² into 102, and so lose these even where they seem to spell them.
_FLATTENED = regex.compile(r"\p{No}")
_PLAIN = [
    (regex.compile(pattern), plain)
    for pattern, plain in [
        (r"[‘’‚‛‹›ʼ]", "'"), (r"\p{Quotation_Mark}", '"'), (r"\p{Dash}", "-"), (r"\s", " "), ("…", "..."),
        ("[、，،]", ","), ("[。।۔]", "."), ("[？؟]", "?"), ("！", "!"),
    ]
]  # fmt: skip


class Alphabet:
    """What a vocabulary can spell, found by asking its tokeniser about each character once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: set[str] = {" "}
        self._lacking: set[str] = set()
        self._plain: dict[int, str] = {}

    @cached_property
    def has_stand_ins(self) -> bool:
        return self.spells("X1234567890")

    def spells(self, text: str) -> bool:
        return self._tokenizer.unk not in self._tokenizer.encode([text])[0] and not _FLATTENED.search(text)

    def mask(self, text: str) -> str:
        """Mask the words and signs that can't be spelt, in a text whose other spans are masked."""
        if self._known.issuperset(text):
            return text
        for character in set(text) - self._known - self._lacking:
            self._learn(character)
        return text if self._lacking.isdisjoint(text) else _UNIT.sub(self._cover, text)

    def plain(self, text: str) -> str:
        """Put plain punctuation in place of the kinds that can't be spelt. `mask` must have seen the text."""
        text = ESCAPED_APOSTROPHE.sub("'", text) if "&" in text else text
        return text if text.isascii() else text.translate(self._plain)

    def _learn(self, character: str) -> None:
        if ANY.match(character) or self.spells(character):
            self._known.add(character)
        elif plain := next((p for kind, p in _PLAIN if kind.match(character) and self.spells(p)), None):
            self._plain[ord(character)] = plain
            self._known.add(character)
        else:
            self._lacking.add(character)

    def _cover(self, match: regex.Match[str]) -> str:
        # An accent, or the "<" of an added token, may be unknown by itself and known in its place.
        unit = match[0]
        return unit if self._lacking.isdisjoint(unit) or self.spells(unit) else cover(FOREIGN, len(unit))
