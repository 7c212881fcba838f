"""Linear layers and norms. Their weights start empty, since most are about to be loaded."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine import kernels


class Linear(nn.Module):
    """[rows, inputs] to [rows, outputs], then an activation. If gated, the first half of that multiplies the second."""

    input_scale = 1.0  # only `Output` has another

    def __init__(self, inputs: int, outputs: int, bias: bool, activation: str = "none", gated: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.activation, self.gated = activation, gated
        self.sparse_input = False  # it follows a ReLU
        self.zeros: Tensor
        if activation == "relu" and not bias:
            self.register_buffer("zeros", torch.zeros(outputs), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "relu" and not (self.gated or torch.is_grad_enabled()):  # one kernel on a GPU
            return torch._addmm_activation(self.zeros if self.bias is None else self.bias, x, self.weight.T)
        hidden = F.linear(x, self.weight, self.bias)
        if self.activation == "none":
            return hidden
        return kernels.backend(hidden).activate(hidden, self.activation, self.gated)


class Output(Linear):
    """The layer that gives the logits."""

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.input_scale == 1 else x * self.input_scale
        if not (self.weight.dtype == torch.bfloat16 and kernels.is_ampere_or_newer(x.device)):
            return super().forward(x)
        # bfloat16 would round a logit of 20 to the nearest 1/8.
        logits = torch.mm(x, self.weight.T, out_dtype=torch.float32)
        return logits if self.bias is None else logits.add_(self.bias)


class Norm(nn.Module):
    """Adds to the residual stream and normalises it: a layer norm, or an RMS norm."""

    def __init__(self, width: int, rms: bool, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = None if rms else nn.Parameter(torch.zeros(width))
        self.eps = eps

    def forward(self, x: Tensor, delta: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return kernels.backend(self.weight).add_norm(x, delta, self.weight, self.bias, self.eps)
