"""A quicker start. Importing torch makes some 200,000 objects that last as long as the process, and Lightning more."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 100


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector. If much is imported meanwhile, keep it away from all those objects for good."""
    before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before + _MANY_MODULES:
            gc.freeze()
        gc.enable()


@atexit.register
def _release_triton() -> None:
    """Triton prints a long report of leaks if its objects are never collected."""
    if "triton" in sys.modules:
        gc.unfreeze()
