"""Documents through `Translator` and the command: layout, spans, limits, and lines that fail alone."""

import json

import numpy as np
import pytest

from engine import Line, Translator
from engine.datasets.glossary import Glossary
from engine.results import MAX_LINE_LENGTH
from tests.support.helpers import hub_translator
from tests.support.oracles import HashModel

GOOD = "The man sees a lamp."
MARKED = "The man <b>sees</b> {name} at https://example.org/en today."
SPANS = ["<b>", "</b>", "{name}", "https://example.org/en"]


@pytest.fixture(scope="module")
def translator(toy):
    return Translator.load(toy, device="cpu", max_source_len=40)


@pytest.fixture(scope="module")
def t5():
    return hub_translator("google-t5/t5-small", task="translation_en_to_de")


def texts(results):
    return [result.text for result in results]


def has_each_span_once(text):
    return [text.count(span) for span in SPANS] == [1] * 4 and text.index("<b>") < text.index("</b>")


def test_layout_is_kept_around_the_translations(translator):
    (german,) = texts(translator.translate([GOOD]))
    layout = "  {0}\n\n- {0}\t{0} {0}\n"
    assert texts(translator.translate([layout.format(GOOD)], split_sentences=True)) == [layout.format(german)]


def test_protection_follows_splitting_unless_it_is_set(translator):
    def kept(**options):
        return has_each_span_once(translator.translate([MARKED], **options)[0].text)

    assert [kept(), kept(split_sentences=True), kept(protect=True)] == [False, True, True]
    assert not kept(split_sentences=True, protect=False)
    assert not translator.translate([f"{GOOD} {GOOD}"], protect=True)[0].segments


@pytest.mark.parametrize(
    "search",
    [
        {"n_best": 3},
        {"algorithm": "sample", "B": 3},
        {"algorithm": "best_first"},
        {"algorithm": "exact"},
        {"B": 4, "groups": 2, "n_best": 4},
        {"rule": "competing"},
        {"mbr": "chrf"},
        {"max_len": 1},
    ],
    ids=str,
)
def test_every_search_keeps_every_span_in_every_hypothesis(translator, search):
    (result,) = translator.translate([f"- {MARKED}"], protect=True, **search)
    assert result.text == result.hypotheses[0].text and "span_guessed" in result.flags  # it can't spell a stand-in
    assert all(has_each_span_once(h.text) and h.text.startswith("- ") for h in result.hypotheses)


def test_invisible_characters_change_nothing(translator):
    options = {"glossary": {"lamp": "Flasche"}}
    plain, *hidden = translator.translate([GOOD, "The man sees a la\xadmp.", "The m\u200ban sees a lamp."], **options)
    assert [(r.text, r.flags) for r in hidden] == [(plain.text, ())] * 2 and "Flasche" in plain.text
    assert "unknown" in translator.translate(["The man sees a la\xadmp."], split_sentences=False)[0].flags


@pytest.mark.parametrize("options", [{}, {"split_sentences": False}, {"split_sentences": True}], ids=str)
def test_the_model_is_not_called_on_control_characters(translator, options):
    results = translator.translate(["\x1a", "\x7f", "\ufffd", " \ufffd\x00\xad "], **options)
    assert [(result.text, result.hypotheses) for result in results] == [("", [])] * 4


def test_the_model_is_not_called_on_text_that_the_tokeniser_drops():
    model = HashModel(4)
    translator = model.translator()
    translator.tokenizer.encode = lambda texts, target=False: [[] for _ in texts]
    assert texts(translator.translate(["dropped"])) == [""] and model.rows == 0


def test_a_huge_line_is_refused_before_it_is_split_or_matched(translator, monkeypatch):
    matched = []
    monkeypatch.setattr(Glossary, "find", lambda _, text: matched.append(len(text)) or [])
    huge = f"{GOOD} " * (MAX_LINE_LENGTH // len(GOOD))
    refused, good = translator.translate([huge, GOOD], split_sentences=True, glossary={"lamp": "Flasche"})
    assert (refused.text, refused.flags, refused.segments) == ("", ("too_long",), []) and good.text
    assert matched == [len(GOOD)]


def test_a_sentence_over_the_limit_is_translated_in_parts(translator):
    run_on, solid = translator.translate(["the man sees a lamp, " * 20, "the" * 200], split_sentences=True)
    assert "too_long" not in run_on.flags and len(run_on.segments) > 3 and run_on.text
    assert solid.flags == ("too_long",)


@pytest.mark.parametrize("method", ["translate", "translate_iter"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (Line(GOOD, target_prefix="東京"), "can't spell the target prefix"),
        (Line(GOOD, target_prefix="Der Mann " * 20), "leaves no room"),
        (Line(GOOD, required=["a" * 201]), "200 characters"),
        (" ".join(f"w{n}" for n in range(65)), "64 required terms"),
    ],
    ids=["unspellable", "no room", "long term", "65 hits"],
)
def test_one_invalid_line_leaves_the_others(toy, method, line, cause):
    translate = getattr(Translator.load(toy, device="cpu"), method)
    first, bad, last = translate([GOOD, line, GOOD], max_len=20, glossary={f"w{n}": "a" * (n + 1) for n in range(65)})
    assert (bad.text, bad.flags) == ("", ("invalid",)) and cause in bad.error
    assert first == last and first.text and first.error is None


def test_the_command_keeps_line_breaks_in_json_and_lines_in_text(toy, cli, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": f"{GOOD}\n\n- {MARKED}"}) + "\n")
    arguments = "translate", f"checkpoint={toy}", "input=in.jsonl", "protect=true"
    text = json.loads(cli(*arguments, "format=jsonl").out)["text"]
    assert "\n\n- " in text and has_each_span_once(text)
    (line,) = cli(*arguments, "format=text").out.splitlines()
    assert line.split() == text.split()


@pytest.mark.pretrained
def test_t5_copies_what_it_should_not_translate(t5):
    expected = {
        "We have sent Ms. Baker the contract.": "Frau Baker den Vertrag",
        "Visit https://example.org/en/products today.": " https://example.org/en/products",
        "Hello {name}": "Hallo {name}",
        "<b>Save</b>": "<b>Speichern</b>",
        "Read the <a>terms of use</a> and <b>confirm</b> them.": "<a>Nutzungsbedingungen</a>",
        "You must <b>confirm</b> your address before Friday.": "<b>bestätigen</b>.",
        "Run `ls -l` now 😀": "`ls -l`",
        "Tokyo is written 東京.": "東京",
        "The hos\xadpital is closed.": "Krankenhaus",
        "Dear Anna,\n\nThe ferry was late.\n- First item": "Anna,\n\nDie Fähre war spät.\n- Erste",
        '"The shop is closed. Come back tomorrow. Thank you. Goodbye."': "morgen zurück. Vielen Dank.",
    }
    for text, part in zip(texts(t5.translate(expected)), expected.values(), strict=True):
        assert part in text


@pytest.mark.pretrained
def test_t5_prefixes_terms_and_glossaries_may_name_spans(t5):
    prefixed, listed, required = t5.translate(
        [
            Line("Hello {name}, the ferry is <b>late</b>.", target_prefix="Guten Tag {name},"),
            Line("- The ferry is late.", target_prefix="Das Schiff"),
            Line("Hello {name},\nthe ferry to 東京 is late.", required=["Schiff", "{name}", "東京"]),
        ]
    )
    assert prefixed.text.startswith("Guten Tag {name}, ") and prefixed.text.count("{name}") == 1
    assert listed.text.startswith("- Das Schiff")
    assert [required.text.count(part) for part in ("Schiff", "{name}", "東京", "\n")] == [1] * 4
    assert not required.missing_terms
    glossary = {"東京": "Tokio", "São Paulo": "São Paulo", "save": "sichern"}
    (result,) = t5.translate(["We fly from 東京 to São Paulo, says https://a.org/save."], glossary=glossary)
    assert "Tokio" in result.text and "São Paulo" in result.text and "sichern" not in result.text


@pytest.mark.pretrained
def test_t5_drops_a_stand_in_and_the_span_is_kept_and_flagged(t5):
    (result,) = t5.translate(["Investors have presented their plans for {a} the {b} project to the public."])
    assert result.text.count("{a}") == result.text.count("{b}") == 1 and "span_guessed" in result.flags


COPIED = '"Once {x} I saw him with my friends and family I realised this obviously isn\'t just a game," she said.'


@pytest.mark.pretrained
def test_t5_gets_a_sentence_again_if_a_stand_in_made_it_copy(t5):
    assert "with my friends" in t5.translate([COPIED.format(x="X1")])[0].text
    lines = ["{user} sent you {count} files", f"It is late. {COPIED}"]
    ranked = t5.translate_ranked(lines, [(0.6, 0.0), (1.0, 0.0)])
    for good, retried in (t5.translate(lines), t5.translate_iter(lines), *ranked):
        assert good.text.startswith("{user} hat Ihnen {count} Dateien") and not good.flags
        assert "meinen Freunden" in retried.text and retried.text.count("{x}") == 1
        assert retried.flags == ("span_guessed",)
    (result,) = t5.translate([COPIED], glossary={"game": "Spiel"}, n_best=2)
    assert [("Spiel" in h.text, h.text.count("{x}")) for h in result.hypotheses] == [(True, 1)] * 2


@pytest.mark.pretrained
def test_a_model_that_copies_anyway_keeps_the_places_of_its_stand_ins(t5, monkeypatch):
    monkeypatch.setattr(t5.tokenizer, "decode", lambda outputs: ["X1, you have new messages"] * len(outputs))
    (result,) = t5.translate(["You have new messages, {name}"])
    assert (result.text, result.flags) == ("{name}, you have new messages", ())


def test_paragraphs_with_a_prefix_or_terms_lose_nothing(t5):
    text = "The car is red.\nThe shop is closed.\n\n- Thank you."
    lines = [text, Line(text, None, ["Wagen", "東京"]), Line(text, "Mein")]
    plain, required, prefixed = (result.text.split("\n") for result in t5.translate(lines))
    assert len(plain) == 4 and required[1:] == prefixed[1:] == plain[1:]
    assert "Wagen" in required[0] and "rot" in required[0] and prefixed[0].startswith("Mein")
    assert t5.translate(lines[1:2])[0].missing_terms == ("東京",)


def test_a_glossary_does_not_match_stand_ins(t5):
    line = "See https://example.org/car today."
    assert "Xeins" not in t5.translate([line], glossary={"x1": "Xeins"})[0].text
    assert "Xeins" in t5.translate(["See the X1 at https://example.org today."], glossary={"x1": "Xeins"})[0].text


def test_a_prefix_that_is_only_the_list_mark_is_not_doubled(t5):
    plain, prefixed = t5.translate(["1. The train is late."] * 2, target_prefix=np.array(["", "1."]))
    assert prefixed.text == plain.text


def test_asking_for_more_hypotheses_does_not_let_a_rambling_one_win(t5):
    one, four = (t5.translate(["The ferry was cancelled."], required=[["Fährschiff"]], n_best=n)[0] for n in (1, 4))
    assert four.text == one.text
