"""Training pairs with characters that the vocabulary encodes as its unknown token."""

import logging
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.datasets.pairs import Pairs
from engine.errors import WidebeamError
from engine.tokenization.tokenizer import Tokenizer

_MAX_SKIPPED_SHARE = 0.1  # of the pairs. Foreign names put about 2% of German news outside T5's vocabulary
_ALWAYS_SKIPPED_COUNT = 2  # so few pairs are no sign of a wrong vocabulary, even in a tiny corpus
_MAX_UNKNOWN_SOURCE_SHARE = 0.2  # of the sources' characters
_SAMPLE_SIZE = 2000  # texts that are searched for the characters to report
_MAX_REPORTED_CHARACTERS = 12
_REMEDY = "remove or replace those characters, or choose a checkpoint= or data.vocabulary= that has them"

log = logging.getLogger(__name__)


class UnencodableTexts:
    """The sources (`is_target=False`) or targets of `pairs` for which `has_unknown` is true."""

    def __init__(self, pairs: Pairs, has_unknown: NDArray[Any], tokenizer: Tokenizer, is_target: bool) -> None:
        self.count, self.total_count = int(has_unknown.sum()), len(pairs)
        indices = np.flatnonzero(has_unknown)[:: 1 + self.count // _SAMPLE_SIZE]
        texts = list(pairs[indices].side(int(is_target)))
        frequencies = Counter("".join("".join(texts).split()))
        encoded = zip(frequencies, tokenizer.encode(list(frequencies), target=is_target), strict=True)
        self._characters = Counter({char: frequencies[char] for char, ids in encoded if tokenizer.unk in ids})
        self._example = next(iter(texts), "")
        self.share = self.count / max(self.total_count, 1)
        self.character_share = self.share * self._characters.total() / max(frequencies.total(), 1)

    def describe(self, side_name: str) -> str:
        frequent = [repr(char) for char, _ in self._characters.most_common(_MAX_REPORTED_CHARACTERS)]
        ellipsis = ["..."] * (len(self._characters) > len(frequent))
        return (
            f"{self.count:,} of {self.total_count:,} training {side_name} ({self.share:.1%}) have characters that the "
            f"vocabulary cannot encode: {', '.join(frequent + ellipsis) or 'some'}, as in {self._example[:60]!r}"
        )


def validate_targets(targets: UnencodableTexts) -> None:
    """Raise unless the targets are few enough to skip."""
    if targets.count > max(_MAX_SKIPPED_SHARE * targets.total_count, _ALWAYS_SKIPPED_COUNT):
        raise WidebeamError(
            f"{targets.describe('targets')}. The model could never generate them, and at most "
            f"{_MAX_SKIPPED_SHARE:.0%} of the pairs may be skipped: {_REMEDY}"
        )
    if targets.count:
        log.warning(f"{targets.describe('targets')}. Skipping those pairs")


def validate_sources(sources: UnencodableTexts) -> None:
    """Decoding also meets unknown tokens in sources, so training keeps them, unless they hide much of the text."""
    if sources.character_share > _MAX_UNKNOWN_SOURCE_SHARE:
        raise WidebeamError(
            f"{sources.describe('sources')}. That hides {sources.character_share:.0%} of the sources' characters "
            f"from the model: {_REMEDY}"
        )
    if sources.count:
        log.warning(f"{sources.describe('sources')}. The model reads them as its unknown token")
