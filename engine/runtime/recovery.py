"""Retrying a batch after an error, until the error is attributed to one job or one request."""

import torch

from engine.errors import WidebeamError
from engine.runtime.jobs import Job, ScheduledRequests
from engine.runtime.kv_cache_manager import KVCacheExhaustedError
from engine.runtime.scheduler import Scheduler, count_requests
from engine.runtime.worker import Worker

# The CPU allocator raises a plain RuntimeError, whose message differs between platforms.
_OUT_OF_MEMORY_MESSAGES = ("allocate memory", "not enough memory", "bad allocation", "bad_alloc")


def recover_from_error(scheduler: Scheduler, worker: Worker, selected_job: Job | None, error: BaseException) -> None:
    """Requeue the requests of `worker`'s batch. `selected_job` gets the error if the batch had none.

    If memory ran out, retry with half the batch size. Otherwise retry each job alone, and fail one that was alone.
    """
    unfinished = worker.abort_batch()
    jobs = {each.job for each in unfinished} if unfinished or selected_job is None else {selected_job}
    if gang_job := next((job for job in jobs if job.is_gang_scheduled), None):
        _fail_gang_job(gang_job, unfinished, error)
    elif isinstance(error, KVCacheExhaustedError):
        worker.grow_kv_cache()
    elif _is_out_of_memory(error):
        worker.reset_kv_cache(worker.planner.block_count)
        request_count = count_requests(unfinished)  # 0 if the batch's own buffers did not fit
        for job in jobs:
            if not scheduler.halve_batch_size(job, request_count or worker.planner.get_slot_count(job, job.room)):
                _fail_oversized_request(job, unfinished.pop() if unfinished else None)
    elif len(jobs) > 1:
        scheduler.isolate_jobs(jobs)
    else:
        for job in jobs:
            job.fail(error)
    scheduler.requeue_requests(unfinished)


def _fail_oversized_request(job: Job, scheduled: ScheduledRequests | None) -> None:
    if scheduled is None:
        job.fail(WidebeamError(f"out of memory on one sentence at beam.B={job.settings.B}"))
        return
    index = int(scheduled.indices[0])
    token_count = job.source_lengths[index]
    job.fail_request(index, f"out of memory on one sentence of {token_count} tokens at beam.B={job.settings.B}")


def _fail_gang_job(job: Job, unfinished: list[ScheduledRequests], error: BaseException) -> None:
    """A gang-scheduled job can't be retried in smaller batches."""
    if not _is_out_of_memory(error):
        job.fail(error)
        return
    for index in {*job.waiting_indices.tolist(), *(index for each in unfinished for index in each.indices.tolist())}:
        job.fail_request(index, f"out of memory on {len(job.requests)} inputs at once, at beam.B={job.settings.B}")


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
