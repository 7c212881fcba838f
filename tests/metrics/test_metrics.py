"""Our scores against sacrebleu's, and against published ones."""

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.significance import PairedTest

from engine import WidebeamError, corpus_bleu, sentence_bleu
from engine.io.files import read_lines
from engine.metrics.choice import choose
from engine.metrics.metric import MetricSettings, Texts
from engine.metrics.pairwise import pairwise_bleu, pairwise_chrf
from engine.metrics.significance import Bootstrap
from tests.support.helpers import corpus_file

words = st.sampled_from(["the", "The", "cat", "on", "a", "mat.", "1,5", "&amp;", "x-y", "東京", "\t", "é"])
texts = st.lists(words, max_size=9).map(" ".join)
corpora = st.integers(2, 4).flatmap(lambda sets: st.lists(st.tuples(*[texts] * sets), min_size=1, max_size=6))


def without_blanks(references):
    """One sentence's references, as sacrebleu wants the absent ones marked."""
    return [text if text.strip() else None for text in references] if "".join(references).strip() else references


@given(corpora, st.sampled_from(["13a", "intl", "zh", "char", "none"]), st.sampled_from(["exp", "none"]), st.booleans())
def test_corpus_bleu_equals_sacrebleu(rows, tokenize, smooth, lowercase):
    hypotheses, *references = map(list, zip(*rows, strict=True))
    ours = corpus_bleu(hypotheses, references, tokenize=tokenize, smooth=smooth, lowercase=lowercase)
    references = list(zip(*(without_blanks(row[1:]) for row in rows), strict=True))
    theirs = sacrebleu.corpus_bleu(hypotheses, references, smooth, tokenize=tokenize, lowercase=lowercase)
    assert [ours.score, ours.brevity_penalty, *ours.precisions] == pytest.approx(
        [theirs.score, theirs.bp, *theirs.precisions], abs=1e-9
    )
    assert (ours.matches, ours.totals, ours.reference_length) == (theirs.counts, theirs.totals, theirs.ref_len)


@given(texts, st.lists(texts, min_size=1, max_size=3), st.sampled_from(["exp", "none"]))
def test_sentence_bleu_equals_sacrebleu(hypothesis, references, smooth):
    theirs = sacrebleu.sentence_bleu(
        hypothesis, [text for text in references if text.strip()] or [""], smooth, use_effective_order=smooth == "exp"
    )
    assert sentence_bleu(hypothesis, references, smooth=smooth).score == pytest.approx(theirs.score, abs=1e-9)


def test_the_papers_examples():
    references = ["the cat is on the mat", "there is a cat on the mat"]
    assert sentence_bleu("the " * 7, references, smooth="none").precisions[0] == pytest.approx(100 * 2 / 7)
    score = sentence_bleu(
        ["the", "cat", "the", "cat", "on", "the", "mat"], [text.split() for text in references], smooth="none"
    )
    assert (score.matches[1], score.totals[1]) == (4, 6)


def test_token_lists_are_not_tokenised():
    assert corpus_bleu([[1, 2, 3, 4]], [[[1, 2, 3, 4]]]).score == pytest.approx(100)
    assert corpus_bleu([["a.", "b"]], [[["a", ".", "b"]]]).matches[0] == 1


@pytest.mark.parametrize(
    ("pair", "system", "sets", "expected"),
    [
        ("en-de", "Online-B", "A", 38.36852355513645),
        ("en-de", "Online-B", "AB", 52.315299704513926),
        ("en-de", "OpenNMT", "AB", 48.39941920323298),
        ("en-zh", "Online-B", "A", 49.10387901409546),
        ("en-ja", "Online-B", "A", 41.16595931964286),
    ],
)
def test_wmt22s_published_scores(pair, system, sets, expected):
    def lines(kind):
        return read_lines(corpus_file(f"wmt22/{pair}.{kind}.{pair[3:]}"))

    score = corpus_bleu(lines(f"hyp.{system}"), [lines(f"ref.{name}") for name in sets], target_lang=pair[3:])
    assert score.score == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("hypotheses", "references", "message"),
    [
        (["a", "b"], [["a"]], "2 in the hypotheses, but 1 in reference set 1"),
        (["a", "b", "c"], [["a", "x"], ["b", "y"], ["c", "z"]], "one list per set"),
        (["a", "b"], ["a", "b"], "one string"),
        ("ab", [["a", "b"]], "one string"),
        ([], [[]], "nothing to score"),
        (["a", "b"], [["a", None], ["a", None]], "sentence 2 has no reference"),
        ([None], [["a"]], "not NoneType"),
    ],
)
def test_misshapen_input_is_refused(hypotheses, references, message):
    with pytest.raises(WidebeamError, match=message):
        corpus_bleu(hypotheses, references)


@given(st.lists(texts, min_size=1, max_size=5))
def test_pairwise_utilities_equal_sacrebleu(candidates):
    for ours, theirs in [
        (pairwise_chrf(candidates), sacrebleu.sentence_chrf),
        (pairwise_bleu(candidates), sacrebleu.sentence_bleu),
    ]:
        expected = [[theirs(a, [b]).score for b in candidates] for a in candidates]
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-9)


def test_intervals_and_paired_tests_equal_sacrebleus():
    rng = np.random.default_rng(0)
    gold = rng.integers(30, size=(150, 12))
    references, *systems = (
        [" ".join(map(str, row)) for row in np.where(rng.random(gold.shape) < noise, 99, gold)]
        for noise in (0, 0.2, 0.21, 0.22, 0.4)
    )
    bleu = choose(MetricSettings(), Texts(references, [references]))
    ours = Bootstrap([bleu.statistics(system) for system in [*systems, systems[0]]], bleu)
    test = PairedTest(list(zip("abcd", systems, strict=True)), {"BLEU": sacrebleu.BLEU()}, [references], test_type="bs")
    for index, theirs in enumerate(test()[1]["BLEU"]):
        low, high = ours.interval(index)
        assert (high - low) / 2 == pytest.approx(theirs.ci, abs=1e-3)
        assert index == 0 or ours.p_value(index, 0) == pytest.approx(theirs.p_value, abs=0.002)
    assert ours.p_value(4, 0) == 1  # a system against itself
