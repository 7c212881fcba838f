"""Selecting a multilingual model's tags, in the library and through the server, and detecting a source language."""

import json
import re

import pytest

hf = pytest.importorskip("transformers")

from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_TAGS  # noqa: E402

from engine import Translator, WidebeamError  # noqa: E402
from tests.support import tiny  # noqa: E402
from tests.support.helpers import hub_translator  # noqa: E402
from tests.support.serving import serving  # noqa: E402

TAGS = {
    "chinese": ["cmn", "cmn_Hant", "cmn_Hans", "yue_Hans", "yue_Hant", "yue", "wuu", "lzh", "lzh_Hans", "nan", "gan"],
    "portuguese": ["pob", "por", "spa"],
    "romance": ["es_MX", "es", "es_AR", "pt_br", "pt_BR", "pt_PT", "pt", "fr_CA", "fr_FR", "frp", "zht", "ze_zh"],
    "nllb": NLLB_TAGS,
}
ENGLISH, GERMAN = "The ferry was late because of the weather.", "Die Fähre kam wegen des Wetters zu spät."


@pytest.fixture(scope="module")
def load_marian(checkpoints, tmp_path_factory):
    """A Marian from English, with one of the sets of `TAGS` as its targets."""
    directories = {}

    def load(tag_set, **options):
        if tag_set not in directories:
            directory = tmp_path_factory.mktemp(tag_set) / "model"
            directories[tag_set] = tiny.edited(
                checkpoints("marian"), directory, tokenizer_config={"source_lang": "eng"}
            )
            tokens = [*json.loads((directory / "vocab.json").read_bytes()), *(f">>{tag}<<" for tag in TAGS[tag_set])]
            (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
            model = hf.MarianMTModel.from_pretrained(directory)
            model.resize_token_embeddings(len(tokens), mean_resizing=False)
            model.save_pretrained(directory)
        return Translator.load(directories[tag_set], device="cpu", **options)

    return load


def get_selected_tag(translator, **options):
    (tokens,) = translator.source_tokens(["the cat"], **options)
    return next(token.strip("<>") for token, index in translator.tokenizer.controls.items() if index == tokens[0])


@pytest.mark.parametrize(
    ("tag_set", "expected"),
    [
        ("portuguese", dict.fromkeys(["pt-BR", "pt_br", "pb", "Brazilian Portuguese", "Portuguese (Brazil)"], "pob")),
        ("portuguese", dict.fromkeys(["pt", "pt-PT", "pt-AO", "Portuguese"], "por")),
        ("chinese", dict.fromkeys(["zh", "zho", "zh-CN", "zh-Hans", "Chinese", "Mandarin"], "cmn_Hans")),
        ("chinese", dict.fromkeys(["zt", "zh-TW", "zh-HK", "zh-Hant", "Chinese (Traditional)"], "cmn_Hant")),
        ("chinese", {"cmn": "cmn", "Cantonese": "yue_Hant"}),
        ("romance", {"es-AR": "es_AR", "es-419": "es", "spa": "es", "fr": "fr_FR", "fr-CA": "fr_CA", "pb": "pt_br"}),
        ("nllb", {"fa": "pes_Arab", "Persian": "pes_Arab", "fa-AF": "prs_Arab", "prs": "prs_Arab"}),
        ("nllb", {"ps": "pbt_Arab", "Pashto": "pbt_Arab", "qu": "quy_Latn", "ff": "fuv_Latn", "azb": "azb_Arab"}),
        ("nllb", {"ak": "aka_Latn", "tw": "twi_Latn", "pb": "por_Latn", "zt": "zho_Hant", "no": "nob_Latn"}),
    ],
)
def test_language_name_selects_the_closest_variety(load_marian, tag_set, expected):
    translator = load_marian(tag_set)
    assert {name: get_selected_tag(translator, target_lang=name) for name in expected} == expected


def test_model_with_target_tags_rejects_another_source_language(load_marian):
    with pytest.raises(WidebeamError, match="source_lang=de, but this model or task has eng"):
        load_marian("chinese", source_lang="de", target_lang="zh")


def list_targets(server):
    return {entry["code"]: entry["targets"] for entry in server.ask("/languages", method="GET")[1]}


@pytest.mark.parametrize("tag_set", TAGS)
def test_languages_lists_one_accepted_code_for_each_tag(load_marian, tag_set):
    translator = load_marian(tag_set)
    with serving(translator, {"max_len": 1, "B": 1}) as server:
        codes = list_targets(server)["en"]
        statuses = {server.ask("/translate", {"q": "a", "source": "en", "target": code})[0] for code in codes}
    assert statuses == {200}
    assert sorted(get_selected_tag(translator, target_lang=code) for code in codes) == sorted(TAGS[tag_set])


def test_languages_lists_only_the_target_that_source_prefix_fixes(load_marian):
    with serving(load_marian("portuguese", source_prefix=">>spa<< "), {"max_len": 1}) as server:
        assert list_targets(server) == {"en": ["es"], "es": []}
        assert server.ask("/translate", {"q": "a", "source": "en", "target": "es"})[0] == 200


@pytest.mark.parametrize(("stated", "requested"), [("zho", "zt"), ("gem", "sv"), ("por", "pb")])
def test_server_accepts_any_variety_of_a_fixed_source(checkpoints, tmp_path, stated, requested):
    languages = {"source_lang": stated, "target_lang": "eng"}
    directory = tiny.edited(checkpoints("marian"), tmp_path / "model", tokenizer_config=languages)
    with serving(Translator.load(directory), {"max_len": 2}) as server:
        assert server.ask("/translate", {"q": "a", "source": requested, "target": "en"})[0] == 200


def test_server_uses_the_target_that_a_checkpoint_publishes(checkpoints, tmp_path):
    german = Translator.load(checkpoints("mbart"), **tiny.LANGUAGES["mbart"]).info.start
    directory = tiny.edited(
        checkpoints("mbart"), tmp_path / "model", generation_config={"decoder_start_token_id": german}
    )
    with serving(Translator.load(directory), {"max_len": 2}) as server:
        assert server.ask("/translate", {"q": "a", "source": "en"})[0] == 200


@pytest.fixture(scope="module")
def english_server(load_marian):
    with serving(load_marian("portuguese"), {"max_len": 2}) as server:
        yield server


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GERMAN, r"text 1 was detected as German \(de\)"),
        ([ENGLISH, "Le bateau était en retard."], r"text 2 was detected as French \(fr\)"),
        ("今天天气很好。", r"Chinese \(zh\)"),
        ('<p class="the first paragraph of the page">Guten Morgen, wie geht es?</p>', r"German \(de\)"),
        ("Hola", "can't be detected reliably: give source"),
    ],
)
def test_auto_source_rejects_text_in_another_language(english_server, text, expected):
    status, answer = english_server.ask("/translate", {"q": text, "source": "auto", "target": "es"})
    assert status == 400
    assert re.search(expected, answer["error"])


@pytest.mark.parametrize("text", [ENGLISH, "Hello world", "12:30"])
def test_auto_source_accepts_the_models_language(english_server, text):
    _, answer = english_server.ask("/translate", {"q": text, "source": "auto", "target": "es"})
    assert answer["detectedLanguage"]["language"] == "en"


def test_auto_source_translates_each_text_from_its_own_language(checkpoints):
    translator = Translator.load(checkpoints("nllb"), source_lang="en")
    texts, languages, prefixes = [GERMAN, ENGLISH, GERMAN], ["de", "en", "de"], ["der", "die", "das"]
    expected = [
        translator.translate([text], source_lang=language, target_lang="de", target_prefix=[prefix], max_len=8)[0].text
        for text, language, prefix in zip(texts, languages, prefixes, strict=True)
    ]
    with serving(translator, {"max_len": 8}) as server:
        _, answer = server.ask("/translate", {"q": texts, "source": "auto", "target": "de", "target_prefix": prefixes})
    assert answer["translatedText"] == expected
    assert [each["language"] for each in answer["detectedLanguage"]] == languages


def test_auto_source_reports_the_language_for_a_model_that_states_none(checkpoints):
    with serving(Translator.load(checkpoints("marian")), {"max_len": 2}) as server:
        assert server.ask("/translate", {"q": GERMAN, "source": "auto"})[1]["detectedLanguage"]["language"] == "de"
        assert server.ask("/translate", {"q": "Hola", "source": "auto"})[0] == 200


@pytest.mark.pretrained
def test_auto_source_rejects_german_on_t5():
    with serving(hub_translator("google-t5/t5-small")) as server:
        assert server.ask("/translate", {"q": GERMAN, "source": "auto", "target": "de"})[0] == 400
