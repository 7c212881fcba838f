"""Very wide beams on a language model: how the time grows with B, and what a catalogue costs.

python -m benchmarks.wide                  SmolLM2-135M on the CPU
python -m benchmarks.wide --device cuda    random weights of Qwen3-1.7B's shape. With --rehearse, one layer on a CPU
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import shapes
from benchmarks.common import peak_memory, race, save, timed
from engine import Catalogue, Translator

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def codes(low: int, high: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(low, high, (1_000_000, length)).tolist()


def call(translator: Translator, prompt: str, B: int, tokens: int, **options: Any) -> Callable[[], Any]:
    return partial(translator.translate, [prompt], B=B, n_best=B, max_len=tokens, min_len=tokens, **options)


def on_cpu() -> dict[str, Any]:
    entries = codes(3, 49152, 4)  # the worst case for a trie: its entries share next to nothing
    before = peak_memory()
    seconds, catalogue = timed(lambda: Catalogue(entries))
    results: dict[str, Any] = {"build": {"seconds": seconds, "megabytes": peak_memory() - before}}
    translator = Translator.load(SMOL, device="cpu")
    prompt = translator.tokenizer.decode([np.random.default_rng(0).integers(100, 9000, 400).tolist()])[0]
    prompt = translator.tokenizer.decode([translator.tokenizer.encode([prompt])[0][:300]])[0]
    jobs = {
        "free": call(translator, prompt, 256, 4),
        "sparse catalogue": call(translator, prompt, 256, 4, allowed=catalogue),
        "dense catalogue": call(translator, prompt, 256, 4, allowed=Catalogue(codes(1000, 1256, 4))),
    }
    results["B=256, first call"] = race(jobs, 1)[0]
    results["B=256"] = race(jobs, 5)[0]
    results["by B"] = {}
    for B in (16, 64, 256, 1024):
        pair = {"free": call(translator, prompt, B, 4), "catalogue": call(translator, prompt, B, 4, allowed=catalogue)}
        race(pair, 1)
        results["by B"][B] = race(pair, 1 if B > 256 else 3)[0]
    return results


def qwen3_shape(device: torch.device) -> dict[str, Any]:
    rehearsal = device.type == "cpu"
    translator = shapes.create_random_model(shapes.QWEN3, str(device))
    prompt = shapes.create_random_text(1000)
    jobs = {
        "free": call(translator, prompt, 256, 3),
        "catalogue": call(translator, prompt, 256, 3, allowed=Catalogue(codes(1, 8193, 3))),
    }
    first = race(jobs, 1)[0]
    each = {name: race({name: job}, 1 if rehearsal else 31)[0][name] * 1000 for name, job in jobs.items()}
    return {"first call, seconds": first, "milliseconds": each}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse:
        print(qwen3_shape(torch.device("cpu")))
    elif arguments.device == "cpu":
        save("wide", on_cpu())
    else:
        save("wide-gpu", qwen3_shape(torch.device(arguments.device)) | {"gpu": torch.cuda.get_device_name()})


if __name__ == "__main__":
    main()
