"""Whisper at B=5 beside faster-whisper's batched pipeline, from files to text.

`long` is the clips of LJ Speech joined into one recording, `clips` is the same audio as 32 files, and `clip` is
the first of them.
"""

import argparse
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch

from benchmarks.common import WORK, race, save, timed
from benchmarks.whispers import FasterWhisper, clips, error_rate, samples_of, write_audio
from engine import Transcriber
from engine.models.speech import SpeechCache
from engine.models.transformer import TransformerConfig

BASE = "openai/whisper-base"
_GPU_COPIES = 8  # of the audio. One would leave a GPU nearly idle


def inputs(name: str, copies: int, clip_count: int | None) -> tuple[list[Path], str]:
    paths, texts = clips()
    paths, texts = paths[:clip_count], texts[:clip_count]
    if name == "clip":
        return paths[:1], texts[0]
    if name == "long":
        paths = [write_audio(WORK / f"speech-{copies}.flac", samples_of(paths) * copies)]
    return paths * (copies if name == "clips" else 1), " ".join(texts * copies)


def encoder_operations(shape: TransformerConfig) -> float:
    """Multiplications and additions for one window, with the decoder's keys and values for it."""
    rows, width = shape.audio_positions, shape.width
    front = 3 * width * (2 * shape.mel_bins + width)
    layer = 4 * width**2 + 2 * width * shape.hidden + 2 * rows * width
    return 2.0 * rows * (front + shape.encoder_layers * layer + shape.decoder_layers * 2 * width**2)


@contextmanager
def encoder_times() -> Iterator[list[float]]:
    """The seconds of each admission, which on a CPU encodes one window."""
    spent, admit = list[float](), SpeechCache.admit
    with patch.object(SpeechCache, "admit", lambda *args: spent.append(timed(partial(admit, *args))[0])):
        yield spent


def encoder(transcriber: Transcriber, spent: list[float], seconds: float) -> dict[str, float]:
    """Its share of the workers' time, and how long it would take if all its arithmetic ran as a large product does."""
    shape, layer = transcriber.model.config, cast(Any, transcriber.model.encoder.blocks[1].project)
    rows = torch.randn(shape.audio_positions, shape.width)
    with torch.inference_mode():
        rate = 2 * rows.numel() * shape.hidden / min(timed(partial(layer.multiply, rows))[0] for _ in range(5))
    return {
        "windows": len(spent),
        "share": sum(spent) / seconds / transcriber.engine.worker_pool.worker_count,
        "seconds a window on one core": statistics.median(spent),
        "at the product's speed": encoder_operations(shape) / rate,
        "product's GFLOP/s on one core": rate / 1e9,
    }


def compare(arguments: argparse.Namespace, precision: str, name: str, results: dict[str, Any]) -> None:
    cores, on_gpu = len(os.sched_getaffinity(0)), arguments.device == "cuda"
    paths, reference = inputs(name, _GPU_COPIES if on_gpu else 1, arguments.clip_count)
    ours = Transcriber.load(arguments.model, device=arguments.device, precision=precision)
    ours.transcribe(clips()[0][:2], language="en", timestamps=arguments.timestamps)
    options = {"language": "en", "B": 5, "timestamps": arguments.timestamps}
    jobs: dict[str, Callable[[], list[Any]]] = {"widebeam": partial(ours.transcribe, paths, **options)}
    for layout in arguments.layouts or (["1x32", "2x64"] if on_gpu else ["1x8", f"{cores}x{4 * cores}"]):
        workers, batch = map(int, layout.split("x"))
        theirs = FasterWhisper(arguments.model, arguments.device, precision, workers, max(1, cores // workers))
        theirs.transcribe(clips()[0][:2], workers, arguments.timestamps)
        jobs[f"faster-whisper {layout}"] = partial(theirs.transcribe, paths, batch, arguments.timestamps)
    with encoder_times() as spent:
        seconds, found = race(jobs, arguments.repeats)
    if not on_gpu:
        results["encoder"] = encoder(ours, spent[-len(spent) // arguments.repeats :], seconds["widebeam"])
    for engine, parts in found.items():
        text = " ".join(part.text for part in parts)
        results[engine] = {"seconds": seconds[engine], "WER": error_rate(reference, text)}
    results["speed-up"] = min(list(seconds.values())[1:]) / seconds["widebeam"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=BASE)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"])
    parser.add_argument("--inputs", nargs="+", default=["long", "clips"], choices=["long", "clips", "clip"])
    parser.add_argument("--layouts", nargs="+", help="faster-whisper's workers and batch size, such as 2x8")
    parser.add_argument("--clip-count", type=int, help="use only the first clips, for a quick trial")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timestamps", action="store_true", help="in both engines")
    parser.add_argument("--prepare", action="store_true", help="only convert the model")
    arguments = parser.parse_args()
    if arguments.prepare:
        FasterWhisper(arguments.model, "cpu", "int8")
        return
    for precision in arguments.precisions:
        for name in arguments.inputs:
            results: dict[str, Any] = {"model": arguments.model, "repeats": arguments.repeats}
            compare(arguments, precision, name, results)
            suffix = "-timestamps" * arguments.timestamps + f"-first-{arguments.clip_count}" * bool(
                arguments.clip_count
            )
            save(f"speech-{arguments.device}-{precision}-{name}{suffix}", results)


if __name__ == "__main__":
    main()
