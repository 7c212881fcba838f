"""Where decoding time goes, and on a GPU how far it is from the arithmetic and bandwidth limits."""

import argparse
import gc
import resource
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.common import T5, corpus, race, save, timed
from benchmarks.servers import PROMPT
from engine import Translator
from engine.checkpoints import loading
from engine.checkpoints.settings import ModelSettings
from engine.models.layers import Linear
from engine.runtime.worker_pool import WorkerPool

OPTIONS: dict[str, Any] = {"B": 4, "alpha": 0.6, "rule": "ctranslate2", "max_len": 256, "split_sentences": False}
_PARTS = {
    "_product": "matrix products", "_sparse_product": "products after a ReLU", "_attend": "attention",
    "_propose": "top-k and log-sum-exp", "_quantise": "quantising", "_refine": "refining logits", "_add_norm": "norms",
    "_activate": "activations", "_within": "attention within a source", "_from_beams": "attention",
    "_few_beams": "attention",
}  # fmt: skip


def peaks(device: torch.device) -> tuple[float, float]:
    """Operations and bytes per second, from a large product and a large copy."""
    size, dtype = 8192, torch.float16
    square, long = torch.randn(size, size, device=device, dtype=dtype), torch.ones(1 << 26, device=device)
    target = long.clone()
    seconds, _ = race(
        {"product": lambda: (square @ square)[0, 0].item(), "copy": lambda: target.copy_(long)[0].item()}, 5
    )
    return 2 * size**3 / seconds["product"], 2 * long.nbytes / seconds["copy"]


def gpu_shares(job: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        seconds = timed(job)[0]
    times = Counter({event.key[:60]: event.self_device_time_total / 1e6 for event in trace.key_averages()})
    return {"device idle": 1 - times.total() / seconds} | {name: t / seconds for name, t in times.most_common(12)}


def cpu_shares(job: Callable[[], object]) -> dict[str, float]:
    """Of the time in our kernels. Run each program a call at a time, with the worker's own clock around each."""
    from engine.kernels.cpu.calls import Native
    from engine.kernels.cpu.programs import Board

    names = {
        each.compiled.address: each.function.__name__
        for each in gc.get_objects()
        if type(each) is Native and "compiled" in vars(each)
    }
    times, run = Counter[str](), Board.run

    def one_by_one(board: Board, program: Any, used: int = 1, slots: int = 1, *repeats: Any) -> int:
        while len(program):
            started = time.thread_time()
            run(board, program[: program[0]], used, slots)
            times[_PARTS.get(names[program[1]], "other kernels")] += time.thread_time() - started  # type: ignore[assignment]
            program = program[program[0] :]
        return 1

    with patch.object(Board, "run", one_by_one):
        job()
    return {name: t / times.total() for name, t in times.most_common()}


def outside_kernels(job: Callable[[], object]) -> float:
    """The share of the worker's processor time that is not in our kernels. Only that share can hold the GIL."""
    from engine.kernels.cpu.programs import Board

    spent = Counter[str]()

    def clocked(owner: Any, name: str) -> Any:
        original = getattr(owner, name)

        def call(*arguments: Any) -> Any:
            started = time.thread_time()
            result = original(*arguments)
            spent[name] += time.thread_time() - started  # type: ignore[assignment]
            return result

        return patch.object(owner, name, call)

    with clocked(Board, "run"), clocked(WorkerPool, "_run_batch"):
        job()
        time.sleep(0.1)  # the worker's last turn ends just after the call does
    return 1 - spent["run"] / spent["_run_batch"]


def measure(model: str, prefix: str, device: str, precision: str) -> dict[str, Any]:
    on_gpu = device == "cuda"
    lines = corpus("news", None if on_gpu else 128)[0]
    network = loading.load([model], ModelSettings(source_prefix=prefix)).network
    layers = [(name, module) for name, module in network.named_modules() if isinstance(module, Linear)]
    per_source = sum(m.weight.numel() for name, m in layers if name.startswith("encoder") or name.endswith("memory"))
    per_row = sum(m.weight.numel() for _, m in layers) - per_source

    translator = Translator.load(model, source_prefix=prefix, device=device, precision=precision)
    translator.translate(lines[:64], **OPTIONS)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    seconds, results = timed(lambda: translator.translate(lines, **OPTIONS))
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    job = partial(translator.translate, lines, **OPTIONS)
    figures: dict[str, Any] = {"sentences_per_second": len(lines) / seconds}
    if not on_gpu:
        figures |= {"page_faults_per_sentence": faults / len(lines), "outside_kernels": outside_kernels(job)}
        return figures | {"shares": cpu_shares(job)}

    sources = [len(ids) + 1 for ids in translator.tokenizer.encode([prefix + line for line in lines])]
    steps, info = [result.evaluations // OPTIONS["B"] for result in results], translator.info
    # At the least, each step reads the source's and one beam's keys and values, and writes and reads logits.
    numbers = sum(
        t * ((s + t / 2) * info.step_cost + 2 * OPTIONS["B"] * info.vocab_size)
        for s, t in zip(sources, steps, strict=True)
    )
    products = per_source * sum(sources) + per_row * OPTIONS["B"] * sum(steps)
    operations, bandwidth = peaks(translator.device)
    figures["arithmetic_limit"] = len(lines) * operations / (2 * products)
    figures["bandwidth_limit"] = len(lines) * bandwidth / (2 * numbers)
    return figures | {"shares": gpu_shares(job)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=T5)
    parser.add_argument("--prefix", default=PROMPT)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # so that there is one worker
    precisions = ["auto"] if arguments.device == "cuda" else ["float32", "int8"]
    save(
        f"profile-{arguments.device}",
        {p: measure(arguments.model, arguments.prefix, arguments.device, p) for p in precisions},
    )
