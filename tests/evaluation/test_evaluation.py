"""`evaluate.py`, sweeps and their report."""

import csv
import json
import shlex
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import sacrebleu

import engine
from engine import BLEU, Translator
from engine.evaluation import searches
from engine.evaluation.cells import Cell
from engine.evaluation.testsets import Corpus
from engine.metrics.choice import choose
from engine.metrics.metric import MetricSettings, Texts
from tests.support.helpers import spelt
from tests.support.oracles import EOS, HashModel, brute_force, power


@pytest.fixture
def keys(toy, toy_text, tmp_path):
    for name, lines in zip(("en", "de"), toy_text, strict=True):
        (tmp_path / name).write_text("\n".join(lines[:60]), encoding="utf-8")
    return [f"checkpoint={toy}", "source=en", "reference=de"]


@pytest.fixture
def searched(monkeypatch):
    """The rankings of each search that runs."""
    calls, decode = [], searches.decode
    monkeypatch.setattr(searches, "decode", lambda *arguments: calls.append(arguments[2]) or decode(*arguments))
    return calls


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_one_evaluation(cli, keys, toy_text, tmp_path):
    done = cli("evaluate", *keys, "reference=[de,en]", "beam.B=3", "output=my scores")
    hypotheses, scores = (
        (tmp_path / "my scores/hypotheses.txt").read_text().splitlines(),
        metrics(tmp_path / "my scores"),
    )
    expected = sacrebleu.corpus_bleu(hypotheses, [toy_text[1][:60], toy_text[0][:60]]).score
    assert scores["bleu"] == pytest.approx(expected, abs=1e-9) and scores["sacrebleu"] == expected
    assert scores["sentences_per_second"] > 0 and "B:3" in scores["signature"]
    assert done.out.count(f"{expected:.2f}") >= 2 and hypotheses[0] in done.out and "chrF" in done.out


def test_disagreeing_with_sacrebleu_fails_loudly(cli, keys, tmp_path, monkeypatch):
    monkeypatch.setattr(BLEU, "tokens", lambda self, text: text.split())
    done = cli("evaluate", *keys, "output=out")
    assert done.code == 1 and "BLEU MISMATCH" in done.err and not (tmp_path / "out/metrics.json").exists()


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["reference=short"], "60 in en, but 2 in short"),
        (["source=short", "reference=short", "max_source_len=8"], "first line 2"),
        (["reference=null"], "give both"),
        (["output=de"], "is a file"),
        (["output={toy}"], "belongs to a model"),
        (["-m", "output={toy}", "beam.B=1,2"], "belongs to a model"),
        (["output=.", "reference=hypotheses.txt"], "overwrite the input"),
        (["tokenize=words"], "tokenize must be"),
        (["source=null", "reference=null", "test_set=wmt1066"], "not one of sacrebleu's"),
        (["checkpoint=null"], "no finished training run"),
    ],
)
def test_bad_input_is_refused_before_decoding(cli, keys, toy, tmp_path, monkeypatch, extra, cause):
    monkeypatch.setattr(Translator, "translate_ranked", None)
    (tmp_path / "short").write_text("A man.\n" + "lamp " * 20)
    shutil.copy(tmp_path / "de", tmp_path / "hypotheses.txt")
    before = sorted(toy.iterdir())
    done = cli(
        "evaluate",
        *[key for key in extra if key == "-m"],
        *keys,
        *(key.format(toy=toy) for key in extra if key != "-m"),
    )
    assert done.code == 1 and cause in done.err and "Traceback" not in done.err
    assert (
        sorted(toy.iterdir()) == before and (tmp_path / "hypotheses.txt").read_text() == (tmp_path / "de").read_text()
    )


def test_a_named_test_set_comes_through_sacrebleus_loader(cli, keys, toy, tmp_path, monkeypatch):
    from sacrebleu.dataset import DATASETS, PlainTextDataset

    dataset = PlainTextDataset("local", langpairs={"en-de": ["en", "de"]}, data=[])
    (tmp_path / "cache").mkdir()
    dataset._outdir, dataset._rawdir = str(tmp_path / "cache"), str(tmp_path)
    monkeypatch.setitem(DATASETS, "local", dataset)
    assert cli("evaluate", f"checkpoint={toy}", "test_set=local", "langpair=en-de", "output=named").code == 0
    cli("evaluate", *keys, "output=files")
    assert metrics(tmp_path / "named")["bleu"] == metrics(tmp_path / "files")["bleu"]


@pytest.mark.parametrize("rule", ["classic", "competing", "transformers", "ctranslate2"])
def test_shared_cells_equal_separate_runs(cli, keys, toy, toy_text, searched, tmp_path, rule):
    done = cli("evaluate", "-m", *keys, f"beam.rule={rule}", "beam.B=2,4", "beam.alpha=0,2", "output=sweep")
    assert done.code == 0 and [len(rankings) for rankings in searched] == [2, 2]
    translator, lines = Translator.load(toy), toy_text[0][:60]
    for cell, (B, alpha) in enumerate([(2, 0), (2, 2), (4, 0), (4, 2)]):
        alone = [result.text for result in translator.translate(lines, rule=rule, B=B, alpha=alpha)]
        assert (tmp_path / f"sweep/{cell}/hypotheses.txt").read_text().splitlines() == alone
        assert metrics(tmp_path / f"sweep/{cell}")["sentences_per_second"] is None


def test_a_sweep_resumes_but_never_reuses_a_stale_result(cli, keys, toy, searched, tmp_path):
    shutil.copytree(toy, tmp_path / "model")

    def count(*extra):
        searched.clear()
        assert cli("evaluate", "-m", *keys, "checkpoint=model", "beam.alpha=0,1", *extra).code == 0
        return len(searched)

    assert (count("beam.B=2"), count("beam.B=2,3"), count("beam.B=2,3")) == (1, 1, 0)
    assert count("beam.B=2", "beam.min_len=3") == 1
    (tmp_path / "en").write_text((tmp_path / "en").read_text().replace("sees", "buys"))
    assert count("beam.B=2") == 1
    weights = bytearray((tmp_path / "model/model.safetensors").read_bytes())
    weights[-4] ^= 1
    (tmp_path / "model/model.safetensors").write_bytes(weights)
    assert count("beam.B=2") == 1


def test_failed_cells_show_and_the_recommended_command_runs(cli, keys, toy, tmp_path):
    done = cli(
        "evaluate", "-m", *keys[1:], f"checkpoint={toy},runs/none", "beam.B=1,3", "output=sweep", "data.split=test"
    )
    assert done.code == 1 and "2 of 4 cells failed" in done.err
    assert done.out.count("FAILED") == 2 and "tuned on test data" in done.out
    assert "Incomplete" in (tmp_path / "sweep/report.html").read_text()
    rows = list(csv.DictReader((tmp_path / "sweep/sweep.csv").open()))
    pasted = shlex.split(next(line for line in done.out.splitlines() if line.startswith("  python")))
    cli("evaluate", *pasted[2:], "output=again")
    assert [float(row["bleu"]) for row in rows if "recommended" in row["note"]] == [metrics(tmp_path / "again")["bleu"]]


def test_different_corpora_get_separate_reports(cli, toy, tmp_path):
    assert cli("evaluate", "-m", f"checkpoint={toy}", "data.split=val,test", "beam.B=1", "output=sweep").code == 0
    assert len(list(tmp_path.glob("sweep/corpus_*/report.html"))) == 2


def test_the_recommendation_is_the_cheapest_that_loses_less_than_the_tolerance():
    translator, sources = HashModel(9, eos_bias=-2).translator(), spelt((n, n + 1) for n in range(80))
    references = [result.text for result in translator.translate(sources, B=24, max_len=8)]
    sweep = engine.sweep(translator, sources, [references], B=[1, 23, 24, 48], alpha=[0.7, -1], max_len=8, tolerance=5)
    assert sweep.best.bleu == pytest.approx(100) and sweep.cells[0].p_value < 0.05
    assert sweep.recommended.settings == {"beam.B": 23, "beam.alpha": 0.7}
    assert [cell.error is not None for cell in sweep.cells] == [False, True] * 4
    assert sweep.changes and all(change.greedy != change.best for change in sweep.changes)


def noisy_cells(lines, *noises, metric="bleu"):
    """Cells that get ever cheaper, and spoil ever more of the same references' words."""
    rng = np.random.default_rng(3)
    gold, chances = rng.integers(1000, size=(lines, 12)), rng.random((len(noises), lines, 12))
    references, cells = [" ".join(map(str, row)) for row in gold], []
    measure = choose(MetricSettings(metric), Texts(references, [references]))
    for number, (noise, chance) in enumerate(zip(noises, chances, strict=True)):
        statistics, figures = measure.measure(
            [" ".join(row) for row in np.where(chance < noise, "x", gold.astype(str))]
        )
        figures |= {"rows_per_sentence": 100 / (number + 1), "model_size": 1}
        cells.append(Cell({"noise": noise}, None, figures, statistics=statistics))
    return Corpus(references, [references]), measure, cells


def test_a_short_text_never_justifies_a_cheaper_setting():
    corpus, bleu, cells = noisy_cells(150, 0.3, 0.358)
    sweep = engine.Sweep(corpus, bleu, cells, str, 0.5)
    assert cells[0].bleu - cells[1].bleu > 1 and cells[1].p_value > 0.05  # worse, though not significantly
    assert sweep.recommended is sweep.best is cells[0] and "too short to tell" in sweep.table()
    draws = np.random.default_rng(0).integers(150, size=(4000, 150))
    losses = np.subtract(*(bleu.from_statistics(cell.statistics[draws].sum(1)) for cell in cells))
    assert cells[1].loss == pytest.approx(np.percentile(losses, [5, 95]), abs=0.4)
    for margin, expected in ((-0.01, cells[0]), (0.01, cells[1])):
        assert engine.Sweep(corpus, bleu, cells, str, cells[1].loss[1] + margin).recommended is expected


def test_a_clear_loss_is_not_put_down_to_a_short_text():
    sweep = engine.Sweep(*noisy_cells(150, 0.1, 0.5), str, 0.5)
    assert sweep.recommended is sweep.best and "Every cheaper setting loses more than 0.5 BLEU" in sweep.table()


def test_the_tolerance_reaches_the_table_and_the_report(cli, keys, tmp_path):
    done = cli("evaluate", "-m", *keys, "beam.B=1,8", "beam.alpha=3", "tolerance=90", "output=out")
    (row,) = (row for row in csv.DictReader((tmp_path / "out/sweep.csv").open()) if "recommended" in row["note"])
    assert row["beam.B"] == "1" and float(row["loses_at_most"]) < 90 and "loses at most" in done.out
    assert "tolerance must be a number" in cli("evaluate", "-m", *keys, "tolerance=-1").err
    translator, sources = HashModel(9, eos_bias=-2).translator(), spelt((n, n + 1) for n in range(30))
    references = [result.text for result in translator.translate(sources, B=8, max_len=8)]
    sweep = engine.sweep(translator, sources, [references], B=[1, 8], max_len=8, tolerance=100)
    assert sweep.recommended.settings == {"beam.B": 1} != sweep.best.settings
    assert "loses less than 100 BLEU" in sweep.table() and sweep.reason in sweep.write(tmp_path).read_text()


def test_the_sweep_group_runs_a_grid_whose_axes_can_be_typed_over(cli, toy, keys, tmp_path):
    def grid(*typed):
        done = cli("evaluate", *typed, "output=out")
        rows = csv.DictReader((tmp_path / "out/sweep.csv").open())
        return done, [(row.get("beam.B"), row["beam.alpha"]) for row in rows]

    done, cells = grid("-m", "sweep=beam", *keys)
    assert cells == [(B, alpha) for B in ("1", "2", "5") for alpha in ("0", "0.7", "1.5")]
    assert "optimistic on the data that chose it" in done.out
    assert grid("sweep=beam", "-m", "beam.B=3,4", "beam.alpha=1,2", *keys)[1] == [(B, a) for B in "34" for a in "12"]
    done, cells = grid("sweep=beam", "beam=greedy", "beam.B=1", "beam.banned_tokens=[9]", f"checkpoint={toy}")
    assert len(cells) == 3 and "On the val split" in done.out
    pasted = shlex.split(next(line for line in done.out.splitlines() if line.startswith("  python")))
    assert cli("evaluate", *pasted[2:], "output=again").code == 0
    assert "B:1|alpha:0|max_len:auto|banned_tokens:[9]" in metrics(tmp_path / "again")["signature"]


def test_the_analysis_says_what_each_count_is(cli, keys, tmp_path):
    done = cli("evaluate", *keys, "analysis=true", "output=out")
    for text in (" ".join(done.out.split()), (tmp_path / "out/report.html").read_text()):
        assert "the model scores the reference above the output" in text and "count ignores the references" in text


def test_error_analysis_blames_the_search_exactly_where_it_missed_a_better_reference():
    model, sources = HashModel(4, seed=1), [(n,) for n in range(1, 41)]
    ranked = [brute_force(lambda prefix, s=s: model.log_probs(s, prefix), 4, 4, power(0.7)) for s in sources]
    references = spelt(answers[0 if index % 2 else -1][0] for index, answers in enumerate(ranked))
    sweep = engine.sweep(model.translator(), spelt(sources), [references], B=[2], max_len=4, analysis=True)
    missed = [text != spelt([answers[0][0]])[0] for text, answers in zip(sweep.best.hypotheses, ranked, strict=True)]
    ended = [length > len(text.split()) for length, text in zip(sweep.best.lengths, sweep.best.hypotheses, strict=True)]
    blamed = {case.line - 1 for case in sweep.analysis.search_errors if ended[case.line - 1]}
    assert blamed == {i for i in range(1, 40, 2) if missed[i] and ended[i]} != set()
    assert (sweep.analysis.exact[0].errors, sweep.analysis.exact[0].undecided) == (sum(missed), 0)

    example = sweep.example
    path = [example.nodes[index].token for index in example.reference_path]
    assert path == [*map(int, example.reference.split()), EOS][: len(path)] and len(path) < len(
        example.reference_pieces
    )
    assert {node.state for node in example.nodes} == {"kept", "pruned", "finished"}


def test_sentences_stay_text_in_the_report_and_the_csv(toy, toy_text, tmp_path):
    sources = [f"=1+1 <script>alert(1)</script> {line}" for line in toy_text[0][:20]]
    references = [f'@SUM(A1) "><img src=x> {r.text}' for r in Translator.load(toy).translate(sources, B=4, alpha=3)]
    report = engine.sweep(Translator.load(toy), sources, [references], B=[1, 4], alpha=[3], analysis=True).write(
        tmp_path
    )
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.add(tag), texts.append
    parser.feed(report.read_text(encoding="utf-8"))
    assert "svg" in tags and not tags & {"script", "img", "link"} and set(texts) & set(sources)
    rows = list(csv.DictReader((tmp_path / "changes.csv").open(encoding="utf-8")))
    assert rows and all(row["source"].startswith("'=") and row["reference"].startswith("'@") for row in rows)
