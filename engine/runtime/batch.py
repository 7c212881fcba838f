"""The host's state of a running beam search: the request in each slot, and when to step, poll and preempt.

On a GPU the host runs ahead of the device. It learns which requests have stopped from an asynchronous copy that is
several steps old, so the device has work queued while the host waits, collects outputs and admits requests.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.kernels.memory import Download
from engine.runtime.jobs import AdmissionBudget, Indices, Job, ScheduledRequests
from engine.runtime.kv_cache_manager import KVCacheManager
from engine.runtime.memory_planner import SchedulerConfig
from engine.runtime.runners import StepRunner
from engine.search.beam import BeamSearch
from engine.search.requests import Entry
from engine.search.state import Ages

_SLOT_DTYPE = np.dtype(
    [
        ("request_id", "i8"),  # ascending, so a binary search finds a request that has moved to another slot
        ("job", "O"),
        ("index", "i8"),  # in the job
        ("trellis_row", "i8"),  # does not change when the request moves
        ("start_step", "i8"),
        ("end_step", "i8"),  # at which it reaches its maximum length
        ("block_count", "i8"),  # estimated
        ("is_running", "?"),  # according to the last poll
    ]
)


class _PendingPoll(NamedTuple):
    running_mask: Download
    request_ids: Indices
    follows_collection: bool


class Batch:
    def __init__(self, search: BeamSearch, runner: StepRunner, config: SchedulerConfig) -> None:
        self.search = search
        self.room = search.room
        self.uses_cpu_kernels = search.native
        self.running_count = 0
        self.jobs: set[Job] = set()
        self.preempted: list[ScheduledRequests] = []  # for the worker to requeue
        self._runner = runner
        self._config = config
        self._kv_cache = KVCacheManager(search, config.max_pending_polls)
        self._slots = np.empty(0, _SLOT_DTYPE)  # the occupied ones, oldest first
        self._free_trellis_rows = list(range(search.shape.slots))[::-1]
        self._polls: deque[_PendingPoll] = deque()
        self._step_count = 0
        self._end_step = 0
        self._next_request_id = 0
        self._is_admission_paused = False  # from a preemption until a request finishes

    def get_admission_budget(self) -> AdmissionBudget:
        capacity = self._kv_cache.capacity
        if not self.running_count:
            return AdmissionBudget(self.search.shape.slots, capacity, capacity)
        if self._is_admission_paused or not self.search.joins:
            return AdmissionBudget(0, 0, 0)
        return AdmissionBudget(
            slot_count=self.search.shape.slots - self.running_count,
            block_count=capacity - int(self._slots["block_count"] @ self._slots["is_running"]),
            token_count=self._kv_cache.get_token_budget(self._poll_block_count),
        )

    def add_requests(self, scheduled: Sequence[ScheduledRequests]) -> None:
        self.preempted += scheduled  # so that they are requeued if an error comes before they have slots
        self._compact_slots()
        first_slot = len(self._slots)
        self._slots = np.concatenate([self._slots, *map(self._create_slots, scheduled)], dtype=_SLOT_DTYPE)
        self._end_step = int(self._slots["end_step"].max())
        self.jobs.update(each.job for each in scheduled)
        del self.preempted[-len(scheduled) :]
        entries = [_create_entry(job, indices.tolist()) for job, indices, _ in scheduled]
        self.search.admit(first_slot, entries, self._slots["trellis_row"][first_slot:], self._config.max_encoder_tokens)
        self.running_count = len(self._slots)  # until they were encoded, the worker counted them as pending
        self._runner.on_slots_changed()

    def _create_slots(self, scheduled: ScheduledRequests) -> np.ndarray:
        job, indices, block_counts = scheduled
        slots = np.empty(len(indices), _SLOT_DTYPE)
        slots["request_id"] = self._next_request_id + np.arange(len(slots))
        slots["job"] = job
        slots["index"] = indices
        slots["trellis_row"] = [self._free_trellis_rows.pop() for _ in range(len(slots))]
        slots["start_step"] = self._step_count
        slots["end_step"] = self._step_count + job.max_steps[indices]
        slots["block_count"] = block_counts
        slots["is_running"] = True
        self._next_request_id += len(slots)
        return slots

    def run_steps(self) -> None:
        """Run the steps up to the next poll, and output the requests that are known to have stopped."""
        if any(job.is_done for job in self.jobs):
            self._remove_cancelled_requests()
        if self.running_count < len(self._slots) and self._runner.should_compact(self.running_count, len(self._slots)):
            self._compact_slots()
        if self.running_count and self._kv_cache.min_free_count < self._poll_block_count:
            self._preempt_requests()
        if not self.running_count:
            return
        if self._step_count < self._end_step:
            self._launch_steps(
                min(self._runner.get_steps_per_poll(len(self._slots)), self._end_step - self._step_count)
            )
        if self._step_count >= self._end_step:  # all have reached their maximum length, so no poll is needed
            self._output_requests(np.flatnonzero(self._slots["is_running"]))
        while self.running_count and len(self._polls) > self._config.max_pending_polls:
            self._update_from_poll(self._polls.popleft())
        if not self.running_count:
            self._compact_slots()

    def _launch_steps(self, max_step_count: int) -> None:
        slot_count = len(self._slots)
        is_collecting = any(poll.follows_collection for poll in self._polls)
        starts_collection = not is_collecting and self._kv_cache.needs_collection(self._poll_block_count)
        if starts_collection:
            self._kv_cache.collect_free_blocks(self._ages.oldest)
        step_count = self._runner.run_steps(slot_count, self._ages, max_step_count)
        self._step_count += step_count
        self._kv_cache.reserve_blocks(slot_count * self.search.shape.beams * step_count)
        self._polls.append(_PendingPoll(self.search.running(slot_count), self._slots["request_id"], starts_collection))

    def _update_from_poll(self, poll: _PendingPoll) -> None:
        running_mask = poll.running_mask.wait()
        if poll.follows_collection:
            self._kv_cache.sync_free_count()
        if running_mask.all():
            return
        stopped_ids = poll.request_ids[~running_mask]
        slots = np.searchsorted(self._slots["request_id"], stopped_ids).clip(max=len(self._slots) - 1)
        is_present = (self._slots["request_id"][slots] == stopped_ids) & self._slots["is_running"][slots]
        self._output_requests(slots[is_present])

    def _output_requests(self, stopped_slots: Indices) -> None:
        slots_by_job: dict[Job, list[int]] = {}
        for slot, job in zip(stopped_slots.tolist(), self._slots["job"][stopped_slots], strict=True):
            slots_by_job.setdefault(job, []).append(slot)
        for job, slots in slots_by_job.items():
            stopped = self._slots[slots]
            indices = stopped["index"].tolist()
            step_count = int((np.minimum(stopped["end_step"], self._step_count) - stopped["start_step"]).max())
            readout = self.search.read(np.array(slots), stopped["trellis_row"], step_count, _create_entry(job, indices))
            self._free_slots(slots)
            self._is_admission_paused = False
            job.put_outputs(indices, readout)

    def _free_slots(self, slots: Sequence[int] | Indices) -> None:
        self._slots["is_running"][slots] = False
        self._free_trellis_rows += self._slots["trellis_row"][slots].tolist()
        self.running_count -= len(slots)

    def _compact_slots(self) -> None:
        """Move the running requests to the first slots."""
        if self.running_count < len(self._slots):
            kept_slots = np.flatnonzero(self._slots["is_running"])
            self.search.keep(kept_slots, len(self._slots), self._ages.oldest)
            self._slots = self._slots[kept_slots]
            self._runner.on_slots_changed()
            self.jobs = set(self._slots["job"])
            self._end_step = int(self._slots["end_step"].max(initial=0))
        if not self.running_count:
            self._polls.clear()
            self._is_admission_paused = False

    def _remove_cancelled_requests(self) -> None:
        cancelled_slots = np.flatnonzero(self._slots["is_running"] & [job.is_done for job in self._slots["job"]])
        self.jobs = {job for job in self.jobs if not job.is_done}
        if len(cancelled_slots):
            self._free_slots(cancelled_slots)
            self._compact_slots()

    def _preempt_requests(self) -> None:
        """The outputs are longer than estimated. Preempt the newest requests until the next steps fit."""
        while self._polls:
            self._update_from_poll(self._polls.popleft())
        self._compact_slots()
        while self.running_count and (
            slots := self._kv_cache.select_preempted_slots(
                self.running_count, self._poll_block_count, self._ages.oldest
            )
        ):
            self.preempted += self.list_running_requests(slots.start)
            self._free_slots(np.array(slots))
            self._compact_slots()
            self._is_admission_paused = True

    def list_running_requests(self, first_slot: int = 0) -> list[ScheduledRequests]:
        slots = self._slots[first_slot:]
        by_job = ((job, slots[slots["is_running"] & (slots["job"] == job)]) for job in dict.fromkeys(slots["job"]))
        return [ScheduledRequests(job, rows["index"], rows["block_count"]) for job, rows in by_job if len(rows)]

    @property
    def _ages(self) -> Ages:
        start_steps = self._slots["start_step"]
        return Ages(self._step_count - int(start_steps[-1]), self._step_count - int(start_steps[0]))

    @property
    def _poll_block_count(self) -> int:
        """The most KV cache blocks that the steps up to the next poll can allocate."""
        return len(self._slots) * self.search.shape.beams * self._runner.get_steps_per_poll(len(self._slots))


def _create_entry(job: Job, indices: list[int]) -> Entry:
    return Entry([job.requests[index] for index in indices], job.settings, job.rankings)
