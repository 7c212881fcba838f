"""Linear layers rearranged for decoding on a CPU. They compute only through kernels, so a step can be recorded."""

import numpy as np
import torch
from torch import Tensor, nn

from engine.errors import WidebeamError
from engine.kernels.cpu import machine, quantising
from engine.kernels.cpu.layers import activate
from engine.kernels.cpu.products import Product
from engine.kernels.cpu.sparse import SparseProduct
from engine.models.layers import Linear, Output
from engine.models.transformer import Transformer

_REFINED = 16  # logits per row
_WORTH_SPARSE = 1024  # inputs


def _bias(layer: Linear) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias.data


class _Packed(nn.Module):
    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self.gated = layer.gated
        self.relu = layer.activation == "relu" and not layer.gated  # the product's kernel applies it
        self.activation = "none" if self.relu else layer.activation

    def forward(self, x: Tensor) -> Tensor:
        out = self.multiply(x.contiguous())
        return out if self.activation == "none" else activate(out, self.activation, self.gated)

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class PackedLinear(_Packed):
    """Float32, with the weights in the order that the matrix product reads them."""

    def __init__(self, layer: Linear) -> None:
        super().__init__(layer)
        self.product = Product(layer.weight.data, _bias(layer), self.relu)
        if layer.input_scale != 1:
            self.product.panels.view(torch.float32).mul_(layer.input_scale)

    def multiply(self, x: Tensor) -> Tensor:
        return self.product(x)


class SparseLinear(_Packed):
    """A linear layer whose input is mostly zeros, as after a ReLU."""

    def __init__(self, layer: Linear, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(layer)
        self.product = SparseProduct(layer.weight.data.to(dtype), _bias(layer))

    def multiply(self, x: Tensor) -> Tensor:
        return self.product(x)


class Int8Linear(_Packed):
    """Integer weights with a scale per output, and inputs with a scale per row. It needs no calibration data."""

    def __init__(self, layer: Linear) -> None:
        super().__init__(layer)
        weight, bias = layer.weight.data.contiguous(), _bias(layer)
        inputs = weight.shape[1]
        # Inputs that meet large weights get more of the range. Random signs keep the mixing from lining them up.
        signs = torch.from_numpy(np.random.default_rng(0).choice(np.array([-1, 1], np.float32), inputs))
        self.factors = (torch.linalg.vector_norm(weight, dim=0) + 1e-12).sqrt() * signs
        undone = layer.input_scale / quantising.mixed_together(inputs) / self.factors
        rounded, scales = quantising.quantise(weight, undone, 0)
        self.product = Product(rounded, bias, self.relu, scales, quantising.ZERO_POINT)
        self.exact = (weight, bias, layer.input_scale, _REFINED) if isinstance(layer, Output) else None

    def multiply(self, x: Tensor) -> Tensor:
        out = self.product(*quantising.quantise(x, self.factors, quantising.ZERO_POINT))
        if self.exact is not None:
            quantising.refine(out, x, *self.exact)
        return out


def pack(network: nn.Module, int8: bool) -> None:
    """Replace each linear layer, one at a time so that the weights are never held twice."""
    if int8 and not machine.AVX2:
        raise WidebeamError("precision=int8 needs an x86-64 CPU with AVX2")
    if int8 and any(isinstance(module, nn.GRU) for module in network.modules()):
        # A GRU's rounding varies with its batch, and quantising would magnify that.
        raise WidebeamError("precision=int8 is for Transformers, and this model is a GRU")
    for module in [module for module in network.modules() if not isinstance(module, Linear)]:
        if int8 and isinstance(module, Transformer):  # reading keys and values is most of what attention costs
            module.cache_dtype = torch.float16
        for name in [name for name, child in module.named_children() if isinstance(child, Linear)]:
            layer = getattr(module, name)
            # Finding the zeros pays against float32, but against VNNI's int8 only in a wide layer.
            if layer.sparse_input and not (int8 and machine.VNNI and layer.weight.shape[1] < _WORTH_SPARSE):
                setattr(module, name, SparseLinear(layer, torch.float16 if int8 else torch.float32))
            elif machine.AVX2:
                setattr(module, name, Int8Linear(layer) if int8 else PackedLinear(layer))
