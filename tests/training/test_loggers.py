"""The `logger` config group, and the plot of a training run."""

import csv
import json
import resource
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from matplotlib.image import imread

from benchmarks.simulation import simulated_gpu
from engine import WidebeamError
from engine.kernels.memory import Download
from engine.training.curves import Curves
from engine.training.module import Seq2Seq
from tests.support.helpers import ROOT, run

DATA = ROOT / "tests/data"
TINY = "model.width=4 data.vocab_size=70 train.batch_tokens=300 train.epochs=2 train.check_every=10 device=cpu"
WANDB_OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture
def train(cli, tmp_path):
    shutil.copytree(DATA / "format-1/interrupted/corpus", tmp_path / "corpus")
    return lambda *keys: cli("train", "data=files", "data.dir=corpus", *TINY.split(), "output=run", *keys)


def read_csv_series(path, column):
    with Path(path).open(newline="") as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row[column]}


def read_events(directory):
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return module.EventAccumulator(str(directory)).Reload()


def read_tensorboard_series(directory, tag):
    return {event.step: event.value for event in read_events(directory).Scalars(tag)}


def read_wandb_history(run_file):
    """The logged rows of an offline run. Its file is a LevelDB log of protobuf records, after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload, records = run_file.read_bytes(), 7, b"", []
    while offset + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if kind in (1, 4):  # a whole record, or its last fragment
            records.append(Record.FromString(payload))
            payload = b""
        if (padding := -offset % 32768) < 7:
            offset += padding
    rows = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


def test_default_logger_writes_the_curves_and_the_recipe(train):
    assert train().code == 0
    for column in ("loss", "learning_rate", "val_bleu"):
        expected = read_csv_series("run/curves.csv", column)
        assert len(expected) == 3
        assert read_csv_series("run/logs/version_0/metrics.csv", column) == pytest.approx(expected)
    assert yaml.safe_load(Path("run/logs/version_0/hparams.yaml").read_text())["model.width"] == 4


def test_added_key_is_passed_to_the_logger_class(train):
    assert train("+logger.version=trial", "+logger.prefix=a").code == 0
    assert read_csv_series("run/logs/trial/metrics.csv", "a-loss")


def test_invalid_logger_argument_gives_one_message_and_the_directory_stays_usable(train):
    result = train("+logger.colour=red")
    assert result.err.splitlines()[-1].startswith("error: cannot start the logger: ")
    assert train().code == 0


def test_finished_run_has_a_plot(train):
    train()
    pixels = imread("run/curves.png")
    has_color = pixels[..., :3].std(axis=-1) > 0.1  # the axes and the text are grey
    third = pixels.shape[1] // 3
    assert [bool(has_color[:, start : start + third].any()) for start in (0, third, 2 * third)] == [True] * 3


def test_run_that_fails_while_plotting_finishes_on_resume(train, monkeypatch):
    def fail(*_):
        raise WidebeamError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Curves, "write_plot", fail)
        assert train().code == 1
    assert train("resume=true").code == 0
    assert Path("run/curves.png").is_file()


def test_tensorboard_gets_the_curves_and_the_hyperparameters(train):
    pytest.importorskip("tensorboard")
    assert train("logger=tensorboard", "logger.save_dir=all logs", "logger.name=first").code == 0
    directory = "all logs/first/version_0"
    assert read_tensorboard_series(directory, "loss") == pytest.approx(read_csv_series("run/curves.csv", "loss"))
    assert b"model.width" in read_events(directory).PluginTagToContent("hparams")["_hparams_/session_start_info"]


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_stored_run_resumes_with_another_logger_and_logs_its_earlier_steps(cli, tmp_path, version):
    pytest.importorskip("tensorboard")
    shutil.copytree(DATA / version / "interrupted", tmp_path, dirs_exist_ok=True)
    earlier = read_csv_series("run/curves.csv", "loss")
    recipe = ["data=files", "data.dir=corpus", *TINY.split(), "train.epochs=3"] * (version == "format-1")
    result = cli("train", *recipe, "resume=true", "output=run", "logger=tensorboard", "logger.name=a", "device=cpu")
    assert result.code == 0, result.err
    expected = read_csv_series("run/curves.csv", "loss")
    assert earlier.items() < expected.items()
    assert read_tensorboard_series("run/logs/a/version_0", "loss") == pytest.approx(expected)


def test_logging_on_a_gpu_reads_only_losses_of_earlier_steps(cli, monkeypatch):
    modules, read_steps = [], []
    original_start, original_wait = Seq2Seq.on_train_start, Download.wait

    class RecordingDownload(Download):
        def wait(self):
            read_steps.append(modules[0].global_step)
            return original_wait(self)

    monkeypatch.setattr(Seq2Seq, "on_train_start", lambda module: modules.append(module) or original_start(module))
    monkeypatch.setattr("engine.training.module.Download", RecordingDownload)
    monkeypatch.setattr("engine.training.validation.Validation.__call__", lambda *_: 0.0)
    shape = ["model.width=8", "model.hidden=8", "model.encoder_layers=1", "model.decoder_layers=1"]
    keys = ["model=transformer", *shape, "train.batch_tokens=100", "train.epochs=0.022", "device=cpu", "output=run"]
    with simulated_gpu(strict=False):
        assert cli("train", *keys).code == 0
    logged_steps = list(read_csv_series("run/logs/version_0/metrics.csv", "loss"))
    assert len(logged_steps) > 2
    assert read_steps == [*logged_steps[1:], logged_steps[-1]]


def test_stray_rank_variable_does_not_disable_logging(train, monkeypatch):
    monkeypatch.setattr("pytorch_lightning.utilities.rank_zero_only.rank", 3)  # as SLURM_PROCID=3 sets it on import
    train()
    assert Path("run/logs/version_0/hparams.yaml").is_file()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("logger", ["csv", "tensorboard"])
def test_full_disk_while_logging_gives_one_message(train, monkeypatch, logger):
    pytest.importorskip("tensorboard")
    limits, original_add = resource.getrlimit(resource.RLIMIT_FSIZE), Curves.add_training

    def add_on_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            original_add(*arguments)
            arguments[0].writer.close(succeeded=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(Curves, "add_training", add_on_full_disk)
    result = train(f"logger={logger}")
    assert "Traceback" not in result.err
    assert result.err.splitlines()[-1] == f"error: cannot write {Path('run/logs').absolute()}: File too large"


@pytest.mark.parametrize("package", ["tensorboard", "wandb"])
@pytest.mark.parametrize("command_line", ["train", "evaluate checkpoint=x", "evaluate -m checkpoint=x beam.B=1,2"])
def test_missing_package_is_reported_before_any_work(cli, tmp_path, monkeypatch, command_line, package):
    monkeypatch.setitem(sys.modules, package, None)
    result = cli(*command_line.split(), f"logger={package}")
    assert result.code == 1
    assert f"pip install '.[{package}]'" in result.err
    assert not list(tmp_path.iterdir())


def test_sweep_logs_one_run_for_each_cell(cli, toy):
    pytest.importorskip("tensorboard")
    result = cli("evaluate", "-m", f"checkpoint={toy}", "beam.B=1,2", "logger=tensorboard", "output=sweep")
    assert result.code == 0, result.err
    assert "logger." not in result.out  # the recommended command
    for index, directory in enumerate(["0_beam.B=1", "1_beam.B=2"]):
        expected = json.loads(Path(f"sweep/{index}/metrics.json").read_text())["bleu"]
        assert read_tensorboard_series(f"sweep/logs/{directory}/version_0", "bleu") == pytest.approx({0: expected})


def test_default_evaluation_imports_no_logging_library(toy, tmp_path):
    program = (
        "import sys; from engine.cli.evaluate import main; main();"
        "print({'pytorch_lightning', 'tensorboard', 'wandb'} & set(sys.modules))"
    )
    arguments = ["-m", f"checkpoint={toy}", "beam.B=1", "beam.alpha=0,1", f"output={tmp_path}"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "set()", result.stderr


def test_wandb_gets_each_training_job_and_each_cell_as_a_run(train, tmp_path):
    pytest.importorskip("wandb")
    keys = ["-m", "logger=wandb", "logger.offline=true"]
    environment = WANDB_OFFLINE | {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    recipe = ["data=files", "data.dir=corpus", *TINY.split()]
    run("train", *keys, *recipe, "seed=1,2", "output=run", cwd=tmp_path, **environment)
    for job in ("0", "1"):
        (run_file,) = Path(f"run/{job}/logs/wandb").glob("offline-run-*/*.wandb")
        losses = {row["trainer/global_step"]: row["loss"] for row in read_wandb_history(run_file) if "loss" in row}
        assert losses == pytest.approx(read_csv_series(f"run/{job}/curves.csv", "loss"))

    run("evaluate", *keys, "checkpoint=run/0", "beam.B=1,2", "output=sweep", cwd=tmp_path, **environment)
    rows = [row for path in Path("sweep/logs/wandb").glob("offline-run-*/*.wandb") for row in read_wandb_history(path)]
    cells = [json.loads(Path(f"sweep/{index}/metrics.json").read_text()) for index in range(2)]
    assert {row["B"]: row["chrf"] for row in rows} == pytest.approx({cell["B"]: cell["chrf"] for cell in cells})
