"""Where sentences are cut, and where they are not."""

import pytest

from benchmarks.documents import SEVERAL, splitting
from engine.documents import sentences
from engine.languages.codes import language_code
from tests.support.helpers import corpus_file


def cut(text, language):
    places = [0, *(place for pair in sentences.boundaries(text, language_code(language)) for place in pair), len(text)]
    return [text[start:end] for start, end in zip(places[::2], places[1::2], strict=True)]


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", "We have sent Ms. Baker the contract."),
        ("en", "It is in vol. 7, and in Fig. A on p. 12."),
        ("en", "It opens at 9 a.m. Eastern time."),
        ("en", '"Can we leave?" Anna asked.'),
        ("en", "J. R. R. Tolkien met Apple Inc. CEO Tim Cook on Mt. Everest."),
        ("en", "Wait... Anna said it (really!) Monday."),
        ("en", "Q. How does it work?"),
        ("de", "Im 19. Jahrhundert kam z. B. Die Zeit inkl. Beilage in die Hauptstr. 5."),
        ("fr", "« Tu viens ? » demanda Mme. Curie à M. Dupont."),
        ("ukr_Cyrl", "Вул. Шевченка, буд. 5 біля парку."),
        ("ukr_Cyrl", "На просп. Перемоги живе акад. Іваненко."),
        ("ces_Latn", "Dne 3. května přišel MUDr. Svoboda."),
        ("hrv_Latn", "Došao je prof. dr. sc. Ivan Horvat 3. svibnja."),
        ("hun_Latn", "A II. Világháború 1945. Május 8-án ért véget, pl. Berlinben."),
        ("tur_Latn", "Doç. Dr. Ahmet 2. Dünya Savaşı dedi."),
        ("lvs_Latn", "Tas notika 2020. gada 3. maijā, piem. Rīgā."),
        ("est_Latn", "Ta tuli 3. mail, nt. Tartusse."),
        ("slv_Latn", "Prišel je g. Novak 3. maja."),
        ("nob_Latn", "Han kom 17. mai til f.eks. Oslo."),
        ("swe_Latn", "Han bor i t.ex. Stockholm, bl.a. Solna."),
        ("jpn_Jpan", "「行こう。」と言った。"),
    ],
)
def test_one_sentence_is_not_cut(language, text):
    assert cut(text, language) == [text]


@pytest.mark.parametrize(
    ("language", "parts"),
    [
        ("en", ['"The shop is closed.', "Come back tomorrow.", "Thank you.", 'Goodbye."']),
        ("en", ["(The shop is closed.", "Come back tomorrow.)", "Why?", "Nobody knows!"]),
        ("en", ["It began in the '80s.", "Nobody knew.", "It was the boys' idea."]),
        ("en", ["She lives in the U.S.", "The rest stayed."]),
        ("en", ['"Can we leave?"', '"No."']),
        ("en", ["the shop is closed.", "come back tomorrow."]),
        ("de", ["„Es war 2015.“", "Niemand kam.", "Er wurde 3.", "Dann ging er."]),
        ("fr", ["« Bonjour. »", "Il part !", "Oui."]),
        ("ces_Latn", ["Přišel domů.", "Nikdo tam nebyl."]),
        ("hin_Deva", ["यह घर है।", "वह बड़ा है।"]),
        ("zho_Hans", ["他说：“你好。", "再见。”", "“好！”"]),
    ],
)
def test_sentences_are_cut_inside_and_outside_quotations(language, parts):
    assert cut(("" if language == "zho_Hans" else " ").join(parts), language) == parts


@pytest.mark.parametrize("language", ["en", "de"])
def test_news_is_seldom_cut_wrongly_and_nearly_every_join_is_found(language):
    name = f"newstest/newstest2016.{language}"
    corpus_file(name)
    figures = splitting(name, SEVERAL[language])
    assert figures["lines_cut"] < 0.005 * figures["lines"]
    assert min(figures["percent_of_joins_found"], figures["percent_of_quoted_joins_found"]) > 95
