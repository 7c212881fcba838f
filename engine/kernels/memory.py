"""Large buffers, and copies between the host and the device that never make the host wait."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.empty`. On a CPU it comes from NumPy, which asks for huge pages: scattered reads are faster there.

    In torch's deterministic mode it comes from torch, which then fills it with NaN.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 1 << 22 or torch.are_deterministic_algorithms_enabled():
        return torch.empty(shape, dtype=dtype, device=device)
    block = np.empty(size + 4096, np.uint8)
    return torch.from_numpy(block[-block.ctypes.data % 4096 :][:size]).view(dtype).view(shape)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """A tensor's value as of now, on its way to the host."""

    def __init__(self, tensor: Tensor, private: bool = False) -> None:
        """`private` says that nothing else refers to the tensor, so on a CPU it needs no copy."""
        self._copy, self._arrived = tensor.to("cpu", non_blocking=True, copy=not private), None
        if tensor.is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> NDArray[Any]:
        """The only place where decoding waits for the device."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.numpy()
