"""Tables as users save them, and the glossaries in them."""

import gzip
import logging
from itertools import count, islice

import pytest

from engine import Glossary, Translator, WidebeamError
from engine.io import tables
from engine.io.tables import Table

ENTRIES = {"ferry": "Fähre", "salt, fine": "Salz"}
EN_DE = ("en", "de")


@pytest.fixture
def read(tmp_path):
    def read(content, languages=EN_DE, **options):
        (tmp_path / "terms").write_bytes(content.encode())
        return Glossary.read(tmp_path / "terms", languages=languages, **options).terms

    return read


def terms(entries):
    return Glossary(entries).terms


def test_terms_match_whole_words_longest_first():
    glossary = Glossary({"ferry": "Fähre", "ferry port": "Fährhafen", "US": "USA", "東京": "Tokio", "كتاب": "Buch"})
    assert glossary.find("Ferry or ferryman, take us to the ferry  port.") == ["Fähre", "Fährhafen"]
    assert glossary.find("私は東京へ, US-bound") == ["Tokio", "USA"]
    assert glossary.find("كتابَة") == []


@pytest.mark.parametrize("invisible", ["\u00ad", "\u200b", "\u2060", "\u200d", "\ufeff", "\u200e"])
def test_an_invisible_character_hides_no_term(invisible):
    assert Glossary({"hospital": "Klinik"}).find(f"The hos{invisible}pital.") == ["Klinik"]
    assert Glossary({f"hos{invisible}pital": "Klinik"}).find("The hospital.") == ["Klinik"]
    assert Glossary({"hos": "Hose"}).find(f"The hos{invisible}pital.") == []


@pytest.mark.parametrize("languages", [EN_DE, ("eng_Latn", "deu_Latn"), (None, None)])
@pytest.mark.parametrize(
    "content",
    [
        "ferry\tFähre\nsalt, fine\tSalz\n",
        "No.\tTarget term\tSource term\n1\tFähre\tferry\n2\tSalz\tsalt, fine\n",
        '\ufeffSource\tTarget\tNote\r\n ferry \t"Fähre"\tboats\r\n\t\t\r\n"salt, fine"\tSalz\t\r\n',
        "sep=;\nMy terms;\n\nEnglish;German\nferry;Fähre\nsalt, fine;Salz",
        ',ferry,Fähre\n,"salt, fine",Salz\n,ferry,Fähre\n',
        'ferry,Fähre,EN,DE\n"salt, fine",Salz,EN,DE\n',
        'Term ID,English,German\nT1,ferry,Fähre\nT2,"salt, fine",Salz\n',
        'ID,en,de\n1,ferry,Fähre\n2,"salt, fine",Salz\n',
        'Source language,Target language,Source term,Target term\nen,de,ferry,Fähre\nen,de,"salt, fine",Salz\n',
        "Target language;Source language;Source;Target\nGerman;English;ferry;Fähre\nGerman;English;salt, fine;Salz\n",
        "Nr;Begriff;Übersetzung\n1;ferry;Fähre\n2;salt, fine;Salz\n",
        "N°;Terme;Traduction\n1;ferry;Fähre\n2;salt, fine;Salz\n",
        "1\tferry\tFähre\n2\tsalt, fine\tSalz\n",
        "Term (EN)\tEnglish definition\tterm_de\nferry\ta boat\tFähre\nsalt, fine\ta mineral\tSalz\n",
        'ferry,Fähre\t\n"salt,\tfine",Salz\n',
        "Exported by\tAnna\nen\tde\nferry\tFa\u0308h\u00adre\nen\tde\n# a comment\nsalt, fine\tSalz\n",
        "ferry\tFähre\tnoun\nsalt, fine\tSalz\tnoun\n",
        "ferry\tFähre\nsalt, fine\tSalz\tnot for roads\n",
        "ferry | Fähre\nsalt, fine | Salz\n",
    ],
)
def test_a_spreadsheet_gives_the_right_entries(read, content, languages):
    assert read(content, languages) == terms(ENTRIES)


@pytest.mark.parametrize(
    "content",
    [
        "en\tfr\tde\nferry\tbac\tFähre\nsalt, fine\t\tSalz\nlamp\tlampe\t\n",
        "Deutsch\tFrançais\tEnglish\nFähre\tbac\tferry\nSalz\tsel\tsalt, fine\n",
        "de\ten\nFähre\tferry\nSalz\tsalt, fine\n",
        'ferry,bac,EN,FR\nferry,Fähre,EN,DE\n"salt, fine",Salz,en-GB,de\nSalz,salt,DE,EN\n',
    ],
)
def test_the_models_languages_choose_among_those_of_the_file(read, content):
    assert read(content) == terms(ENTRIES)


@pytest.mark.parametrize(
    "entry",
    ["it\tes", "source code\tSource-Code", "term\tBegriff", "English\tEnglisch", "target\tZiel", "no\tnein", "so\tso"],
)
def test_a_first_entry_is_not_taken_for_headings(read, entry):
    assert read(f"{entry}\nferry\tFähre\n") == terms(dict([entry.split("\t")]) | {"ferry": "Fähre"})


@pytest.mark.parametrize(
    ("content", "languages", "columns", "expected"),
    [
        ("it\tes\nferry\tFähre\n", (None, None), [1, 2], {"it": "es", "ferry": "Fähre"}),
        ("es\tis\nferry\tFähre\n", ("es", "en"), [1, 2], {"es": "is", "ferry": "Fähre"}),
        ("en\tfr\nferry\tbac\n", EN_DE, ["en", "fr"], {"ferry": "bac"}),
        ("English,French\nferry,bac\n", EN_DE, [1, 2], {"ferry": "bac"}),
        ("Term,French\nferry,bac\n", EN_DE, ["term", 2], {"ferry": "bac"}),
        ("en\tfr\tde\nferry\tbac\tFähre\n", (None, None), ["EN", "de"], {"ferry": "Fähre"}),
        ("en-US,en-GB,de\ntruck,lorry,Laster\n", EN_DE, ["en-GB", "de"], {"lorry": "Laster"}),
        ("ferry\tbac\tFähre\nsalt\tsel\tSalz\n", EN_DE, [1, 3], {"ferry": "Fähre", "salt": "Salz"}),
        ("Domaine;Terme;Traduction\nmer;ferry;Fähre\n", EN_DE, ["Terme", "Traduction"], {"ferry": "Fähre"}),
        ("ferry,Fähre,DE\nsalt,Salz,DE\n", EN_DE, [1, 2], {"ferry": "Fähre", "salt": "Salz"}),
        ("Term,Translation,Source\nferry,Fähre,Duden\n", EN_DE, [1, 2], {"ferry": "Fähre"}),
    ],
)
def test_doubtful_columns_are_shown_and_can_be_named(read, content, languages, columns, expected):
    with pytest.raises(WidebeamError, match=r"(?s)\n  1: '.*\n  2: '.*glossary_columns=\["):
        read(content, languages)
    assert read(content, languages, columns=columns) == terms(expected)


@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        ("a\tb\nc\t\n", None, "line 2"),
        ("a\tb\na\tc\n", None, "both 'b' and 'c'"),
        ("a b\n", None, "no terms"),
        ("source,target\n", None, "no terms"),
        ('a\t"b\nc\td\n', None, "line 1.*quote"),
        ("ferry,Fähre\nsalt, fine,Salz\nlamp,Lampe\n", None, "line 2.*quote"),
        ("a,b;c\n", None, "semicolons or by commas"),
        ("ferry,bac,EN,FR\n", None, "en to fr"),
        ("a\tb\n", [1, 3], "does not name two"),
        ("a\tb\n", [0, 1], "does not name two"),
        ("a\tb\n", [2, 2], "does not name two"),
        ("a\tb\n", ["a", "German"], "does not name two"),
        ("a\tb\n", "ab", "two headings or numbers"),
    ],
)
def test_an_unclear_glossary_is_refused(read, content, columns, cause):
    with pytest.raises(WidebeamError, match=cause):
        read(content, columns=columns)


def test_the_log_says_what_was_read_and_skipped(read, caplog):
    with caplog.at_level(logging.INFO, "engine"):
        read("Boats\nID,English,German\n1,ferry,Fähre\n2,salt,Salz\n")
    assert "Read 2 term(s)" in caplog.text and "columns 2 (English) and 3 (German)" in caplog.text
    assert "line 1 ('Boats') is a title" in caplog.text


def test_a_translator_takes_its_own_direction_from_a_file_and_refuses_another(toy, tmp_path):
    translate, path = Translator.load(toy, device="cpu").translate, tmp_path / "terms.tsv"
    path.write_text("German\tEnglish\nFlasche\tlamp\n")
    assert "Flasche" in translate(["The man sees a la\u00admp."], glossary=path)[0].text
    with pytest.raises(WidebeamError, match="goes from de to en, but the model from en to de"):
        translate(["The man sees a lamp."], glossary=Glossary.read(path))


def test_a_table_may_be_gzipped_and_its_rows_know_their_lines(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b'a,"two\nlines"\n\n c ,d,\n'))
    rows = [(row.line, row.cells) for row in Table(tmp_path / "a.csv.gz")]
    assert rows == [(1, ["a", "two\nlines"]), (4, ["c", "d"])]


def test_a_table_is_streamed(monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "iter_lines", lambda *_: (f"{number}\tone, two" for number in count()))
    assert next(islice(Table(tmp_path), 1000, None)).cells == ["1000", "one, two"]


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("en\tfr\tde\nlamp\tlampe\tFlasche\n", []),
        (
            "Mot anglais;Français;Allemand écrit\nlamp;lampe;Flasche\n",
            ["glossary_columns=[Mot anglais,Allemand écrit]"],
        ),
        ("lamp,lampe,Flasche\n", ["glossary_columns=[1,3]"]),
    ],
)
def test_the_commands_choose_columns_and_say_which(cli, toy, tmp_path, content, keys):
    for name, text in (("terms", content), ("en", "The man sees a lamp.\n"), ("de", "Der Mann sieht eine Lampe.\n")):
        (tmp_path / name).write_text(text, encoding="utf-8")
    keys = [f"checkpoint={toy}", "glossary=terms", *keys]
    translated = cli("translate", *keys, "input=en")
    evaluated = cli("evaluate", *keys, "source=en", "reference=de", "output=scores")
    assert "Flasche" in translated.out and evaluated.code == 0
    assert all("Read 1 term(s) from terms, columns 1" in done.err for done in (translated, evaluated))


def test_the_commands_refuse_a_glossary_that_is_not_there_before_loading_a_model(cli):
    assert "no such file" in cli("translate", "checkpoint=runs/none", "glossary=typo.tsv").err
    assert "without glossary=" in cli("translate", "checkpoint=runs/none", "glossary_columns=[1,2]").err


@pytest.mark.parametrize("row", ["lamp\0\0\tLampe\0", "lamp\0,Lampe", '"lamp\0";"Lampe\0"'])
def test_cells_may_be_padded_with_nuls_but_utf_16_is_still_refused(tmp_path, row):
    path = tmp_path / "terms.csv"
    path.write_text(f"{row}\n")
    assert Glossary.read(path).terms == {("lamp",): "Lampe"}
    path.write_text(row.replace("\0", ""), encoding="utf-16-le")
    with pytest.raises(WidebeamError, match="glossary_encoding=utf-16"):
        Glossary.read(path)


@pytest.mark.parametrize(
    "rows",
    [
        "car,noun,Auto\nauto,noun,Auto\nrun,verb,laufen\njog,verb,laufen",
        "lamp,lampe,Lampe\ncar,voiture,\nboat,bateau,Boot",
    ],
)
def test_translations_with_gaps_or_repeats_are_not_taken_for_notes(tmp_path, rows):
    (tmp_path / "terms.csv").write_text(rows)
    with pytest.raises(WidebeamError, match="which columns"):
        Glossary.read(tmp_path / "terms.csv")


def test_a_markdown_table_has_no_entry_for_its_rule(tmp_path):
    (tmp_path / "terms.md").write_text("| English | German |\n|:---|---:|\n| lamp | Lampe |\n")
    assert Glossary.read(tmp_path / "terms.md").terms == {("lamp",): "Lampe"}


def test_an_empty_glossary_finds_nothing():
    assert Glossary({}).find("The lamp.") == []


@pytest.mark.parametrize(
    ("given", "cause"),
    [([("lamp", "Lampe")], "not list"), ("~no-such-user.tsv", "cannot read ~no-such-user")],
)
def test_what_is_no_table_is_named(given, cause):
    with pytest.raises(WidebeamError, match=cause):
        Glossary.read(given)
