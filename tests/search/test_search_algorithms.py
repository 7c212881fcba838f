"""GNMT scoring, MMI, best-first and exact search."""

import math
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import alphas, assert_answers, batches, hash_models, sources, spelt, tokens_of
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import EOS, HashModel, brute_force, plain_search, power

rules = st.sampled_from(["classic", "competing"])
rewards = st.sampled_from([0, 0.7, -0.4])


def gnmt(model, source, alpha, beta, reward):
    def rank(total, tokens):
        received = map(sum, zip(*(model.weights(source, tokens[:i]) for i in range(len(tokens))), strict=True))
        coverage = sum(math.log(max(min(weight, 1), 1e-10)) for weight in received)
        return total / ((5 + len(tokens)) / 6) ** alpha + beta * coverage + reward * len(tokens)

    return rank


@given(hash_models(), batches, rules, st.integers(2, 5), alphas, st.sampled_from([0, 0.2, 2]), rewards)
def test_gnmt_scoring_stops_early_with_the_answer_of_a_full_search(model, batch, rule, B, alpha, beta, reward):
    options = {"length_penalty": "gnmt", "alpha": alpha, "beta": beta, "length_reward": reward}
    results = model.translator().translate(spelt(batch), rule=rule, B=B, n_best=2, max_len=10, **options)
    for source, result in zip(batch, results, strict=True):
        answers, _ = plain_search(
            partial(model.log_probs, source), B, 10, gnmt(model, source, alpha, beta, reward), rule
        )
        assert_answers(result, answers[:2])


@given(hash_models(4), sources, alphas)
def test_gnmt_with_a_wide_beam_equals_brute_force(model, source, alpha):
    options = {"length_penalty": "gnmt", "alpha": alpha, "beta": 0.5, "max_len": 3}
    (result,) = model.translator().translate(spelt([source]), B=128, n_best=4, **options)
    assert_answers(
        result, brute_force(partial(model.log_probs, source), model.size, 3, gnmt(model, source, alpha, 0.5, 0))[:4]
    )


@given(hash_models(), batches, rules)
def test_hypotheses_return_their_own_attention(model, batch, rule):
    results = model.translator().translate(spelt(batch), rule=rule, B=3, n_best=3, attention=True)
    for source, result in zip(batch, results, strict=True):
        for hypothesis in result.hypotheses:
            assert len(hypothesis.attention) == len(hypothesis.token_log_probs)
            for step, row in enumerate(hypothesis.attention):
                assert row == pytest.approx(model.weights(source, tuple(hypothesis.tokens[:step])), abs=1e-6)


@given(hash_models(), sources, rules, st.sampled_from([0.3, 1.5]))
def test_pruning_by_a_margin(model, source, rule, margin):
    (result,) = model.translator().translate(spelt([source]), rule=rule, B=5, n_best=3, max_len=8, prune_margin=margin)
    assert_answers(result, plain_search(partial(model.log_probs, source), 5, 8, power(0.7), rule, margin)[0][:3])


@given(
    hash_models(4),
    batches,
    rules,
    st.sampled_from([2, 128]),
    alphas,
    st.sampled_from([None, 1, 3]),
    st.sampled_from([0.4, 2]),
)
def test_anti_lm(model, batch, rule, B, alpha, steps, weight):
    language, max_len = HashModel(model.size, seed=-1), 3 if B == 128 else 9
    options = {"anti_lm_weight": weight, "anti_lm_steps": steps, "max_len": max_len, "alpha": alpha}
    results = model.translator(anti_lm=language).translate(spelt(batch), rule=rule, B=B, **options)

    def gains(source, prefix):
        share = weight if steps is None or len(prefix) < steps else 0
        return [
            a - share * b
            for a, b in zip(model.log_probs(source, prefix), language.log_probs((EOS,), prefix), strict=True)
        ]

    for source, result in zip(batch, results, strict=True):
        if B == 128:
            assert_answers(result, brute_force(partial(gains, source), model.size, max_len, power(alpha))[:1])
        else:
            assert_answers(result, plain_search(partial(gains, source), B, max_len, power(alpha), rule)[0][:1])


@given(st.integers(0, 99), st.sampled_from([0.2, 0.9]))
def test_bidirectional_reranking_with_a_wide_beam_equals_brute_force(seed, weight):
    model, reverse = HashModel(3, seed), HashModel(3, seed + 100)
    options = {"B": 32, "n_best": 3, "min_len": 1, "max_len": 3, "reverse_weight": weight}
    (result,) = model.translator(reverse=reverse.translator()).translate(["2 1"], **options)

    def rank(total, tokens):
        return (1 - weight) * total + weight * reverse.log_prob(tokens[:-1], (2, 1, EOS)) if tokens[:-1] else -math.inf

    assert_answers(result, brute_force(partial(model.log_probs, (2, 1)), 3, 3, rank)[:3])


constraints = st.sampled_from([{}, {"min_len": 1, "forced_first": 1}, {"no_repeat_ngram": 2}, {"forced_last": EOS}])


@given(hash_models(), batches, st.integers(1, 8), st.integers(1, 8), st.integers(1, 3), constraints)
def test_best_first_equals_competing_for_fewer_evaluations(model, batch, B, max_len, n_best, options):
    options = {**options, "B": B, "max_len": max_len, "n_best": min(n_best, B)}
    beam = model.translator().translate(spelt(batch), rule="competing", alpha=0, **options)
    best_first = model.translator().translate(spelt(batch), algorithm="best_first", **options)
    for ours, theirs in zip(best_first, beam, strict=True):
        assert_answers(ours, [(h.tokens, h.score) for h in theirs.hypotheses])
        assert ours.flags == theirs.flags
        assert ours.evaluations <= theirs.evaluations


@given(hash_models(4), batches, alphas, st.sampled_from(["power", "gnmt"]), rewards, st.integers(0, 2))
def test_exact_search_equals_enumeration(model, batch, alpha, penalty, reward, min_len):
    options = {"alpha": alpha, "length_penalty": penalty, "length_reward": reward, "min_len": min_len, "max_len": 4}
    results = model.translator().translate(spelt(batch), algorithm="exact", B=1, **options)

    def rank(total, tokens):
        length = len(tokens)
        return total / (length if penalty == "power" else (5 + length) / 6) ** alpha + reward * length

    for source, result in zip(batch, results, strict=True):
        answers = brute_force(partial(model.log_probs, source), model.size, 4, rank)
        assert_answers(result, [answer for answer in answers if len(answer[0]) >= min_len][:1])
        assert result.proven is True


@given(st.integers(0, 99), st.integers(1, 60))
def test_exact_search_keeps_to_its_budget_and_claims_only_what_it_proved(seed, budget):
    model, options = HashModel(4, seed, eos_bias=-1.0), {"B": 1, "alpha": 0.6, "max_len": 4}
    (beam,) = model.translator().translate(["1"], **options)
    (result,) = model.translator().translate(["1"], algorithm="exact", node_budget=budget, **options)
    assert result.evaluations <= beam.evaluations + budget
    assert ("unproven" in result.flags) == (not result.proven)
    if result.proven:
        assert tokens_of([result]) == [[brute_force(partial(model.log_probs, (1,)), 4, 4, power(0.6))[0][0]]]
