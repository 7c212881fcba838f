"""What a training run keeps in its folder, and how it fares on an unwilling machine."""

import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine.evaluation import testsets
from tests.support.helpers import ROOT

STORED = ROOT / "tests/data/format-1"
TINY = "model.width=4 data.vocab_size=70 train.batch_tokens=300 train.epochs=3 train.check_every=10 device=cpu"


@pytest.fixture
def train(cli, tmp_path):
    """With the corpus and the settings of the stored unfinished run."""
    shutil.copytree(STORED / "interrupted/corpus", tmp_path / "corpus")
    return lambda *keys: cli("train", "data=files", "data.dir=corpus", *TINY.split(), *keys)


def lines(path):
    return Path(path).read_text(encoding="utf-8").splitlines()


def holds_text(folder):
    sentences = [line.encode() for path in Path("corpus").iterdir() for line in lines(path)]
    return any(line in path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() for line in sentences)


@pytest.mark.parametrize(("role", "source", "target"), [("forward", "en", "de"), ("reverse", "de", "en")])
def test_a_model_refers_to_private_text_and_holds_none(train, role, source, target):
    assert train("output=model", "train.epochs=0.1", f"data.role={role}").code == 0 and not holds_text("model")
    for split in ("val", "test"):
        found = testsets.from_run(Path("model"), split)
        assert [found.sources, *found.references] == [lines(f"corpus/{split}.{side}") for side in (source, target)]
    assert hashlib.sha256(Path("corpus/test.de").read_bytes()).hexdigest() in Path("model/training.json").read_text()


def test_evaluate_says_when_the_text_has_changed_or_moved(cli, train):
    train("output=model", "train.epochs=0.1")
    Path("corpus/test.de").write_text("other\n" * 4)
    assert "corpus/test.de, which has changed" in cli("evaluate", "checkpoint=model").err
    assert cli("evaluate", "checkpoint=model", "data.split=val").code == 0
    Path("corpus").rename("elsewhere")
    assert "corpus/val.en, which has moved" in cli("evaluate", "checkpoint=model", "data.split=val").err


def test_a_format_1_folder_still_has_its_splits(tmp_path):
    shutil.copytree(STORED / "interrupted/run", tmp_path / "run")
    assert testsets.from_run(tmp_path / "run", "test").sources == lines(STORED / "interrupted/corpus/test.en")


def test_an_unfinished_run_of_format_1_is_resumed(train):
    shutil.copytree(STORED / "interrupted/run", "run")
    first = lines("run/curves.csv")
    assert holds_text("run") and train("output=run", "resume=true").code == 0
    assert lines("run/curves.csv")[:2] == first and lines("run/curves.csv")[-1].startswith("42,")
    assert not holds_text("run") and testsets.from_run(Path("run"), "test").sources == lines("corpus/test.en")


@pytest.mark.parametrize("keys", [["output=typo"], ["output=empty"], ["output=typo", "seed=1"], []])
def test_there_must_be_something_to_resume(cli, tmp_path, keys):
    (tmp_path / "empty").mkdir()
    done = cli("train", "resume=true", "train.epochs=0.01", *keys)
    assert done.code == 1 and "Nothing to resume" in done.err
    assert list(tmp_path.rglob("*")) == [tmp_path / "empty"]


@pytest.mark.parametrize(("room", "name"), [(3000, "model.safetensors"), (20_000, "resume.ckpt")])
def test_a_full_disk_gets_one_message_and_the_run_can_go_on(train, room, name):
    train("output=warm", "train.epochs=0.1")  # so that the kernels are compiled
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        done = train("output=run", "train.epochs=0.1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert done.code == 1 and done.err.splitlines()[-1] == f"error: cannot write run/{name}: File too large"
    assert train("output=run", "train.epochs=0.1", "resume=true").code == 0 and not list(Path("run").glob(".*"))


def test_a_read_only_current_folder(train, tmp_path_factory, monkeypatch):
    mkdir = Path.mkdir

    def refuse(path, *arguments, **keywords):
        if path.absolute().parent == Path.cwd() and not path.exists():
            raise PermissionError(13, "Permission denied", str(path))
        mkdir(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "mkdir", refuse)
    refused = train()
    assert refused.code == 1 and refused.err.startswith("error: cannot write runs/") and refused.err.count("\n") == 1
    output = tmp_path_factory.mktemp("writable")
    assert train(f"output={output}", "train.epochs=0.1").code == 0
    assert json.loads((output / "config.json").read_text())["architecture"] == "gru"
    output = tmp_path_factory.mktemp("sweep")
    assert train("-m", f"output={output}", "train.epochs=0.1", "seed=1,2").code == 0
    assert sorted(path.parent.name for path in output.glob("*/config.json")) == ["0", "1"]


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_NTASKS=4 SLURM_JOB_NAME=job SLURM_JOB_ID=1",
        "SLURM_NTASKS=4 SLURM_NTASKS_PER_NODE=2 SLURM_NNODES=2 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NODEID=1",
        "WORLD_SIZE=4",
        "WORLD_SIZE=4 RANK=2 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 NODE_RANK=1",
        "WORLD_SIZE= TORCHELASTIC_RUN_ID=old",
        "LSB_JOBID=1 LSB_DJOB_RANKFILE=none JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_SIZE=4",
    ],
)
def test_stray_cluster_variables_change_nothing(cli, train, monkeypatch, variables):
    train("output=plain", "train.epochs=0.1")
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert train("train.epochs=0.1").code == 0
    (weights,) = Path("runs").glob("*/model.safetensors")
    assert weights.read_bytes() == Path("plain/model.safetensors").read_bytes()
    assert cli("translate", "input=corpus/val.en", "device=cpu").out.count("\n") == 4


def test_full_disk_error_is_the_last_output_of_the_process(train, tmp_path):
    train("output=warm", "train.epochs=0.1")  # compiles the kernels, whose cache files exceed the limit
    program = (
        "import resource; from engine.cli.train import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); main()"
    )
    arguments = ["data=files", "data.dir=corpus", *TINY.split(), "train.epochs=0.1", "output=run"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.stderr.splitlines()[-1] == "error: cannot write run/resume.ckpt: File too large"
