"""How the CPU kernels are compiled, and cached on disk."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys
from numpy.typing import NDArray

Array = NDArray[Any]
F32 = np.float32

# Sums may be reordered, which lets loops vectorise. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


class _ForgivingCache(FunctionCache):
    """A damaged file or a full disk costs a compilation, and nothing else."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # Numba's own method would first set up its whole compiler, which takes half a second.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    with suppress(RuntimeError, OSError):  # no folder is writable, so each process compiles for itself
        compiled._cache = _ForgivingCache(function)
    return compiled


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function for Python to call. It compiles at first use, and runs without the GIL."""
    return _cached(numba.njit(nogil=True, **_OPTIONS)(function), function)


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels to call. It is cached as part of them."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return numba.njit(**options)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that is written into its caller, so that the caller's constants stay constants."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def callback(function: Callable[..., None], parameters: int) -> Any:
    """Compile a function of so many integers now, for native code to call by its `.address`."""
    compiled = _cached(CFunc(function, ((numba.int64,) * parameters, numba.void), {}, _OPTIONS), function)
    compiled.compile()
    return compiled


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function written in LLVM's IR, for kernels to call. Its first parameter is Numba's, and callers omit it."""
    return numba.extending.intrinsic(prefer_literal=True)(function)
