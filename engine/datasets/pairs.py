"""Pairs of texts, held as UTF-8 in one buffer. Millions of Python strings would take three times the memory."""

from array import array
from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Pairs:
    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._text, self._ends = bytearray(), array("q", [0])
        for pair in pairs:
            for side in pair:
                self._text += side.encode()
                self._ends.append(len(self._text))
        self.places: NDArray[Any] = np.arange(len(self._ends) // 2)  # among the pairs that were first given
        self._source = 0  # which of a stored pair's two texts is the source

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(self.side(0), self.side(1), strict=True)

    def side(self, side: int) -> Iterator[str]:
        """The sources for 0, and the targets for 1."""
        text, ends = self._text, self._ends
        for start in range(0, len(self), 10_000):
            for index in (2 * self.places[start : start + 10_000] + (side ^ self._source)).tolist():
                yield text[ends[index] : ends[index + 1]].decode()

    def __getitem__(self, chosen: slice | ArrayLike) -> "Pairs":
        """A slice, some indices or a mask of the pairs. The text is shared."""
        part = copy(self)
        part.places = self.places[chosen]  # type: ignore[index]
        return part

    def swapped(self) -> "Pairs":
        other = copy(self)
        other._source = 1 - self._source
        return other
