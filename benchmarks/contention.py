"""`train.py` and `translate.py` as whole processes: alone, and beside one busy process for each core.

python -m benchmarks.contention
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import T5, TASK, corpus, process, save, timed
from engine.io.files import read_lines


@contextmanager
def occupy_cores() -> Iterator[None]:
    children = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for child in children:
            child.kill()
            child.wait()


def time_commands(directory: Path, epochs: float) -> dict[str, float]:
    def time_process(*arguments: object, lines: list[str] | None = None) -> float:
        return timed(lambda: process(arguments, "".join(f"{line}\n" for line in lines or ())))[0]

    seconds = {}
    for model in ("gru", "transformer"):
        output = directory / model
        seconds[f"train, {model}"] = time_process(
            "train.py", f"model={model}", f"train.epochs={epochs}", f"output={output}"
        )
        lines = read_lines(output / "splits/test.source")
        seconds[f"translate, {model}"] = time_process("translate.py", f"checkpoint={output}", lines=lines)
    t5 = "translate.py", f"checkpoint={T5}", f"task={TASK}"
    for count in (1, 32):
        seconds[f"translate, t5-small, {count} line(s)"] = time_process(*t5, lines=corpus("news", count)[0])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=float, default=2)
    epochs = parser.parse_args().epochs
    with TemporaryDirectory() as directory:
        alone = time_commands(Path(directory, "alone"), epochs)
        with occupy_cores():
            contended = time_commands(Path(directory, "contended"), epochs)
    results = {name: {"alone": alone[name], "contended": contended[name]} for name in alone}
    save("contention", {name: each | {"ratio": each["contended"] / each["alone"]} for name, each in results.items()})


if __name__ == "__main__":
    main()
