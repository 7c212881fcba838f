"""Taking a text apart and putting it together again, with a made-up model in between."""
# ruff: noqa: E501

import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.documents.alphabet import Alphabet
from engine.documents.restoring import restore
from engine.documents.splitter import Splitter
from engine.documents.tag_alignment import elements
from engine.languages.characters import visible


class Letters:
    """A token for each character of ASCII and of some scripts, and one added token."""

    unk, added = 0, frozenset(["<hl>"])

    def encode(self, texts, target=False):
        known = re.compile("[ -;=?-z|ä\u0e00-\u0fff点击保存按钮。]")
        return [[ord(c) if known.match(c) else 0 for c in text.replace("<hl>", "h")] for text in texts]


def apart(text, room=1000, unspaced_target=False):
    return Splitter(Letters(), Alphabet(Letters()), room, "en", unspaced_target, True, True).apart(text)


def through(text, model=str, **options):
    document = apart(text, **options)
    outputs = (restore(model(s.source), s, [model(e.text) for e in elements(s)])[0] for s in document.segments)
    return document.join(list(outputs))


def sources(text, **options):
    return [segment.source for segment in apart(text, **options).segments]


@pytest.mark.parametrize(
    "span",
    [
        "https://example.org/en/a_(b)?c=1&amp;d={id}#e", "www.example.de/en", "example.dev", "anna.b+c@example.org",
        "s3://bucket/key", "localhost:8080/en/home",
        "<https://example.org>", "/usr/local/bin", r"C:\Users\me", "{name}", "{{ user.name }}",
        "{0:>3}", "%s", "%(n)d", "%1$s", "%.2f", "%PATH%", "${x}", "$HOME", "{% if a. B %}", "&amp;", "&#x1F600;",
        "{n, plural, one {# item} other {# items}}", "`ls -l. Then`", "``a ` b``", "<code>a. B</code>", "<br/>",
        '<img alt="a > b. C" hidden>', "<!-- a. B -->", "😀", "👨‍👩‍👧", "🇩🇪", "1️⃣", "👍🏽", "東京", "Dvořák", "10²",
        "\x1b[31m", "\ufdd0",
    ],
)  # fmt: skip
def test_a_span_is_hidden_from_the_model_and_copied(span):
    text = f"Take {span} with you."
    assert " ".join(sources(text)) in ("Take X1 with you.", "Take with you.")
    assert through(text, str.upper) == f"TAKE {span} WITH YOU."


@pytest.mark.parametrize(
    "text", ["It is 50% sure, or 20%off.", "It costs $5 and/or 3*4*5.", "It closed.It was late.", "Mark <hl> it <hl>."]
)
def test_what_only_looks_like_a_span_goes_to_the_model(text):
    assert sources(text) == [text]


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        ("Dear Anna,\r\n\r\nIt was late.\n- First\n  2. Second\n> [x] Third\n", ["Dear Anna,", "It was late.", "First", "Second", "Third"]),
        ("    One here.\tTwo here.  Three\u2028# Four", ["One here.", "Two here.", "Three", "Four"]),
        ("<p>One here. <b>Two here.</b></p><ul><li>Red</li></ul>", ["One here.", "Two here.", "Red"]),
        ("Run:\n```sh\nls. Then\n```\n<script>a. B</script>Done", ["Run:", "Done"]),
        ("| Name | Price |\n|---|---|", ["Name", "Price"]),
        ("See [the page](a/b.html) for **more** now", ["See the page for more now"]),
        ('"It is closed. Come back." (Or not. Who knows?)', ["It is closed.", "Come back.", "Or not.", "Who knows?"]),
        ("The ferry to the island was late again because of\nthe storm.", ["The ferry to the island was late again because of the storm."]),
        ("It is <b>new</b> 😀, and <b>{a}</b> agrees", ["It is new, and X3 agrees"]),
        ("A <i>big</i> <u>red</u> dog", ["A big red dog"]),
        ("The X1 costs {price}px, the X2 less", ["The X1 costs X3 px, the X2 less"]),
        ("https://example.org 😀\n---", []),
    ],
)  # fmt: skip
def test_layout_and_markup_stay_out_of_the_segments(text, seen):
    assert sources(text) == seen and through(text) == text


def test_punctuation_that_the_vocabulary_lacks_gets_a_plain_equivalent():
    assert sources("“It’s late”—we don&#39;t know…") == ["\"It's late\"-we don't know..."]


def test_spaces_follow_the_target_language():
    assert through("点击<b>保存</b>按钮。保存。", lambda s: "Click Save now." if "点" in s else "Save.") == (
        "Click <b>Save</b> now. Save."
    )
    assert through("One here. Two here.", lambda _: "好。", unspaced_target=True) == "好。好。"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Die X1-Seite von X2s Konto", "Die www.a.org Seite von {b} s Konto"),
        ("X2-Konto X1 X1 X7, X2.", "{b} Konto www.a.org,."),
        ("Die Seite von heute", "Die www.a.org Seite von {b} heute"),
        ("", "www.a.org {b}"),
    ],
)
def test_stand_ins_that_are_joined_doubled_invented_or_dropped(output, expected):
    assert through("The www.a.org page of {b} today", lambda _: output) == expected


@pytest.mark.parametrize(
    ("text", "output", "expected"),
    [
        ("We found {n} files", "Wir fanden X1-Dateien", "Wir fanden {n} Dateien"),
        ("A {n}-day trial", "Ein X1-Tage-Test", "Ein {n}-Tage-Test"),
        ("A Dvořák concert", "Ein X1-Konzert", "Ein Dvořák-Konzert"),
    ],
)
def test_only_a_word_may_gain_a_hyphen(text, output, expected):
    assert through(text, lambda _: output) == expected


@pytest.mark.parametrize(
    ("text", "said", "expected"),
    [
        (
            "A <b>red</b> and <i>old</i> car",
            {"A red and old car": "Un auto vieux et rouge", "red": "Rouges", "old": "vieux"},
            "Un auto <i>vieux</i> et <b>rouge</b>",
        ),
        (
            "<b>He</b> opens <a>his <i>new</i> account</a>.",
            {"He opens his new account.": "Sein neues Konto hat er.", "He": "Er", "his new account": "sein neues Konto", "new": "neu"},
            "<a>Sein <i>neues</i> Konto</a> hat <b>er</b>.",
        ),
        ("It is un<b>real</b>, Anna", {"It is unreal, Anna": "Es ist irreal, Anna", "real": "real"}, "Es ist <b>irreal</b>, Anna"),
        ("Thanks a lot 😀, see you", {"Thanks a lot, see you": "Danke, wir sehen uns dann"}, "Danke 😀, wir sehen uns dann"),
    ],
)  # fmt: skip
def test_tags_go_around_the_words_that_translate_their_content(text, said, expected):
    assert through(text, lambda source: said[" ".join(source.split())]) == expected


@given(st.lists(st.sampled_from([*(f"X{n}" for n in range(1, 10)), "Wort", "und", ",", " ", " ", "-"])).map("".join))
def test_whatever_the_model_says_each_span_comes_once_and_tags_nest(output):
    text = "<u>Go</u> to <b>the <i>{x} new</i> page</b> at https://a.org/x with <s>{name}</s> and 😀 now."
    result = through(text, lambda _: output)
    assert [result.count(span) for span in ("https://a.org/x", "{name}", "😀")] == [1, 1, 1]
    root = ElementTree.fromstring(f"<r>{result}</r>")
    assert sorted(element.tag for element in root.iter()) == ["b", "i", "r", "s", "u"] and root.find("b/i") is not None
    assert not re.search(r"X\d", result)


PIECES = [
    "The cat",
    "sat.",
    "X1",
    " ",
    " ",
    "\n",
    "\t",
    "- ",
    "<b>",
    "</b>",
    "<p>",
    "{a}",
    "`",
    "😀",
    "東",
    '"',
    "(",
    "7",
]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_a_model_that_copies_loses_and_adds_nothing_but_spaces(text):
    assert sorted(through(text).replace(" ", "")) == sorted(text.replace(" ", ""))


def test_a_sentence_with_hundreds_of_spans_keeps_them_in_order():
    text = " and ".join(f"{{a{n}}}" for n in range(300))
    assert through(text) == text and max(source.count("X") for source in sources(text)) <= 12


@pytest.mark.parametrize("unit", ["สวัสดีครับ ", "བཀྲ་ཤིས་བདེ་ལེགས། ", "བཀྲ་ཤིས་", "and so on, "])
def test_a_sentence_over_the_limit_is_cut_at_its_spaces_or_marks(unit):
    text = (unit * 100).strip()
    parts = sources(text, room=100)
    assert max(map(len, parts)) <= 100 and "".join(parts).replace(" ", "") == text.replace(" ", "")
    assert all(part.endswith((unit.strip()[-1], "་")) for part in parts)
    assert sources(text, room=5000) == [text]


def test_invisible_characters_go_unless_a_script_needs_them():
    assert visible("hos\xadpi\u200btal, Auf\u200clage, wo\u2060r\u200ed") == "hospital, Auflage, word"
    for text in ("می\u200cخواهم", "क्\u200dष", "👨\u200d👩\u200d👧", "ភាសា\u200bខ្មែរ"):
        assert visible(text) == text


@pytest.mark.parametrize(
    ("text", "bare", "output", "share"),
    [
        ("{a} sent you <b>two</b> files, {b}.", "sent you two files,.", "X1 sent you zwei files, X4.", 0.75),
        ("Anna Berg and {a} won 3 of 4 in Rome", "Anna Berg and won 3 of 4 in Rome", "Anna Berg und X1: 3 von 4 in Rome", 0.25),
        ("点击{a}保存", "点击 保存", "点击 X1 保存", 1),
        ("Download {a} photos", "Download photos", "Download X1 photos", 0),
    ],
)  # fmt: skip
def test_names_numbers_and_a_word_or_two_do_not_count_as_untranslated(text, bare, output, share):
    (segment,) = apart(text).segments
    assert (segment.bare, segment.untranslated(output)) == (bare, share)
