"""The forward and backward passes of a training step. Nothing here waits for the device.

All the gradients lie in one buffer, which never moves. On a GPU the passes are captured once for each of a few shapes
of batch, and a step is then a copy and a replay.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from engine import kernels
from engine.checkpoints.folder import Network
from engine.kernels.graphs import CudaGraphCapturer
from engine.kernels.memory import upload
from engine.models.gru import GRU
from engine.models.teacher_forcing import Ragged, decoder_states
from engine.training.data import IGNORED, Batch, Shape
from engine.training.loss import cross_entropy
from engine.training.sparse import skip_zeros

# Not cuDNN's, which plans for half a second at each new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ALIGNMENT = 16  # numbers. The fused optimiser reads aligned tensors in vectors


class Gradients:
    """Computes a step's gradients. Make it once the network is on its device.

    `mixed` is autocast's type, if any, and `scaler` is the gradient scaler for float16.
    `fixed_token` is one whose embedding gets no gradient by being an input.
    """

    def __init__(
        self,
        network: Network,
        smoothing: float = 0.0,
        mixed: torch.dtype | None = None,
        scaler: Any = None,
        fixed_token: int | None = None,
    ) -> None:
        self.network, self.smoothing, self.mixed, self.fixed_token = network, smoothing, mixed, fixed_token
        self._scaled: Callable[[Tensor], Tensor] = scaler.scale if scaler else lambda value: value
        self.device = network.embedding.device
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        sizes = [-(-weight.numel() // _ALIGNMENT) * _ALIGNMENT for weight in weights]
        self.buffer = torch.zeros(sum(sizes) + 1, device=self.device)  # the loss comes last, to be summed with them
        *parts, self._loss = self.buffer.split([*sizes, 1])
        for weight, part in zip(weights, parts, strict=True):
            weight.grad = part[: weight.numel()].view_as(weight)
        self._gradients, self._one = parts, torch.ones((), device=self.device)
        self.captures = self.are_captured(network)
        if kernels.runs_on_host(network.embedding) and mixed is None:
            skip_zeros(network)
        self._capturer = CudaGraphCapturer(self.device)
        self._graphs: dict[Shape, tuple[Tensor, torch.cuda.CUDAGraph]] = {}

    @staticmethod
    def are_captured(network: Network) -> bool:
        """A GRU packs its sources by their lengths, so no two of its steps are alike."""
        return not isinstance(network, GRU) and not kernels.runs_on_host(network.embedding)

    def __call__(self, batches: Sequence[Batch], add_others: Callable[[Tensor], object] | None = None) -> Tensor:
        """Set the gradients of the mean loss per label, clipped to a norm of 1, and return that loss.

        `add_others` sums a tensor over the processes, in place.
        """
        self.buffer.zero_()
        for batch in batches:
            self.add(batch)
        if add_others is not None:
            add_others(self.buffer)
        loss, limit = self._loss[0].clone(), self._scaled(self._one)
        norm = torch.nn.utils.get_total_norm(self._gradients) / limit
        self.buffer.mul_((norm + 1e-6).reciprocal().clamp(max=1))
        return loss

    def add(self, batch: Batch) -> None:
        numbers = upload(batch.numbers, self.device)
        if batch.shape in self._graphs:
            inputs, graph = self._graphs[batch.shape]
            inputs.copy_(numbers)
            with torch.no_grad():
                graph.replay()
            return
        self._passes(batch, numbers)  # eagerly, which loads every kernel, as a capture can't
        if self.captures:
            self._settle()
            if new_graph := self._capturer.capture(partial(self._passes, batch, numbers)):
                self._graphs[batch.shape] = numbers, new_graph
            self.captures = new_graph is not None
            self._settle()

    def _settle(self) -> None:
        """Finish and free all that is pending, before and after a capture, which can't free cached memory itself.

        No autograd node of the eager pass may be left either, since it would draw its stream into the capture.
        """
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()

    @torch.enable_grad()
    def _passes(self, batch: Batch, numbers: Tensor) -> None:
        shape, network = batch.shape, self.network
        lengths, places, sources, input_lengths, input_places, inputs, labels, total = numbers.split(shape.parts)
        source = Ragged(lengths, shape.source_width, places)
        target = Ragged(input_lengths, shape.target_width, input_places)
        # Looked up outside autograd, which would make a gradient the size of the whole table for each side.
        embedded = [network.embedding.detach().index_select(0, tokens).requires_grad_() for tokens in (sources, inputs)]
        # A graph must cast the weights anew at every replay, so autocast may not cache them.
        casting = torch.autocast(self.device.type, self.mixed, enabled=self.mixed is not None, cache_enabled=False)
        with casting, sdpa_kernel(_ATTENTION):
            if isinstance(network, GRU):
                on_host = torch.from_numpy(batch.numbers[: shape.sentences])
                states = network.states(source.pad(sources), on_host, target.pad(inputs), target)
            else:
                states = decoder_states(network, embedded[0], source, embedded[1], target)

        with torch.autocast(self.device.type, enabled=False):  # Lightning has turned autocast on
            shares, dtype = (labels != IGNORED) / total, self.mixed or torch.float32
            factors = self._scaled(shares)
            losses, slopes = cross_entropy(states, network.output, labels.clamp(min=0), factors, self.smoothing, dtype)
            self._loss += losses @ shares
            states.backward(slopes)
        for tokens, rows in zip((sources, inputs), embedded, strict=True):
            if rows.grad is not None and network.embedding.grad is not None:
                if self.fixed_token is not None:
                    rows.grad *= (tokens != self.fixed_token)[:, None]
                network.embedding.grad.index_add_(0, tokens, rows.grad)
