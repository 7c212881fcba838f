"""The promises, on real networks: incremental decoding equals teacher forcing, in any batch."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine import Translator
from engine.models.ensemble import Ensemble
from tests.support.helpers import SHAPES, random_lines, random_network, random_translator, tokens_of
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import Digits

pytestmark = pytest.mark.parametrize("name", SHAPES)


def teacher_forced(network, info, line, tokens):
    source, inputs = torch.tensor([[*map(int, line.split()), info.eos]]), torch.tensor([[info.start, *tokens]])
    logits = network(source, torch.tensor([source.shape[1]]), inputs, torch.tensor([inputs.shape[1]]))
    return logits.log_softmax(1)[range(len(tokens) + 1), [*tokens, info.eos]].detach()


@pytest.mark.parametrize(
    "options",
    [
        {"B": 4, "n_best": 4, "max_len": 40},
        {"B": 6, "n_best": 6, "groups": 3},
        {"algorithm": "sample", "B": 3},
        {"algorithm": "best_first", "n_best": 2, "min_len": 5},
        {"algorithm": "exact", "alpha": 1, "node_budget": 99},
    ],
)
def test_every_hypothesis_has_its_teacher_forced_probability(name, options, device):
    network, info = random_network(name)
    lines = random_lines(8)
    for line, result in zip(lines, random_translator(name, device=device).translate(lines, **options), strict=True):
        for hypothesis in result.hypotheses:
            expected = teacher_forced(network, info, line, hypothesis.tokens)[: len(hypothesis.token_log_probs)]
            assert hypothesis.token_log_probs == pytest.approx(expected.tolist(), abs=2e-4 if device == "cpu" else 2e-2)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_batches_padding_and_order_change_nothing(name, batch_size):
    lines, options = random_lines(64), {"B": 3, "n_best": 3, "alpha": 2}
    expected = dict(zip(lines, tokens_of(random_translator(name).translate(lines, **options)), strict=True))
    random.Random(batch_size).shuffle(lines)
    results = random_translator(name, batch_size=batch_size).translate(lines, **options)
    assert tokens_of(results) == [expected[line] for line in lines]


def test_best_first_equals_competing(name):
    translator, lines = random_translator(name), random_lines(20)
    beam = translator.translate(lines, rule="competing", alpha=0, n_best=2)
    assert tokens_of(translator.translate(lines, algorithm="best_first", n_best=2)) == tokens_of(beam)


def test_attention_sums_to_one_over_the_source_alone(name):
    translator, lines = random_translator(name), random_lines(6)
    for line, result in zip(lines, translator.translate(lines, attention=True, beta=0.2), strict=True):
        attention = torch.tensor(result.hypotheses[0].attention)
        assert attention.shape[1] == len(line.split()) + 1
        torch.testing.assert_close(attention.sum(1), torch.ones(len(attention)))
        assert tokens_of([result]) == tokens_of(translator.translate([line], beta=0.2))


def test_one_translator_serves_several_threads(name):
    translator, jobs = random_translator(name), [random_lines(count, seed=count) for count in (1, 30, 2, 40, 25, 3)]
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(translator.translate, jobs))
    assert [tokens_of(results) for results in together] == [tokens_of(translator.translate(job)) for job in jobs]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == threads


@pytest.mark.parametrize("algorithm", ["beam", "best_first"])
def test_a_model_ensembled_with_itself_is_that_model(name, algorithm):
    single, lines = random_translator(name), random_lines(12)
    double = Translator(Ensemble([single.model, single.model]), Digits(), single.info)
    ours, theirs = (translator.translate(lines, algorithm=algorithm) for translator in (double, single))
    assert tokens_of(ours) == tokens_of(theirs)
    assert [r.hypotheses[0].score for r in ours] == pytest.approx([r.hypotheses[0].score for r in theirs], abs=1e-4)


def test_an_ensemble_of_architectures_averages_probabilities(name):
    (first, info), (second, _) = random_network(name), random_network("gru", seed=1)
    (result,) = Translator(Ensemble([first, second]), Digits(), info).translate(["5 6 7"], min_len=3)
    best = result.hypotheses[0]
    mean = sum(teacher_forced(network, info, "5 6 7", best.tokens).exp() for network in (first, second)) / 2
    assert best.token_log_probs == pytest.approx(mean.log().tolist()[: len(best.token_log_probs)], abs=1e-4)
