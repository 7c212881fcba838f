"""Outputs from a closed set, against scoring every entry and against a plain search."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine import Catalogue, Translator, WidebeamError
from tests.support.helpers import assert_answers, batches, hub_translator, spelt, tokens_of
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import EOS, HashModel, plain_search, power

models = st.builds(HashModel, st.just(6), st.integers(0, 999))
entry_lists = st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=12)


def ranked(model, source, entries, alpha):
    scores = {tuple(e): model.log_prob(source, [*e, EOS]) / (len(e) + 1) ** alpha for e in entries}
    return [(list(entry), score) for entry, score in sorted(scores.items(), key=lambda item: -item[1])]


@given(
    models, batches, entry_lists, st.sampled_from(["classic", "competing", "transformers"]), st.sampled_from([12, 50])
)
def test_a_beam_as_wide_as_the_set_scores_every_entry_once(model, batch, entries, rule, B):
    results = model.translator().translate(spelt(batch), allowed=entries, rule=rule, B=B, n_best=B, alpha=0.6)
    for source, result in zip(batch, results, strict=True):
        assert_answers(result, ranked(model, source, entries, 0.6))
        assert not result.flags
        for each in result.hypotheses:
            assert each.entry == entries.index(each.tokens)
            assert each.log_prob == pytest.approx(model.log_prob(source, [*each.tokens, EOS]), abs=1e-4)


@given(models, batches, entry_lists, st.integers(1, 4))
def test_a_narrow_beam_equals_a_plain_search_that_bans_the_rest(model, batch, entries, B):
    prefixes = {(*entry, EOS)[:end] for entry in entries for end in range(len(entry) + 2)}
    for source, result in zip(batch, model.translator().translate(spelt(batch), allowed=entries, B=B), strict=True):

        def gains(prefix, source=source):
            return [p if (*prefix, t) in prefixes else -math.inf for t, p in enumerate(model.log_probs(source, prefix))]

        assert_answers(result, plain_search(gains, B, 6, power(0.7))[0][:1])


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "exact"},
        {"algorithm": "best_first", "B": 12},
        {"algorithm": "sample", "B": 5},
        {"groups": 2, "B": 4, "n_best": 4},
        {"rule": "ctranslate2", "B": 3, "n_best": 3},
    ],
)
@given(models, entry_lists)
def test_every_search_stays_in_the_set(options, model, entries):
    (result,) = model.translator().translate(["1 2"], allowed=entries, **options)
    assert result.hypotheses
    for each in result.hypotheses:
        assert each.tokens in entries and each.log_prob == pytest.approx(
            model.log_prob((1, 2), [*each.tokens, EOS]), abs=1e-4
        )
    if options.get("algorithm") in ("exact", "best_first"):
        assert_answers(result, ranked(model, (1, 2), entries, 0)[:1])


def test_entries_of_one_length_may_end_at_the_cap_without_eos():
    model, codes = HashModel(9), np.random.default_rng(0).integers(1, 9, (60, 3))
    expected = sorted({tuple(code) for code in codes.tolist()}, key=lambda code: -model.log_prob((4,), code))
    for entries in (codes, torch.from_numpy(codes)):
        options = {"rule": "transformers", "B": 60, "n_best": 60, "max_len": 3}
        (result,) = model.translator().translate(["4"], allowed=Catalogue(entries), **options)
        assert [tuple(each.tokens) for each in result.hypotheses] == expected and not result.flags


def test_a_ban_that_strands_every_entry_gives_no_output():
    (result,) = HashModel(6).translator().translate(["1"], allowed=[[1, 2, 3]], banned_tokens=[3])
    assert (result.text, result.hypotheses, result.flags) == ("", [], ("empty_output",))


@pytest.mark.parametrize(
    ("entries", "options", "cause"),
    [
        ("one text", {}, "cannot read"),
        ([], {}, "must have 1 to"),
        ([[1], []], {}, "entry 2 of the catalogue has 0 tokens"),
        ([[1], "2"], {}, "all texts, or all lists"),
        (["1", [2]], {}, "entry 2 of the catalogue must be a string"),
        ([[1.5]], {}, "all texts, or all lists"),
        ([1, 2], {}, "all texts, or all lists"),
        ([[-1]], {}, "all texts, or all lists"),
        ([[6]], {}, "token id 6"),
        ([[1, 0]], {}, "end token 0"),
        (["1", " "], {}, r"can't spell .* \(entry 2\)"),
        ([[1, 2, 3]], {"max_len": 2}, "3 tokens, which is past beam.max_len=2"),
        ([[1]], {"required": [["1"]]}, "can't have required terms"),
        ([[1]], {"split_sentences": True}, "can't be split"),
    ],
)
def test_a_bad_catalogue_is_refused_with_the_cause(entries, options, cause):
    with pytest.raises(WidebeamError, match=cause):
        HashModel(6).translator().translate(["1"], allowed=entries, **options)


@pytest.mark.parametrize("family", ["bart", "nllb"])
def test_texts_follow_a_forced_first_token_and_come_back_as_typed(checkpoints, family):
    from tests.support import tiny

    translator = Translator.load(checkpoints(family), **tiny.LANGUAGES.get(family, {}))
    names = [*tiny.LINES[:3], tiny.LINES[0].split()[0]]
    (result,) = translator.translate([f"{tiny.LINES[5]}. {tiny.LINES[6]}"], allowed=names, B=6, n_best=6)
    assert sorted(each.text for each in result.hypotheses) == sorted(names)
    expected = translator.score([f"{tiny.LINES[5]}. {tiny.LINES[6]}"] * 4, [each.text for each in result.hypotheses])
    assert [each.log_prob for each in result.hypotheses] == pytest.approx(expected, abs=1e-3)


@pytest.mark.pretrained
def test_an_entry_that_cannot_be_spelt_is_named():
    with pytest.raises(WidebeamError, match=r"'東京' \(entry 2\)"):
        hub_translator("google-t5/t5-small", source_prefix="").translate(["Where?"], allowed=["Paris", "東京"])


def test_a_language_model_gets_a_space_before_an_entry_where_its_prompt_needs_one(tmp_path):
    from tests.support import tiny_lms

    tiny_lms.save("gpt2", tmp_path)
    translator, names = Translator.load(tmp_path), Catalogue(["cat", "old dog"])
    results = translator.translate(["it is", "it is:\n", 'it is "'], allowed=names, n_best=2)
    spellings = [sorted(translator.tokenizer.decode(each)) for each in tokens_of(results)]
    assert spellings == [[" cat", " old dog"], ["cat", "old dog"], ["cat", "old dog"]]
    assert all(each.text == names.texts[each.entry] for result in results for each in result.hypotheses)


def test_the_commands_take_a_file_of_entries(toy, toy_text, cli, tmp_path):
    sources, targets = (side[:6] for side in toy_text)
    (tmp_path / "in.txt").write_text("\n".join(sources))
    (tmp_path / "ref.txt").write_text("\n".join(targets))
    (tmp_path / "the names.txt").write_text("\ufeff" + " \r\n\r\n".join(targets * 2))
    keys = f"checkpoint={toy}", "allowed=the names.txt", "beam.B=9"
    done = cli("translate", *keys, "input=in.txt", "beam.n_best=9", "format=jsonl")
    records = [json.loads(line) for line in done.out.splitlines()]
    assert [sorted(each["text"] for each in record["hypotheses"]) for record in records] == [sorted(targets)] * 6
    assert cli("evaluate", *keys, "source=in.txt", "reference=ref.txt", "output=scores").code == 0
    assert (tmp_path / "scores/hypotheses.txt").read_text().splitlines() == [record["text"] for record in records]
    assert "no such file" in cli("translate", f"checkpoint={toy}", "allowed=nothing.txt", "input=in.txt").err
