"""BLEU on unspaced scripts, with absent references, and on tokenised output."""

import json

import pytest
import sacrebleu

import engine
from engine import BLEU, WidebeamError, corpus_bleu, sentence_bleu
from engine.cli.train import recipe_for
from engine.datasets.pairs import Pairs
from engine.metrics.pairwise import pairwise_bleu
from engine.training.validation import Validation
from tests.support.helpers import spelt
from tests.support.oracles import HashModel

UNSPACED = {
    "Chinese": ("zh", "今天的渡轮因为大雾晚点了。", "今天的渡轮因为大风晚点了。"),
    "Chinese with Latin": ("zh", "我用 Python 3 写了一个小程序。", "我用 Python 3 写了一个大程序。"),
    "Japanese": ("char", "今日のフェリーは霧で遅れました。", "今日のフェリーは雨で遅れました。"),
    "Thai": ("char", "วันนี้เรือมาช้า เพราะมีหมอก", "วันนี้เรือมาช้า เพราะมีฝน"),
    "Tibetan": ("char", "དེ་རིང་གྲུ་ཕྱིས་སོང་།", "ཁ་སང་གྲུ་ཕྱིས་སོང་།"),
}
unspaced = pytest.mark.parametrize(("name", "reference", "output"), UNSPACED.values(), ids=UNSPACED)


@pytest.mark.parametrize(
    ("name", "languages"),
    [
        ("zh", "zh cmn_Hans cmn wuu yue zho_Hant zh-TW ZH chi lzh hak Chinese"),
        ("char", "jap ja jpn_Jpan ja_XX ko kor_Hang th tha_Thai khm lo mya_Mymr bo"),
        ("13a", "de deu_Latn ru hi ar vi question cmn_Latn"),
    ],
)
def test_the_language_chooses_the_tokeniser(name, languages):
    assert {code: BLEU(target_lang=code).tokenize for code in languages.split()} == dict.fromkeys(
        languages.split(), name
    )


@unspaced
@pytest.mark.parametrize("language", [None, "target", "de"])
def test_13a_on_unspaced_text_must_be_asked_for(name, reference, output, language):
    with pytest.raises(WidebeamError, match=f"add tokenize={name},"):
        corpus_bleu([output], [[reference]], target_lang=language)
    with pytest.raises(WidebeamError, match="no spaces"):
        sentence_bleu(output, [None, reference], target_lang=language)
    expected = sacrebleu.corpus_bleu([output], [[reference]]).score
    assert corpus_bleu([output], [[reference]], tokenize="13a").score == pytest.approx(expected)


@pytest.mark.parametrize(
    "text", ["今天 的 渡轮 晚点 了 。", "We saw 東京スカイツリー from the ferry.", "오늘 배가 안개 때문에 늦었다."]
)
def test_text_with_spaces_between_its_words_is_scored(text):
    assert corpus_bleu([text], [[text]]).score == pytest.approx(100)


@unspaced
def test_mbr_and_validation_choose_the_tokeniser_by_the_text(name, reference, output):
    expected = sacrebleu.sentence_bleu(output, [reference], tokenize=name).score
    assert pairwise_bleu([output, reference])[0, 1] == pytest.approx(expected)
    validation = Validation(Pairs([("source", reference)]), recipe_for(), "trg")
    assert validation.metric.score([output]) == pytest.approx(expected) != 0


def test_the_command_refuses_13a_on_unspaced_text_before_decoding(cli, toy, tmp_path, monkeypatch):
    (tmp_path / "en").write_text("The man sees a lamp.")
    (tmp_path / "zh").write_text(UNSPACED["Chinese"][1], encoding="utf-8")
    keys = [f"checkpoint={toy}", "source=en", "reference=zh"]
    assert cli("evaluate", *keys, "tokenize=13a").code == 0
    monkeypatch.setattr(engine.Translator, "translate_ranked", None)
    done = cli("evaluate", *keys)
    assert done.code == 1 and "add tokenize=zh" in done.err


@pytest.mark.parametrize("absent", [None, "", " \t", "\u200b", []])
def test_an_absent_reference_is_left_out(absent):
    outputs = ["the ferry was late", "a cat sat on the mat"]
    first, second = ["the ferry was late again because of fog", "a cat sat on a mat"], "the cat sat on the mat"
    expected = sacrebleu.corpus_bleu(outputs, [[None, second], first])
    assert expected.bp < 1
    assert corpus_bleu(outputs, [[absent, second], first]).score == pytest.approx(expected.score)
    assert sentence_bleu(outputs[0], [first[0], absent]) == sentence_bleu(outputs[0], [first[0]])


def test_blank_references_are_absent_in_the_command(cli, toy, toy_text, tmp_path):
    sources, targets = (lines[:20] for lines in toy_text)
    long = [f"{line} {line} {line}" for line in targets]
    sets = {"a": ["" if i % 2 == 0 else line for i, line in enumerate(targets)], "b": ["ØØØ", *long[1:]]}
    for name, lines in (sets | {"en": sources}).items():
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    done = cli("evaluate", f"checkpoint={toy}", "source=en", "reference=[a,b]", "output=out")
    outputs, scores = (tmp_path / "out/hypotheses.txt").read_text().splitlines(), tmp_path / "out/metrics.json"
    references, scores = [[line or None for line in sets["a"]], sets["b"]], json.loads(scores.read_text())
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, references).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, references).score)
    assert "reference  ØØØ" in done.out


@pytest.mark.parametrize("absent", [None, ""])
def test_absent_references_change_nothing_in_the_analysis_or_the_report(absent):
    translator, sources = HashModel(5, seed=2).translator(), spelt((n,) for n in range(1, 21))
    references = spelt((1 + n % 4, 2, 3, 1) for n in range(20))
    alone, padded = (
        engine.sweep(translator, sources, sets, B=[1, 3], max_len=4, analysis=True)
        for sets in ([references], [[absent] * 20, references])
    )
    assert padded.analysis == alone.analysis and padded.analysis.model_errors
    assert (padded.example, padded.changes, padded.table()) == (alone.example, alone.changes, alone.table())


def test_tokenised_hypotheses_get_one_warning_where_sacrebleu_warns(caplog):
    for count in (99, 100):
        lines, bleu = ["The ferry was late ."] * count, BLEU()
        caplog.clear()
        sacrebleu.corpus_bleu(lines, [lines])
        expected = bool(caplog.records)
        caplog.clear()
        for metric in (bleu, bleu, BLEU("none")):
            metric.corpus(lines, [lines])
        assert caplog.text.count("tokenized period") == expected == (count == 100)
