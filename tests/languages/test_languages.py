import pytest

from engine.languages.codes import HAN, heading_language, is_unspaced, language_code, matching, same_language, script

NAMES = {
    "de": ["de", "DE", "deu_Latn", "de_DE", "de-CH", "ger", "de_XX", "German", "Deutsch"],
    "zh": ["zho", "cmn", "cmn_Hans", "zho_Hant", "zh_cn", "中文"],
    "ar": ["arb", "arb_Arab", "ara"],
    "nb": ["nob", "nob_Latn", "no", "Norwegian"],
    "ja": ["jap", "jpn_Jpan", "ja_XX"],
    "uk": ["ukr_Cyrl"],
    "lv": ["lvs_Latn"],
    "et": ["est_Latn", "ekk"],
    "yue": ["yue_Hant"],
    "": [None, "", "question", "answer", "src", "tgt", "ROMANCE", ">>", "en>de", "x" * 10_000, "\ud800"],
}


@pytest.mark.parametrize("code", NAMES)
def test_every_way_of_naming_a_language_gives_one_code(code):
    assert {language_code(name) for name in NAMES[code]} == {code}


def test_names_are_compared_by_language_or_else_by_spelling():
    assert same_language("zh", "zho_Hans") and same_language("no", "nob") and same_language("Question", "question")
    assert not any(same_language(*pair) for pair in [("zh", "yue"), ("question", "answer"), (None, None)])


def test_choices_match_by_language_and_script():
    tags = ["zho_Hans", "zho_Hant", "kor_Hang", "arb_Arab", "arb_Latn", "srp_Cyrl"]
    found = [matching(name, tags) for name in ["zh", "zh-TW", "ko", "Arabic", "sr_Latn"]]
    assert found == [["zho_Hans"], ["zho_Hant"], ["kor_Hang"], ["arb_Arab"], []]


def test_scripts():
    assert {script(name) for name in ["zh", "wuu", "yue", "cmn", "zho_Hant", "lzh"]} == {HAN}
    assert [script(name) for name in ["sr", "sr_Latn", "ace_Arab", "question"]] == ["Cyrl", "Latn", "Arab", ""]
    assert all(map(is_unspaced, ["jap", "wuu", "tha_Thai", "bod_Tibt", "km", "lo", "my"]))
    assert not any(map(is_unspaced, ["ko", "kor_Hang", "de", "zh_Latn", "vi", None]))


def test_a_heading_names_a_language_only_as_a_whole():
    headings = ["English", " Englisch ", "EN", "en-US", "eng", "English (UK)", "anglais"]
    assert {heading_language(heading) for heading in headings} == {"en"}
    headings = ["Term ID", "Source", "Begriff", "Übersetzung", "Germany", "English muffin", "car", "key", "src", ""]
    assert {heading_language(heading) for heading in headings} == {""}
