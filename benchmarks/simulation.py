"""The GPU's runtime on a CPU: the same slots, buckets, windows and lag, with stand-ins for what only a GPU has.

A tape stands in for a CUDA graph, and has the same limits: it repeats the recorded operations on the same tensors,
and no Python runs. Each torch operation on it must also work on the meta device, which has no values to wait for.
Each of our kernels is one entry, since on a GPU it is one launch.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from engine import kernels
from engine.kernels import cpu, graphs, plain
from engine.kernels.cpu.calls import Native
from engine.kernels.graphs import CudaGraphCapturer
from engine.kernels.memory import Download
from engine.models.pool import Pool
from engine.runtime import memory_planner
from engine.runtime.runners.cuda_graph import CudaGraphRunner
from engine.runtime.worker_thread import THREAD_NAME, WorkerThread
from engine.search.beam import BeamSearch

_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "unique_consecutive", "masked_select", "tensor"}
_READS |= {"__bool__", "__int__", "__float__", "__index__"}
_local = threading.local()


@dataclass
class Counts:
    captures: int = 0
    buffers: int = 0  # sets of slots, and pools
    launches: list[int] = field(default_factory=list)  # in each graph
    steps: int = 0
    rows: int = 0  # computed by the steps
    step_seconds: float = 0.0
    reads: list[str] = field(default_factory=list)  # of a tensor's value, by a worker, other than through a `Download`
    waits: list[int] = field(default_factory=list)  # for each of a worker's, the steps queued behind what it waits for


class Tape(TorchDispatchMode):
    def __init__(self, counts: Counts | None = None) -> None:
        super().__init__()
        self.counts, self.entries = counts or Counts(), list[Callable[[], None]]()
        self._before: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        assert "lift_fresh" not in str(function), "a copy from the host"
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        function(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if function._schema.is_mutable:
            self.remember((args, kwargs))
        result = function(*args, **kwargs)
        inputs = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if isinstance(x, Tensor)}
        is_view = all(x.untyped_storage().data_ptr() in inputs for x in tree_leaves(result) if isinstance(x, Tensor))
        if function._schema.is_mutable or not (is_view or "empty" in str(function)):
            self.entries.append(partial(_again, function, args, kwargs, result))
        return result

    def remember(self, arguments: Any) -> None:
        """A real capture runs nothing, so what recording changes is put back."""
        for x in tree_leaves(arguments):
            if isinstance(x, Tensor) and (storage := x.untyped_storage()).data_ptr() not in self._before:
                with torch._C._DisableTorchDispatch():
                    self._before[storage.data_ptr()] = storage, storage.clone()

    def capture_begin(self, pool: None, capture_error_mode: str) -> None:
        _local.tape = self.__enter__()

    def capture_end(self) -> None:
        _local.tape = self.__exit__(None, None, None)
        while self._before:
            storage, before = self._before.popitem()[1]
            storage.copy_(before)
        self.counts.launches.append(len(self.entries))

    def pool(self) -> None:
        return None

    def replay(self) -> None:
        for entry in self.entries:
            entry()


def _again(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
        if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class _Reads(TorchFunctionMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, index = getattr(function, "__name__", ""), tree_leaves(args[1:2])
        masks = name in ("__getitem__", "__setitem__") and any(getattr(x, "dtype", None) == torch.bool for x in index)
        if (name in _READS or masks) and not getattr(_local, "waiting", False):
            self.counts.reads.append(name)
        return function(*args, **(kwargs or {}))


@contextmanager
def simulated_gpu(
    config: memory_planner.SchedulerConfig = memory_planner.GPU_CONFIG, strict: bool = True
) -> Iterator[Counts]:
    """Translators that are made in this block run as on a GPU. Without `strict` there is no tape, which is quicker."""
    counts = Counts()

    def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
        original = getattr(owner, name)
        return patch.object(owner, name, lambda *args, **kwargs: wrapper(partial(original, **kwargs), *args))

    def count(name: str, original: Callable[..., Any], *args: Any) -> Any:
        setattr(counts, name, getattr(counts, name) + 1)
        return original(*args)

    def step(original: Callable[..., None], runner: CudaGraphRunner, filled: int, ages: Any) -> None:
        started = time.thread_time()
        original(runner, filled, ages)
        counts.step_seconds += time.thread_time() - started
        counts.steps, counts.rows = (
            counts.steps + 1,
            counts.rows + runner.get_bucket(filled) * runner.search.shape.beams,
        )

    def launch(original: Callable[..., None], *args: Any) -> None:
        if tape := getattr(_local, "tape", None):
            tape.remember(args)
            tape.entries.append(partial(original, *args))
        original(*args)

    def download(original: Callable[..., None], copy: Any, *args: Any) -> None:
        original(copy, *args)
        copy.after_steps = counts.steps

    def wait(original: Callable[..., Any], copy: Any) -> Any:
        if threading.current_thread().name == THREAD_NAME:
            counts.waits.append(counts.steps - copy.after_steps)
        _local.waiting = True
        try:
            return original(copy)
        finally:
            _local.waiting = False

    def watched(original: Callable[..., None], *args: Any) -> None:
        with _Reads(counts):
            original(*args)

    with ExitStack() as stack:
        patches: list[Any] = [
            patch.object(memory_planner, "select_config", lambda *_: config),
            patch.object(kernels, "runs_on_host", lambda like: False),
            patch.object(graphs, "WARM_UP_SECONDS", 1e9),  # here a step is far slower than on a GPU
            around(BeamSearch, "__init__", partial(count, "buffers")),
            around(Pool, "__init__", partial(count, "buffers")),
            around(CudaGraphRunner, "run_step", step),
        ]
        if strict:
            patches += [
                patch.object(torch.cuda, "CUDAGraph", partial(Tape, counts)),
                patch.object(torch.cuda, "graph_pool_handle", lambda: None),
                patch.object(cpu, "embed", plain.embed),  # as a GPU does it
                around(Native, "__call__", launch),
                around(Download, "__init__", download),
                around(Download, "wait", wait),
                around(WorkerThread, "_run_loop", watched),
            ]
        else:
            patches.append(patch.object(CudaGraphCapturer, "capture", lambda _, step: SimpleNamespace(replay=step)))
        for each in patches:
            stack.enter_context(each)
        stack.enter_context(around(CudaGraphCapturer, "capture", partial(count, "captures")))
        yield counts
