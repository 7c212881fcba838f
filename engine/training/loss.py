"""The output layer and the cross-entropy, forward and backward in one go.

The logits are by far a step's largest tensor. Autograd would make four more of their size, and this makes one.
"""

import torch
from torch import Tensor

from engine.kernels.memory import large_empty
from engine.models.layers import Output


@torch.no_grad()
def cross_entropy(
    states: Tensor, layer: Output, labels: Tensor, factors: Tensor, smoothing: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient for `states` of the sum of those losses times `factors`.

    The layer's own gradients are added to its `.grad`. The matrix products are in `dtype`.
    """
    x, weight, labels = (states * layer.input_scale).to(dtype), layer.weight.to(dtype), labels[:, None]
    shape = len(x), len(weight)
    logits = torch.mm(x, weight.T, out=large_empty(shape, dtype, x.device))
    if layer.bias is not None:
        logits += layer.bias
    log_probs = torch.log_softmax(logits, 1, torch.float32, out=large_empty(shape, torch.float32, x.device))
    losses = log_probs.gather(1, labels)[:, 0] * (smoothing - 1)
    if smoothing:
        losses -= smoothing * log_probs.mean(1)

    # The gradient for the logits is the model's distribution minus the smoothed label's.
    errors = log_probs.exp_().scatter_add_(1, labels, log_probs.new_full(labels.shape, smoothing - 1))
    errors = torch.sub(errors, smoothing / len(weight), out=logits) if smoothing or dtype != errors.dtype else errors
    weighted, gradient = (x * factors[:, None]).to(dtype), layer.weight.grad
    assert gradient is not None
    if dtype == gradient.dtype:
        gradient.addmm_(errors.T, weighted)
    else:
        gradient += errors.T @ weighted
    if layer.bias is not None and layer.bias.grad is not None:
        layer.bias.grad += factors.to(dtype) @ errors
    return losses, ((errors @ weight) * (factors[:, None] * layer.input_scale)).to(states.dtype)
