"""The caller's state neither affects decoding nor is changed by it, and a translator can go to another process."""

import pickle
import subprocess
import sys
import threading

import pytest
import torch

from engine import Translator, WidebeamError
from tests.support.helpers import ROOT, SHAPES, random_lines, random_network, random_translator
from tests.support.oracles import Digits, HashModel

LINES = ["The man sees a lamp.", "A girl buys the boat."]


@pytest.mark.parametrize("name", SHAPES)
def test_autocast_the_default_type_and_the_default_device_change_nothing(name):
    lines, options = random_lines(3), {"beta": 0.2, "no_repeat_ngram": 2}
    expected = random_translator(name).translate(lines, **options), random_translator(name).translate(lines)
    translator, state = random_translator(name), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            assert (translator.translate(lines, **options), translator.translate(lines)) == expected
            assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_network_in_train_mode_decodes_without_dropout_and_stays_in_train_mode():
    (network, info), lines = random_network("gru"), random_lines(5)
    network.dropout.p = 0.5
    expected = Translator(network, Digits(), info).translate(lines)
    network.train().out.eval()
    assert Translator(network, Digits(), info).translate(lines) == expected
    assert network.training and network.dropout.training and not network.out.training


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_pickled_translator_translates_the_same(toy, precision):
    translator = Translator.load(toy, device="cpu", precision=precision)
    expected = translator.translate(LINES, required=[["Flasche"], []])
    assert pickle.loads(pickle.dumps(translator)).translate(LINES, required=[["Flasche"], []]) == expected


FORKING = """
import multiprocessing, sys, torch
from engine import Translator

translators, lines = [Translator.load(folder, device="cpu") for folder in sys.argv[1:]], ["The man sees a lamp."] * 30
torch.randn(600, 600) @ torch.randn(600, 600)  # which starts the threads that a fork loses

def texts(count):
    return [result.text for translator in translators for result in translator.translate(lines[:count])]

expected = [texts(1), texts(30)]
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(texts, [1, 30]).get(100) == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_process_can_use_its_parents_translator(toy):
    arguments = [sys.executable, "-c", FORKING, str(toy), str(ROOT / "tests/data/format-1/gru")]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


def test_a_worker_sets_its_thread_up_before_it_computes():
    """Otherwise two workers in a forked process do so at once, and torch fails about one time in thirty."""
    translator, calls = HashModel(5).translator(), []

    def note(_frame, event, function):
        if event == "c_call" and (function.__module__ or "").startswith("torch"):
            calls.append((threading.current_thread().name, function.__name__))

    threading.setprofile(note)
    try:
        translator.translate(["1"])
    finally:
        threading.setprofile(None)
    assert calls[0] == ("widebeam-worker", "get_num_threads")


FORKING_MEANWHILE = """
import multiprocessing, threading, torch
from engine.runtime.threads import use_one_torch_thread

def switch(_):
    with use_one_torch_thread():
        return torch.get_num_threads()

torch.set_num_threads(2)
done = threading.Event()
other = threading.Thread(target=lambda: [switch(0) for _ in iter(done.is_set, True)])
other.start()
try:
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        assert pool.map_async(switch, range(10), 1).get(30) == [1] * 10
finally:
    done.set()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_process_can_fork_while_another_thread_changes_its_thread_count():
    command = [sys.executable, "-c", FORKING_MEANWHILE]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


def test_a_process_can_end_in_the_middle_of_a_stream(toy):
    program = "import sys, engine; r = engine.Translator.load(sys.argv[1]).translate_iter(['A man.'] * 9000); next(r)"
    done = subprocess.run([sys.executable, "-c", program, str(toy)], cwd=ROOT, capture_output=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x.flatten(0, 1), lambda x: x.transpose(1, 2), lambda x: x[:, :, 1:], lambda x: (x,), torch.Tensor.numpy],
)
def test_logits_of_the_wrong_shape_are_named(wrong, monkeypatch):
    from tests.support.oracles import HashState

    step = HashState.step
    monkeypatch.setattr(HashState, "step", lambda *arguments: wrong(step(*arguments)))
    with pytest.raises(
        WidebeamError, match=r"must return a tensor of logits \[sentences, beams, vocab_size\], here \[2, 3, 7\]"
    ):
        HashModel(7).translator().translate(["1", "2"], B=3)


def test_running_out_of_memory_on_windows_halves_the_batch_too():
    model = HashModel(5)
    expected, start = model.translator().translate(["1", "2", "3"]), model.start

    def limited(sources, lengths, width):
        if len(sources) > 1:
            raise RuntimeError(
                "[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you tried"
            )
        return start(sources, lengths, width)

    model.start = limited
    assert model.translator().translate(["1", "2", "3"]) == expected


def test_a_trace_runs_on_the_worker_and_so_on_the_models_own_device():
    model, threads = HashModel(5), []
    start = model.start
    model.start = lambda *arguments: (threads.append(threading.current_thread().name), start(*arguments))[1]
    assert model.translator().trace("1").nodes and threads == ["widebeam-worker"]
