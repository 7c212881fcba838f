"""A corpus in one file: reading it, dividing it, and training and evaluating on it."""

import csv
import gzip
import io
import json
import logging
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import WidebeamError
from engine.datasets.pairs_file import PairsFile
from engine.evaluation import testsets
from engine.training import splits
from engine.training.toy import generate

PAIRS = [
    ("The ferry was late, as ever; nobody minded.", "Die Fähre war spät, wie immer; keinen störte es."),
    ('"Stop," she said to the man at the wheel.', '"Halt", sagte sie zu dem Mann am Steuer.'),
    ('A 12" pipe lay on the deck of the boat.', "Ein Rohr lag auf dem Deck des Bootes."),
    ('"It is only the start of what I have to say.', '"Das ist nur der Anfang meiner Rede.'),
    ("# 1 in the charts for the whole of May", "2024"),
]
TINY = ["model.width=4", "data.vocab_size=70", "train.epochs=0.1", "device=cpu"]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def bare(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def objects(make):
    return "".join(json.dumps(make(*pair)) + "\n" for pair in PAIRS)


@pytest.fixture
def read(tmp_path):
    def call(content, *names, name="pairs.txt", model=(None, None)):
        content = content.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return PairsFile(tmp_path / name, names or (None, None), model)

    return call


FORMS = {
    "bare tabs": bare(PAIRS),
    "bare tabs with headings": bare([("source", "target"), *PAIRS]),
    "quoted tabs": table(PAIRS, delimiter="\t"),
    "tabs, all quoted": table([("en", "de"), *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "commas": table([("input_text", "output_text"), *PAIRS]),
    "Excel": "\ufeffsep=;\r\nMy corpus;\r\n;\r\n" + table([("English", "Deutsch"), *PAIRS], delimiter=";") + ";\r\n",
    "pandas": table([("", "article", "summary"), *((n, *pair) for n, pair in enumerate(PAIRS))]),
    "numbered, with unknown headings": table([("nr", "a", "b"), *((n, *pair) for n, pair in enumerate(PAIRS))]),
    "target first, and notes": table([("notes", "Target", "Source"), *(("ok", t, s) for s, t in PAIRS)]),
    "joined": table([("en", "de"), *PAIRS[:2], ("en", "de"), *PAIRS[2:]]),
    "objects": objects(lambda s, t: {"id": 1, "question": s, "answer": int(t) if t.isdigit() else t}),
    "translation": objects(lambda s, t: {"tags": [], "translation": {"en": s, "de": t}}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pairs(read, form):
    assert list(read(FORMS[form]).pairs) == list(read(FORMS[form], name="pairs.gz").pairs) == PAIRS


cells = st.text('ab ,;"|\n', min_size=1).map(lambda text: f"some {text} words in a row")


@settings(max_examples=40)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6), st.sampled_from("\t,;"), st.booleans())
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, pairs, separator, quote_all):
    path, quoting = tmp_path_factory.getbasetemp() / "any", csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    path.write_text(table([("en", "de"), *pairs], delimiter=separator, quoting=quoting), newline="")
    assert list(PairsFile(path).pairs) == pairs


@pytest.mark.parametrize(("name", "prefix"), [("pairs.tsv", ""), ("pairs.TSV.gz", ""), ("pairs.txt", "\t")])
def test_tsv_with_one_filled_column_is_not_split_at_its_commas(read, name, prefix):
    lines = ["Die Fähre war spät, weil es stürmte.", "Wir warteten, bis sie kam.", "Es regnete, als sie anlegte."]
    with pytest.raises(WidebeamError, match="only one column"):
        read("".join(f"{prefix}{line}\n" for line in lines), name=name)


def test_long_cells_do_not_hide_the_separator(read):
    pairs = [("One clause, and another. " * 200 + "End.", "Short.")] * 3
    assert list(read(bare(pairs)).pairs) == list(read(table(pairs, delimiter=";")).pairs) == pairs


@pytest.mark.parametrize(
    ("names", "model", "expected"),
    [
        ((), ("eng_Latn", "fra_Latn"), ("cat", "chat")),
        (("de", "English"), (None, None), ("Katze", "cat")),
        ((None, "french"), ("de", None), ("Katze", "chat")),
        (("3", "1"), ("en", "de"), ("chat", "Katze")),
    ],
)
def test_the_model_or_the_user_chooses_among_languages(read, names, model, expected):
    assert list(read("German,English,French\nKatze,cat,chat\n", *names, model=model).pairs) == [expected]


def test_it_says_what_it_read_and_skipped(read, caplog):
    rows = [("Boats",), ("en", "de"), ("", "leer"), ("a", "b", "c"), ("only",), *PAIRS * 30]
    with caplog.at_level(logging.INFO, "engine"):
        assert read(bare(rows)).layout.languages == ("en", "de")
    for part in (
        "Read 150 pairs",
        "1 (en)",
        "'Boats') is a title",
        "2 row(s) with a blank side (line 3, 5)",
        "(line 4)",
    ):
        assert part in caplog.text


@pytest.mark.parametrize(
    ("content", "names", "cause"),
    [
        ("", (), "is empty"),
        ("One sentence.\nAnother.\n", (), "only one column"),
        ("One sentence.\nAnother.\nWell, a third.\nA fourth.\nAnd more.\n", (), "only one column in most rows"),
        ("en,de\n", (), "has no pairs"),
        ("en,de\nYes,\nNo,\n", (), "2 row(s) with a blank side"),
        ("de,en\nJa,Yes\n", (), "which side is the source"),
        ('{"a": "Ja", "b": "Yes"}\n', (), "which side is the source"),
        ("en,de\nYes, sir,Ja\n", (), "more cells than that in 1 row(s) (line 2)"),
        ('en,de\n"Open,Offen\nShut,Zu\n', (), "line 2"),
        ("en,de,fr\na,b,c\n", (), "which columns"),
        (bare([("foo", "bar"), *PAIRS]), (), "could be a pair, or headings"),
        ("en,de\na,b\n", ("en", "reply"), "data.target=reply does not name"),
        ("en,de\na,b\n", ("en", "fr"), "for en to fr"),
        ("en,de\na,b\n", ("en", "1"), "both column 1"),
        ("en,de,split\na,b,train\nc,d,holdout\n", (), "line 3: its split"),
        ('{"en": "a", "de": "b"}\n{"en": "a",\n', (), "line 2"),
        ('{"en": "a", "de": ["b", "c"]}\n', (), "has a list"),
        ('{"en": "a", "de": "\\ud800"}\n', (), "line 1, is not valid Unicode"),
    ],
)
def test_a_wrong_or_ambiguous_file_is_refused(read, content, names, cause):
    with pytest.raises(WidebeamError) as refusal:
        read(content, *names)
    assert cause in str(refusal.value)


def test_drawn_splits_share_no_source_and_follow_the_seed_alone(read):
    rows = [(spelt, f"{n} {k}") for n in range(300) for k, spelt in enumerate([f"Café {n}.", f"CAFE\u0301  {n}."])]

    def divided(rows, seed):
        text = splits.divide(read(bare([("en", "de"), *rows])), {}, seed)
        return {split: [int(target.split()[0]) for _, target in pairs] for split, pairs in text.items()}

    found = divided(rows, 0)
    assert sorted([*set(found["train"]), *found["val"], *found["test"]]) == list(range(300))
    assert (len(found["train"]), len(found["val"]), len(found["test"])) == (480, 30, 30)
    assert (
        set(divided(random.Random(0).sample(rows, 600), 0)["val"]) == set(found["val"]) != set(divided(rows, 1)["val"])
    )
    with pytest.raises(WidebeamError, match="too few"):
        divided(rows[:4], 0)


@pytest.mark.parametrize("role", ["forward", "reverse"])
def test_a_run_finds_its_own_splits_again_and_holds_none_of_their_text(cli, role):
    pairs = generate(train=60, held_out=1)["train"]
    Path("my, pairs.csv").write_text(table([("English", "German"), *pairs], delimiter=";"), encoding="utf-8")
    done = cli("train", "data.file=my, pairs.csv", f"data.role={role}", *TINY, "output=run")
    assert "48 for train, 6 for val, 6 for test" in done.err
    assert json.loads(Path("run/config.json").read_text())["target_lang"] == ("de" if role == "forward" else "en")
    with Path("my, pairs.csv").open("a") as file:
        file.write("A new row.;Eine neue Zeile.\n")
    val, test = (testsets.from_run(Path("run"), split) for split in ("val", "test"))
    held = {
        pair[:: 1 if role == "forward" else -1]
        for c in (val, test)
        for pair in zip(c.sources, *c.references, strict=True)
    }
    assert len(held) == 12 and held < set(pairs)
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not any(text.encode() in path.read_bytes() for path in files for text in val.sources)
    Path("my, pairs.csv").write_text(table(pairs, delimiter=";"), encoding="utf-8")
    assert "has changed since training" in cli("evaluate", "checkpoint=run").err


def test_ready_splits_are_kept(cli):
    text = generate(train=30, held_out=3)
    rows = [(*pair, name) for split, name in (("train", "train"), ("val", "dev")) for pair in text[split]]
    Path("all.tsv").write_text(bare([("en", "de", "split"), *rows]), encoding="utf-8")
    Path("test.jsonl").write_text("".join(json.dumps({"de": t, "en": s}) + "\n" for s, t in text["test"]))
    assert "30 for train" in cli("train", "data.file=all.tsv", "data.test_file=test.jsonl", *TINY, "output=run").err
    for split in ("val", "test"):
        found = testsets.from_run(Path("run"), split)
        assert list(zip(found.sources, *found.references, strict=True)) == text[split]
    assert "val rows of its own" in cli("train", "data.file=all.tsv", "data.val_file=test.jsonl").err
    assert "on 3 sentences" in cli("evaluate", "source=all.tsv", "data.split=val").out


def test_evaluate_scores_a_table_as_it_does_two_files(cli, toy, toy_text):
    sources, targets = (lines[:20] for lines in toy_text)
    Path("en").write_text("\n".join(sources), encoding="utf-8")
    Path("de").write_text("\n".join(targets), encoding="utf-8")
    Path("both.csv").write_text(table([("de", "en"), *zip(targets, sources, strict=True)]), encoding="utf-8")
    ways = [
        ["source=en", "reference=de"],
        ["source=both.csv"],
        ["data.file=both.csv", "data.source=2", "data.target=1"],
    ]
    scores = []
    for keys in ways:
        assert cli("evaluate", f"checkpoint={toy}", *keys, "output=out").code == 0
        scores.append(json.loads(Path("out/metrics.json").read_text())["bleu"])
    assert scores[0] == scores[1] == scores[2] > 20
    done = cli("evaluate", "sweep=beam", f"checkpoint={toy}", "data.file=both.csv", "beam.B=1", "output=out")
    assert done.code == 0 and done.err.count("Read 20 pairs") <= 1 and "optimistic" in done.out
