"""Requests that join and leave a running batch, and what one can and can't do to another."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Translator, WidebeamError
from engine.kernels.cpu import calls, programs
from engine.models.ensemble import Ensemble
from engine.models.pool import Pools
from engine.pipeline import terms
from engine.results import Line
from engine.runtime import memory_planner
from engine.runtime.batch import Batch
from engine.runtime.jobs import Job, ScheduledRequests
from engine.runtime.runners import create_runner
from engine.search.beam import BeamSearch
from engine.search.requests import Room
from tests.support.helpers import random_lines, random_network, random_translator, tokens_of
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import Digits, HashModel

POISON = 23  # a source token whose embedding is NaN
CASES = [
    ("relative", {"B": 3, "n_best": 2}),
    ("transformer", {"rule": "ctranslate2", "B": 3, "n_best": 3}),
    ("transformer", {"rule": "transformers", "B": 2, "no_repeat_ngram": 2, "repetition_penalty": 1.3, "min_len": 3}),
    ("relative", {"rule": "competing", "B": 3, "beta": 0.2, "attention": True}),
    ("relative", {"B": 4, "groups": 2, "n_best": 4}),
    ("relative", {"algorithm": "sample", "B": 2}),
    ("relative", {"B": 3, "anti_lm_weight": 0.3, "anti_lm_steps": 3}),
    ("transformer", {"B": 3, "with_terms": True}),
    ("gru", {"B": 3, "beta": 0.2}),
    ("prompted", {"rule": "transformers", "B": 3, "no_repeat_ngram": 2, "end_tokens": [2, 5]}),
]


@cache
def poisoned(name):
    translator = random_translator(name)
    network, info = translator.model, translator.info
    network.embedding.data = network.embedding.clone()  # the output layer keeps its own copy
    network.embedding[POISON] = math.nan
    return Translator(network, Digits(), info, anti_lm=random_translator(name, seed=1).model)


class ByHand:
    """A batch of three slots and a small pool, which the test drives in the worker's place."""

    def __init__(self, translator, first, window, lag):
        tuning, room = (
            replace(memory_planner.CPU_CONFIG, steps_per_poll=window, max_pending_polls=lag),
            Room(16, 24, 2, 2, 32, 128, 8, 4, 16),
        )
        room = room if first.room.phrases else room._replace(phrases=0, choices=0)
        search = BeamSearch(translator.engine.model, first.settings, first.rankings, 3, room, Pools(110), None)
        self.batch, self.waiting = Batch(search, create_runner(search, window), tuning), []

    def turn(self):
        while self.waiting and (space := self.batch.get_admission_budget()).slot_count and space.token_count >= 16:
            self.batch.add_requests([ScheduledRequests(self.waiting.pop(0), np.arange(1), np.ones(1, int))])
        self.batch.run_steps()
        self.waiting[:0], self.batch.preempted = [share.job for share in self.batch.preempted], []

    def finish(self):
        while self.waiting or self.batch.running_count:
            self.turn()


arrivals = st.fixed_dictionaries(
    {
        "source": st.lists(st.integers(4, 22), min_size=1, max_size=12),
        "after": st.integers(0, 6),
        "fate": st.sampled_from(["fine", "fine", "fine", "NaN", "cancelled"]),
        "own": st.fixed_dictionaries({"alpha": st.sampled_from([0, 0.7, 2]), "max_len": st.integers(6, 16)}),
        "prefix": st.sampled_from([None, "5", "7 8 "]),
        "seed": st.integers(0, 3),
    }
)


@pytest.mark.parametrize(("name", "options"), CASES)
@given(st.lists(arrivals, min_size=4, max_size=9), st.sampled_from([(1, 0), (2, 1), (3, 2)]))
@settings(max_examples=12)
@torch.inference_mode()
def test_a_request_admitted_at_any_step_into_a_used_slot_equals_its_result_alone(name, options, plan, pace):
    translator, options = poisoned(name), {"anti_lm_weight": 0, "banned_tokens": [POISON], **options}
    with_terms = options.pop("with_terms", False)

    def job(arrival):
        beam = translator.settings(
            **options, **arrival["own"], seed=arrival["seed"] if "algorithm" in options else None
        )
        line = Line("", arrival["prefix"], ["9", "6 5"][: 1 + arrival["seed"] % 2]) if with_terms else Line("")
        source = [*arrival["source"], *[POISON] * (arrival["fate"] == "NaN")]
        return Job([terms.request(source, line, 1, translator.engine.model, beam)], beam, [beam.ranking], lambda: None)

    jobs = [job(arrival) for arrival in plan]
    hand = ByHand(translator, jobs[0], *pace)
    for arrival, each in zip(plan, jobs, strict=True):
        hand.waiting.append(each)
        for _ in range(arrival["after"]):
            hand.turn()
        if arrival["fate"] == "cancelled":
            each.cancel()
    hand.finish()

    for arrival, each in zip(plan, jobs, strict=True):
        if arrival["fate"] == "NaN":
            assert "NaN" in each.collect_outcomes()[0][0].error
        elif arrival["fate"] == "fine":
            ((ours,),), ((alone,),) = (
                found.collect_outcomes()
                for found in (each, translator.engine.submit(each.requests, each.settings, each.rankings))
            )
            assert (tokens_of([ours]), ours.capped, ours.evaluations) == (
                tokens_of([alone]),
                alone.capped,
                alone.evaluations,
            )
            assert [h.score for h in ours.hypotheses] == pytest.approx([h.score for h in alone.hypotheses], abs=1e-4)


@pytest.mark.parametrize("algorithm", ["beam", "best_first", "exact"])
def test_a_nan_flags_its_own_line_and_is_an_error_if_no_line_is_left(algorithm):
    translator, options = (
        poisoned("transformer"),
        {"algorithm": algorithm, "anti_lm_weight": 0, "banned_tokens": [POISON]},
    )
    first, bad, last = translator.translate(["5 6", f"7 {POISON}", "8"], **options)
    assert (bad.flags, bad.text, bad.hypotheses) == (("failed",), "", []) and "NaN" in bad.error
    assert tokens_of([first, last]) == tokens_of(translator.translate(["5 6", "8"], **options))
    with pytest.raises(WidebeamError, match="NaN"):
        translator.translate([f"7 {POISON}"], **options)


@pytest.mark.parametrize("rows", [40, 250])
def test_outputs_that_outgrow_the_pool_take_turns_or_get_a_larger_one(rows, monkeypatch):
    lines, options, sent_back = random_lines(12), {"B": 3, "n_best": 2, "banned_tokens": [2], "max_len": 70}, []
    expected = random_translator("relative").translate(lines, **options)
    monkeypatch.setattr(memory_planner, "CPU_CONFIG", replace(memory_planner.CPU_CONFIG, max_blocks=rows))
    translator = random_translator("relative", workers=1)
    put_back = translator.engine.worker_pool._scheduler.requeue_requests
    monkeypatch.setattr(
        translator.engine.worker_pool._scheduler,
        "requeue_requests",
        lambda shares: (sent_back.extend(shares), put_back(shares)),
    )
    assert translator.translate(lines, **options) == expected and sent_back


def test_long_lines_with_a_wide_beam_get_a_smaller_batch():
    model, sizes = HashModel(3, eos_bias=9), []
    start = model.start
    model.start = lambda sources, lengths, width: (sizes.append(len(sources)), start(sources, lengths, width))[1]
    model.translator(memory_mb=24).translate(["1 " * 1000] * 4 + ["1"] * 8, max_len=2, B=64)
    assert sizes[0] < 3 and sizes[-1] > 3 and sum(sizes) == 12


class Gated(HashModel):
    """Its first batch waits until the test has queued what it wants behind it."""

    def __init__(self):
        super().__init__(5)
        self.reached, self.open, self.batches = threading.Event(), threading.Event(), []

    def start(self, sources, lengths, width):
        self.reached.set()
        assert self.open.wait(60)
        self.batches.append(sources[:, 0].tolist())
        if 9 in self.batches[-1]:
            raise KeyError("nine")
        return super().start(sources, lengths, width)


def queued(translator, line, count=1, **options):
    beam = translator.settings(**options)
    request = terms.request(Digits().encode([line])[0], Line(""), 1, translator.engine.model, beam)
    return translator.engine.submit([request] * count, beam, [beam.ranking])


def test_callers_share_a_batch_and_an_error_reaches_only_its_own():
    translator = (model := Gated()).translator()
    first = queued(translator, "1")
    assert model.reached.wait(60)
    good, bad, other = queued(translator, "2"), queued(translator, "9"), queued(translator, "3", alpha=2, max_len=9)
    model.open.set()
    with pytest.raises(KeyError, match="nine"):
        bad.collect_outcomes()
    found = [job.collect_outcomes()[0] for job in (first, good, other)]
    assert sorted(model.batches[1]) == [2, 3, 9]
    alone = translator.translate(["1", "2"]) + translator.translate(["3"], alpha=2, max_len=9)
    assert [tokens_of(each)[0] for each in found] == tokens_of(alone)


def test_a_long_job_does_not_starve_a_short_one_with_other_settings():
    translator = (model := Gated()).translator(batch_size=2)
    with queued(translator, "1", count=40) as long:
        assert model.reached.wait(60)
        short = queued(translator, "2", B=2)
        model.open.set()
        assert short.collect_outcomes() and long.collect_outcomes()
    assert model.batches.index([2]) <= 2


def test_a_cancelled_job_is_not_decoded():
    translator = (model := Gated()).translator(batch_size=2)
    with queued(translator, "1", count=40):
        assert model.reached.wait(60)
    model.open.set()
    assert translator.translate(["2"])[0].hypotheses
    assert model.batches == [[1, 1], [2]]


def test_a_call_is_tokenised_in_chunks_and_comes_back_in_order(monkeypatch):
    lines, translator = random_lines(50), random_translator("transformer")
    required = [["7"] * (number % 3 == 0) for number in range(50)]
    expected = translator.translate(lines, required=required)
    monkeypatch.setattr("engine.pipeline.lines._FIRST_CHUNK", 4)
    assert tokens_of(translator.translate(lines, required=required)) == tokens_of(expected)


@pytest.mark.parametrize("ensemble", [False, True])
def test_a_recorded_step_runs_no_torch_and_no_python_kernel_call(monkeypatch, ensemble):
    translator, launches = random_translator("relative"), []
    if ensemble:
        members = [translator.model, random_translator("transformer").model]
        translator = Translator(Ensemble(members), Digits(), translator.info)
    expected = translator.translate(["5 6 7"], min_len=30, max_len=40)
    if not translator.engine.worker_pool.workers[0].uses_cpu_kernels:
        pytest.skip("this CPU multiplies in torch")
    call = calls.Native.__call__
    monkeypatch.setattr(calls.Native, "__call__", lambda *arguments: (launches.append(1), call(*arguments)))
    assert translator.translate(["5 6 7"], min_len=30, max_len=40) == expected
    assert not launches


def test_threads_that_help_with_a_kernel_change_nothing():
    from engine.kernels.cpu.selection import top_k

    x, board, done = torch.randn(64, 9000), calls.thread.board, threading.Event()
    expected, shared = top_k(x, 5), 0

    def assist():
        while not done.is_set():
            programs.Board().assist(board, done.is_set)

    with ThreadPoolExecutor(3) as pool:
        helpers = [pool.submit(assist) for _ in range(3)]
        try:
            while shared < 100 and not any(helper.done() for helper in helpers):
                board.words[programs._PARTS] = 0
                assert all(map(torch.equal, top_k(x, 5), expected))
                shared += board.words[programs._PARTS] > 1
        finally:
            done.set()
    assert [helper.result() for helper in helpers] == [None] * 3 and shared == 100


def test_the_buffers_of_many_settings_do_not_pile_up():
    network, info = random_network("transformer")
    translator = Translator(network, Digits(), info, workers=1)
    for B in range(1, 12):
        translator.translate(["5"], B=B, max_len=2)
    assert len(translator.engine.worker_pool.workers[0]._cached_batches) == 4
