"""A user's terms, several end tokens, banned words and wide beams."""

import math
import re
from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation import simulated_gpu
from engine import ModelInfo, Term, Translator, WidebeamError
from engine.runtime.memory_planner import GPU_CONFIG
from engine.search import scoring
from tests.support.helpers import (
    alphas,
    assert_answers,
    hash_models,
    hub_translator,
    random_lines,
    random_network,
    sources,
    spelt,
    tokens_of,
)
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import Digits, HashModel, brute_force, plain_search, power


@dataclass(frozen=True)
class EverySecondOne(Term):
    """Adds to token 1 whenever the source and the output so far have an odd number of ones."""

    bonus: float
    max_gain: float = math.inf
    capturable: bool = False
    state_size = 1

    def start(self, request):
        return [list(request.source).count(1)]

    def advance(self, state, tokens):
        return state + (tokens == 1)[:, :, None]

    def apply(self, scores, beam):
        scores[:, :, 1] += self.bonus * (beam.state[:, :, 0] % 2)

    def gains(self, model, source):
        def gains(prefix):
            odd = (source + prefix).count(1) % 2
            return [p + self.bonus * odd * (t == 1) for t, p in enumerate(model.log_probs(source, prefix))]

        return gains


@given(hash_models(), sources, st.integers(1, 4), alphas, st.sampled_from([-2, 1, 5]), st.booleans(), st.booleans())
@settings(max_examples=150)
def test_a_term_that_raises_scores_never_makes_the_stop_too_early(model, source, B, alpha, bonus, bounded, competing):
    term, rule = EverySecondOne(bonus, max(bonus, 0) if bounded else math.inf), "competing" if competing else "classic"
    (result,) = model.translator().translate(spelt([source]), terms=[term], B=B, alpha=alpha, max_len=6, rule=rule)
    assert_answers(result, plain_search(term.gains(model, source), B, 6, power(alpha), rule)[0][:1])
    best = result.hypotheses[0]
    assert best.log_prob == pytest.approx(model.log_prob(source, best.tokens + [0] * (best.end == 0)), abs=1e-4)


@given(hash_models(4), sources)
def test_exact_search_follows_a_terms_state(model, source):
    term = EverySecondOne(-1.5, 0)
    (result,) = model.translator().translate(spelt([source]), terms=[term], algorithm="exact", max_len=4, B=1)
    assert_answers(result, brute_force(term.gains(model, source), model.size, 4, power(0))[:1])


@pytest.mark.parametrize("capturable", [False, True])
def test_a_term_is_captured_only_if_it_says_so_and_equal_terms_share_their_graphs(capturable):
    (network, info), lines = random_network("transformer"), random_lines(5)
    info = replace(info, max_source=16)
    expected = Translator(network, Digits(), info).translate(lines, B=3, terms=[EverySecondOne(3, 3)])
    with simulated_gpu(replace(GPU_CONFIG, max_rows=9, max_blocks=600)) as counts:
        translator = Translator(network, Digits(), info)
        for _ in range(2):
            results = translator.translate(lines, B=3, terms=[EverySecondOne(3, 3, capturable)])
            assert tokens_of(results) == tokens_of(expected)
    assert (bool(counts.captures), counts.buffers) == (capturable, 2)


def test_a_terms_error_reaches_its_caller_alone():
    class Broken(Term):
        def apply(self, scores, beam):
            raise KeyError("mine")

    translator = HashModel(5).translator()
    with pytest.raises(KeyError, match="mine"):
        translator.translate(["1"], terms=[Broken()])
    assert translator.translate(["1"])[0].hypotheses
    for options, cause in [
        ({"terms": [Broken]}, "instances of engine.Term"),
        ({"terms": [print]}, "instances of engine.Term"),
        ({"terms": [Broken()], "algorithm": "exact"}, "max_gain = 0"),
        ({"end_tokens": []}, "must end in a token"),
        ({"end_tokens": [5]}, "beam.end_tokens"),
    ]:
        with pytest.raises(WidebeamError, match=cause):
            translator.translate(["1"], **options)


@given(st.integers(0, 999), sources, alphas, st.sampled_from([{"B": 200}, {"B": 2, "algorithm": "exact"}]))
def test_several_end_tokens_against_every_output(seed, source, alpha, options):
    model, bodies = HashModel(4, seed), [[]]
    for body in bodies:
        bodies += [[*body, token] for token in (0, 2) if len(body) < 3]
    score, body, end = max(
        (model.log_prob(source, [*b, e]) / (len(b) + 1) ** alpha, b, e) for b in bodies for e in (1, 3)
    )
    (result,) = model.translator().translate(spelt([source]), end_tokens=[3, 1], alpha=alpha, max_len=3, **options)
    assert_answers(result, [(body, score)])
    assert result.hypotheses[0].end == end


@pytest.mark.parametrize(("size", "B"), [(3, 40), (64, 33), (150, 70), (200, 300), (20, 1024)])
@pytest.mark.parametrize("rule", ["classic", "competing"])
def test_a_wide_beam_equals_the_plain_search(size, B, rule):
    model = HashModel(size, eos_bias=2.0)
    (result,) = model.translator().translate(["1"], rule=rule, B=B, n_best=B // 4, max_len=3)
    expected, _ = plain_search(lambda prefix: model.log_probs((1,), prefix), B, 3, power(0.7), rule)
    assert_answers(result, expected[: B // 4])


@given(
    st.builds(HashModel, st.sampled_from([5, 70]), st.integers(0, 99), st.just(2.0)),
    st.sampled_from(["classic", "competing", "transformers", "ctranslate2"]),
    st.fixed_dictionaries(
        {"B": st.integers(2, 5)},
        optional={
            "min_len": st.just(2),
            "forced_first": st.just(1),
            "forced_last": st.just(0),
            "renormalize": st.just(True),
            "repetition_penalty": st.just(1.5),
            "end_tokens": st.just([0, 3]),
            "prune_margin": st.just(2),
            "target_prefix": st.just(["2 ", None]),
        },
    ),
)
def test_finding_all_beams_best_together_equals_finding_each_beams_own(model, rule, options):
    options |= {"rule": rule, "n_best": 2, "max_len": 5}
    dense = model.translator().translate(["1", "2 3"], **options)
    with patch.object(scoring, "WIDEST_DENSE", 0):
        assert model.translator().translate(["1", "2 3"], **options) == dense


class Syllables:
    """A vocabulary in which most words have several spellings."""

    unk, parts = None, ("", " ", "a", "b", "ab", " a", " b", " ab", ",", "b,", ",a")

    def encode(self, texts, target=False):
        return [[self.parts.index(letter) for letter in text] for text in texts]

    def decode(self, sequences):
        return ["".join(self.parts[token] for token in sequence) for sequence in sequences]


def has_word(text, word):
    return bool(re.search(rf"(?<![ab]){word}(?![ab])", text))


@given(st.integers(0, 999), st.sampled_from(["ab", "a", "bab", "a b"]))
@settings(max_examples=8)
def test_a_banned_word_is_banned_in_every_spelling_and_nothing_else_is(seed, word):
    model, vocabulary = HashModel(11, seed), Syllables()
    translator = Translator(model, vocabulary, ModelInfo(11, 0, 0), workers=1)
    everything = brute_force(lambda prefix: model.log_probs((2,), prefix), 11, 3, power(1))
    expected = [each for each in everything if not has_word(vocabulary.decode([each[0]])[0], word)]
    (result,) = translator.translate(["a"], banned_sequences=[word], B=1200, n_best=1200, max_len=3, forced_last=0)
    assert sorted(tokens_of([result])[0]) == sorted(tokens for tokens, _ in expected)
    for options in ({"B": 1}, {"algorithm": "sample", "B": 9}, {"rule": "transformers", "B": 4, "n_best": 4}):
        (result,) = translator.translate(["a"], banned_tokens=[word], max_len=8, min_len=6, **options)
        assert not any(has_word(each.text, word) for each in result.hypotheses)


@pytest.mark.pretrained
def test_a_banned_word_gives_way_to_another():
    translator = hub_translator("google-t5/t5-small", task="translation_en_to_de")
    free, banned = (translator.translate(["The car is red."], banned_tokens=words)[0].text for words in ([], ["Auto"]))
    assert "Auto " in free and "Auto " not in banned and banned.endswith("ist rot.")


def test_a_term_sees_each_hypothesis_and_its_history():
    class NoRising(Term):
        def apply(self, scores, beam):
            last = beam.history.gather(2, beam.newest[:, None].expand(-1, scores.shape[1], 1))
            scores.masked_fill_((torch.arange(scores.shape[2]) > last) & (last >= 0), -math.inf)

    for each in HashModel(9).translator().translate(["1"], terms=[NoRising()], n_best=5, min_len=4)[0].hypotheses:
        assert each.tokens == sorted(each.tokens, reverse=True) and len(each.tokens) >= 4
