"""Replaying each step as a CUDA graph."""

import bisect
from functools import partial

from engine.kernels.graphs import CudaGraphCache, CudaGraphCapturer
from engine.runtime.runners.eager import StepwiseRunner
from engine.search.beam import BeamSearch
from engine.search.state import Ages

_LINEAR_BUCKET_COUNT = 16
_SMALL_BUCKETS = (1, 4, 16, 32, 96)  # far apart, because a small step's time hardly depends on its size
_MIN_ROWS_TO_RECAPTURE = 256


class CudaGraphRunner(StepwiseRunner):
    """Has a graph for each of a few slot counts, which it captures on empty slots."""

    def __init__(self, search: BeamSearch, steps_per_poll: int, capturer: CudaGraphCapturer) -> None:
        super().__init__(search, steps_per_poll)
        self._graphs = CudaGraphCache(capturer)
        self._run_bucket = partial(search.step, ages=search.any_age)
        max_count = search.shape.slots
        linear_buckets = {-(-max_count * index // _LINEAR_BUCKET_COUNT) for index in range(1, _LINEAR_BUCKET_COUNT + 1)}
        self._buckets = sorted(linear_buckets | {size for size in _SMALL_BUCKETS if size < max_count})
        self._warm_up()

    def _warm_up(self) -> None:
        self._graphs.warm_up(self._buckets, self._run_bucket)

    def get_bucket(self, slot_count: int) -> int:
        return self._buckets[bisect.bisect_left(self._buckets, slot_count)]

    def run_step(self, slot_count: int, ages: Ages) -> None:
        self._graphs.run(self.get_bucket(slot_count), self._run_bucket)

    def should_compact(self, running_count: int, slot_count: int) -> bool:
        return self.get_bucket(running_count) < self.get_bucket(slot_count)


class TransientCudaGraphRunner(CudaGraphRunner):
    """For a user's network. Its `keep` allocates new tensors, so a graph is valid only until the slots change."""

    def _warm_up(self) -> None:
        """Such a network has no state to capture before it has requests."""

    def get_bucket(self, slot_count: int) -> int:
        return slot_count

    def should_compact(self, running_count: int, slot_count: int) -> bool:
        return 2 * running_count <= slot_count and slot_count * self.search.shape.beams >= _MIN_ROWS_TO_RECAPTURE

    def on_slots_changed(self) -> None:
        self._graphs.clear()
