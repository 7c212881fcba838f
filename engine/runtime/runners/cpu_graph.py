"""Replaying recorded CPU kernel calls in native code, without Python or the GIL."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from engine.runtime.runners.eager import StepwiseRunner
from engine.search.beam import BeamSearch
from engine.search.state import Ages

_POLL_SECONDS = 0.001  # about what it takes the host to output stopped requests and compact the slots


def _record_graph(function: Callable[[int], Any], slot_count: int) -> Any:
    from engine.kernels.cpu.calls import Recording  # a GPU does not need Numba

    return Recording(lambda: function(slot_count), slot_count)


class CpuModelGraphRunner(StepwiseRunner):
    """Replays the model's kernels. Candidate selection runs in torch."""

    def __init__(self, search: BeamSearch, steps_per_poll: int) -> None:
        super().__init__(search, steps_per_poll)
        self._graph = _record_graph(search.predict, search.shape.slots)

    def run_step(self, slot_count: int, ages: Ages) -> None:
        logits = self._graph.result[: slot_count * self.search.lanes]
        if slot_count == self.search.lanes == 1 and ages.oldest == 0:
            # A lone request starts with one hypothesis. For a wide beam and a short output, that saves a large share.
            self._graph.replay_first_row(logits.shape[1])
            logits[:, 1:] = logits[:, :1]
            self.search.select(logits, ages)
            self.search.beam.parents[0].zero_()  # only the first beam's keys and values were written
        else:
            self._graph.replay(slot_count)
            self.search.select(logits, ages)


class CpuGraphRunner:
    """Replays the whole step. Fast steps follow one another in native code, until a poll is worth its cost."""

    def __init__(self, search: BeamSearch) -> None:
        self._shape = search.shape
        self._graph = _record_graph(partial(search.step, ages=search.any_age), search.shape.slots)
        self._running_mask = search.beam.running[:, 0].numpy()
        self._seconds_per_slot = 1.0  # in the last step

    def run_steps(self, slot_count: int, ages: Ages, max_step_count: int) -> int:
        start_time = time.perf_counter()
        max_wasted_slot_steps = int(_POLL_SECONDS / self._seconds_per_slot)
        running_mask = self._running_mask[:slot_count]
        step_count = self._graph.replay(slot_count, max_step_count, running_mask, max_wasted_slot_steps)
        self._seconds_per_slot = (time.perf_counter() - start_time + 1e-9) / (step_count * slot_count)
        return step_count

    def get_steps_per_poll(self, slot_count: int) -> int:
        """A new request waits for these steps, and the KV cache must have blocks for them."""
        latency_limit = int((0.003 / slot_count + 0.0002) / self._seconds_per_slot)
        block_limit = self._shape.pools.size // (8 * slot_count * self._shape.beams)
        return max(1, min(latency_limit, block_limit, 32))

    def should_compact(self, running_count: int, slot_count: int) -> bool:
        return running_count < slot_count

    def on_slots_changed(self) -> None:
        pass
