"""The operations of a decoding step that are not matrix products; and for CPUs, those too.

`plain` defines each in torch. `cpu` (Numba) and `cuda` (Triton) hold the fast versions, which are tested against it.
They also have `propose` and `advance`, the plain beam's bookkeeping, whose definition is the torch step in `search`.
"""

import importlib
from functools import cache
from typing import cast

import torch
from torch import Tensor

from engine.kernels import fallback
from engine.kernels.protocol import Backend


def backend(like: Tensor) -> Backend:
    """The module whose kernels suit this tensor."""
    return load("plain" if torch.is_grad_enabled() else select_backend(like.device, like.dtype))


def select_backend(device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the fastest backend that works for `device` and `dtype`."""
    if dtype != torch.float64 and supports_triton(device):
        return "plain" if fallback.is_triton_disabled() else "cuda"
    return "cpu" if device.type == "cpu" and dtype == torch.float32 else "plain"


def runs_on_host(like: Tensor) -> bool:
    """Whether reading values in Python is free, and no step will be captured."""
    return select_backend(like.device, like.dtype) == "cpu"


@cache
def is_ampere_or_newer(device: torch.device) -> bool:
    """Whether `device` is a GPU of compute capability 8.0 or later, which Triton and bfloat16 arithmetic need."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def supports_triton(device: torch.device) -> bool:
    if not is_ampere_or_newer(device):
        return False
    try:
        # Starting the driver builds a C extension, so this also detects a machine that has no C compiler.
        importlib.import_module("triton").runtime.driver.active.get_current_target()
        load("cuda")
    except Exception as error:
        fallback.disable_triton("Triton could not be initialised", error)
    return True


@cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """`plain.top_k` over the last of any number of dimensions."""
    values, indices, normalisers = backend(x).top_k(x.reshape(-1, x.shape[-1]).contiguous(), k)
    lead = x.shape[:-1]
    return values.view(*lead, k), indices.view(*lead, k), normalisers.view(*lead, 1)
