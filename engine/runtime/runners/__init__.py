"""The ways to run a search's steps: eagerly, as CPU graphs or as CUDA graphs.

A replay repeats the same kernels on the same addresses. So a step must keep its state in tensors that it changes in
place, and must not read their values in Python.
"""

import logging
from typing import Protocol

from engine.runtime.runners.cpu_graph import CpuGraphRunner, CpuModelGraphRunner
from engine.runtime.runners.cuda_graph import CudaGraphRunner, TransientCudaGraphRunner
from engine.runtime.runners.eager import EagerRunner
from engine.search.beam import BeamSearch
from engine.search.state import Ages

log = logging.getLogger(__name__)


class StepRunner(Protocol):
    """`slot_count` is always the number of occupied slots, which are the first ones."""

    def run_steps(self, slot_count: int, ages: Ages, max_step_count: int) -> int:
        """Run up to `max_step_count` steps, and return how many were run."""

    def get_steps_per_poll(self, slot_count: int) -> int:
        """Return the most steps to run before the host checks which requests have stopped."""

    def should_compact(self, running_count: int, slot_count: int) -> bool:
        """Whether removing the stopped requests would make a step faster."""

    def on_slots_changed(self) -> None:
        """Called after requests have been added, moved or removed."""


def create_runner(search: BeamSearch, steps_per_poll: int) -> StepRunner:
    runner: StepRunner
    if (capturer := search.shape.capturer) is not None:
        runner = (CudaGraphRunner if search.joins else TransientCudaGraphRunner)(search, steps_per_poll, capturer)
    elif not search.native:
        runner = EagerRunner(search, steps_per_poll)
    elif search.unfused_reason is None:
        runner = CpuGraphRunner(search)
    else:
        runner = CpuModelGraphRunner(search, steps_per_poll)
    selection = f"in torch, because {search.unfused_reason}" if search.unfused_reason else "in the fused kernels"
    log.debug("Steps run on %s, and select their candidates %s", type(runner).__name__, selection)
    return runner
