"""Saying that a call can't be reproduced."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import WidebeamError


class Unsupported(WidebeamError):
    """Nothing has happened that would keep transformers from running the call instead."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"widebeam can't reproduce this call to generate: {self.reason}"


@contextmanager
def refusing() -> Iterator[None]:
    """Whatever the rest of the engine objects to in this block is such a case."""
    try:
        yield
    except Unsupported:
        raise
    except WidebeamError as error:
        raise Unsupported(str(error)) from None
