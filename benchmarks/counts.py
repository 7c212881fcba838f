"""What decides the speed on a GPU and can be counted without one. docs/performance.md explains each count."""

import gc
import os
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import T5, TASK, corpus, save
from benchmarks.simulation import simulated_gpu
from engine import Translator
from engine.checkpoints import loading
from engine.checkpoints.settings import ModelSettings
from engine.kernels.memory import upload
from engine.models.slots import Shape, SlotState, compact
from engine.runtime.memory_planner import GPU_CONFIG

OPTIONS: dict[str, Any] = {"B": 4, "alpha": 0.6, "rule": "ctranslate2", "max_len": 256, "split_sentences": False}
_HALF_PRECISION: dict[str, Any] = {"step_cost": 3072, "source_cost": 3072}  # gives the pool the rows that it has there


def launches_and_waits() -> dict[str, Any]:
    """t5-small, on the tape, with few slots so that the tape is quick."""
    lines, rng = corpus("news")[0], random.Random(0)
    network, tokenizer, info, _ = loading.load([T5], ModelSettings(task=TASK))
    with simulated_gpu(replace(GPU_CONFIG, max_rows=16, max_blocks=1024)) as counts:
        translator = Translator(network, tokenizer, info)
        translator.translate(lines[:1], **OPTIONS)
        captures, buffers = counts.captures, counts.buffers
        for size in (1, 3, 9):
            translator.translate(rng.sample(lines, size), **OPTIONS)
    return {
        "launches_in_a_step": max(counts.launches),
        "captures_after_warm_up": counts.captures - captures,
        "buffers_after_warm_up": counts.buffers - buffers,
        "reads_outside_collecting": len(counts.reads),
        "waits": len(counts.waits),
        "waits_with_no_step_queued_behind": counts.waits.count(0),
    }


def whole_corpus() -> dict[str, Any]:
    """t5-small on all of newstest2014, with the slots and the pool that it has on a GPU in half precision."""
    lines = corpus("news")[0]
    with simulated_gpu(strict=False) as counts:
        loaded = Translator.load(T5, task=TASK, device="cpu", precision="int8")
        translator = Translator(loaded.model, loaded.tokenizer, replace(loaded.info, **_HALF_PRECISION))
        translator.translate(lines[:1], **OPTIONS)
        before = replace(counts)
        needed = sum(result.evaluations for result in translator.translate(lines, **OPTIONS))
    return {
        "graphs": before.captures,
        "captures_after_warm_up": counts.captures - before.captures,
        "buffers_after_warm_up": counts.buffers - before.buffers,
        "steps": counts.steps - before.steps,
        "share_of_rows_running": needed / (counts.rows - before.rows),
    }


class Free(SlotState):
    """A model that costs nothing: it has a few words, and ends when its output is as long as its source."""

    has_slots, WORDS = True, 64

    def slots(self, shape: Shape) -> "Free":
        self.left = torch.zeros(shape.slots, dtype=torch.long)
        self.logits = torch.randn(shape.beams, self.WORDS, generator=torch.Generator().manual_seed(0))
        return self

    def admit(self, first: int, sources: Sequence[Sequence[int]]) -> None:
        self.left[first : first + len(sources)] = upload(np.fromiter(map(len, sources), np.int64), self.left.device)

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        left, logits = self.left[: len(tokens)].sub_(1), self.logits.repeat(len(tokens), 1, 1)
        logits[:, :, 1] = torch.where(left > 0, -30.0, 30.0)[:, None]
        return logits

    def keep(self, kept: Tensor, age: int) -> None:
        compact(kept, self.left)


class _Timed:
    """The tokenizers library, with the processor time that is spent inside it, and in full garbage collections."""

    def __init__(self, backend: Any) -> None:
        self.backend, self.seconds, self.collecting = backend, 0.0, 0.0

    def on_collection(self, phase: str, details: dict[str, int]) -> None:
        if details["generation"] == 2:
            self.collecting += time.thread_time() * (-1 if phase == "start" else 1)

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.thread_time() - self.collecting
            result = getattr(self.backend, name)(*args, **kwargs)
            self.seconds += time.thread_time() - self.collecting - started
            return result

        return call


def microseconds_per_sentence() -> dict[str, float]:
    """Processor time outside the steps, on one core, from text to text with t5-small's tokeniser."""
    lines, repeats = corpus("news")[0], 20
    _, tokenizer, info, _ = loading.load([T5], ModelSettings(task=TASK))
    tokenizer._backend = library = _Timed(tokenizer._backend)  # type: ignore[union-attr]
    with simulated_gpu(strict=False) as counts:
        translator = Translator(Free(), tokenizer, replace(info, vocab_size=Free.WORDS, **_HALF_PRECISION))
        translator.translate(lines, **OPTIONS)
        started, counts.step_seconds, library.seconds = time.process_time(), 0.0, 0.0
        gc.callbacks.append(library.on_collection)
        for _ in range(repeats):
            translator.translate(lines, **OPTIONS)
        gc.callbacks.remove(library.on_collection)
        ours = time.process_time() - started - counts.step_seconds - library.seconds - library.collecting
    parts = {"python": ours, "full_garbage_collections": library.collecting, "tokenizers": library.seconds}
    return {name: seconds / repeats / len(lines) * 1e6 for name, seconds in parts.items()}


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # so that its time is on the thread that is measured
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    torch.set_num_threads(1)
    results = {"microseconds_per_sentence": microseconds_per_sentence(), "tape": launches_and_waits()}
    os.sched_setaffinity(0, cores)
    save("counts", results | {"corpus": whole_corpus()})
