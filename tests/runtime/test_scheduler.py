"""The scheduling policy alone, with no thread and no model."""

from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.runtime.jobs import AdmissionBudget, CallerThreadExecutor, Job
from engine.runtime.scheduler import MAX_PRIORITY_REQUESTS, PRIORITY_TIMEOUT_SECONDS, Scheduler, count_requests
from engine.search.requests import Request
from engine.search.settings import resolve

LARGE = 1_000_000


@dataclass(eq=False)
class FakeWorker:
    """Each request is estimated to need twice its source length in blocks."""

    slot_count: int = LARGE
    block_count: int = LARGE
    token_count: int = LARGE
    running_count: int = 0
    is_priority_worker: bool = False
    rejected_jobs: list = field(default_factory=list)

    def get_admission_budget(self):
        return AdmissionBudget(self.slot_count, self.block_count, self.token_count)

    def accepts_job(self, job):
        return job not in self.rejected_jobs

    def estimate_block_counts(self, job, indices):
        return 2 * job.source_lengths[indices]


def create_job(source_lengths, max_steps=10, is_gang_scheduled=False):
    settings = resolve({"B": 4}, {})
    requests = [Request([5] * length, max_steps) for length in source_lengths]
    return Job(requests, settings, [settings.ranking], executor=CallerThreadExecutor() if is_gang_scheduled else None)


def create_scheduler(*jobs, worker_count=1, submit_time=None):
    scheduler = Scheduler(refill_ratio=4, get_worker_count=lambda: worker_count)
    for job in jobs:
        scheduler.add_job(job, submit_time)
    return scheduler


def schedule_next(scheduler, worker):
    scheduled = scheduler.schedule(worker, scheduler.select_job(worker), worker.running_count)
    return [(job, indices.tolist()) for job, indices, _ in scheduled]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [({}, [1, 2, 0]), ({"slot_count": 2}, [1, 2]), ({"block_count": 27}, [1]), ({"token_count": 14}, [1, 2])],
)
def test_longest_requests_are_scheduled_within_the_budget(budget, expected):
    job = create_job([3, 9, 5])
    assert schedule_next(create_scheduler(job), FakeWorker(**budget)) == [(job, expected)]


def test_oversized_request_is_scheduled_only_on_an_empty_batch():
    job = create_job([50, 50])
    assert schedule_next(create_scheduler(job), FakeWorker(block_count=10, running_count=1)) == []
    assert schedule_next(create_scheduler(job), FakeWorker(block_count=10)) == [(job, [0])]


def test_only_compatible_jobs_share_an_admission():
    first, incompatible, exclusive, cancelled, last = (create_job([2]) for _ in range(5))
    scheduler = create_scheduler(first, incompatible, exclusive, cancelled, last)
    scheduler.isolate_jobs([exclusive])
    cancelled.cancel()
    assert schedule_next(scheduler, FakeWorker(rejected_jobs=[incompatible])) == [(first, [0]), (last, [0])]


def test_exclusive_job_is_scheduled_alone():
    exclusive, other = create_job([2]), create_job([2])
    scheduler = create_scheduler(exclusive, other)
    scheduler.isolate_jobs([exclusive])
    assert schedule_next(scheduler, FakeWorker()) == [(exclusive, [0])]


def test_admissions_alternate_between_oldest_and_smallest_job():
    oldest, middle, smallest = create_job([2] * 9), create_job([2] * 5), create_job([2])
    scheduler = create_scheduler(oldest, middle, smallest)
    worker = FakeWorker(slot_count=1)
    assert [schedule_next(scheduler, worker)[0][0] for _ in range(4)] == [oldest, smallest, oldest, middle]


@pytest.mark.parametrize(("free_slot_count", "expected_count"), [(9, 0), (10, 10)])
def test_refill_waits_until_a_quarter_of_the_batch_fits(free_slot_count, expected_count):
    scheduler = create_scheduler(job := create_job([2] * 30))
    worker = FakeWorker(slot_count=free_slot_count, running_count=40)
    assert count_requests(scheduler.schedule(worker, job, 40)) == expected_count


@pytest.mark.parametrize(("request_count", "expected_count"), [(6, 6), (7, 3), (100, 25)])
def test_load_is_divided_among_workers_unless_it_is_small(request_count, expected_count):
    scheduler = create_scheduler(job := create_job([2] * request_count), worker_count=4)
    assert count_requests(scheduler.schedule(FakeWorker(), job, 0)) == expected_count


def test_gang_job_is_assigned_to_one_worker_and_ignores_the_block_budget():
    scheduler = create_scheduler(job := create_job([9] * 30, is_gang_scheduled=True), worker_count=4)
    worker = FakeWorker(block_count=1)
    assert scheduler.select_job(worker) is job
    assert scheduler.select_job(FakeWorker()) is None
    assert count_requests(scheduler.schedule(worker, job, 0)) == 30


def test_preempted_requests_return_to_the_front_of_the_queue():
    first, second = create_job([2]), create_job([2])
    scheduler = create_scheduler(first, second)
    worker = FakeWorker(slot_count=1)
    preempted = scheduler.schedule(worker, first, 0)
    assert scheduler.select_job(worker) is second
    scheduler.requeue_requests(preempted)
    assert scheduler.waiting_jobs == [first, second]
    assert first.waiting_indices.tolist() == [0]


def test_priority_worker_gets_only_short_overdue_jobs():
    many_requests, many_steps, short = create_job([2] * 5), create_job([2], max_steps=600), create_job([2])
    scheduler = create_scheduler(many_requests, many_steps, short, submit_time=0.0)
    worker = FakeWorker(is_priority_worker=True)
    assert not scheduler.promote_overdue_jobs(PRIORITY_TIMEOUT_SECONDS / 2, 0)
    assert scheduler.select_job(worker) is None
    assert scheduler.promote_overdue_jobs(2 * PRIORITY_TIMEOUT_SECONDS, 0)
    assert schedule_next(scheduler, worker) == [(short, [0])]


def test_number_of_priority_requests_is_limited():
    jobs = [create_job([2]) for _ in range(5)]
    scheduler = create_scheduler(*jobs, submit_time=0.0)
    assert scheduler.promote_overdue_jobs(1.0, MAX_PRIORITY_REQUESTS - 2)
    assert not scheduler.promote_overdue_jobs(1.0, MAX_PRIORITY_REQUESTS - 2)
    assert [job.has_priority for job in jobs] == [True, True, False, False, False]


def test_batch_size_is_halved_down_to_one():
    scheduler = create_scheduler(job := create_job([2] * 5))
    sizes = [5]
    while scheduler.halve_batch_size(job, sizes[-1]):
        sizes.append(job.max_batch_size)
    assert sizes == [5, 2, 1]


@given(
    st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=8), min_size=1, max_size=5),
    st.integers(1, 6),
    st.integers(1, 80),
)
def test_every_request_is_scheduled_exactly_once(lengths_by_job, slot_count, block_count):
    jobs = [create_job(lengths) for lengths in lengths_by_job]
    scheduler = create_scheduler(*jobs, worker_count=2)
    worker = FakeWorker(slot_count=slot_count, block_count=block_count)
    indices_by_job = {job: [] for job in jobs}
    while job := scheduler.select_job(worker):
        scheduled = scheduler.schedule(worker, job, 0)
        assert 1 <= count_requests(scheduled) <= slot_count
        assert count_requests(scheduled) == 1 or sum(each.block_counts.sum() for each in scheduled) <= block_count
        for each in scheduled:
            indices_by_job[each.job] += each.indices.tolist()
    assert [sorted(indices) for indices in indices_by_job.values()] == [list(range(len(x))) for x in lengths_by_job]
