"""Choosing the device and the precision, and readying a network for them."""

from collections.abc import Sequence

import torch
from torch import nn

from engine import kernels
from engine.errors import WidebeamError
from engine.models.protocol import ModelInfo

DECODING_PRECISIONS = ("float16", "bfloat16")  # on a GPU, in order of preference


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        raise WidebeamError(f"device={name}, but this PyTorch finds no CUDA device: use device=cpu")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise WidebeamError(f"device={name}, but there are only {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", index)


def choose_precision(
    name: str, device: torch.device, info: ModelInfo, preferred: Sequence[str] = DECODING_PRECISIONS
) -> str:
    """Resolve `precision=auto`, for every entry point.

    On a GPU it is the first of `preferred` that both the model and the device support. Otherwise it is float32.
    """
    if name == "int8" and device.type != "cpu":
        raise WidebeamError("precision=int8 is for CPUs: add device=cpu, or use precision=auto on this GPU")
    if name != "auto":
        return name
    if device.type == "cpu":
        return "float32"
    is_supported = {"float16": not info.overflows_float16, "bfloat16": kernels.is_ampere_or_newer(device)}
    return next((precision for precision in preferred if is_supported.get(precision, True)), "float32")


def prepare(network: nn.Module, device: torch.device, precision: str) -> None:
    """Convert a network, in place, for decoding only."""
    network.requires_grad_(False)
    network.to(device, torch.float32 if precision == "int8" else getattr(torch, precision))
    if device.type == "cpu" and precision in ("float32", "int8"):
        from engine.models.packed import pack  # a GPU has no use for Numba

        pack(network, int8=precision == "int8")
    network.eval()
