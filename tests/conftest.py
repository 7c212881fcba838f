import gc
import importlib
import logging
import os
import signal
import sys
import threading
from types import SimpleNamespace

import filelock
import pytest
import torch
from hypothesis import settings

from tests.support import quick_hydra
from tests.support.helpers import run

pytest_plugins = ["tests.support.strict_skips"]

quick_hydra.install()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A shell makes its background jobs ignore Ctrl-C, and the commands that the tests interrupt would inherit that.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    # One process trains the toy model at the very start, so that the other does not come to wait for it.
    first = next((at for at, item in enumerate(items) if "toy" in item.fixturenames), 0)
    items[: first + 1] = items[first : first + 1] + items[:first]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    """The imports so far are a million lasting objects, which every full collection would walk."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaks


@pytest.fixture(autouse=True)
def forbid_gpu_fallback(request, caplog):
    """A silent fallback to eager steps or to the reference kernels would hide a broken kernel or capture."""
    yield
    if not request.node.get_closest_marker("allows_fallback"):
        assert not [record.message for record in caplog.get_records("call") if record.name.startswith("engine.kernels")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A small Transformer, trained on the toy task for a few seconds. The test processes share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "toy"
    folder.mkdir(exist_ok=True)
    shape = ["model.width=64", "model.hidden=128", "model.encoder_layers=1", "model.decoder_layers=1"]
    with filelock.FileLock(folder / "lock"):
        if not (folder / "model/config.json").exists():
            keys = ["model=transformer", *shape, "train.epochs=1.5", "train.batch_tokens=600", "output=model"]
            run("train", *keys, cwd=folder, OMP_NUM_THREADS="1")
    return folder / "model"


@pytest.fixture(scope="session")
def toy_text(toy):
    return [(toy / f"splits/test.{side}").read_text(encoding="utf-8").splitlines() for side in ("source", "target")]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder of a small random checkpoint of a family, made when first asked for."""
    pytest.importorskip("transformers")
    from tests.support import tiny

    root = tmp_path_factory.mktemp("checkpoints")

    def folder(family):
        if not (root / family).exists():
            tiny.save(family, root / family)
        return root / family

    return folder


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    """A small random Whisper."""
    pytest.importorskip("whisper")
    from tests.support import tiny_whisper

    return tiny_whisper.save(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Run a command in this process, which spares the imports, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    capfd.readouterr()

    def call(name, *arguments):
        code = 0
        logging.getLogger("engine").handlers.clear()
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, arguments)])
        try:
            importlib.import_module(f"engine.cli.{name}").main()
        except SystemExit as stop:
            code = stop.code
        finally:
            os.environ.pop("HYDRA_FULL_ERROR", None)
            logging.getLogger("engine").handlers.clear()
            logging.getLogger("engine").propagate = True
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call
