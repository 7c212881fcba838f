"""Capturing and replaying CUDA graphs, for decoding and for training."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from engine.kernels import fallback

log = logging.getLogger(__name__)

WARM_UP_SECONDS = 0.5  # buckets that are not captured by then are captured at their first use

_capture_lock = threading.Lock()  # PyTorch allows one capture at a time in a process
# PyTorch hands out streams in rotation, from one pool for each priority. Workers use the default priority's pool.
_CAPTURE_STREAM_PRIORITY = -1


class CudaGraphCapturer:
    """Captures graphs that never run concurrently, so that they can share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=_CAPTURE_STREAM_PRIORITY) if device.type == "cuda" else None
        self._latest_graph: torch.cuda.CUDAGraph | None = None  # a memory pool lives as long as a graph that uses it
        self._has_warned = False

    def capture(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph | None:
        """Return a graph of `function`, or None if the capture fails. Only the first failure logs a warning.

        Call `function` eagerly first, because a capture can't load kernels.
        """
        stream_context = nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        try:
            with _capture_lock, _pause_garbage_collection(), stream_context:
                self._latest_graph = self._record_graph(function)
                return self._latest_graph
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if not self._has_warned:
                log.warning(
                    "A CUDA graph could not be captured, so steps run eagerly. %s", fallback.format_cause(error)
                )
            self._has_warned, self._latest_graph = True, None
            return None

    def _record_graph(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which synchronises the device and empties the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        pool = self._latest_graph.pool() if self._latest_graph else torch.cuda.graph_pool_handle()
        is_inference = torch.is_inference_mode_enabled()
        # A capture creates random state that all graphs in the process update, so it must not be an inference tensor.
        with torch.inference_mode(False):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                with torch.inference_mode(is_inference):
                    function()
            finally:
                self._end_capture(graph, pool)
        return graph

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            if self._stream is None:
                raise
            # After an invalidated capture, PyTorch leaves its allocator and its random generator in capture mode.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            trivial_graph = torch.cuda.CUDAGraph()  # a capture that succeeds resets the generator
            trivial_graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            trivial_graph.capture_end()
            raise


class CudaGraphCache:
    """One graph for each bucket size. After a failed capture, or once Triton is disabled, functions run eagerly."""

    def __init__(self, capturer: CudaGraphCapturer) -> None:
        self._capturer = capturer
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._has_failed = False

    @property
    def is_enabled(self) -> bool:
        # The reference kernels read tensor values in Python, so they can't be captured.
        return not (self._has_failed or fallback.is_triton_disabled())

    def run(self, bucket: int, function: Callable[[int], object]) -> None:
        """Replay the graph for `bucket`. If there is none, call `function(bucket)`, and then capture that call."""
        if self.is_enabled and (graph := self._graphs.get(bucket)):
            graph.replay()
            return
        function(bucket)
        if self.is_enabled:
            if graph := self._capturer.capture(partial(function, bucket)):
                self._graphs[bucket] = graph
            self._has_failed = graph is None

    def warm_up(self, buckets: Sequence[int], function: Callable[[int], object]) -> None:
        """Capture the ascending `buckets`. The largest is first, so that the other graphs reuse its memory."""
        self.run(buckets[-1], function)  # this also compiles the kernels
        deadline = time.monotonic() + WARM_UP_SECONDS
        for bucket in buckets[:-1]:
            if self.is_enabled and time.monotonic() < deadline:
                self.run(bucket, function)

    def clear(self) -> None:
        self._graphs.clear()


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A collection on the capturing thread could destroy an unrelated graph, which invalidates the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
