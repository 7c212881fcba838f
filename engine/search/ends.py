"""The tokens that end an output."""

from collections.abc import Sequence
from typing import Any


class Ends:
    def __init__(self, chosen: Sequence[int] | None, eos: int) -> None:
        """`chosen` replaces the model's EOS. It may be empty, and then only the cap ends an output."""
        self.tokens = (eos,) if chosen is None else tuple(dict.fromkeys(chosen))
        self.first = self.tokens[0] if self.tokens else eos  # what a beam that has ended is fed
        self.most = max(1, len(self.tokens))  # how many of one beam's continuations can be endings

    def has(self, tokens: Any) -> Any:
        """Whether a token id is one of them. Given an array or a tensor, it answers for each element."""
        found = tokens == (self.tokens[0] if self.tokens else -1)
        for token in self.tokens[1:]:
            found = found | (tokens == token)
        return found
