"""Required terms, diverse search, sampling and minimum Bayes risk."""

import math
from collections import Counter
from functools import partial

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import alphas, assert_answers, batches, hash_models, sources, spelt, tokens_of
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import EOS, HashModel, brute_force, power

phrases = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=3), max_size=3)
rules = st.sampled_from(["classic", "transformers", "ctranslate2"])


@given(st.integers(0, 99), sources, phrases, alphas)
def test_required_terms_with_a_wide_beam_equal_brute_force(seed, source, required, alpha):
    model, terms = HashModel(3, seed), spelt(required)
    (result,) = model.translator().translate(spelt([source]), required=[terms], B=96, alpha=alpha, max_len=5)
    answers = brute_force(partial(model.log_probs, source), 3, 5, power(alpha))
    if answers := [answer for answer in answers if all(term in spelt([answer[0]])[0] for term in terms)]:
        assert_answers(result, answers[:1])
    assert ("missing_term" in result.flags) == (not answers) == bool(result.missing_terms)


@given(st.integers(0, 99), st.lists(st.tuples(sources, phrases), min_size=1, max_size=4), rules, st.integers(1, 5))
def test_any_beam_places_every_term_whatever_its_neighbours_need(seed, batch, rule, B):
    translator = HashModel(8, seed, eos_bias=2.0).translator()
    lines, required = spelt(source for source, _ in batch), [spelt(terms) for _, terms in batch]
    results = translator.translate(lines, required=required, rule=rule, B=B)
    for line, terms, result in zip(lines, required, results, strict=True):
        assert all(term in result.text for term in terms)
        assert [result] == translator.translate([line], required=[terms], rule=rule, B=B)


def plain_diverse(gains, groups, width, penalty, max_len, rank):
    beams, finished = [[((), 0.0)] for _ in range(groups)], [[] for _ in range(groups)]
    for _ in range(max_len + 1):
        chosen = Counter()
        for group, beam in enumerate(beams):
            candidates = [
                ((*tokens, t), total + gain) for tokens, total in beam for t, gain in enumerate(gains(tokens))
            ]
            taken = sorted(candidates, key=lambda item: penalty * chosen[item[0][-1]] - item[1])[:width]
            chosen.update(tokens[-1] for tokens, _ in taken)
            finished[group] += [(tokens[:-1], rank(total, tokens)) for tokens, total in taken if tokens[-1] == EOS]
            beams[group] = [item for item in taken if item[0][-1] != EOS]
    best = {answer for group in finished for answer in sorted(group, key=lambda a: -a[1])[:width]}
    return all(finished), [(list(tokens), score) for tokens, score in sorted(best, key=lambda a: -a[1])]


@given(hash_models(), batches, st.integers(1, 3), st.integers(1, 3), st.sampled_from([0, 0.5, 5]), alphas)
def test_diverse_search_equals_a_plain_one(model, batch, groups, width, penalty, alpha):
    options = {"B": groups * width, "n_best": groups * width, "groups": groups, "diversity": penalty, "alpha": alpha}
    for source, result in zip(batch, model.translator().translate(spelt(batch), max_len=9, **options), strict=True):
        all_ended, answers = plain_diverse(partial(model.log_probs, source), groups, width, penalty, 9, power(alpha))
        if all_ended:
            assert_answers(result, answers)


@given(hash_models(), batches, st.sampled_from(["classic", "competing", "transformers", "ctranslate2"]))
def test_one_group_and_groups_without_a_penalty_equal_plain_search(model, batch, rule):
    translate = partial(model.translator().translate, spelt(batch), rule=rule, n_best=3)
    assert translate(B=3, groups=1, diversity=9) == translate(B=3) == translate(B=6, groups=2, diversity=0)


def warped(log_probs, temperature=1.0, top_k=0, top_p=1.0, epsilon=0.0):
    def scaled(pairs):
        return [(token, weight / sum(w for _, w in pairs)) for token, weight in pairs]

    pairs = sorted(enumerate(math.exp(p / temperature) for p in log_probs), key=lambda pair: -pair[1])
    pairs = scaled(pairs[: top_k or None])
    pairs = scaled([pair for i, pair in enumerate(pairs) if sum(w for _, w in pairs[:i]) < top_p])
    return dict(scaled([pair for i, pair in enumerate(pairs) if i == 0 or pair[1] >= epsilon]))


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 2},
        {"top_p": 0.8},
        {"epsilon": 0.02},
        {"temperature": 2, "top_k": 3, "top_p": 0.9, "epsilon": 0.1},
    ],
)
def test_sample_frequencies_match_the_distribution(size, options):
    model, count, depth = HashModel(size, seed=3, spread=1.5), 4000, 2 if size == 4 else 1
    (result,) = model.translator().translate(["1"], algorithm="sample", B=count, max_len=depth, **options)
    seen = Counter(tuple([*h.tokens, EOS][:depth]) for h in result.hypotheses)
    expected = {(): 1.0}
    for _ in range(depth):
        ended = {prefix: p for prefix, p in expected.items() if prefix[-1:] == (EOS,)}
        live = expected.keys() - ended.keys()
        expected = ended | {
            (*prefix, token): expected[prefix] * p
            for prefix in live
            for token, p in warped(model.log_probs((1,), prefix), **options).items()
        }
    assert seen.total() == count and set(seen) <= set(expected)
    chi_square = sum((seen[key] - count * p) ** 2 / max(count * p, 1) for key, p in expected.items())
    assert chi_square < len(expected) + 4.5 * math.sqrt(2 * len(expected))


@given(hash_models(), st.lists(sources, min_size=2, max_size=5), st.integers(0, 9))
def test_a_seed_gives_a_sentence_the_same_samples_in_any_batch(model, batch, seed):
    translate = partial(model.translator().translate, algorithm="sample", seed=seed, top_p=0.95)
    together = translate(spelt(batch), B=4)
    assert together == [translate([line], B=4)[0] for line in spelt(batch)]
    assert [result.text for result in together] == [result.text for result in translate(spelt(batch))]


def test_another_seed_gives_other_samples():
    translate = partial(HashModel(9).translator().translate, ["1"], algorithm="sample", B=8)
    assert tokens_of(translate(seed=1)) != tokens_of(translate(seed=2))


@pytest.mark.parametrize("algorithm", ["beam", "sample"])
@pytest.mark.parametrize(("utility", "theirs"), [("chrf", sacrebleu.sentence_chrf), ("bleu", sacrebleu.sentence_bleu)])
def test_mbr_picks_the_candidate_that_sacrebleu_would(algorithm, utility, theirs):
    translate = partial(HashModel(5, eos_bias=-1).translator().translate, ["1", "2 3"], algorithm=algorithm, B=8)
    for candidates, chosen in zip(translate(n_best=8), translate(mbr=utility), strict=True):
        texts = [h.text for h in candidates.hypotheses]
        gains = [sum(theirs(text, [other]).score for other in texts) / len(texts) for text in texts]
        assert len(chosen.hypotheses) == 1
        assert chosen.hypotheses[0].score == pytest.approx(max(gains)) == gains[texts.index(chosen.text)]
