"""The workers of one engine, and their loop: select a job, admit requests, run steps.

A GPU has one worker, and a CPU has one for each core. One more, the priority worker, is created when a short job is
overdue, and runs only such jobs.
"""

import atexit
import os
import threading
import time
import weakref
from functools import cached_property

from engine.runtime import threads
from engine.runtime.jobs import Job, ScheduledRequests
from engine.runtime.memory_planner import MemoryPlanner, SchedulerConfig
from engine.runtime.recovery import recover_from_error
from engine.runtime.scheduler import MIN_ROWS_PER_WORKER, Scheduler, count_requests
from engine.runtime.settings import RuntimeSettings
from engine.runtime.worker import Worker
from engine.runtime.worker_thread import THREAD_NAME, WorkerThread
from engine.search.requests import LoadedModel

IDLE_TIMEOUT_SECONDS = 1.0  # after which an idle thread exits
_PRIORITY_MEMORY_DIVISOR = 8  # the priority worker gets an eighth of `memory_mb`

_started_pools: "weakref.WeakSet[WorkerPool]" = weakref.WeakSet()


class _CoreCount:
    """Counts the usable cores at first use. It has no reference to the pool, so the scheduler can hold it."""

    def __init__(self, config: SchedulerConfig, settings: RuntimeSettings) -> None:
        self.torch_thread_count = threads.get_torch_thread_count()  # of the thread that last submitted a job
        self._is_gpu = config.is_gpu
        self._requested_worker_count = settings.workers

    @cached_property
    def core_count(self) -> int:
        return 1 if self._is_gpu else threads.count_usable_cores(self.torch_thread_count)

    def get_worker_count(self) -> int:
        return 1 if self._is_gpu else self._requested_worker_count or self.core_count


class WorkerPool:
    """Thread-safe. Its lock guards the scheduler and the lists of threads."""

    def __init__(self, model: LoadedModel, precision: str, settings: RuntimeSettings, config: SchedulerConfig) -> None:
        self.process_id = os.getpid()
        self._model = model
        self._precision = precision
        self._settings = settings
        self._config = config
        self._cores = _CoreCount(config, settings)
        self._scheduler = Scheduler(config.refill_ratio, self._cores.get_worker_count)
        self._lock = threading.RLock()
        self._threads: list[WorkerThread] = []  # beyond `settings.workers`, they only steal work
        self._priority_threads: list[WorkerThread] = []  # at most one
        self._is_shut_down = False
        self._exits_when_idle = False

    @property
    def worker_count(self) -> int:
        return self._cores.get_worker_count()

    @property
    def workers(self) -> list[Worker]:
        """The regular workers that have been created so far."""
        return [thread.worker for thread in self._threads]

    def add_job(self, job: Job, allows_priority: bool) -> None:
        self._cores.torch_thread_count = threads.get_torch_thread_count()
        request_count = len(job.requests)
        useful_worker_count = min(-(-request_count * job.settings.B // MIN_ROWS_PER_WORKER), request_count)
        with self._lock:
            self._scheduler.add_job(job, time.monotonic() if allows_priority else None)
            self._wake_idle_workers(1 if job.is_gang_scheduled else useful_worker_count)

    def shutdown(self, cancel_jobs: bool) -> None:
        """Let the threads exit once they are idle, so that the model can be freed."""
        with self._lock:
            self._exits_when_idle = True
            self._is_shut_down |= cancel_jobs
            for thread in (*self._threads, *self._priority_threads):
                thread.wake()

    def _wake_idle_workers(self, max_count: int) -> None:
        """The first workers are preferred, because their buffers are the most likely to be allocated."""
        # A lone request on an idle pool does not count the cores, which would slow a one-line command.
        needs_several = max_count > 1 or any(worker.unfinished_count for worker in self.workers)
        candidates = self._get_threads(self.worker_count if needs_several else 1)
        for thread in [thread for thread in candidates if not thread.worker.unfinished_count][:max_count]:
            self._wake_thread(thread)

    def _get_threads(self, count: int) -> list[WorkerThread]:
        while len(self._threads) < count:
            self._threads.append(self._create_thread(is_priority_worker=False))
        return self._threads[:count]

    def _create_thread(self, is_priority_worker: bool) -> WorkerThread:
        max_bytes = None
        if self._settings.memory_mb:
            total_bytes = self._settings.memory_mb << 20
            priority_bytes = total_bytes // _PRIORITY_MEMORY_DIVISOR
            max_bytes = priority_bytes if is_priority_worker else (total_bytes - priority_bytes) // self.worker_count
        planner = MemoryPlanner(self._model, self._precision, self._config, self._settings.batch_size, max_bytes)
        return WorkerThread(Worker(self._model, planner, is_priority_worker), self._model.device)

    def _wake_thread(self, thread: WorkerThread) -> None:
        thread.wake()
        if not (thread.is_alive or self._is_shut_down):
            _started_pools.add(self)
            thread.start(self._run_iteration)

    def _run_iteration(self, thread: WorkerThread) -> bool:
        """One turn of a worker's loop. Return False if its thread should exit."""
        job = self._select_job(thread)
        if job is None and not thread.worker.unfinished_count:
            return self._wait_for_work(thread)
        self._run_batch(thread, job)
        return True

    def _run_batch(self, thread: WorkerThread, job: Job | None) -> None:
        worker = thread.worker
        try:
            if job is not None:
                self._admit_requests(thread, job)
            if preempted := worker.run_steps():
                with self._lock:
                    self._scheduler.requeue_requests(preempted)
        except BaseException as error:
            with self._lock:
                recover_from_error(self._scheduler, worker, job, error)

    def _select_job(self, thread: WorkerThread) -> Job | None:
        worker = thread.worker
        if self._is_shut_down:
            for job in list(worker.batch.jobs if worker.batch else ()):
                job.cancel()
            return None
        if not self._scheduler.waiting_jobs:
            return None
        with self._lock:
            running_priority_count = sum(each.worker.unfinished_count for each in self._priority_threads)
            if self._scheduler.promote_overdue_jobs(time.monotonic(), running_priority_count):
                self._priority_threads = self._priority_threads or [self._create_thread(is_priority_worker=True)]
                self._wake_thread(self._priority_threads[0])
            if not (worker.is_priority_worker or thread in self._threads[: self._settings.workers]):
                return None
            return self._scheduler.select_job(worker)

    def _admit_requests(self, thread: WorkerThread, job: Job) -> None:
        worker = thread.worker
        worker.prepare_batch(job)
        while worker.accepts_job(job) and (scheduled := self._schedule_requests(worker, job)):
            threads.set_torch_thread_count(self._get_torch_thread_count(worker))
            if worker.uses_cpu_kernels and not worker.is_priority_worker:
                thread.set_helper_callback(self._wake_helper_threads)
            worker.add_requests(scheduled)

    def _schedule_requests(self, worker: Worker, job: Job) -> list[ScheduledRequests]:
        with self._lock:
            assigned_count = sum(each.unfinished_count for each in self.workers)
            scheduled = self._scheduler.schedule(worker, job, assigned_count)
            worker.pending_count += count_requests(scheduled)
            if scheduled and self._scheduler.has_waiting_requests:
                self._wake_idle_workers(1)
            return scheduled

    def _get_torch_thread_count(self, worker: Worker) -> int:
        """A network that computes in torch gets all of torch's threads, unless another worker needs a core."""
        is_alone = not any(other.unfinished_count for other in self.workers if other is not worker)
        expects_others = self._scheduler.has_waiting_requests and self.worker_count > 1
        return self._cores.torch_thread_count if is_alone and not (expects_others or worker.uses_cpu_kernels) else 1

    def _wake_helper_threads(self) -> None:
        """Wake the idle threads, which then steal parts of a busy worker's kernels."""
        if len(self._threads) < self._cores.core_count or any(thread.is_idle for thread in self._threads):
            with self._lock:
                for thread in self._get_threads(self._cores.core_count):
                    if thread.is_idle:
                        self._wake_thread(thread)

    def _wait_for_work(self, thread: WorkerThread) -> bool:
        """Steal work from a busy worker, and then wait to be woken. Return False on timeout."""
        busy_threads = [other for other in self._threads if other.has_parallelizable_work]
        if busy_threads and thread in self._threads[: self._cores.core_count]:
            thread.steal_work(busy_threads[self._threads.index(thread) % len(busy_threads)])
        if not self._exits_when_idle and thread.wait_for_wakeup(IDLE_TIMEOUT_SECONDS):
            return True
        with self._lock:
            thread.is_alive = thread.wait_for_wakeup(0) and not self._is_shut_down
            return thread.is_alive


def join_worker_threads() -> None:
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()


@atexit.register
def _shut_down_all_pools() -> None:
    """A thread that is still inside torch when Python exits, if only to free its tensors, would abort the process."""
    for pool in list(_started_pools):
        if pool.process_id == os.getpid():
            pool.shutdown(cancel_jobs=True)
    join_worker_threads()
