"""The scheduling policy: which waiting requests join which worker's batch.

It has no threads, locks or clock, and never calls a model. `WorkerPool` serialises the calls to it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from engine.runtime.jobs import AdmissionBudget, Indices, Job, ScheduledRequests

MIN_ROWS_PER_WORKER = 24  # fewer decoder rows are faster on one worker, with the other threads sharing its kernels
PRIORITY_TIMEOUT_SECONDS = 0.1
MAX_PRIORITY_REQUESTS = 16  # queued for the priority worker, or running on it
_MAX_SHORT_JOB_REQUESTS = 4
_MAX_SHORT_JOB_STEPS = 512


class WorkerStatus(Protocol):
    """What the scheduler reads of a worker."""

    is_priority_worker: bool

    @property
    def running_count(self) -> int:
        """The requests in its batch."""

    def get_admission_budget(self) -> AdmissionBudget: ...
    def accepts_job(self, job: Job) -> bool: ...
    def estimate_block_counts(self, job: Job, indices: Indices) -> Indices: ...


class Scheduler:
    def __init__(self, refill_ratio: int, get_worker_count: Callable[[], int]) -> None:
        """`get_worker_count` is called only for a load that is worth splitting, because counting cores is slow."""
        self.waiting_jobs: list[Job] = []  # oldest first
        self._refill_ratio = refill_ratio
        self._get_worker_count = get_worker_count
        self._admission_count = 0

    @property
    def has_waiting_requests(self) -> bool:
        return any(len(job.waiting_indices) for job in self.waiting_jobs)

    def add_job(self, job: Job, submit_time: float | None = None) -> None:
        """With a `submit_time`, a short job gets priority if it is still waiting PRIORITY_TIMEOUT_SECONDS later."""
        is_short = len(job.requests) <= _MAX_SHORT_JOB_REQUESTS and job.max_steps.max() <= _MAX_SHORT_JOB_STEPS
        if submit_time is not None and is_short and not job.is_gang_scheduled:
            job.priority_deadline = submit_time + PRIORITY_TIMEOUT_SECONDS
        self.waiting_jobs.append(job)

    def promote_overdue_jobs(self, now: float, running_priority_count: int) -> bool:
        """Give priority to the jobs whose deadline has passed, and return whether there were any.

        Such a job would otherwise wait for a free slot, or for a batch with another key to drain.
        """
        self._remove_scheduled_jobs()
        overdue = [
            job for job in self.waiting_jobs if job.priority_deadline is not None and job.priority_deadline < now
        ]
        if not overdue:
            return False
        capacity = MAX_PRIORITY_REQUESTS - running_priority_count - sum(job.has_priority for job in self.waiting_jobs)
        for job in overdue[: max(0, capacity)]:
            job.priority_deadline = None
            job.has_priority = True
        return capacity > 0

    def select_job(self, worker: WorkerStatus) -> Job | None:
        """Return the job whose batch key `worker` should run next.

        Admissions alternate between the oldest job and the smallest, so that neither kind starves.
        """
        self._remove_scheduled_jobs()
        jobs = [job for job in self._list_eligible_jobs(worker) if job.assigned_worker in (None, worker)]
        if not jobs:
            return None
        job = min(jobs, key=lambda job: len(job.waiting_indices)) if self._admission_count % 2 else jobs[0]
        if job.is_gang_scheduled and not worker.running_count:
            job.assigned_worker = worker
        return job

    def schedule(self, worker: WorkerStatus, job: Job, assigned_count: int) -> list[ScheduledRequests]:
        """Dequeue the requests that fit `worker`'s batch: those of `job`, and then those of compatible jobs.

        `assigned_count` is the number of unfinished requests on all the regular workers.
        """
        budget = worker.get_admission_budget()
        if budget.slot_count <= 0:
            return []
        jobs = self._list_compatible_jobs(worker, job)
        waiting_count = sum(len(each.waiting_indices) for each in jobs)
        if not (job.is_gang_scheduled or worker.is_priority_worker):
            quota = self._get_worker_quota(job, waiting_count + assigned_count)
            budget = budget._replace(slot_count=min(budget.slot_count, quota - worker.running_count))
        scheduled = _fill_budget(worker, jobs, budget)

        # Encoding a few requests at a time is inefficient, so wait until more of them fit.
        if count_requests(scheduled) < min(waiting_count, worker.running_count // self._refill_ratio):
            return []
        for each in scheduled:
            each.job.waiting_indices = each.job.waiting_indices[len(each.indices) :]
        self._admission_count += bool(scheduled)
        return scheduled

    def requeue_requests(self, preempted: Iterable[ScheduledRequests]) -> None:
        """Put requests back at the front of the queue. They restart from their first step."""
        for job, indices, _ in preempted:
            job.waiting_indices = np.concatenate([indices, job.waiting_indices])
            if job not in self.waiting_jobs:
                self.waiting_jobs.insert(0, job)

    def isolate_jobs(self, jobs: Iterable[Job]) -> None:
        """Schedule each job in a batch of its own, to find out which one raised an error."""
        for job in jobs:
            job.is_exclusive = True

    def halve_batch_size(self, job: Job, failed_batch_size: int) -> bool:
        """Limit `job`'s batches after running out of memory. Return False if they can't be smaller."""
        if failed_batch_size <= 1 and job.max_batch_size == 1:
            return False
        job.max_batch_size = max(1, failed_batch_size // 2)
        return True

    def _remove_scheduled_jobs(self) -> None:
        self.waiting_jobs = [job for job in self.waiting_jobs if len(job.waiting_indices) and not job.is_done]

    def _list_eligible_jobs(self, worker: WorkerStatus) -> list[Job]:
        return [job for job in self.waiting_jobs if job.has_priority or not worker.is_priority_worker]

    def _list_compatible_jobs(self, worker: WorkerStatus, job: Job) -> list[Job]:
        if job.is_exclusive:
            return [job]
        others = (other for other in self._list_eligible_jobs(worker) if other is not job and worker.accepts_job(other))
        return [each for each in (job, *others) if not (each.is_exclusive or each.is_done)]

    def _get_worker_quota(self, job: Job, total_count: int) -> int:
        """Return how many of `total_count` requests one worker should run, so that all workers finish together."""
        min_count = MIN_ROWS_PER_WORKER // job.settings.B
        if total_count <= min_count:
            return total_count
        return max(-(-total_count // self._get_worker_count()), min_count // 2, 1)


def count_requests(scheduled: Iterable[ScheduledRequests]) -> int:
    return sum(len(each.indices) for each in scheduled)


def _fill_budget(worker: WorkerStatus, jobs: Sequence[Job], budget: AdmissionBudget) -> list[ScheduledRequests]:
    slot_count, block_count, token_count = budget
    scheduled: list[ScheduledRequests] = []
    for job in jobs:
        if slot_count <= 0:
            break
        indices = job.waiting_indices[:slot_count]
        block_counts = worker.estimate_block_counts(job, indices)
        lengths = job.source_lengths[indices]
        count = int(((block_counts.cumsum() <= block_count) & (lengths.cumsum() <= token_count)).sum())
        if job.is_gang_scheduled:
            count = len(indices)
        elif not (count or scheduled or worker.running_count):  # an empty batch admits one request of any size
            count = min(1, len(indices))
        if count:
            scheduled.append(ScheduledRequests(job, indices[:count], block_counts[:count]))
            slot_count -= count
            block_count -= int(block_counts[:count].sum())
            token_count -= int(lengths[:count].sum())
    return scheduled
