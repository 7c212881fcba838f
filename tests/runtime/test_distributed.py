"""Two real processes equal one, and losing one is a clear failure."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.helpers import command, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

SMALL = ["model.width=16", "device=cpu", "output=run", "train.check_every=10"]
LAUNCHERS = {"joblib": ["hydra.launcher.n_jobs=2"], "submitit_local": []}


def torchrun(name, *arguments, cwd):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    done = subprocess.run(
        [*launcher, *command(name, *arguments)[1:]], cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def two_nodes(name, *arguments, cwd):
    """Two ranks with no agent over them, as on two machines: the survivor must notice by itself."""
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "test"}
    ranks = [
        subprocess.Popen(
            command(name, *arguments),
            cwd=cwd,
            env=shared | {"RANK": rank, "GROUP_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def wait_for(condition, process):
    while not (found := condition()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return found


def test_sharded_translation_and_sweeps_equal_one_process(cli, toy, toy_text, tmp_path):
    (tmp_path / "in").write_text("\n".join([*toy_text[0], ""] * 3))
    keys = [f"checkpoint={toy}", "device=cpu"]
    assert torchrun("translate", *keys, "input=in", cwd=tmp_path).stdout == cli("translate", *keys, "input=in").out
    torchrun("evaluate", "--multirun", *keys, "beam.alpha=0,1", "output=two", cwd=tmp_path)
    cli("evaluate", *keys, "beam.alpha=1", "output=one")
    assert (tmp_path / "two/1/hypotheses.txt").read_text() == (tmp_path / "one/hypotheses.txt").read_text()


@pytest.mark.parametrize(("name", "victim"), [("translate", 1), ("translate", 0), ("evaluate", 1)])
def test_losing_a_decoding_process_leaves_nothing_that_looks_complete(toy, toy_text, tmp_path, name, victim):
    (tmp_path / "in").write_text("\n".join(toy_text[0] * 60))
    files = ["input=in"] if name == "translate" else ["source=in", "reference=in"]
    with two_nodes(name, f"checkpoint={toy}", "device=cpu", "output=out", *files, cwd=tmp_path) as ranks:
        while "rule:" not in (line := ranks[0].stderr.readline()):
            assert line
        ranks[victim].kill()
        assert f"lost contact with rank {victim}" in ranks[1 - victim].communicate(timeout=120)[1]
        assert ranks[1 - victim].returncode == 1
    assert not (tmp_path / "out").is_file() and not list(tmp_path.glob("out/*.*[nt]"))


def test_two_processes_train_the_steps_of_one_with_twice_the_data(cli, tmp_path):
    torchrun("train", *SMALL, "train.epochs=0.2", "logger=tensorboard", cwd=tmp_path)
    assert len(list(tmp_path.glob("run/logs/*/events.*"))) == 1
    cli("train", *SMALL, "train.epochs=0.2", "output=alone")
    two, one = (
        [row.split(",") for row in (tmp_path / n / "curves.csv").read_text().splitlines()[1:]] for n in ("run", "alone")
    )
    assert int(two[-1][0]) == -(-int(one[-1][0]) // 2) and float(two[-1][1]) < float(two[0][1])
    assert (tmp_path / "run/config.json").read_text() == (tmp_path / "alone/config.json").read_text()


def test_losing_a_training_process_leaves_an_unfinished_run(tmp_path):
    with two_nodes("train", *SMALL, "train.epochs=50", cwd=tmp_path) as ranks:
        wait_for((tmp_path / "run/resume.ckpt").exists, ranks[0])
        ranks[1].kill()
        assert "lost contact" in ranks[0].communicate(timeout=120)[1] and ranks[0].returncode == 1
    assert not (tmp_path / "run/config.json").exists()


def launched(toy, launcher, *keys):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    return ["-m", f"hydra/launcher={launcher}", *LAUNCHERS[launcher], f"checkpoint={toy}", "output=sweep", *keys]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_launchers_share_each_search(cli, toy, tmp_path, launcher):
    assert "Report:" in run("evaluate", *launched(toy, launcher, "beam.alpha=0,1"), cwd=tmp_path).stdout
    cells = [json.loads((tmp_path / f"sweep/{cell}/metrics.json").read_text()) for cell in range(2)]
    assert sorted(cell["search_reused"] for cell in cells) == [False, True]
    cli("evaluate", f"checkpoint={toy}", "beam.alpha=1", "output=one")
    assert (tmp_path / "sweep/1/hypotheses.txt").read_text() == (tmp_path / "one/hypotheses.txt").read_text()


def searching(folder):
    """A process that has one of this sweep's search locks open."""
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            target = link.readlink()
        except OSError:
            continue
        if target.name == "lock" and folder in target.parents:
            return int(link.parts[2])
    return None


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_losing_a_cells_process_fails_the_sweep_without_a_hang(toy, tmp_path, launcher):
    impatient = "import submitit; submitit.Job._results_timeout_s = 1"  # it would wait 15 s for the lost result
    program = f"{impatient if 'submitit' in launcher else 'pass'}; from engine.cli.evaluate import main; main()"
    arguments = [sys.executable, "-c", program, *launched(toy, launcher, "beam.B=16", "beam.alpha=0,1")]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as sweep:
        os.kill(wait_for(lambda: searching(tmp_path), sweep), signal.SIGKILL)
        assert "of 2 cells failed" in sweep.communicate(timeout=300)[1] and sweep.returncode == 1
    assert all("Incomplete" in report.read_text() for report in tmp_path.glob("sweep/report.html"))
