"""A corpus as token ids, framed as the model will meet them when it decodes."""

import logging
from array import array
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.datasets.pairs import Pairs
from engine.errors import WidebeamError
from engine.io.files import is_blank
from engine.models.protocol import ModelInfo
from engine.tokenization.tokenizer import Tokenizer
from engine.training.settings import DataSettings
from engine.training.unencodable import UnencodableTexts, validate_sources, validate_targets

_CHUNK = 1 << 20  # characters that are tokenised together, roughly

log = logging.getLogger(__name__)


class Side:
    """One language's sentences in a single array, each between `head` and `tail` and cut to `most` tokens in all."""

    def __init__(
        self, encoded: Iterator[list[int]], head: tuple[int, ...], tail: tuple[int, ...], most: int, vocab_size: int
    ) -> None:
        tokens, lengths, room = array("H" if vocab_size <= 1 << 16 else "i"), array("i"), most - len(head) - len(tail)
        for ids in encoded:
            tokens.fromlist([*head, *ids[: max(room, 0)], *tail])
            lengths.append(len(ids))
        self.tokens, uncut = np.asarray(tokens), np.asarray(lengths).astype(np.int64)
        self.was_cut = uncut > room
        self.lengths = np.minimum(uncut, max(room, 0)) + len(head) + len(tail)
        self.starts = self.lengths.cumsum() - self.lengths

    def take(self, indices: NDArray[Any]) -> NDArray[Any]:
        """The tokens of these sentences, end to end."""
        lengths = self.lengths[indices]
        shifts = self.starts[indices] - (lengths.cumsum() - lengths)
        return self.tokens[np.arange(lengths.sum()) + np.repeat(shifts, lengths)].astype(np.int64)

    def find_token(self, token: int | None) -> NDArray[Any]:
        """A mask of the sentences that contain `token`."""
        mask = np.zeros(len(self.starts), bool)
        if token is not None:
            mask[np.searchsorted(self.starts, np.flatnonzero(self.tokens == token), side="right") - 1] = True
        return mask


class Tokens:
    def __init__(
        self, pairs: Pairs, tokenizer: Tokenizer, info: ModelInfo, data: DataSettings, check_encodable: bool = True
    ) -> None:
        """With `check_encodable`, targets that the vocabulary cannot encode are skipped, or an error if many."""
        self.info = info
        sources = repeat("", len(pairs)) if data.role == "lm" else pairs.side(0)
        prompted = _encoded((info.source_prefix + text.strip() for text in sources), tokenizer, target=False)
        longest = min(data.max_tokens, info.max_source), min(data.max_tokens, info.max_steps)
        self.source = Side(prompted, info.source_head, info.source_tail, longest[0], info.vocab_size)
        targets = _encoded(map(str.strip, pairs.side(1)), tokenizer, target=True)
        self.target = Side(targets, _target_head(tokenizer, info), (info.eos,), longest[1], info.vocab_size)

        blank = np.fromiter((is_blank(source) or is_blank(target) for source, target in pairs), bool)
        long = ~blank & (self.target.was_cut | (self.source.was_cut & (not data.truncate)))
        self.usable = np.flatnonzero(~blank & ~long)
        if len(self.usable) < len(pairs):
            log.warning(
                f"Skipping {len(pairs) - len(self.usable)} of {len(pairs)} training pairs: {blank.sum()} with a blank "
                f"side, {long.sum()} longer than data.max_tokens={data.max_tokens} or than the model allows"
                + ". data.truncate=true cuts long sources instead"
                * bool((long & ~self.target.was_cut).any())
            )
        if check_encodable:
            self._skip_unencodable(pairs[self.usable], tokenizer)
        if cut := self.source.was_cut[self.usable].sum():
            log.warning(f"Cutting {cut} of the training sources to {longest[0]} tokens")
        if not len(self.usable):
            raise WidebeamError("no training pair is usable")

    def _skip_unencodable(self, usable_pairs: Pairs, tokenizer: Tokenizer) -> None:
        in_source, in_target = (side.find_token(tokenizer.unk)[self.usable] for side in (self.source, self.target))
        validate_targets(UnencodableTexts(usable_pairs, in_target, tokenizer, is_target=True))
        validate_sources(UnencodableTexts(usable_pairs, in_source, tokenizer, is_target=False))
        self.usable = self.usable[~in_target]

    def lengths(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The lengths of the usable sources, and those of their targets."""
        return self.source.lengths[self.usable], self.target.lengths[self.usable]


def _encoded(texts: Iterator[str], tokenizer: Tokenizer, target: bool) -> Iterator[list[int]]:
    def chunks() -> Iterator[list[list[int]]]:
        count = 100
        while chunk := list(islice(texts, count)):
            yield tokenizer.encode(chunk, target=target)
            count = 1 + _CHUNK * len(chunk) // sum(len(text) + 50 for text in chunk)

    return chain.from_iterable(chunks())


def _target_head(tokenizer: Tokenizer, info: ModelInfo) -> tuple[int, ...]:
    """A language's tag, which the search forces; or BART's `<s>`, which it writes first even when it is not forced."""
    if (forced := info.defaults.get("forced_first")) is not None:
        return (forced,)
    first = info.source_head[:1]
    return first if first == (getattr(tokenizer, "controls", {}).get("<s>"),) else ()
