"""Best-first and exact search, which build their trees on the host and so do not use slots."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np

from engine.runtime.batch import Batch
from engine.runtime.jobs import AdmissionBudget, Job, Outcomes, ScheduledRequests
from engine.runtime.scheduler import count_requests
from engine.search.best_first import best_first
from engine.search.exact import exact
from engine.search.requests import LoadedModel, Room


class TreeBatch:
    """Tree searches behind the interface of `Batch`. Each `run_steps` finishes one job's scheduled requests."""

    uses_cpu_kernels = False

    def __init__(
        self, model: LoadedModel, room: Room, budget: AdmissionBudget, get_beam_batch: Callable[[Job], Batch]
    ) -> None:
        self.room = room
        self.running_count = 0
        self.jobs: set[Job] = set()
        self.preempted: list[ScheduledRequests] = []
        self._model = model
        self._budget = budget
        self._get_beam_batch = get_beam_batch
        self._scheduled: Sequence[ScheduledRequests] = ()

    def get_admission_budget(self) -> AdmissionBudget:
        return AdmissionBudget(0, 0, 0) if self.running_count else self._budget

    def add_requests(self, scheduled: Sequence[ScheduledRequests]) -> None:
        self._scheduled = scheduled
        self.running_count = count_requests(scheduled)
        self.jobs = {each.job for each in scheduled}

    def list_running_requests(self) -> list[ScheduledRequests]:
        return list(self._scheduled)

    def run_steps(self) -> None:
        first, *remaining = self._scheduled
        try:
            first.job.put_outputs(first.indices.tolist(), self._run_search(first).copy)
        except CancelledError:
            first.job.cancel()
        self.add_requests(remaining)

    def _run_search(self, scheduled: ScheduledRequests) -> Outcomes:
        job, indices, block_counts = scheduled

        def raise_if_cancelled() -> None:
            if job.is_done:
                raise CancelledError

        requests = [job.requests[index] for index in indices.tolist()]
        if job.settings.algorithm == "best_first":  # it allows only one ranking
            return [best_first(self._model, requests, job.settings, raise_if_cancelled)]

        # Exact search starts from the beam search's score as a lower bound.
        beam_job = Job(requests, job.settings, job.rankings)
        batch = self._get_beam_batch(beam_job)
        waiting = [ScheduledRequests(beam_job, np.arange(len(requests)), block_counts)]
        while waiting or batch.running_count:
            raise_if_cancelled()
            if not batch.running_count:
                batch.add_requests([waiting.pop()])
            batch.run_steps()
            waiting += batch.preempted
            batch.preempted = []
        outcomes_by_ranking = beam_job.collect_outcomes()
        for ranking, outcomes in zip(job.rankings, outcomes_by_ranking, strict=True):
            exact(self._model, requests, replace(job.settings, alpha=ranking.alpha), outcomes, raise_if_cancelled)
        return outcomes_by_ranking
