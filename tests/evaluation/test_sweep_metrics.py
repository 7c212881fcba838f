"""Each metric against its library, and sweeps that are ranked by them."""

import csv
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from sacrebleu.significance import PairedTest

import engine
from engine import WidebeamError
from engine.metrics.choice import choose
from engine.metrics.metric import MetricSettings, Texts
from engine.metrics.significance import Bootstrap
from engine.training.toy import generate
from tests.evaluation.test_evaluation import noisy_cells
from tests.support.helpers import spelt
from tests.support.oracles import HashModel

jiwer, rouge_scorer = pytest.importorskip("jiwer"), pytest.importorskip("rouge_score.rouge_scorer")

REFERENCES = [target for _, target in generate(train=40, held_out=1)["train"]]


def spoilt(seed, share=0.2):
    rng = np.random.default_rng(seed)
    lines = [[word.upper() if rng.random() < 0.1 else word for word in line.split()] for line in REFERENCES]
    return [" ".join(word for word in [*words[1:], words[0]] if rng.random() > share) for words in lines]


def metric(name, *references, language=None, **settings):
    references = references or [REFERENCES]
    return choose(MetricSettings(name, **settings), Texts(references[0], references, language))


def rouge(kind):
    scorer = rouge_scorer.RougeScorer([kind])
    return lambda outputs, sets: (
        100
        * np.mean(
            [scorer.score_multi(given, output)[kind].fmeasure for output, *given in zip(outputs, *sets, strict=True)]
        )
    )


LIBRARIES = {
    "bleu": lambda outputs, sets: sacrebleu.corpus_bleu(outputs, sets).score,
    "chrf": lambda outputs, sets: sacrebleu.corpus_chrf(outputs, sets).score,
    "ter": lambda outputs, sets: sacrebleu.corpus_ter(outputs, sets).score,
    "rouge": rouge("rougeL"),
    "ROUGE-1": rouge("rouge1"),
    "rouge2": rouge("rouge2"),
}


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("sets", [[REFERENCES], [REFERENCES, spoilt(1)]])
def test_each_equals_its_librarys_score(name, sets):
    outputs = ["", REFERENCES[1], *spoilt(0)[2:]]
    assert metric(name, *sets).measure(outputs)[1]["score"] == pytest.approx(LIBRARIES[name](outputs, sets), abs=1e-9)


def test_wer_equals_jiwers_and_exact_counts_lines():
    outputs = ["", f" {REFERENCES[1]}\n", *spoilt(0)[2:]]
    assert metric("wer").score(outputs) == pytest.approx(100 * jiwer.wer(REFERENCES, outputs))
    lower = ([text.lower() for text in side] for side in (REFERENCES, outputs))
    assert metric("wer", lowercase=True).score(outputs) == pytest.approx(100 * jiwer.wer(*lower))
    assert metric("exact").score(outputs) == 100 / 40
    assert metric("wer", REFERENCES, outputs).score(outputs[2:3] + outputs[1:]) < metric("wer").score(outputs)


@pytest.mark.parametrize(("name", "theirs"), [("chrf", sacrebleu.CHRF), ("ter", sacrebleu.TER)])
def test_intervals_and_paired_tests_equal_sacrebleus(name, theirs):
    systems, measure = [spoilt(0), spoilt(1, 0.23)], metric(name)
    ours = Bootstrap([measure.statistics(system) for system in systems], measure)
    test = PairedTest(list(zip("ab", systems, strict=True)), {name: theirs()}, [REFERENCES], test_type="bs")
    (results,) = (value for key, value in test()[1].items() if key != "System")
    assert np.diff(ours.interval(1))[0] / 2 == pytest.approx(results[1].ci, abs=1e-3)
    assert ours.p_value(1, 0) == pytest.approx(results[1].p_value, abs=0.002)


@pytest.mark.parametrize("name", ["rouge", "wer", "ter"])
@pytest.mark.parametrize(
    ("reference", "output"),
    [
        ("今天的渡轮因为大雾晚点了", "今天的渡轮因为大风晚点了"),
        ("Паром сегодня опять опоздал из тумана", "Паром вчера опять опоздал из тумана"),
    ],
)
def test_one_wrong_word_costs_little_in_any_script(name, reference, output):
    measure = metric(name, [reference])
    assert 5 < abs(measure.score([output]) - measure.score([reference])) < 20


def test_whispers_normalisation_suits_the_language():
    said, written = (
        ["Mr. Brown paid twenty-one dollars for the colour, didn't he?"],
        ["mister brown paid $21 for the color did not he"],
    )
    assert metric("wer", said).score(written) > 50 and metric("wer", said, normalize=True).score(written) == 0
    assert metric("wer", said, normalize=True, language="de").score(written) > 20
    hindi = metric("wer", ["मेरा काम, यह है।"], normalize=True)
    assert hindi.score(["मेरा काम यह है"]) == 0 and hindi.score(["मेरा कीम यह है"]) == 25


def test_a_missing_library_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jiwer", None)
    with pytest.raises(WidebeamError, match=r"metric=wer needs jiwer: .*pip install '\.\[metrics\]'"):
        metric("wer")


def test_lower_is_better_in_every_comparison_and_picture(tmp_path):
    corpus, measure, (good, close, bad) = noisy_cells(200, 0.1, 0.14, 0.5, metric="wer")
    sweep = engine.Sweep(corpus, measure, [good, close, bad], str, None)
    assert good.score < close.score < bad.score and sweep.best is sweep.recommended is good
    assert bad.interval[0] < bad.score < bad.interval[1] and 30 < bad.loss[0] < bad.score - good.score < bad.loss[1]
    assert engine.Sweep(corpus, measure, [good, close, bad], str, 5).recommended is close
    for cell in sweep.cells:
        cell.metrics |= {"sentences": 200, "signature": ""}
    page = sweep.write(tmp_path).read_text()
    shades = [float(shade) for shade in re.findall(r"rgb\(31 111 178 / ([\d.]+)\)", page)]
    assert shades == sorted(shades, reverse=True) and len(shades) == 3
    assert "WER (lower is better)" in page and "lowest WER" in page and "BLEU" not in page + sweep.table()


@pytest.mark.parametrize("lower", [False, True])
def test_a_function_ranks_a_sweep_and_its_changes(lower):
    def length(hypothesis, reference, source):
        assert reference == f"of {source}"
        return len(hypothesis.split())

    translator, sources = HashModel(9, eos_bias=0).translator(), spelt((n, n + 1) for n in range(30))
    grid = {"B": [1, 8], "alpha": [0, 3], "max_len": 8}
    sweep = engine.sweep(
        translator, sources, [[f"of {s}" for s in sources]], metric=length, lower_is_better=lower, **grid
    )
    means = [np.mean([len(text.split()) for text in cell.hypotheses]) for cell in sweep.cells]
    assert [cell.score for cell in sweep.cells] == pytest.approx(means)
    assert sweep.best.score == pytest.approx((min if lower else max)(means)) and sweep.changes
    for change in sweep.changes:
        assert change.gain == (len(change.best.split()) - len(change.greedy.split())) * (-1 if lower else 1)


@pytest.fixture
def keys(toy, toy_text, tmp_path):
    rows = "".join(f"{source}\t{target}\n" for source, target in list(zip(*toy_text, strict=True))[:20])
    (tmp_path / "pairs.tsv").write_text(rows, encoding="utf-8")
    (tmp_path / "mine.py").write_text(
        "def overlap(hypothesis, reference):\n    return len(set(hypothesis.split()) & set(reference.split()))\n\n"
        "def words(hypothesis, reference):\n    return hypothesis.split()\n\ndef unary(text):\n    return 1\n"
    )
    return [f"checkpoint={toy}", "source=pairs.tsv", "output=out"]


@pytest.mark.parametrize(("name", "key"), [("mine.py:overlap", "score"), ("mine:overlap", "score"), ("rouge", "rouge")])
def test_the_command_sweeps_by_any_metric(cli, keys, name, key):
    done = cli("evaluate", "-m", *keys, f"metric={name}", "beam.B=1,4")
    rows = list(csv.DictReader(Path("out/sweep.csv").read_text().splitlines()))
    assert done.code == 0 and f"metric={name}" in done.out and "BLEU" not in Path("out/report.html").read_text()
    assert "best" in max(rows[::-1], key=lambda row: float(row[key]))["note"] or rows[0][key] == rows[1][key]
    assert json.loads(Path("out/1/metrics.json").read_text())[key] == float(rows[1][key]) > float(rows[1][f"{key}_low"])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("metric=mine.py", "FILE.py:NAME"),
        ("metric=yours.py:f", "there is no file yours.py"),
        ("metric=mine.py:f", "It has: overlap, words, unary"),
        ("metric=no_such_module:f", "ModuleNotFoundError"),
        ("metric=mine.py:words", "must return a finite number"),
        ("metric=mine.py:unary", "unary(hypothesis, reference) failed on line 1"),
        ("lower_is_better=true", "for a function of your own"),
        ("language=en", "is for Whisper"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_decoding(cli, keys, monkeypatch, given, cause):
    monkeypatch.setattr(engine.Translator, "translate_ranked", None)
    done = cli("evaluate", *keys, given)
    assert done.code == 1 and cause in done.err


def test_outputs_with_line_breaks_stay_one_line_each(cli, keys, monkeypatch):
    monkeypatch.setattr("engine.pipeline.lines.one_line", lambda text: text.replace(" ", "\n"))
    assert cli("evaluate", *keys, "metric=exact").code == 0
    assert len(Path("out/hypotheses.txt").read_text().splitlines()) == 20
