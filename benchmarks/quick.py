"""The parts of `gpu.sh --quick` that need a script. None needs a download or a corpus.

python -m benchmarks.quick parity MODEL   the fused path's output against the reference path's, on MODEL's test split
python -m benchmarks.quick shapes         the same check, and times, on random weights of three published shapes

With `--device cpu` they only rehearse: the models have one layer, and the inputs are small.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import shapes
from benchmarks.common import race, save, timed
from engine import Translator, kernels
from engine.io.files import read_lines
from engine.kernels import fallback
from engine.models.speech import Sound
from engine.results import Hypothesis
from engine.search.requests import Request
from engine.search.timestamps import Timestamps

_MIN_IDENTICAL_SHARE = 0.99  # in float32, where only near-ties differ
_MAX_LOG_PROB_ERROR = 0.1  # in half precision
_WHISPER_EOS, _WHISPER_START, _WHISPER_NO_SPEECH, _WHISPER_FIRST_TIMESTAMP = 50257, 50258, 50362, 50364

Workload = Callable[[], list[Hypothesis]]
"""Decodes some inputs, and returns the best hypothesis of each."""


@contextmanager
def use_reference_path(translator: Translator) -> Iterator[None]:
    """Decode eagerly, on the reference kernels and the torch step."""
    with patch.object(kernels, "select_backend", lambda device, dtype: "plain"):
        translator.engine.reset_workers()
        yield
    translator.engine.reset_workers()


def check_trained_model(model: Path, device: str) -> dict[str, Any]:
    translator = Translator.load(model, device=device, precision="float32")
    lines = read_lines(model / "splits/test.source")
    fused = translator.translate(lines, B=5)
    with use_reference_path(translator):
        reference = translator.translate(lines, B=5)
    identical_count = sum(first.text == second.text for first, second in zip(fused, reference, strict=True))
    return {
        "lines": len(lines),
        "identical": identical_count,
        "passed": identical_count >= _MIN_IDENTICAL_SHARE * len(lines),
    }


def translate_fixed_length(
    translator: Translator, lines: list[str], B: int, length: int, n_best: int = 1
) -> list[Hypothesis]:
    results = translator.translate(lines, B=B, n_best=n_best, min_len=length, max_len=length)
    return [result.hypotheses[0] for result in results]


def transcribe_features(translator: Translator, features: torch.Tensor, length: int) -> list[Hypothesis]:
    """Search as `Transcriber` does with timestamps, but from spectrograms, so that no tokeniser is needed."""
    timestamps = Timestamps(_WHISPER_EOS, _WHISPER_FIRST_TIMESTAMP, latest_start=50)
    settings = replace(translator.settings(rule="whisper", B=5), terms=[timestamps])
    prompt = [_WHISPER_START, _WHISPER_START + 1, _WHISPER_NO_SPEECH - 3]
    sounds: list[Any] = [Sound(window, prompt, 0, range(0), _WHISPER_NO_SPEECH) for window in features]
    requests = [Request(sound, length, context=prompt[-1:]) for sound in sounds]
    with translator.engine.submit(requests, settings, [settings.ranking]) as job:
        return [outcome.hypotheses[0] for outcome in job.collect_outcomes()[0]]


def create_workloads(device: str) -> Iterator[tuple[Translator, dict[str, Workload]]]:
    def scale(size: int) -> int:
        return min(size, 2) if device == "cpu" else size

    t5 = shapes.create_random_model(shapes.T5_SMALL, device)
    lines = [shapes.create_random_text(10 + seed % 41, seed) for seed in range(scale(3000))]
    translate = partial(translate_fixed_length, t5, B=4, length=scale(30))
    yield t5, {f"t5-small, B=4, 30 tokens, batch {size}": partial(translate, lines[:size]) for size in (1, 32, 3000)}

    whisper = shapes.create_random_model(shapes.WHISPER_BASE, device, is_speech=True, max_source=1948)
    features = torch.randn(scale(60), 3000, 80, device=whisper.device)
    transcribe = partial(transcribe_features, whisper, length=scale(100))
    name = "whisper-base, B=5, 100 tokens"
    yield whisper, {f"{name}, batch {size}": partial(transcribe, features[:size]) for size in (1, 60)}

    qwen3 = shapes.create_random_model(shapes.QWEN3, device)
    generate = partial(translate_fixed_length, qwen3, [shapes.create_random_text(scale(1000))])
    name = "Qwen3-1.7B, a 1,000-token prompt"
    workloads: dict[str, Workload] = {
        f"{name}, B=4, 64 tokens": partial(generate, B=4, length=scale(64)),
        f"{name}, B=256, 3 tokens": partial(generate, B=256, length=3, n_best=256),
    }
    yield qwen3, workloads


def get_log_prob_error(fused: Hypothesis, reference: Hypothesis) -> float:
    """Random weights give many near-ties, so compare the mean log-probability of a token, and not the tokens."""
    return abs(fused.log_prob / len(fused.token_log_probs) - reference.log_prob / len(reference.token_log_probs))


def time_shapes(device: str) -> dict[str, Any]:
    results: dict[str, Any] = {}
    errors = []
    for translator, workloads in create_workloads(device):
        for name, decode in workloads.items():
            first_seconds = timed(decode)[0]
            median_seconds = race({name: decode}, 1 if device == "cpu" else 7)[0][name]
            results[name] = {"milliseconds": 1000 * median_seconds, "first call, seconds": first_seconds}
        decode_one = next(iter(workloads.values()))
        (fused,) = decode_one()
        with use_reference_path(translator):
            (reference,) = decode_one()
        errors.append(get_log_prob_error(fused, reference))
    return results | {"log-probability errors": errors, "passed": max(errors) <= _MAX_LOG_PROB_ERROR}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["parity", "shapes"])
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    is_parity = arguments.part == "parity"
    results = check_trained_model(arguments.model, arguments.device) if is_parity else time_shapes(arguments.device)
    results["passed"] &= not fallback.is_triton_disabled()
    if arguments.device == "cuda":
        save(f"quick-{arguments.part}-cuda", results | {"gpu": torch.cuda.get_device_name()})
    else:
        print(results)
    sys.exit(not results["passed"])


if __name__ == "__main__":
    main()
