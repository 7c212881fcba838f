"""One worker's batches and KV cache. `WorkerPool` runs it on a thread, and passes it the scheduled requests."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from engine.kernels.graphs import CudaGraphCapturer
from engine.models.pool import Pools
from engine.runtime.batch import Batch
from engine.runtime.jobs import AdmissionBudget, Indices, Job, ScheduledRequests
from engine.runtime.memory_planner import MemoryPlanner
from engine.runtime.runners import create_runner
from engine.runtime.tree_batch import TreeBatch
from engine.search.beam import BeamSearch
from engine.search.requests import LoadedModel, Room

_MAX_CACHED_BATCHES = 4  # each has its own buffers and graphs


class Worker:
    def __init__(self, model: LoadedModel, planner: MemoryPlanner, is_priority_worker: bool = False) -> None:
        self.planner = planner
        self.is_priority_worker = is_priority_worker
        self.batch: Batch | TreeBatch | None = None
        self.pending_count = 0  # requests that are scheduled on it, and not yet in its batch
        self._model = model
        self._batch_key: Hashable = None
        self._cached_batches: OrderedDict[Hashable, Batch] = OrderedDict()  # least recently used first
        self._pools = Pools(planner.block_count)
        self._capturer = CudaGraphCapturer(model.device) if planner.config.uses_cuda_graphs else None

    @property
    def running_count(self) -> int:
        batch = self.batch  # read once, because other threads call this
        return batch.running_count if batch else 0

    @property
    def unfinished_count(self) -> int:
        return self.pending_count + self.running_count

    @property
    def uses_cpu_kernels(self) -> bool:
        batch = self.batch
        return batch is not None and batch.uses_cpu_kernels

    def get_admission_budget(self) -> AdmissionBudget:
        assert self.batch is not None
        return self.batch.get_admission_budget()

    def estimate_block_counts(self, job: Job, indices: Indices) -> Indices:
        return self.planner.estimate_block_counts(job, indices)

    def accepts_job(self, job: Job) -> bool:
        """Whether the job's requests can join the current batch."""
        batch = self.batch
        if batch is None or job.batch_key != self._batch_key or not batch.room.holds(job.room):
            return False
        return (
            not batch.running_count or batch.jobs == {job} or not any(each.is_exclusive for each in (job, *batch.jobs))
        )

    def prepare_batch(self, job: Job) -> None:
        """If the worker is idle, switch to a batch for `job`."""
        job.wait_for_caller_stream()
        if not self.unfinished_count:
            self.batch = None  # so that its memory is freed before another is allocated
            self.batch = self._select_batch(job)
            self._batch_key = job.batch_key

    def add_requests(self, scheduled: Sequence[ScheduledRequests]) -> None:
        assert self.batch is not None
        for each in scheduled:
            each.job.wait_for_caller_stream()
        self.batch.add_requests(scheduled)
        self.pending_count = 0

    def run_steps(self) -> list[ScheduledRequests]:
        """Advance the batch to its next poll, and return the requests that it preempted."""
        batch = self.batch
        if batch is None or not batch.running_count:
            return []
        batch.run_steps()
        preempted = batch.preempted
        batch.preempted = []
        if not batch.running_count and self._cached_batches.get(self._batch_key) is not batch:
            self.batch = None
            self._batch_key = None
        return preempted

    def abort_batch(self) -> list[ScheduledRequests]:
        """Discard the batch after an error, and return its unfinished requests."""
        unfinished = [*self.batch.list_running_requests(), *self.batch.preempted] if self.batch else []
        self._cached_batches.pop(self._batch_key, None)
        self.batch = None
        self.pending_count = 0
        return unfinished

    def grow_kv_cache(self) -> None:
        self.reset_kv_cache(2 * self._pools.size)

    def reset_kv_cache(self, block_count: int) -> None:
        self._cached_batches.clear()
        self._pools = Pools(block_count)

    def _select_batch(self, job: Job) -> Batch | TreeBatch:
        if job.is_gang_scheduled:
            return self._create_gang_batch(job)
        if job.settings.algorithm in ("beam", "sample"):
            return self._get_beam_batch(job)
        block_count = self.planner.get_tree_block_count(job.settings)
        slot_count = self.planner.get_slot_count(job, job.room)
        if job.settings.algorithm == "exact":
            slot_count = min(slot_count, self._get_beam_batch(job).get_admission_budget().slot_count)
        budget = AdmissionBudget(slot_count, block_count, block_count)
        return TreeBatch(self._model, job.room, budget, self._get_beam_batch)

    def _get_beam_batch(self, job: Job) -> Batch:
        """Return the cached batch for the job's key. Allocate a new one if there is none, or if it is too small."""
        min_block_count = job.room.source + 2 * job.settings.B * self.planner.config.steps_per_poll
        if min_block_count > self._pools.size:
            self.reset_kv_cache(2 * min_block_count)
        batch = self._cached_batches.pop(job.batch_key, None)
        if batch is None or batch.running_count or not batch.room.holds(job.room):
            room = self.planner.plan_room(job.settings, job.room | batch.room if batch else job.room)
            batch = None
            slot_count = self.planner.get_slot_count(job, room)
            self._evict_batches(slot_count * self.planner.estimate_slot_bytes(job.settings, room))
            batch = self._create_batch(job, slot_count, room, self._pools)
        self._cached_batches[job.batch_key] = batch
        return batch

    def _evict_batches(self, required_bytes: int) -> None:
        """Drop the least recently used batches, until one more of `required_bytes` is within the limits."""
        sizes = [
            batch.search.shape.slots * self.planner.estimate_slot_bytes(batch.search.settings, batch.room)
            for batch in self._cached_batches.values()
        ]
        while len(sizes) >= _MAX_CACHED_BATCHES or (
            sizes and sum(sizes) + required_bytes > self.planner.max_slot_bytes
        ):
            self._cached_batches.popitem(last=False)
            del sizes[0]

    def _create_gang_batch(self, job: Job) -> Batch:
        """Allocate a slot for every request, and enough blocks that none can be preempted."""
        config = self.planner.config
        max_step_count = job.room.steps + (2 + config.max_pending_polls) * config.steps_per_poll
        block_count = int(job.source_lengths.sum()) + len(job.requests) * job.settings.B * max_step_count
        pools = self._pools if block_count <= self._pools.size else Pools(block_count)
        return self._create_batch(job, len(job.requests), job.room, pools)

    def _create_batch(self, job: Job, slot_count: int, room: Room, pools: Pools) -> Batch:
        config = self.planner.config
        search = BeamSearch(self._model, job.settings, job.rankings, slot_count, room, pools, self._capturer)
        return Batch(search, create_runner(search, config.steps_per_poll), config)
