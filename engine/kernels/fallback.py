"""Switching to the reference kernels, for the rest of the process, when a Triton kernel fails to compile."""

import logging
import threading
from collections.abc import Callable
from functools import wraps

import torch

_MAX_CAUSE_LENGTH = 500  # characters. Triton's messages quote whole kernels, and end with the cause

log = logging.getLogger(__name__)

_triton_disabled = threading.Event()
_lock = threading.Lock()


class KernelUnavailableError(RuntimeError):
    """A fused kernel did not compile, and changed no state. The caller runs its torch definition instead."""


def is_triton_disabled() -> bool:
    return _triton_disabled.is_set()


def disable_triton(reason: str, error: Exception) -> None:
    """Select the reference kernels from now on. Only the first call logs a warning."""
    with _lock:
        if not _triton_disabled.is_set():
            _triton_disabled.set()
            log.warning(
                "%s, so decoding continues eagerly on the slower reference kernels. %s", reason, format_cause(error)
            )


def format_cause(error: BaseException) -> str:
    """Return the type and message of the first exception in `error`'s chain, on one line."""
    while (earlier := error.__cause__ or (None if error.__suppress_context__ else error.__context__)) is not None:
        error = earlier
    return f"{type(error).__name__}: {' '.join(str(error).split())[-_MAX_CAUSE_LENGTH:]}"


def with_fallback[**P, R](kernel: Callable[P, R], reference: Callable[P, R] | None = None) -> Callable[P, R]:
    """Wrap `kernel` so that a failed launch disables Triton, and calls `reference` with the same arguments.

    A kernel compiles at its first launch, before it writes anything, so the step can continue from the same state.
    Without a `reference`, the wrapper raises `KernelUnavailableError`.
    """

    @wraps(kernel)
    def launch(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return kernel(*args, **kwargs)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # the compiler, ptxas, the C toolchain and the driver each raise their own types
            disable_triton(f"The Triton kernel {kernel.__name__} failed to compile or launch", error)
        if reference is None:
            raise KernelUnavailableError(kernel.__name__)
        return reference(*args, **kwargs)

    return launch
