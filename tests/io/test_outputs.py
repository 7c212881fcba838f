import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine.errors import WidebeamError
from engine.io import outputs
from engine.io.paths import check_file, check_folder
from tests.support.helpers import ROOT


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("claim", ["claim_file", "claim_folder"])
def test_a_claim_is_exclusive_under_any_spelling_and_dies_with_its_holder(tmp_path, claim):
    path = tmp_path / "out"
    (tmp_path / "link").symlink_to("out")
    (tmp_path / "out.lock").write_text("mine")
    program = f"from engine.io.outputs import *\nwith {claim}(Path({str(path)!r})): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        with pytest.raises(WidebeamError, match="another process"), getattr(outputs, claim)(tmp_path / "link"):
            pass
        holder.kill()
    with getattr(outputs, claim)(path):
        pass
    assert (tmp_path / "out.lock").read_text() == "mine"
    assert not list(tmp_path.rglob(".*"))


def test_a_claim_that_writes_nothing_leaves_nothing(tmp_path):
    with outputs.claim_folder(tmp_path / "a/b"), outputs.claim_file(tmp_path / "c/d" / ("e" * 255)):
        assert (tmp_path / "a/b").is_dir()
    assert not list(tmp_path.iterdir())


def test_new_folders_are_never_shared(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = set(pool.map(outputs.new_folder, [tmp_path / "runs/noon"] * 20))
    assert len(folders) == 20 and folders == set((tmp_path / "runs").iterdir())


def test_replacing_is_all_or_nothing_and_keeps_links_and_modes(tmp_path):
    private, link = tmp_path / "private", tmp_path / "link"
    private.write_text("old")
    private.chmod(0o640)
    link.symlink_to("private")
    with pytest.raises(WidebeamError, match=f"cannot write {link}: No space"), outputs.replacing(link) as scratch:
        assert mode(scratch) == 0o640
        Path("/dev/full").write_text("new")
    assert private.read_text() == "old"
    outputs.write_lines(link, ["new"])
    assert link.is_symlink() and private.read_text() == "new\n" and mode(private) == 0o640
    assert set(tmp_path.iterdir()) == {private, link}


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyError), outputs.replacing_folder(tmp_path / "model") as scratch:
        (scratch / "half").touch()
        raise KeyError
    assert not list(tmp_path.iterdir())
    (tmp_path / "model").mkdir(0o700)
    with outputs.replacing_folder(tmp_path / "model") as scratch:
        (scratch / "whole").touch()
    assert (tmp_path / "model/whole").exists() and mode(tmp_path / "model") == 0o700
    with pytest.raises(WidebeamError, match="not an empty folder"), outputs.replacing_folder(tmp_path / "model"):
        pass


@pytest.mark.parametrize("flags", ["ab", "wb"])
def test_an_open_file_is_added_to_in_order(tmp_path, flags):
    with (tmp_path / "all").open(flags, buffering=0) as file:
        (tmp_path / "link").symlink_to(f"/dev/fd/{file.fileno()}")
        file.write(b"1")
        outputs.write_text(Path(f"/dev/fd/{file.fileno()}"), "2")
        outputs.write_text(tmp_path / "link", "3")
        file.write(b"4")
    assert (tmp_path / "all").read_text() == "1234"


def test_a_pipe_and_a_device_stay_what_they_are(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_text)
        outputs.write_text(pipe, "through")
    assert received.result() == "through" and pipe.is_fifo()
    with pytest.raises(WidebeamError, match="cannot write /dev/full: No space"):
        outputs.write_text(Path("/dev/full"), "lost")


def test_an_input_is_refused_as_output_under_any_spelling(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "terms").touch()
    (tmp_path / "soft").symlink_to("terms")
    (tmp_path / "hard").hardlink_to(tmp_path / "terms")
    for name in ("terms", "soft", "hard"):
        with pytest.raises(WidebeamError, match="overwrite the input"):
            check_file(tmp_path / name, [None, "missing", "~/terms"])


def test_a_model_folder_is_protected(tmp_path):
    model = tmp_path / "model"
    (model / "splits").mkdir(parents=True)
    for path in (model / "config.json", model / "curves.csv", tmp_path / "blob"):
        path.touch()
    (model / "model.safetensors").symlink_to("../blob")
    (tmp_path / "link").symlink_to("model/model.safetensors")
    for name in ("config.json", "curves.csv", "generation_config.json", "splits/test.target", "../link", "."):
        with pytest.raises(WidebeamError, match="model"):
            check_file(model / name)
    for name in (".", "splits", "config.json"):
        with pytest.raises(WidebeamError, match="name a"):
            check_folder(model / name)
    check_file(model / "test.de")
    check_folder(model / "scores")
