"""Requests that were submitted together, and the queue of their outputs."""

import enum
import queue
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from engine.search.requests import Outcome, Request, Room
from engine.search.settings import BeamSettings, Ranking

Outcomes = list[list[Outcome]]
"""For each ranking, the outcomes of some requests."""

Indices = NDArray[np.int64]

OutputChunk = tuple[list[int], Callable[[], Outcomes]]
"""The indices of some finished requests, and a function that backtracks their outcomes."""


class JobState(enum.Enum):
    ACTIVE = enum.auto()
    FINISHED = enum.auto()
    CANCELLED = enum.auto()
    FAILED = enum.auto()


class CallerThreadExecutor:
    """Lets a logits processor, which runs on a worker, call functions on the thread that waits for the job."""

    def __init__(self) -> None:
        self.output_queue: queue.SimpleQueue[OutputChunk | Callable[[], None] | BaseException] = queue.SimpleQueue()
        self._is_open = True
        self._completions = threading.Semaphore(0)

    def run_function(self, function: Callable[[], None]) -> None:
        """Block until `function` has run. If it raises, the error ends the job on the caller's thread."""
        if self._is_open:
            self.output_queue.put(function)
            self._completions.acquire()

    def notify_completion(self) -> None:
        self._completions.release()

    def close(self) -> None:
        """Unblock the worker, and skip all later functions."""
        self._is_open = False
        self._completions.release()


class Job:
    """Iterating yields the indices and outcomes of its requests, in the chunks in which they finish.

    Backtracking runs on the iterating thread, while the workers continue. Leaving a `with` block cancels the job.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        settings: BeamSettings,
        rankings: Sequence[Ranking],
        on_done: Callable[[], None] = lambda: None,
        executor: CallerThreadExecutor | None = None,
    ) -> None:
        self.requests = requests
        self.settings = settings
        self.rankings = rankings
        self.state = JobState.ACTIVE
        self.room = Room.of(requests)
        self.source_lengths = np.array([len(request.source) for request in requests], np.int64)
        self.max_steps = np.array([request.steps for request in requests], np.int64)
        self.caller_event: Any = None  # a CUDA event: see `wait_for_caller_stream`
        # With an executor, all requests start in the same step of one batch, and are never restarted.
        self.is_gang_scheduled = executor is not None

        # Once the job is queued, only the scheduler changes these.
        self.waiting_indices: Indices = np.argsort(-self.source_lengths, kind="stable")  # the shortest finish last
        self.max_batch_size: int | None = None  # set after running out of memory
        self.assigned_worker: object = None  # of a gang-scheduled job, so that only one worker allocates its batch
        self.is_exclusive = self.is_gang_scheduled  # it shares its batch with no other job
        self.priority_deadline: float | None = None  # if it is still waiting then, `has_priority` is set
        self.has_priority = False

        self._structure = settings.structure(rankings), self.room.features
        self._unfinished_count = len(requests)
        self._unread_count = len(requests)
        self._executor = executor or CallerThreadExecutor()
        self._on_done = on_done
        self._lock = threading.Lock()

    @property
    def is_done(self) -> bool:
        return self.state is not JobState.ACTIVE

    @property
    def batch_key(self) -> Hashable:
        """Jobs can share a batch only if these are equal."""
        return self._structure, self.max_batch_size

    def wait_for_caller_stream(self) -> None:
        """Order this thread's CUDA stream after the work that the caller had queued, such as a weight update."""
        if self.caller_event is not None:
            self.caller_event.wait()

    def put_outputs(self, indices: list[int], read_outcomes: Callable[[], Outcomes]) -> None:
        with self._lock:
            self._unfinished_count -= len(indices)
        if not self._unfinished_count:
            self._set_final_state(JobState.FINISHED)
        self._executor.output_queue.put((indices, read_outcomes))

    def fail_request(self, index: int, message: str) -> None:
        """Finish one request with an error message. The job's other requests continue."""
        self.put_outputs([index], lambda: [[Outcome([], False, 0, error=message)] for _ in self.rankings])

    def fail(self, error: BaseException) -> None:
        self._set_final_state(JobState.FAILED)
        self._executor.output_queue.put(error)

    def cancel(self) -> None:
        """The workers drop the job's requests before their next step."""
        self._set_final_state(JobState.CANCELLED)

    def _set_final_state(self, state: JobState) -> None:
        with self._lock:
            if not self.is_done:
                self.state = state
                self._on_done()
                self._executor.close()

    def iter_output_chunks(self) -> Iterator[OutputChunk]:
        while self._unread_count:
            item = self._executor.output_queue.get()
            if isinstance(item, BaseException):
                raise item
            if callable(item):
                item()
                self._executor.notify_completion()
            else:
                self._unread_count -= len(item[0])
                yield item

    def __iter__(self) -> Iterator[tuple[list[int], Outcomes]]:
        return ((indices, read_outcomes()) for indices, read_outcomes in self.iter_output_chunks())

    def collect_outcomes(self) -> Outcomes:
        """Wait for all requests, and return their outcomes in request order."""
        by_index = {index: row for indices, outcomes in self for index, *row in zip(indices, *outcomes, strict=True)}
        return [[by_index[index][ranking] for index in range(len(by_index))] for ranking in range(len(self.rankings))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()


class ScheduledRequests(NamedTuple):
    """Some of a job's requests, and the KV cache blocks that each is expected to hold."""

    job: Job
    indices: Indices
    block_counts: Indices


class AdmissionBudget(NamedTuple):
    """How much more a batch can admit."""

    slot_count: int
    block_count: int  # KV cache blocks that the new requests may hold at their peak
    token_count: int  # source tokens, whose blocks are allocated at once
