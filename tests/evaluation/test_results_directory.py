"""What evaluations and sweeps do to their folder, and to what it already holds."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import engine
from engine.evaluation import searches
from engine.evaluation.results import HYPOTHESES
from tests.support.helpers import run, spelt
from tests.support.oracles import HashModel

SINGLE, SWEEP = ["beam.B=2"], ["-m", "beam.B=1,2"]
either = pytest.mark.parametrize("kind", [SINGLE, SWEEP], ids=["single", "sweep"])


@pytest.fixture
def keys(toy, toy_text, tmp_path):
    for name, lines in zip(("en", "de"), toy_text, strict=True):
        (tmp_path / name).write_text("\n".join(lines[:8]), encoding="utf-8")
    return [f"checkpoint={toy}", "source=en", "reference=de"]


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def names(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith(".widebeam-results")}


def while_searching(monkeypatch, action):
    """Do something once, in the middle of the next run."""
    decode, pending = searches.decode, [action]
    monkeypatch.setattr(searches, "decode", lambda *arguments: (pending and pending.pop()(), decode(*arguments))[1])


@either
def test_a_second_run_on_a_busy_folder_is_refused(cli, keys, tmp_path, monkeypatch, kind):
    second = []
    arguments = ["-m", *keys, "beam.B=3,4", "output=./out/"]
    while_searching(monkeypatch, lambda: second.append(run("evaluate", *arguments, cwd=tmp_path, check=False)))
    assert cli("evaluate", *kind, *keys, "output=out").code == 0
    assert second[0].returncode == 1 and "another process is writing" in second[0].stderr
    assert {json.loads(path.read_text())["B"] for path in tmp_path.glob("out/**/metrics.json")} <= {1, 2}


@either
def test_runs_that_start_together_get_separate_folders(cli, keys, tmp_path, monkeypatch, kind):
    """The rival takes the name just after any look at the disk has found it free."""
    make, taken = Path.mkdir, []

    def mkdir(path, *arguments, **options):
        if not taken and path.absolute().parent.parent.parent == tmp_path:
            make(path, parents=True)
            taken.append(path)
        make(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", mkdir)
    assert cli("evaluate", *kind, *keys).code == 0
    assert not list(taken[0].iterdir()) and list(Path(f"{taken[0]}_2").rglob("metrics.json"))


MISTAKES = [
    "-m beam.b=1,2",
    "-m beam.B=1,2 batch_size=4,x",
    "-m beam.B=1,2x",
    "-m beam.B=0,-1",
    "-m beam.B=interval(1,4)",
    "-m beam.B=range(1,1000000000)",
    "-m beam.B=1,2 reference=missing",
    "-m beam.B=1,2 checkpoint=./missing",
    "-m beam.B=1,2 hydra/launcher=missing",
    "-m beam.B=1,2 max_source_len=4",
    "-m beam.B=1,2 glossary=missing.csv",
    "beam.B=1,2",
    "beam.B=0",
    "task=missing",
    "analysis_line=99",
    "reference=out/0/hypotheses.txt",
]


def test_a_mistyped_run_touches_nothing(cli, keys, tmp_path):
    cli("evaluate", *SWEEP, *keys, "output=out")
    before = contents(tmp_path)
    assert tmp_path / "out/report.html" in before
    for mistake in MISTAKES:
        done = cli("evaluate", *keys, *mistake.split(), "output=out")
        assert done.code == 1 and done.err.count("error:") == 1 and "Traceback" not in done.err, mistake
        assert contents(tmp_path) == before, mistake


@either
def test_an_interrupted_run_leaves_the_earlier_results(cli, keys, tmp_path, monkeypatch, kind):
    def interrupt():
        raise KeyboardInterrupt

    cli("evaluate", *keys, "analysis_line=1", "output=out")
    before = contents(tmp_path / "out")
    while_searching(monkeypatch, interrupt)
    assert cli("evaluate", *kind, *keys, "output=out").code == 130
    assert {path: item for path, item in contents(tmp_path / "out").items() if "searches" not in path.parts} == before


@pytest.mark.parametrize("has_list", [True, False], ids=["listed", "from 0.1.0"])
def test_nothing_stale_lies_beside_new_results(cli, keys, tmp_path, has_list):
    def after(*arguments):
        assert cli("evaluate", *arguments, *keys, "output=out").code == 0
        if not has_list:
            (tmp_path / "out/.widebeam-results.json").unlink()
        return names(tmp_path / "out") - {"searches", "changes.csv" if "-m" in arguments else ""}

    report = {"report.html", "sweep.csv"}
    assert after("-m", "beam.B=1,2,3", "analysis=true") == {"0", "1", "2", "multirun.yaml", "analysis.json", *report}
    (tmp_path / "out/2/notes.txt").write_text("mine")
    assert after(*SWEEP) == {"0", "1", "2", "multirun.yaml", *report} and names(tmp_path / "out/2") == {"notes.txt"}
    shutil.rmtree(tmp_path / "out/2")
    assert after(*SINGLE) == {".hydra", "hypotheses.txt", "metrics.json"}
    assert after(*SWEEP) == {"0", "1", "multirun.yaml", *report}


@pytest.mark.parametrize(
    ("kind", "name"),
    [(SINGLE, name) for name in ("metrics.json", "hypotheses.txt", ".hydra/config.yaml")]
    + [(SWEEP, name) for name in ("report.html", "sweep.csv", "multirun.yaml", "1/metrics.json", "0")],
)
def test_a_file_that_is_not_ours_is_never_replaced(cli, keys, tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr(searches, "decode", None)
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_text("mine")
    before = contents(tmp_path)
    done = cli("evaluate", *kind, *keys, "output=out")
    assert done.code == 1 and f"out/{name}" in done.err and contents(tmp_path) == before


def test_a_users_files_outlive_our_results_in_the_same_folder(cli, keys, tmp_path):
    mine = [tmp_path / name for name in ("plan.json", "lock", "cell.json")]
    for path in mine:
        path.write_text("mine")
    for kind in (SWEEP, SINGLE):
        assert cli("evaluate", *kind, *keys, "output=.").code == 0
    (tmp_path / "report.html").write_text("mine")
    assert cli("evaluate", *SINGLE, *keys, "output=.").code == 0
    assert [path.read_text() for path in (*mine, tmp_path / "report.html")] == ["mine"] * 4


@pytest.mark.parametrize("where", ["output=models/0/splits", "output=models", "hydra.sweep.dir=models/0"])
def test_a_model_is_never_written_into(cli, keys, toy, tmp_path, where):
    shutil.copytree(toy, tmp_path / "models/0")
    before = contents(tmp_path)
    done = cli("evaluate", *SWEEP, *keys, where)
    assert done.code == 1 and "model" in done.err and contents(tmp_path) == before


@either
def test_a_read_only_current_folder_gets_one_message(cli, keys, tmp_path, monkeypatch, kind):
    make = os.mkdir

    def mkdir(path, *arguments):  # modes do not bind the superuser
        if Path(path).absolute().parent == tmp_path and not Path(path).exists():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        make(path, *arguments)

    (tmp_path / "writable").mkdir()
    monkeypatch.setattr(os, "mkdir", mkdir)
    done = cli("evaluate", *kind, *keys)
    assert done.code == 1 and done.err.startswith(("error: cannot write outputs/", "error: cannot write multirun/"))
    assert "output=" in done.err and cli("evaluate", *kind, *keys, "output=writable").code == 0


@either
@pytest.mark.parametrize("writer", [(OmegaConf, "to_yaml"), (Path, "write_bytes")], ids=["Hydra's", "ours"])
def test_a_full_disk_gets_one_message_with_the_path(cli, keys, tmp_path, monkeypatch, kind, writer):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cli("evaluate", *keys, "output=out")
    before = contents(tmp_path)
    monkeypatch.setattr(*writer, fail)
    done = cli("evaluate", *kind, *keys, "output=out")
    assert done.code == 1 and done.err.count("No space left") == 1 and contents(tmp_path) == before
    assert "cannot write" in done.err and "out" in done.err.rpartition("cannot write")[2]


@either
def test_hydras_own_idioms_work(cli, keys, tmp_path, kind):
    files = ["source=${hydra:runtime.cwd}/en", "reference=${hydra:runtime.cwd}/de"]
    assert cli("evaluate", *kind, *keys, *files, "hydra.job.chdir=true", "output=out").code == 0
    assert list(tmp_path.glob("out/**/metrics.json")) and not list(tmp_path.glob("out/.widebeam-unfinished*"))


def test_writing_from_python_follows_the_same_rules(tmp_path):
    translator, sources = HashModel(9).translator(), spelt((n,) for n in range(1, 9))
    engine.sweep(translator, sources, [sources], B=[1, 4], max_len=4, analysis=True).write(tmp_path)
    assert "analysis.json" in names(tmp_path)
    (tmp_path / "sweep.csv").chmod(0o600)
    sweep = engine.sweep(translator, sources, [sources], B=[1], max_len=4)
    sweep.write(tmp_path)
    assert names(tmp_path) == {"report.html", "sweep.csv"} and (tmp_path / "sweep.csv").stat().st_mode & 0o777 == 0o600
    (tmp_path / "other").mkdir()
    (tmp_path / "other/report.html").write_text("mine")
    with pytest.raises(engine.WidebeamError, match="in the way"):
        sweep.write(tmp_path / "other")
    assert names(tmp_path / "other") == {"report.html"} and (tmp_path / "other/report.html").read_text() == "mine"


def test_a_sweep_compares_a_glossary_with_none(cli, keys, tmp_path):
    (tmp_path / "terms.tsv").write_text("the\tFlasche\n")
    assert cli("evaluate", "-m", *keys, "glossary=terms.tsv,null", "output=out").code == 0
    assert cli("evaluate", *keys, "output=plain").code == 0
    steered, free, plain = ((tmp_path / name / HYPOTHESES).read_text() for name in ("out/0", "out/1", "plain"))
    assert steered != free == plain


def test_a_line_that_cannot_be_translated_gives_no_score(cli, keys, tmp_path):
    terms = [f"w{number}" for number in range(65)]
    (tmp_path / "terms.tsv").write_text("".join(f"{term}\tZ{term}\n" for term in terms))
    (tmp_path / "en").write_text("The man.\n" * 7 + " ".join(terms))
    done = cli("evaluate", *keys, "glossary=terms.tsv")
    assert done.code == 1 and "line 8: a sentence may have 64 required terms" in done.err and "BLEU" not in done.out
