"""All the jobs of one call to a `Translator`, so that none outlives it."""

from collections.abc import Iterable, Sequence

from engine.core import Engine
from engine.runtime.jobs import Job, Outcomes
from engine.search.free_first import merged, suffices, without_terms
from engine.search.requests import Outcome, Request
from engine.search.settings import BeamSettings, Ranking

OutcomeChunks = Iterable[tuple[list[int], Outcomes]]
"""The indices of some requests and their outcomes, as they finish."""


class JobGroup:
    """Leaving its block, as an error or Ctrl-C does, cancels whatever is unfinished."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._jobs = engine, list[Job]()

    def search(
        self, chunks: Iterable[Sequence[Request]], settings: BeamSettings, rankings: Sequence[Ranking]
    ) -> OutcomeChunks:
        """Submit each chunk as soon as it is made. The requests are numbered across the chunks.

        Those with required terms are first searched without them: see `free_first`.
        """
        requests: list[Request] = []
        jobs: list[tuple[int, Job]] = []
        for chunk in chunks:
            jobs.append((len(requests), self._submit([without_terms(r) for r in chunk], settings, rankings)))
            requests += chunk
        free = (([start + index for index in indices], found) for start, job in jobs for indices, found in job)
        return (
            self._run_constrained_pass(free, requests, settings, rankings)
            if any(r.required for r in requests)
            else free
        )

    def _submit(self, requests: Sequence[Request], settings: BeamSettings, rankings: Sequence[Ranking]) -> Job:
        job = self.engine.submit(requests, settings, rankings)
        self._jobs = [*(other for other in self._jobs if not other.is_done), job]
        return job

    def _run_constrained_pass(
        self, free: OutcomeChunks, requests: Sequence[Request], settings: BeamSettings, rankings: Sequence[Ranking]
    ) -> OutcomeChunks:
        model, unsatisfied = self.engine.model, list[tuple[int, list[Outcome]]]()
        for indices, outcomes in free:
            done = []
            for position, (index, *found) in enumerate(zip(indices, *outcomes, strict=True)):
                if not requests[index].required or all(suffices(each, requests[index], model) for each in found):
                    done.append(position)
                else:
                    unsatisfied.append((index, found))
            if done:
                yield (
                    [indices[position] for position in done],
                    [[each[position] for position in done] for each in outcomes],
                )

        constrained_job = self._submit([requests[index] for index, _ in unsatisfied], settings, rankings)
        for positions, outcomes in constrained_job:
            for ranking, some in enumerate(outcomes):
                some[:] = [
                    merged(
                        unsatisfied[position][1][ranking], outcome, constrained_job.requests[position], model, settings
                    )
                    for position, outcome in zip(positions, some, strict=True)
                ]
            yield [unsatisfied[position][0] for position in positions], outcomes

    def __enter__(self) -> "JobGroup":
        return self

    def __exit__(self, *error: object) -> None:
        for job in self._jobs:
            job.cancel()
