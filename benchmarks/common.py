"""Corpora, timing and results, for every benchmark."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import engine
from engine.checkpoints.digest import model_digest
from engine.io.files import read_lines
from engine.io.outputs import write_text

ROOT = Path(__file__).parent.parent
WORK = ROOT / "build" / "benchmarks"  # converted models and scratch files
T5, FLAN, TASK = "google-t5/t5-small", "google/flan-t5-small", "translation_en_to_de"

_TEXTS = {
    "news": "newstest/newstest2014.{}",
    "news2016": "newstest/newstest2016.{}",
    "captions": "multi30k/test_2016_flickr.{}.gz",
    "captions-val": "multi30k/val.{}.gz",
    "captions-train": "multi30k/train.{}.gz",
}


def data_folder() -> Path:
    if "WIDEBEAM_DATA" not in os.environ:
        sys.exit("Set WIDEBEAM_DATA to the folder of corpora: see docs/development.md")
    return Path(os.environ["WIDEBEAM_DATA"]).resolve()


def corpus(name: str, count: int | None = None, join: int = 1) -> tuple[list[str], list[str]]:
    """English and German lines, `count` of them at even intervals, each made of `join` neighbours."""
    sides = []
    for language in ("en", "de"):
        lines = read_lines(data_folder() / _TEXTS[name].format(language))
        lines = [" ".join(lines[start : start + join]) for start in range(0, len(lines) - join + 1, join)]
        sides.append(lines[:: max(1, len(lines) // (count or len(lines)))][:count])
    return sides[0], sides[1]


def exported(model: str) -> Path:
    """One of our Transformers in the form that all three engines read."""
    folder = WORK / f"export-{model_digest(Path(model))[:12]}"
    if not folder.exists():
        engine.export_m2m100(model, folder)
    return folder


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = job()
    return time.perf_counter() - started, result


def race(jobs: Mapping[str, Callable[[], Any]], repeats: int) -> tuple[dict[str, float], dict[str, Any]]:
    """Run the jobs in turn, `repeats` times over. Returns each one's median seconds, and its last result."""
    rounds = [{name: timed(job) for name, job in jobs.items()} for _ in range(repeats)]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in jobs}
    return seconds, {name: result for name, (_, result) in rounds[-1].items()}


def process(arguments: Sequence[object], text: str = "") -> float:
    """Run Python to its end, and return its peak memory in MB."""
    WORK.mkdir(parents=True, exist_ok=True)
    write_text(WORK / "stdin", text)
    with (WORK / "stdin").open() as stdin, (WORK / "stdout").open("w") as stdout, (WORK / "stderr").open("w") as stderr:
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdin=stdin, stdout=stdout, stderr=stderr, cwd=ROOT
        )
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError((WORK / "stderr").read_text())
    return usage.ru_maxrss / 1024


def peak_memory() -> float:
    """Of this process, in MB. Linux only."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def save(name: str, results: Any) -> Path:
    """Print the results, and keep them with what they were measured on."""
    folder = Path(os.environ.get("WIDEBEAM_RESULTS", ROOT / "benchmarks" / "results"))
    info = Path("/proc/cpuinfo").read_text().splitlines()
    machine = {
        "processor": next((line.split(": ")[1] for line in info if line.startswith("model name")), platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        **{d.name: d.version for d in metadata.distributions() if d.name in ("torch", "transformers", "ctranslate2")},
    }
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    write_text(folder / f"{name}.json", json.dumps({"machine": machine, "results": rounded}, indent=1) + "\n")
    print(json.dumps(rounded))
    return folder / f"{name}.json"
