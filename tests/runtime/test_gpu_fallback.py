"""Decoding and training continue eagerly when a kernel does not compile or a graph can't be captured."""

import copy
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.simulation import Tape, simulated_gpu
from engine import Term, Translator, kernels
from engine.kernels import cpu, fallback, graphs, plain
from engine.training.gradients import Gradients
from tests.runtime.test_cuda_graphs import SMALL_GPU
from tests.support.helpers import random_lines, random_network, random_translator, tokens_of
from tests.support.oracles import Digits
from tests.training.test_gradients import SMALL, TRANSFORMER, gradients_of, plain_step, prepared

pytestmark = pytest.mark.allows_fallback

LINES = random_lines(6)
OPTIONS = {"rule": "transformers", "B": 3, "n_best": 2, "min_len": 2}
KERNEL_NAMES = ["add_norm", "attend", "attend_within", "extend", "rotate", "propose", "advance"]


@pytest.fixture(autouse=True)
def reset_fallback_state(monkeypatch):
    monkeypatch.setattr(fallback, "_triton_disabled", threading.Event())


def create_translator(name="prompted", device="cpu"):
    network, info = random_network(name)
    return Translator(network.to(device), Digits(), replace(info, max_source=16), device=device)


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def simulate_triton(monkeypatch, failing_kernel, failing_launch):
    """The CPU kernels stand in for Triton's. Launch number `failing_launch` of `failing_kernel` raises."""
    launch_counter = itertools.count()

    def launch_or_fail(*args):
        if next(launch_counter) >= failing_launch:
            raise RuntimeError("ptxas fatal: injected")
        return getattr(cpu, failing_kernel)(*args)

    backend = SimpleNamespace(**{name: getattr(cpu, name) for name in cpu.__all__} | {"embed": plain.embed})
    setattr(backend, failing_kernel, fallback.with_fallback(launch_or_fail, getattr(plain, failing_kernel, None)))
    monkeypatch.setattr(kernels, "supports_triton", lambda device: True)
    monkeypatch.setattr(kernels, "load", {"cuda": backend, "plain": plain}.__getitem__)


@pytest.mark.parametrize("kernel", KERNEL_NAMES)
@pytest.mark.parametrize("failing_launch", [0, 9])
def test_compile_failure_falls_back_to_reference_kernels(kernel, failing_launch, monkeypatch, caplog):
    expected = tokens_of(create_translator().translate(LINES, **OPTIONS))
    simulate_triton(monkeypatch, kernel, failing_launch)
    with simulated_gpu(SMALL_GPU, strict=False):  # each replay launches again, so launch 9 is within a search
        translator = create_translator()
        assert tokens_of(translator.translate(LINES, **OPTIONS)) == expected
        assert tokens_of(translator.translate(LINES, **OPTIONS | {"n_best": 1})) == [each[:1] for each in expected]
    (warning,) = get_warnings(caplog)
    assert "ptxas fatal: injected" in warning


def test_reference_kernels_are_never_captured(monkeypatch, caplog):
    expected = tokens_of(create_translator().translate(LINES, **OPTIONS))
    simulate_triton(monkeypatch, "add_norm", 0)
    with simulated_gpu(SMALL_GPU) as counts:
        assert tokens_of(create_translator().translate(LINES, **OPTIONS)) == expected
    assert counts.captures == 0
    assert len(get_warnings(caplog)) == 1


def test_out_of_memory_does_not_disable_triton():
    def allocate():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        fallback.with_fallback(allocate, list)()
    assert not fallback.is_triton_disabled()


def inject_capture_failure(monkeypatch, failing_capture):
    capture_counter, capture_end = itertools.count(), Tape.capture_end

    def end_or_fail(tape):
        capture_end(tape)
        if next(capture_counter) == failing_capture:
            raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Tape, "capture_end", end_or_fail)


@pytest.mark.parametrize("name", ["transformer", "prompted", "gru"])
@pytest.mark.parametrize("failing_capture", [0, 2])
def test_capture_failure_decodes_eagerly(name, failing_capture, monkeypatch, caplog):
    expected = tokens_of(create_translator(name).translate(LINES, **OPTIONS))
    inject_capture_failure(monkeypatch, failing_capture)
    with simulated_gpu(SMALL_GPU):
        assert tokens_of(create_translator(name).translate(LINES, **OPTIONS)) == expected
    (warning,) = get_warnings(caplog)
    assert "not permitted when stream is capturing" in warning


def check_training_matches_autograd(device):
    model, batches = prepared(*TRANSFORMER, *SMALL, "train.batch_tokens=500")
    reference, batches.fixed = copy.deepcopy(model.network), True
    gradients = Gradients(model.network.to(device), 0.1)
    for step in range(batches.steps):
        actual = gradients(batches.step(step)), gradients_of(model.network)
        expected = plain_step(reference, batches, [step], 0.1)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-2, check_device=False)


@pytest.mark.parametrize("failing_capture", [0, 1])
def test_capture_failure_trains_eagerly(failing_capture, monkeypatch, caplog):
    inject_capture_failure(monkeypatch, failing_capture)
    with simulated_gpu():
        check_training_matches_autograd("cpu")
    assert len(get_warnings(caplog)) == 1


class SynchronisingTerm(Term):
    """Claims to be capturable, but reads a value on the host."""

    capturable, max_gain = True, 0

    def apply(self, scores, beam):
        scores[:, :, 7] -= beam.step.max().item() * 0


def test_host_synchronisation_in_a_step_decodes_eagerly(device, caplog):
    expected = tokens_of(random_translator("transformer", device=device).translate(LINES, **OPTIONS))
    with simulated_gpu(SMALL_GPU) if device == "cpu" else nullcontext():
        translator = create_translator("transformer", device)
        assert tokens_of(translator.translate(LINES, terms=[SynchronisingTerm()], **OPTIONS)) == expected
        assert tokens_of(translator.translate(LINES, **OPTIONS)) == expected  # other settings are still captured
    assert len(get_warnings(caplog)) == 1
    assert torch.rand(1, device=device).item() < 1  # the random generator has left capture mode


def test_captures_never_overlap(monkeypatch):
    active, overlaps = [], []

    def record_graph(capturer, function):
        active.append(capturer)
        time.sleep(0.01)  # lets the other threads run
        overlaps.append(len(active) > 1)
        active.remove(capturer)

    monkeypatch.setattr(graphs.CudaGraphCapturer, "_record_graph", record_graph)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: graphs.CudaGraphCapturer(torch.device("cpu")).capture(list), range(8)))
    assert overlaps == [False] * 8


@pytest.mark.gpu
def test_concurrent_translators_capture_without_fallback(caplog):
    expected = tokens_of(random_translator("transformer", device="cuda").translate(LINES, **OPTIONS))
    translators = [random_translator("transformer", device="cuda") for _ in range(4)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda each: tokens_of(each.translate(LINES, **OPTIONS)), translators))
    assert results == [expected] * 4
    assert not get_warnings(caplog)


@pytest.mark.gpu
def test_capture_stream_is_never_a_worker_stream():
    capture_streams = {graphs.CudaGraphCapturer(torch.device("cuda", 0))._stream.cuda_stream for _ in range(40)}
    assert capture_streams.isdisjoint(torch.cuda.Stream().cuda_stream for _ in range(40))


@pytest.mark.gpu
def test_real_compile_failure_falls_back_to_reference_kernels(monkeypatch, caplog):
    from engine.kernels.cuda import attention

    expected = tokens_of(random_translator("prompted").translate(LINES, **OPTIONS))
    invalid_config = attention.LaunchConfig(block_m=16, block_n=33, num_warps=2, num_stages=1, split_count=1)
    monkeypatch.setattr(attention, "select_launch_config", lambda *_: invalid_config)
    assert tokens_of(random_translator("prompted", device="cuda").translate(LINES, **OPTIONS)) == expected
    (warning,) = get_warnings(caplog)
    assert "power of 2" in warning


@pytest.mark.gpu
def test_real_capture_failure_trains_eagerly(monkeypatch, caplog):
    run_passes = Gradients._passes
    monkeypatch.setattr(Gradients, "_passes", lambda self, *args: (run_passes(self, *args), self.buffer[0].item()))
    check_training_matches_autograd("cuda")
    assert len(get_warnings(caplog)) == 1
    assert torch.rand(1, device="cuda").item() < 1  # dropout needs the random generator
