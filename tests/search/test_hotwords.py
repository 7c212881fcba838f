"""The hotwords term against a plain count of phrases, and what it does for text."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine import WidebeamError
from engine.datasets.hotwords import read
from engine.search.hotwords import Hotwords
from engine.search.state import Prefixes
from engine.tokenization.token_bytes import Ending
from tests.support.helpers import random_lines, random_translator
from tests.support.oracles import EOS, HashModel

# Token 0 is EOS, 1 and 2 start words, 3 and 4 carry one on, and 5 is an opening bracket.
GAP = len(Ending)
KINDS = np.array(
    [GAP + Ending.NONE, GAP + Ending.WORD, GAP + Ending.WORD, Ending.WORD, Ending.WORD, GAP + Ending.OPENING]
)
words = st.lists(st.integers(1, 5), min_size=1, max_size=4)


def gains_along(term, tokens):
    state = torch.tensor([[term.start(None)]])
    for token in tokens:
        scores = torch.zeros(1, 1, len(KINDS))
        term.apply(scores, Prefixes(**dict.fromkeys(Prefixes.__annotations__) | {"state": state}))
        yield float(scores[0, 0, token])
        state = term.advance(state, torch.tensor([[token]]))


def tokens_in_phrases(phrases, output):
    """Follow the phrases as far as any goes. The longest that ended with its word counts. Then start again.

    A phrase does not count if it was also the last phrase, and that ended fewer than four tokens ago.
    """
    count = at = 0
    last_phrase, last_end = None, 0
    while output[at]:
        if output[at] in (3, 4) and at and output[at - 1] != 5:
            at += 1
            continue
        sizes = (size for size in itertools.count(1) if not any(p[:size] == output[at : at + size] for p in phrases))
        reach = next(sizes) - 1
        whole = [p for p in phrases if p == output[at : at + len(p)] and output[at + len(p)] not in (3, 4)]
        phrase = max(whole, key=len, default=[])
        if phrase and len(phrase) == reach:
            is_repeat = phrase == last_phrase and at - last_end < 4
            last_phrase, last_end = phrase, at + reach
            phrase = max((p for p in whole if p != phrase), key=len, default=[]) if is_repeat else phrase
        count, at = count + min(len(phrase), 3), at + max(1, reach)
    return count


@given(st.lists(words, min_size=1, max_size=5), st.lists(st.integers(1, 5), max_size=3), st.data())
def test_an_output_keeps_the_bonus_only_for_whole_phrases(phrases, noise, data):
    parts = data.draw(st.lists(st.sampled_from([*phrases, *(p[:-1] for p in phrases), noise]), max_size=5))
    output, term = [*itertools.chain(*parts), 0], Hotwords(phrases, 2.0, KINDS, torch.device("cpu"))
    gains = list(gains_along(term, output))
    assert sum(gains) == pytest.approx(2 * tokens_in_phrases(phrases, output))
    assert max(gains) <= term.max_gain


@pytest.mark.parametrize("rule", ["classic", "transformers"])
def test_hotwords_steer_a_text_model_and_leave_its_log_probabilities_alone(rule):
    translator, lines = random_translator("transformer"), random_lines(8)
    plain, steered = (
        translator.translate(lines, rule=rule, B=24, hotwords=given, hotword_bonus=12) for given in ([], ["9 8 7"])
    )
    assert sum("9 8 7" in result.text for result in steered) > 2 + sum("9 8 7" in result.text for result in plain)
    ended = [(line, r.hypotheses[0]) for line, r in zip(lines, steered, strict=True) if r.hypotheses[0].end is not None]
    scores = translator.score([line for line, _ in ended], [found.tokens for _, found in ended])
    assert [found.log_prob for _, found in ended] == pytest.approx(scores, abs=1e-3)
    assert translator.translate(lines, rule=rule, B=24, hotwords=["9 8 7"], hotword_bonus=0) == plain


class ScriptedModel(HashModel):
    """Prefers any of tokens 1 to 8 and then EOS. Token 9 is less probable, but is then surely followed by 10."""

    def _log_probs(self, source, prefix):
        logits = [-30.0] * self.size
        if not prefix:
            logits[1:10] = [*(-token / 10 for token in range(1, 9)), -3.0]
        else:
            logits[10 if prefix[-1] == 9 else EOS] = 0.0
        return torch.tensor(logits).log_softmax(0).tolist()


@pytest.mark.parametrize("beam_width", [2, 5])
@pytest.mark.parametrize(("phrase", "expected"), [([9, 10], [9, 10]), ([9, 11], [1])])
def test_first_token_outside_the_beam_wins_only_with_its_phrase(beam_width, phrase, expected):
    model = ScriptedModel(12)
    term = Hotwords([phrase], 4.0, np.full(model.size, GAP + Ending.WORD), torch.device("cpu"))
    [best] = model.translator().translate(["1"], B=beam_width, alpha=0, terms=[term])[0].hypotheses
    assert best.tokens == expected
    assert best.score == pytest.approx(best.log_prob + 8 * (expected == phrase), abs=1e-4)


@pytest.mark.parametrize(("bonus", "blank_tokens"), [(2.0, []), (4.0, [9])])
def test_improbable_or_blank_first_token_is_not_boosted(bonus, blank_tokens):
    model = ScriptedModel(12)
    term = Hotwords([[9, 10]], bonus, np.full(model.size, GAP + Ending.WORD), torch.device("cpu"), blank_tokens)
    assert model.translator().translate(["1"], B=5, alpha=0, terms=[term])[0].hypotheses[0].tokens == [1]


@pytest.mark.parametrize("options", [{}, {"max_len": 3}, {"target_prefix": ["3"] * 12}, {"B": 40}])
def test_boosts_do_not_change_final_scores(options):
    """Every token but EOS starts a phrase, but no phrase can be continued, because token 7 is banned."""
    phrases = [[token, 7, 7] for token in range(1, 7)]
    term = Hotwords(phrases, 2.0, np.full(8, GAP + Ending.WORD), torch.device("cpu"))
    options = {"B": 4, "n_best": 4, "alpha": 0, "max_len": 8, "banned_tokens": [7], "terms": [term]} | options
    results = HashModel(8).translator().translate(["1" + " 2" * number for number in range(12)], **options)
    hypotheses = [hypothesis for result in results for hypothesis in result.hypotheses]
    assert [each.score for each in hypotheses] == pytest.approx([each.log_prob for each in hypotheses], abs=1e-4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_of_hotwords_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "names.txt").write_bytes("Lu\u0308beck \r\n\r\nPeter\xa0 Schoeffer\r\nLübeck".encode(encoding))
    assert read(tmp_path / "names.txt") == ("Lübeck", "Peter Schoeffer")


def test_bad_hotwords_are_refused(tmp_path):
    (tmp_path / "names.txt").write_bytes("Lübeck".encode("latin-1"))
    for hotwords, message in (
        (tmp_path / "names.txt", "save it as UTF-8"),
        ("Lübeck", "no file"),
        ([5], "must be text"),
    ):
        with pytest.raises(WidebeamError, match=message):
            read(hotwords)
    with pytest.raises(WidebeamError, match="hotwords raise scores"):
        random_translator("gru").translate(["5"], hotwords=["6"], algorithm="exact")


def test_translate_takes_hotwords(cli, toy, toy_text, tmp_path):
    (tmp_path / "in.txt").write_text(toy_text[0][0])
    word = next(word for line in toy_text[1] for word in line.split() if word not in toy_text[1][0] and word.isalpha())
    done = cli("translate", f"checkpoint={toy}", "input=in.txt", f"hotwords=[{word}]", "hotword_bonus=30")
    assert word.lower() in done.out.lower()
