"""What each token of a vocabulary adds to the output. Required terms and target prefixes are matched against this.

A token's *piece* is that text in UTF-8, because a byte-level token may hold only part of a character. Everything here
is worked out once, when it is first needed.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from engine.languages.words import joins
from engine.tokenization.tokenizer import Tokenizer

_CHARACTER = re.compile(rb"[^\x80-\xbf][\x80-\xbf]*")  # whole, or cut short by the end of a piece
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_CLOSING = tuple(mark.encode() for mark in ".,;:!?)]}%…")
_OPENING = tuple(mark.encode() for mark in [*"([{„‚¿¡", ' "', " '", " “", " ‘"])


class Ending(IntEnum):
    """How a piece ends. A *gap* is any character that can't be part of a spaced word."""

    GAP = 0  # a word may follow, with a space or without
    WORD = 1
    CLOSING = 2  # a gap such as a comma, which a word follows only after a space
    OPENING = 3  # a gap such as an opening bracket, which a word follows with no space
    NONE = 4  # the piece starts no character: it is a special token, or the last bytes of a character


KINDS = 2 * len(Ending)
"""A token's *kind* is its `Ending`, plus `len(Ending)` if it starts with a gap."""


class Index:
    """Texts in byte order, each with the token that it belongs to."""

    def __init__(self, entries: Iterable[tuple[bytes, int]]) -> None:
        ordered = sorted(entries)
        self.texts, self.tokens = [text for text, _ in ordered], [token for _, token in ordered]

    def between(self, low: bytes, high: bytes) -> range:
        return range(bisect_left(self.texts, low), bisect_left(self.texts, high))

    def equal_to(self, text: bytes) -> range:
        return self.between(text, text + b"\0")

    def extending(self, text: bytes) -> range:
        """The places of the texts that start with this one and are longer."""
        return self.between(text + b"\0", text + b"\xff")


class Spellings:
    def __init__(self, tokenizer: Tokenizer, size: int, eos: int) -> None:
        self.tokenizer, self.size, self.eos = tokenizer, size, eos

    @cached_property
    def pieces(self) -> list[bytes]:
        # A token alone loses its leading space in decoding, so each is decoded after a word.
        alone = self._decode([[token] for token in range(min(self.size, 1000))])
        word = max(range(len(alone)), key=lambda token: (alone[token].isalnum(), len(alone[token])))
        texts = [text.removeprefix(alone[word]) for text in self._decode([[word, t] for t in range(self.size)])]
        # Some tokenisers also strip the end of a text, so that a space shows only between two words.
        empty = [token for token, text in enumerate(texts) if not text]
        without, *between = self._decode([[word, word], *([word, token, word] for token in empty)])
        for token, text in zip(empty, between, strict=True):
            texts[token] = " " if len(text) > len(without) else ""
        texts[self.eos] = ""
        return [self._bytes_of(t, text) if "\ufffd" in text else text.encode() for t, text in enumerate(texts)]

    def _decode(self, sequences: list[list[int]]) -> list[str]:
        """A model may have more outputs than its tokeniser has tokens. Those spell nothing."""
        try:
            return self.tokenizer.decode(sequences)
        except LookupError:
            return [text for one in sequences for text in self._decode([one])] if len(sequences) > 1 else [""]

    def _bytes_of(self, token: int, text: str) -> bytes:
        """The piece of a token that has part of a character, from its name in the vocabulary."""
        name = self._names.get(token, text)
        if match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        if all(character in self._byte_alphabet for character in name):
            return bytes(self._byte_alphabet[character] for character in name)
        # The bytes are unknown, so stand in for them with an invalid character that no other token has.
        stand_in = bytes([0xFE, *(0x80 | token >> shift & 0x3F for shift in (0, 6, 12, 18))])
        return text.encode().replace("\ufffd".encode(), stand_in)

    @cached_property
    def _names(self) -> dict[int, str]:
        return {token: name for name, token in getattr(self.tokenizer, "pieces", dict)().items()}

    @cached_property
    def _byte_alphabet(self) -> dict[str, int]:
        """A byte-level vocabulary names a printable byte by itself, and the others by the characters from U+0100."""
        alphabet = sorted(ByteLevel.alphabet())
        printable = [ord(character) for character in alphabet if ord(character) < 256]
        return dict(zip(alphabet, printable + sorted(set(range(256)) - set(printable)), strict=True))

    @cached_property
    def kinds(self) -> NDArray[np.int64]:
        """[V] each token's kind. EOS ends a word, as a gap does."""
        kinds = np.array([_ending(piece) + len(Ending) * starts_with_gap(piece) for piece in self.pieces], np.int64)
        kinds[self.eos] += len(Ending)
        return kinds

    @cached_property
    def index(self) -> Index:
        """All the pieces, in byte order."""
        return Index((piece, token) for token, piece in enumerate(self.pieces))

    @cached_property
    def ranks(self) -> NDArray[np.int64]:
        """[V] each token's place in `index`."""
        return np.argsort(self.index.tokens)

    @cached_property
    def tails(self) -> Index:
        """The rest of every piece, from each place inside it where a word may start."""
        return Index((piece[at:], token) for token, piece in enumerate(self.pieces) for at in word_breaks(piece))

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.pieces))


def starts_with_gap(text: bytes) -> bool:
    first = _CHARACTER.match(text)
    return first is not None and _is_gap(first[0])


def ends_with_gap(text: bytes) -> bool:
    return any(map(_is_gap, _CHARACTER.findall(text)[-1:]))


def word_breaks(text: bytes) -> Iterator[int]:
    """The places inside a text that have a gap just before or just after them."""
    after_gap = False
    for character in _CHARACTER.finditer(text):
        gap = _is_gap(character[0])
        if (gap or after_gap) and character.start():
            yield character.start()
        after_gap = gap


def _ending(piece: bytes) -> Ending:
    if not ends_with_gap(piece):
        return Ending.WORD if _CHARACTER.search(piece) else Ending.NONE
    if piece.endswith(_CLOSING):
        return Ending.CLOSING
    return Ending.OPENING if piece.endswith(_OPENING) else Ending.GAP


@lru_cache(maxsize=1 << 16)
def _is_gap(character: bytes) -> bool:
    """A character that is cut short is judged by another with the same first bytes, which is of the same script."""
    completed = (character + b"\xa0" * 3).decode(errors="replace")[0]
    return completed != "\ufffd" and not joins(completed)
