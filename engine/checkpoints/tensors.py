"""Validation of a checkpoint's tensors. One that is misread or left out would silently change the output."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from engine.errors import WidebeamError

_SUPPORTED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_LISTED_NAMES = 3


def validate_tensor(name: str, tensor: object, origin: Path | str) -> None:
    """Reject anything but a dense floating-point tensor. Quantised values are meaningless without their scales."""
    if not isinstance(tensor, Tensor):
        found = f"type {type(tensor).__name__}"
    elif tensor.dtype not in _SUPPORTED_DTYPES:
        found = f"dtype {str(tensor.dtype).removeprefix('torch.')}"
    elif tensor.layout != torch.strided:
        found = f"layout {str(tensor.layout).removeprefix('torch.')}"
    else:
        return
    raise WidebeamError(
        f"unsupported weight in {origin}: {name} has {found}. widebeam reads dense tensors of float16, bfloat16, "
        "float32 or float64, so use a checkpoint that is not quantised or compressed"
    )


def reject_unused_tensors(names: Collection[str], origin: Path | str) -> None:
    if not names:
        return
    listed = ", ".join(sorted(names)[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        listed += f" and {len(names) - _MAX_LISTED_NAMES} more"
    raise WidebeamError(
        f"unused weights in {origin}: {listed}. The architecture in its config has no such parameters. Correct the "
        "config, or remove these weights if the output does not depend on them"
    )
