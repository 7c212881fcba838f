"""The beam loop against a plain one-sentence search and brute force."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine import WidebeamError
from tests.support.helpers import alphas, assert_answers, batches, hash_models, sources, spelt, tokens_of
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import EOS, HashModel, brute_force, plain_search, power

rules = st.sampled_from(["classic", "competing"])
ALL_RULES = ["classic", "competing", "transformers", "ctranslate2"]


@given(hash_models(), batches, rules, st.integers(1, 8), alphas, st.integers(1, 12), st.integers(1, 3))
def test_equals_a_plain_search_run_to_the_cap(model, batch, rule, B, alpha, max_len, n_best):
    n_best = min(n_best, B)
    results = model.translator().translate(spelt(batch), rule=rule, B=B, alpha=alpha, max_len=max_len, n_best=n_best)
    for source, result in zip(batch, results, strict=True):
        answers, flagged = plain_search(partial(model.log_probs, source), B, max_len, power(alpha), rule)
        assert_answers(result, answers[:n_best])
        assert ("max_len" in result.flags) == flagged


@given(hash_models(), sources, st.integers(1, 5), alphas)
def test_n_best_all_returns_everything_that_finished(model, source, B, alpha):
    (result,) = model.translator().translate(spelt([source]), B=B, alpha=alpha, max_len=6, n_best="all")
    assert_answers(result, plain_search(partial(model.log_probs, source), B, 6, power(alpha))[0])


@given(hash_models(4), sources, rules, alphas, st.integers(1, 3))
def test_a_wide_beam_equals_brute_force(model, source, rule, alpha, max_len):
    (result,) = model.translator().translate(
        spelt([source]), rule=rule, B=128, n_best=128, alpha=alpha, max_len=max_len
    )
    assert_answers(result, brute_force(partial(model.log_probs, source), model.size, max_len, power(alpha)))


@pytest.mark.parametrize("rule", ALL_RULES)
def test_a_beam_wider_than_the_vocabulary_returns_no_junk(rule):
    (result,) = HashModel(4).translator().translate(["1"], rule=rule, B=16, n_best=16, max_len=2)
    assert len({tuple(h.tokens) for h in result.hypotheses}) == len(result.hypotheses)
    assert all(math.isfinite(h.score) for h in result.hypotheses)
    assert len(result.hypotheses) >= 4


@pytest.mark.parametrize("rule", ["classic", "competing"])
def test_a_vocabulary_of_4_with_16_beams_equals_brute_force(rule):
    model = HashModel(4)
    (result,) = model.translator().translate(["1"], rule=rule, B=16, n_best=16, max_len=1)
    assert_answers(result, brute_force(partial(model.log_probs, (1,)), 4, 1, power(0.7)))


@given(hash_models(), batches, st.sampled_from(ALL_RULES), st.integers(1, 5))
def test_log_prob_is_the_unmodified_models(model, batch, rule, B):
    translator = model.translator()
    options = {"repetition_penalty": 1.7, "min_len": 2, "renormalize": True, "forced_first": 1}
    results = translator.translate(spelt(batch), rule=rule, B=B, n_best=B, max_len=7, **options)
    for source, result in zip(batch, results, strict=True):
        for hypothesis in result.hypotheses:
            ended = len(hypothesis.token_log_probs) > len(hypothesis.tokens)
            assert hypothesis.log_prob == pytest.approx(
                model.log_prob(source, hypothesis.tokens + [EOS] * ended), abs=1e-4
            )
            assert hypothesis.log_prob == pytest.approx(sum(hypothesis.token_log_probs))
            if ended:
                assert translator.score(spelt([source]), [hypothesis.tokens]) == pytest.approx(
                    [hypothesis.log_prob], abs=1e-4
                )


@given(hash_models(), st.lists(sources, min_size=2, max_size=8), st.sampled_from(ALL_RULES), alphas, st.integers(1, 3))
def test_a_sentence_is_independent_of_its_batch_and_keeps_its_place(model, batch, rule, alpha, workers):
    options = {"rule": rule, "B": 4, "n_best": 3, "alpha": alpha}
    alone = [model.translator().translate([line], **options)[0] for line in spelt(batch)]
    assert model.translator(workers=workers, batch_size=3).translate(spelt(batch), **options) == alone


@given(hash_models(), sources, st.sampled_from(ALL_RULES), alphas)
def test_one_beam_is_greedy_under_every_rule(model, source, rule, alpha):
    prefix = ()
    while len(prefix) < 9 and prefix[-1:] != (EOS,):
        prefix += (max(range(model.size), key=model.log_probs(source, prefix).__getitem__),)
    (result,) = model.translator().translate(spelt([source]), rule=rule, B=1, alpha=alpha, max_len=9, min_len=0)
    assert result.hypotheses[0].tokens == [token for token in prefix if token != EOS]


@given(hash_models(), batches, st.sampled_from(ALL_RULES), st.integers(1, 5), st.sampled_from([1, 2]))
def test_one_search_serves_every_ranking(model, batch, rule, width, groups):
    rankings, options = (
        [(0, 0), (0.6, 0), (2, 0), (0, 0.3), (1, 1)],
        {"rule": rule, "B": width * groups, "groups": groups},
    )
    translator = model.translator()
    for (alpha, beta), shared in zip(
        rankings, translator.translate_ranked(spelt(batch), rankings, **options), strict=True
    ):
        separate = translator.translate(spelt(batch), alpha=alpha, beta=beta, **options)
        assert shared == separate
        assert [result.evaluations for result in shared] == [result.evaluations for result in separate]


def test_the_provable_stop_saves_work():
    model = HashModel(5, eos_bias=1.0)
    assert model.translator().translate(["1 2"], B=4, max_len=200)[0].evaluations == model.rows < 4 * 100


@pytest.mark.parametrize("rule", ALL_RULES)
def test_without_eos_each_sentence_ends_at_its_own_cap(rule):
    results = HashModel(9, eos_bias=-80).translator().translate(["1", "1 2 3 4 5"], rule=rule)
    assert [len(result.hypotheses[0].tokens) for result in results] == [12, 20]
    assert all("max_len" in result.flags for result in results)


def test_ties_go_to_the_earlier_beam_then_the_lower_token():
    (result,) = HashModel(4, spread=0).translator().translate(["1"], B=6, n_best=5, alpha=0, max_len=3, min_len=2)
    assert tokens_of([result]) == [[[1, 1], [1, 2], [1, 1, 1], [1, 1, 2]]]


@given(hash_models(), sources, rules, st.integers(1, 3), st.sampled_from([0.5, 1, 1.8]), st.integers(0, 3))
def test_bans_and_penalties(model, source, rule, ngram, penalty, min_len):
    last = model.size - 1

    def gains(prefix):
        seen = [prefix[i : i + ngram] for i in range(len(prefix) - ngram + 1)]
        for token, gain in enumerate(model.log_probs(source, prefix)):
            new = (*prefix, token)
            banned = (
                new[-ngram:] in seen or new[-2:] == (1, last) or token == 3 or (token == EOS and len(prefix) < min_len)
            )
            yield -math.inf if banned else gain * (penalty if token in prefix else 1)

    options = {"no_repeat_ngram": ngram, "repetition_penalty": penalty, "min_len": min_len, "rule": rule, "max_len": 7}
    options |= {"banned_sequences": [[1, last]], "banned_tokens": [3] * (model.size > 3)}
    (result,) = model.translator().translate(spelt([source]), B=3, n_best=2, alpha=0.6, **options)
    assert_answers(result, plain_search(gains, 3, 7, power(0.6), rule)[0][:2])


@pytest.mark.parametrize("rule", ALL_RULES)
def test_prefixes_of_mixed_lengths_each_get_distinct_continuations(rule):
    prefixes = ["", "3", "4 4 1 2", None]
    translator = HashModel(7, eos_bias=1.0).translator()
    results = translator.translate(["1", "2", "3 1", "4"], target_prefix=prefixes, rule=rule, B=4, n_best=4)
    for line, prefix, result in zip(["1", "2", "3 1", "4"], prefixes, results, strict=True):
        assert len({h.text for h in result.hypotheses}) == 4
        assert all(h.text.startswith(prefix or "") for h in result.hypotheses)
        assert [result] == translator.translate([line], target_prefix=[prefix], rule=rule, B=4, n_best=4)


@pytest.mark.parametrize("algorithm", ["beam", "best_first", "exact", "sample"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_is_an_error_and_never_text(algorithm, value):
    model = HashModel(5, eos_bias=-5)
    sound = model.log_probs
    model.log_probs = lambda source, prefix: [*sound(source, prefix)[:-1], value if len(prefix) == 2 else -1.0]
    with pytest.raises(WidebeamError, match="NaN"):
        model.translator().translate(["1", "2"], algorithm=algorithm)


def test_out_of_memory_halves_the_batch():
    model, sizes = HashModel(5), []
    lines, start = [str(n) for n in range(1, 12)], model.start
    expected = model.translator().translate(lines)

    def limited(sources, lengths, width):
        sizes.append(len(sources))
        if len(sources) > 3 or width > 5:
            raise torch.OutOfMemoryError
        return start(sources, lengths, width)

    model.start = limited
    assert model.translator().translate(lines) == expected
    assert sizes[:3] == [11, 5, 2]
    with pytest.raises(WidebeamError, match="out of memory on one sentence"):
        model.translator().translate(["1"], B=6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"B": 0}, "beam.B must be"),
        ({"B": 2.5}, "beam.B must be"),
        ({"B": True}, "beam.B must be"),
        ({"alpha": math.nan}, "beam.alpha must be"),
        ({"alpha": -1}, "beam.alpha must be"),
        ({"B": 2, "n_best": 3}, "more than beam.B"),
        ({"beams": 3}, "unknown option 'beams'"),
        ({"rule": "best"}, "beam.rule must be"),
        ({"min_len": 5, "max_len": 4}, "more than beam.max_len"),
        ({"max_len": 10_000}, "past this model's limit"),
        ({"banned_tokens": [99]}, "token id"),
        ({"patience": 2}, "needs beam.rule=ctranslate2"),
        ({"temperature": 0.5}, "needs beam.algorithm=sample"),
        ({"algorithm": "best_first", "alpha": 0.7}, "needs beam.alpha=0"),
        ({"algorithm": "exact", "beta": 0.2}, "needs beam.algorithm=beam"),
        ({"B": 5, "groups": 2}, "multiple"),
        ({"anti_lm_weight": 0.3}, "anti_lm=CHECKPOINT"),
        ({"required": [["1"]], "algorithm": "sample"}, "required terms"),
        ({"required": ["1"]}, "must be a list"),
        ({"target_prefix": ["1", "2"]}, "1 in lines, but 2 in target_prefix"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(WidebeamError, match=message):
        HashModel(4).translator().translate(["1"], **options)
