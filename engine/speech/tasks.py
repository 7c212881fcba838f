"""Running many small programs that each search a few times, so that their searches share the slots.

A task is a generator. It yields a `Search`, and is sent the outcomes; or TURN, to wait until the tasks before it are
over; or anything else, which is a result.
"""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

from engine.core import Engine
from engine.runtime.jobs import Job
from engine.search.requests import Request
from engine.search.settings import BeamSettings, Ranking

Task = Generator[Any, Any, None]
TURN = object()


class Search(NamedTuple):
    """A search that a task asks for. The task is sent back a list of outcomes, one for each ranking."""

    request: Request
    settings: BeamSettings
    rankings: Sequence[Ranking]


class _Running:
    def __init__(self, task: Task, engine: Engine) -> None:
        self.task, self.engine = task, engine
        self.results: deque[Any] = deque()
        self.job: Job | None = None
        self.over = False

    def advance(self) -> None:
        """Wait for its search, if it has one, and run it until it must wait again."""
        answer = None if self.job is None else [outcomes[0] for outcomes in self.job.collect_outcomes()]
        self.job = None
        try:
            while (wanted := self.task.send(answer)) is not TURN:
                if isinstance(wanted, Search):
                    self.job = self.engine.submit([wanted.request], wanted.settings, wanted.rankings)
                    return
                self.results.append(wanted)
                answer = None
        except StopIteration:
            self.over = True


def results_of(tasks: Iterable[Task], engine: Engine, at_once: int) -> Generator[Any, None, None]:
    """Run the tasks, and yield their results in the tasks' order.

    At most `at_once` of them are searching at a time. Closing the generator cancels their searches.
    """
    waiting, running = iter(tasks), deque[_Running]()
    try:
        while True:
            for each in running:
                if each.job is not None and each.job.is_done:
                    each.advance()
            if running and running[0].results:
                yield running[0].results.popleft()
            elif running and running[0].over:
                running.popleft()
            elif running and running[0].job is None:  # its turn has come
                running[0].advance()
            elif _has_room(running, at_once) and (task := next(waiting, None)) is not None:
                running.append(_Running(task, engine))
                running[-1].advance()
            elif running:
                running[0].advance()
            else:
                return
    finally:
        for each in running:
            if each.job is not None:
                each.job.cancel()


def _has_room(running: deque[_Running], at_once: int) -> bool:
    """Whether to start another task.

    Finished ones may pile up behind a slow first task, so that the slots stay full.
    """
    return len(running) < 4 * at_once and sum(each.job is not None for each in running) < at_once
