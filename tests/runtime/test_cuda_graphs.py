"""The GPU's runtime: graphs that replay a step, and a host that runs ahead of the device.

Without a GPU it runs on the stand-ins of `benchmarks.simulation`.
"""

from dataclasses import replace

import pytest
import torch

from benchmarks.simulation import Tape, simulated_gpu
from engine import Translator
from engine.checkpoints.folder import Card
from engine.kernels import graphs
from engine.models.ensemble import Ensemble
from engine.runtime.memory_planner import GPU_CONFIG
from tests.support.helpers import SHAPES, random_lines, random_network, random_translator, tokens_of
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import Digits

SMALL_GPU = replace(GPU_CONFIG, max_rows=9, max_blocks=600)  # so few slots that sentences must wait for one
NETWORKS = [*SHAPES, "prompted"]
LINES = random_lines(6)
CASES = [
    {"rule": "classic", "B": 3, "n_best": 2},
    {"rule": "competing", "B": 3, "alpha": 0, "forced_last": 2},
    {"rule": "transformers", "B": 3, "no_repeat_ngram": 2, "repetition_penalty": 1.3, "min_len": 3, "forced_first": 5},
    {"rule": "ctranslate2", "B": 3, "banned_tokens": [7], "banned_sequences": [[8, 9]], "target_prefix": ["5 6 7"] * 6},
    {"B": 3, "beta": 0.2, "length_penalty": "gnmt", "attention": True, "prune_margin": 3, "length_reward": 0.1},
    {"B": 4, "groups": 2, "n_best": 4},
    {"B": 3, "required": [["9 8"], [], ["5", "6"]] * 2},
    {"rule": "transformers", "B": 3, "target_prefix": ["5 1", "6 ", None] * 2, "required": [["1*"], [], ["2"]] * 2},
    {"rule": "transformers", "B": 40, "n_best": 3, "end_tokens": [2, 5], "forced_first": 7, "max_len": 4},
    {"B": 4, "n_best": 4, "allowed": ["5 6", "5", "7 8 9", "7 6", "9 9 9 9"], "banned_tokens": ["8"]},
    {"algorithm": "sample", "B": 2, "top_p": 0.9, "top_k": 9, "epsilon": 0.01, "temperature": 0.8},
]


def assert_same(ours, theirs):
    assert tokens_of(ours) == tokens_of(theirs)
    assert [r.flags for r in ours] == [r.flags for r in theirs]
    assert [r.hypotheses[0].score for r in ours] == pytest.approx([r.hypotheses[0].score for r in theirs], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, CASES[0]) for name in NETWORKS] + [("relative", c) for c in CASES[1:]] + [("prompted", CASES[2])],
)
def test_a_replayed_step_equals_eager_and_never_waits_for_a_value(name, options):
    network, info = random_network(name)
    info = replace(info, max_source=16)
    eager = Translator(network, Digits(), info).translate(LINES, **options)
    with simulated_gpu(SMALL_GPU) as counts:
        assert_same(Translator(network, Digits(), info).translate(LINES, **options), eager)
    assert counts.steps > counts.captures > 0
    assert name == "gru" or not counts.reads  # torch keeps a GRU's lengths on the host, which a CPU can't tell apart


def test_an_ensemble_with_an_anti_lm_replays_too():
    (first, info), (second, _) = random_network("transformer"), random_network("gru")
    arguments, options = (
        (Ensemble([first, second]), Digits(), replace(info, max_source=16)),
        {"B": 3, "anti_lm_steps": 4},
    )
    eager = Translator(*arguments, anti_lm=first).translate(LINES, **options)
    with simulated_gpu(SMALL_GPU):
        assert_same(Translator(*arguments, anti_lm=first).translate(LINES, **options), eager)


class Summing(torch.nn.Module):
    """A user's network, with only the three documented methods."""

    def __init__(self):
        super().__init__()
        self.table = torch.randn(24, 24, generator=torch.Generator().manual_seed(0))

    def start(self, sources, lengths, width):
        self.state = self.table[sources[:, :1]].repeat(1, width, 1)
        return self

    def step(self, tokens, parents):
        self.state.copy_(self.state.gather(1, parents[:, :, None].expand_as(self.state)) / 2 + self.table[tokens])
        return self.state * 2

    def keep(self, sentences, steps):
        self.state = self.state[sentences]


def test_a_users_network_is_captured_and_refilled_when_it_drains():
    info, lines = random_network("gru")[1], random_lines(70)
    eager = Translator(Summing(), Digits(), info, workers=1).translate(lines, B=4)
    with simulated_gpu(replace(GPU_CONFIG, max_rows=256)) as counts:
        assert_same(Translator(Summing(), Digits(), info).translate(lines, B=4), eager)
    assert counts.steps > 4 * counts.captures >= 8


@pytest.fixture(scope="module")
def t5_run():
    """A thin network with t5-small's layers: a line to warm up, then calls of many sizes, lengths, caps and α."""
    shape = {"width": 16, "heads": 2, "hidden": 32, "encoder_layers": 1, "decoder_layers": 6, "vocab_size": 24}
    shape |= {"positions": "relative", "rms_norm": True, "bias": False, "scale_embedding": False, "scale_output": True}
    card = Card("transformer", shape, None, None, 0.2, 6)
    torch.manual_seed(0)
    (network := card.build()).initialise()
    with simulated_gpu(replace(GPU_CONFIG, max_rows=16, max_blocks=900)) as counts:
        translator = Translator(network, Digits(), replace(card.info(network), max_source=200))
        translator.translate(["5"], rule="ctranslate2", B=4)
        warm = replace(counts, waits=[])
        for lines, options in [
            (random_lines(3), {}),
            (["7 " * 190], {"alpha": 0.2}),
            (random_lines(25), {"max_len": 12}),
            (["5"], {"max_len": 30}),
        ]:
            assert all(result.hypotheses for result in translator.translate(lines, rule="ctranslate2", B=4, **options))
    return warm, counts


def test_after_warm_up_nothing_is_captured_and_no_buffer_is_made(t5_run):
    warm, counts = t5_run
    assert (counts.captures, counts.buffers) == (warm.captures, warm.buffers) == (4 + 10, 2)  # steps and encoders


def test_a_step_of_t5_small_has_at_most_80_launches(t5_run):
    assert 66 < max(t5_run[1].launches) <= 80


def test_the_worker_waits_only_to_collect_and_then_for_an_earlier_step(t5_run):
    counts = t5_run[1]
    assert not counts.reads
    assert len(counts.waits) > 50 and min(counts.waits) > 0


def test_a_warm_up_that_runs_out_of_time_captures_the_rest_when_they_are_needed(monkeypatch):
    network, info = random_network("transformer")
    eager = Translator(network, Digits(), info).translate(LINES, B=3)
    with simulated_gpu(SMALL_GPU) as counts:
        with monkeypatch.context() as patch:
            patch.setattr(graphs, "WARM_UP_SECONDS", 0)
            translator = Translator(network, Digits(), replace(info, max_source=16))
            assert_same(translator.translate(LINES[:1], B=3), eager[:1])
        assert counts.captures == 4  # of the step and of the encoder: the largest bucket, and the one in use
        assert_same(translator.translate(LINES, B=3), eager)


@pytest.mark.parametrize("name", ["relative", "prompted"])
def test_small_admissions_are_encoded_by_graph_replay(name, monkeypatch):
    network, info = random_network(name)
    info = replace(info, max_source=200)
    calls = [
        ["7 " * 190],
        ["5"],
        ["6 " * 32],
        ["8 9 " * 17],
        random_lines(3),
    ]  # long before short, to leave stale tokens
    expected = [Translator(network, Digits(), info).translate(lines, B=3, max_len=4) for lines in calls]
    with simulated_gpu(SMALL_GPU):
        translator = Translator(network, Digits(), info)
        translator.translate(["5"], B=3, max_len=4)
        monkeypatch.setattr(type(network), "encode", lambda *_: pytest.fail("the encoder ran eagerly"))
        for lines, results in zip(calls, expected, strict=True):
            assert_same(translator.translate(lines, B=3, max_len=4), results)


def test_gate_adds_one_launch_per_layer():
    def count_step_launches(**overrides):
        card = Card("transformer", SHAPES["transformer"][1] | {"vocab_size": 24} | overrides, None, None, 0.2, 6)
        (network := card.build()).initialise()
        with simulated_gpu(SMALL_GPU) as counts:
            Translator(network, Digits(), replace(card.info(network), max_source=16)).translate(["5"], B=3)
        return counts.launches[-1]

    layer_count = SHAPES["transformer"][1]["decoder_layers"]
    assert count_step_launches(activation="silu", gated=True) == count_step_launches(activation="relu") + layer_count


@pytest.mark.parametrize(
    "waits", [lambda x: x.sum().item(), torch.nonzero, lambda x: x[x > 0], lambda x: bool(x.any())]
)
def test_the_tape_notices_a_synchronisation(waits):
    x = torch.ones(3)
    with pytest.raises((RuntimeError, NotImplementedError)), torch.inference_mode(), Tape():
        waits(x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("options", CASES)
def test_graph_replay_equals_eager_on_a_gpu(name, precision, options):
    graphs, eager = (
        random_translator(name, device="cuda", precision=precision, cuda_graphs=on) for on in (True, False)
    )
    assert_same(graphs.translate(LINES, **options), eager.translate(LINES, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_a_large_batch_on_a_gpu_equals_the_cpu(name):
    lines = random_lines(400)
    ours, theirs = (tokens_of(random_translator(name, device=d).translate(lines, max_len=40)) for d in ("cuda", "cpu"))
    assert sum(a == b for a, b in zip(ours, theirs, strict=True)) >= 392  # near-ties aside
