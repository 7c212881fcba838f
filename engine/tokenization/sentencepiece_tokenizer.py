"""SentencePiece vocabularies, as Marian and M2M100 ship them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sentencepiece import SentencePieceProcessor

from engine.tokenization.tokenizer import tidied


class WholeToken(NamedTuple):
    """A token that is never cut into pieces. The fields are those of an entry of `added_tokens` in tokenizer.json."""

    id: int
    content: str
    special: bool = False  # it is a control token
    single_word: bool = False  # it is not read inside a longer word
    lstrip: bool = False  # it takes in the spaces before it
    rstrip: bool = False  # it takes in the spaces after it
    normalized: bool = False  # it is looked for after the text has been normalised


def read_model(path: Path) -> SentencePieceProcessor:
    return SentencePieceProcessor(model_proto=path.read_bytes())


class SentencePieces:
    """One model per language cuts the text between added tokens into pieces, and `ids` numbers the pieces."""

    def __init__(
        self,
        source: SentencePieceProcessor,
        target: SentencePieceProcessor,
        ids: Mapping[str, int],
        whole: Sequence[WholeToken],
        tidy: bool,
    ) -> None:
        self._source, self._target, self._tidy = source, target, tidy
        self._unk = ids["<unk>"]
        self.unk: int | None = self._unk
        self.controls = {token.content: token.id for token in whole if token.special}
        added = {token.content: token for token in whole if not token.special}
        self.added = frozenset(added)
        self._ids = {piece: index for piece, index in ids.items() if piece not in self.controls}
        self._ids |= {text: token.id for text, token in added.items()}
        self._pieces = {index: piece for piece, index in self._ids.items()}
        # SentencePiece drops the spaces around each stretch of text, so `lstrip` and `rstrip` make no difference.
        longest_first = sorted(added.values(), key=lambda token: -len(token.content))
        self._cut = re.compile(f"({'|'.join(map(_pattern, longest_first)) or '(?!)'})")

    def pieces(self) -> dict[str, int]:
        return self._ids | self.controls

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        # Each text becomes plain stretches at the even places, with added tokens between them.
        cut = [self._cut.split(text) for text in texts]
        plain = [stretch for parts in cut for stretch in parts[::2]]
        encoded = iter((self._target if target else self._source).encode(plain, out_type=str))
        return [
            [
                self._ids.get(piece, self._unk)
                for place, part in enumerate(parts)
                for piece in ([part] if place % 2 else next(encoded))
            ]
            for parts in cut
        ]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        pieces = ([self._pieces[index] for index in sequence if index in self._pieces] for sequence in sequences)
        # A piece that the target model lacks comes back as it is, with any word mark still on.
        texts = [self._target.decode_pieces(some).replace("▁", " ") if some else "" for some in pieces]
        return tidied(texts) if self._tidy else texts


def _pattern(token: WholeToken) -> str:
    text = re.escape(token.content)
    return rf"(?<![^ ]){text}(?![^ ])" if token.single_word else text
