"""Every family, rule and option against transformers and CTranslate2, on small random checkpoints."""

from dataclasses import replace
from functools import cache

import pytest

hf = pytest.importorskip("transformers")

import torch  # noqa: E402

from engine import Translator, export_m2m100  # noqa: E402
from tests.support import tiny  # noqa: E402
from tests.support.helpers import tokens_of  # noqa: E402
from tests.support.tiny import FAMILIES, LANGUAGES, LINES  # noqa: E402

COMMON = [
    {"B": 1},
    {"B": 4},
    {"B": 3, "alpha": 0, "n_best": 2},
    {"B": 5, "alpha": 2, "n_best": 5},
    {"B": 3, "alpha": -0.5},
    {"B": 3, "min_len": 9, "no_repeat_ngram": 2},
    {"B": 3, "min_len": 5, "no_repeat_ngram": 1},
    {"B": 3, "repetition_penalty": 1.6},
    {"B": 1, "repetition_penalty": 1.6, "min_len": 6},
    {"B": 3, "bans": True},
    {"B": 1, "prefix": True},
    {"B": 3, "prefix": True, "n_best": 3},
]
TO_GENERATE = {
    "B": "num_beams", "alpha": "length_penalty", "n_best": "num_return_sequences", "min_len": "min_new_tokens",
    "max_len": "max_new_tokens", "no_repeat_ngram": "no_repeat_ngram_size", "forced_first": "forced_bos_token_id",
    "forced_last": "forced_eos_token_id", "renormalize": "renormalize_logits",
}  # fmt: skip
TO_CTRANSLATE2 = {
    "B": "beam_size", "alpha": "length_penalty", "n_best": "num_hypotheses", "min_len": "min_decoding_length",
    "max_len": "max_decoding_length", "no_repeat_ngram": "no_repeat_ngram_size",
}  # fmt: skip
PREFIX = "Die Frau."  # no token reaches past its end, so all of it is forced, as the peers force it


@cache
def load(folder, family):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    return (
        Translator.load(folder, device="cpu", **LANGUAGES.get(family, {})),
        model,
        hf.AutoTokenizer.from_pretrained(folder),
    )


def bans(translator, options):
    """A token and a sequence that the search would otherwise use."""
    tokens = max(
        (h for r in tokens_of(translator.translate(LINES, B=3, min_len=6, max_len=14)) for h in r),
        key=lambda h: len(set(h)),
    )
    kept = translator.settings().banned_tokens
    return (
        {"banned_tokens": [*kept, tokens[1]], "banned_sequences": [tokens[3:5], tokens[2:5]]}
        if options.pop("bans", False)
        else {}
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_text_becomes_the_same_tokens_and_back(checkpoints, family):
    translator, _, tokenizer = load(checkpoints(family), family)
    info, german = translator.info, [target for _, target in tiny.PAIRS["test"]]
    lines = [*LINES, "Two  spaces, 東京!"]
    assert [[*info.source_head, *ids, *info.source_tail] for ids in translator.tokenizer.encode(lines)] == tokenizer(
        lines
    ).input_ids
    targets = translator.tokenizer.encode(german, target=True)
    assert translator.tokenizer.decode(targets) == tokenizer.batch_decode(targets, skip_special_tokens=True) == german
    assert not {info.eos, info.pad} & set(translator.tokenizer.encode(["a </s> b<pad>c</s>"])[0])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        *COMMON,
        {"B": 4, "early_stopping": True},
        {"B": 3, "early_stopping": "never"},
        {"B": 3, "renormalize": True, "min_len": 6},
        {"B": 3, "forced_first": 11, "forced_last": 8},
    ],
    ids=str,
)
def test_the_transformers_rule_equals_generate(checkpoints, family, options):
    translator, model, tokenizer = load(checkpoints(family), family)
    options, batch = {"max_len": 14, **options}, dict(tokenizer(LINES, padding=True, return_tensors="pt"))
    banned, prefix = bans(translator, options), options.pop("prefix", False)
    results = translator.translate(LINES, target_prefix=[PREFIX if prefix else None] * len(LINES), **options, **banned)

    first = translator.info.defaults.get("forced_first")
    theirs = {"forced_bos_token_id": first} | {TO_GENERATE.get(key, key): value for key, value in options.items()}
    if banned:
        theirs["bad_words_ids"] = [[token] for token in banned["banned_tokens"]] + banned["banned_sequences"]
    if prefix:
        batch["decoder_input_ids"] = torch.tensor(
            [[translator.info.start, *translator.target_tokens(PREFIX)]] * len(LINES)
        )
    output = model.generate(**batch, **theirs, return_dict_in_generate=True, output_scores=True)
    eos = translator.info.eos
    expected = [row[1 : [*row, eos].index(eos, 1)] for row in output.sequences.tolist()]
    assert [tokens for found in tokens_of(results) for tokens in found] == expected
    if options["B"] > 1:
        assert [h.score for r in results for h in r.hypotheses] == pytest.approx(
            output.sequences_scores.tolist(), rel=1e-3, abs=1e-3
        )


@cache
def converted(folder):
    ctranslate2 = pytest.importorskip("ctranslate2")
    return ctranslate2.Translator(ctranslate2.converters.TransformersConverter(str(folder)).convert(f"{folder}-ct2"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options", [*COMMON, {"B": 3, "patience": 1.5}, {"B": 4, "patience": 0.5, "min_len": 0}], ids=str
)
def test_the_ctranslate2_rule_equals_ctranslate2(checkpoints, family, options):
    translator, _, tokenizer = load(checkpoints(family), family)
    options, spell = {"max_len": 14, **options}, tokenizer.convert_ids_to_tokens
    banned, prefix = bans(translator, options), PREFIX if options.pop("prefix", False) else ""
    theirs = {TO_CTRANSLATE2.get(key, key): value for key, value in options.items()}
    # Its converter drops the generation config, and Marian's pad token with it.
    plain, defaults = {"rule": "ctranslate2"}, {**translator.info.defaults, "forced_last": None}
    ours = Translator(translator.model, translator.tokenizer, replace(translator.info, defaults=defaults))
    settings = ours.settings(**plain, **banned)
    singles = [[token] for token in settings.banned_tokens if family != "marian" or token != translator.info.pad]
    theirs["suppress_sequences"] = [spell(list(sequence)) for sequence in [*singles, *settings.banned_sequences]]
    if family == "m2m100":  # its last rows have no names
        size = translator.info.vocab_size
        theirs["suppress_sequences"] += [[f"madeupword{i}"] for i in range(8)]
        plain["banned_tokens"] = [*settings.banned_tokens, *range(size - 8, size)]
    theirs["return_scores"] = True
    if forced := translator.target_tokens(prefix):
        theirs["target_prefix"] = [spell(forced)] * len(LINES)
    results = ours.translate(LINES, target_prefix=[prefix] * len(LINES), **banned | plain, **options)
    expected = converted(checkpoints(family)).translate_batch(
        [spell(ids) for ids in tokenizer(LINES).input_ids], **theirs
    )
    # After a prefix it can return a void hypothesis, scored about -1e9, in place of a real one.
    sound = [index for index, each in enumerate(expected) if min(each.scores) > -1e6]
    assert len(sound) >= len(LINES) - 2
    assert [list(map(spell, tokens_of(results)[i])) for i in sound] == [expected[i].hypotheses for i in sound]


def test_our_transformer_exports_to_both_peers(toy, toy_text, tmp_path):
    export_m2m100(toy, tmp_path / "export")
    lines, original = toy_text[0][:30], Translator.load(toy, device="cpu")
    reloaded, model, tokenizer = load(tmp_path / "export", "ours")
    expected = [result.text for result in original.translate(lines, rule="transformers", B=4, max_len=60)]
    output = model.generate(**tokenizer(lines, padding=True, return_tensors="pt"), num_beams=4, max_new_tokens=60)
    assert tokenizer.batch_decode(output, skip_special_tokens=True) == expected
    assert [result.text for result in reloaded.translate(lines, B=4, max_len=60)] == expected

    found = converted(tmp_path / "export").translate_batch(
        [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(lines).input_ids], beam_size=4
    )
    expected = tokens_of(original.translate(lines, rule="ctranslate2", B=4, max_len=256))
    assert [[tokenizer.convert_tokens_to_ids(each.hypotheses[0])] for each in found] == expected
