"""Cancelling every job of one server request, without passing a handle through the pipeline."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar

from engine.runtime.jobs import Job

current_scope: ContextVar["CancellationScope | None"] = ContextVar("cancellation_scope", default=None)


class CancellationScope:
    """The jobs of one client. Its short jobs are eligible for priority scheduling."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._is_cancelled = False
        self._lock = threading.Lock()

    def run_function[T](self, function: Callable[[], T]) -> T:
        """Call `function`, and add every job that it submits to this scope."""
        token = current_scope.set(self)
        try:
            return function()
        finally:
            current_scope.reset(token)

    def add_job(self, job: Job) -> None:
        with self._lock:
            self._jobs = [*(other for other in self._jobs if not other.is_done), job]
            if self._is_cancelled:
                job.cancel()
                raise CancelledError

    def cancel_jobs(self) -> None:
        """Free the jobs' slots, and make `run_function` raise `CancelledError`. Any thread may call this."""
        with self._lock:
            self._is_cancelled = True
            for job in self._jobs:
                job.fail(CancelledError())
