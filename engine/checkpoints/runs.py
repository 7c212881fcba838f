"""Training runs on disk: where they go, and which is the newest."""

import logging
import time
from pathlib import Path
from typing import Any

from engine.checkpoints.layout import CONFIG, read_json
from engine.errors import WidebeamError
from engine.io import outputs
from engine.io.files import read_lines

ROOT = Path("runs")
RECIPE, FORMAT_VERSION = "training.json", 2
_ELSEWHERE = ROOT / "elsewhere.txt"  # the runs started from here whose folders are not directly under ROOT

# The keys that format 1 lacked, with the values that describe its runs.
_SINCE_FORMAT_1: dict[str, dict[str, Any]] = {
    "data": {"file": None, "val_file": None, "test_file": None, "split_seed": 0, "truncate": False},
    "train": {"accumulate": 1},
}

log = logging.getLogger(__name__)


def new_folder() -> Path:
    return outputs.new_folder(ROOT / time.strftime("%Y-%m-%d_%H-%M-%S"))


def record(folder: Path) -> dict[str, Any]:
    """What a run's training.json holds, in the present format."""
    content = read_json(folder / RECIPE)
    if (version := content.get("widebeam_format")) not in (1, FORMAT_VERSION):
        raise WidebeamError(f"{folder / RECIPE} has format {version}, and this widebeam reads up to {FORMAT_VERSION}")
    try:
        content["recipe"] |= {group: keys | content["recipe"][group] for group, keys in _SINCE_FORMAT_1.items()}
    except (KeyError, TypeError) as error:
        raise WidebeamError(f"{folder / RECIPE} is damaged: {error}") from None
    return content


def remember(folder: Path) -> None:
    """Let `newest` find this run. That is only a convenience, so a read-only current folder does not stop it."""
    if folder.resolve().parent == ROOT.resolve():
        return
    try:
        with outputs.writing(_ELSEWHERE):
            ROOT.mkdir(exist_ok=True)
        with outputs.appending(_ELSEWHERE) as file:
            file.write(f"{folder.resolve()}\n".encode(errors="replace"))
    except WidebeamError as error:
        log.warning(f"This run will not be found as the newest, so name it with checkpoint={folder} ({error})")


def newest(finished: bool) -> Path:
    """The run that finished last, or the unfinished one that started last."""
    folders = [*ROOT.glob("*"), *(map(Path, read_lines(_ELSEWHERE)) if _ELSEWHERE.is_file() else [])]
    folders = [f for f in folders if (f / RECIPE).is_file() and (f / CONFIG).is_file() == finished]
    if not folders:
        raise WidebeamError(
            f"there is no finished training run under {ROOT}/: train one first, or name a model with checkpoint="
            if finished
            else f"Nothing to resume: there is no unfinished training run under {ROOT}/. Name one with output="
        )
    return max(folders, key=lambda folder: (folder / (CONFIG if finished else RECIPE)).stat().st_mtime_ns)
