"""`engine.accelerate` against transformers' `generate`, in float32: speed, memory, and equal tensors.

    python -m benchmarks.generate [CASE ...]

Each case runs in a process of its own, so that its first call and its peak memory are a new program's.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import engine
from benchmarks.common import ROOT, T5, corpus, peak_memory, process, race, save, timed

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORES = {"return_dict_in_generate": True, "output_scores": True}

Batch = dict[str, Tensor]


def load(name: str) -> tuple[Any, Any]:
    encodes = AutoConfig.from_pretrained(name).is_encoder_decoder
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if encodes else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind: Any = AutoModelForSeq2SeqLM if encodes else AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32), tokenizer


def news(name: str, tokenizer: Any, count: int, size: int) -> list[Batch]:
    """Lines to translate, or their first ten words to continue. They are sorted, which spares `generate` padding."""
    lines = sorted(corpus("news", count)[0], key=len)
    texts = [f"translate English to German: {line}" if name == T5 else " ".join(line.split()[:10]) for line in lines]
    return [dict(tokenizer(texts[at : at + size], padding=True, return_tensors="pt")) for at in range(0, count, size)]


def prompt(tokenizer: Any) -> list[Batch]:
    ids = tokenizer(" ".join(corpus("news")[0][:30]), return_tensors="pt").input_ids[:, :300]
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}]


def rows(generate: Callable[..., Any], batches: list[Batch], **options: Any) -> list[list[int]]:
    outputs = (generate(**batch, **options) for batch in batches)
    return [row for output in outputs for row in getattr(output, "sequences", output).tolist()]


def speed(model: Any, batches: list[Batch], repeats: int, **options: Any) -> dict[str, Any]:
    """Seconds for all the batches. The first call also imports the kernels, and copies and packs the weights."""
    theirs = partial(rows, model.generate, batches, **options)
    first, _ = timed(lambda: rows(engine.accelerate(model).generate, batches, **options))
    ours = partial(rows, model.generate, batches, **options)
    jobs = {
        "generate": theirs,
        "widebeam": ours,
        "with_scores": partial(ours, **SCORES),
        "with_processor": partial(ours, logits_processor=[lambda tokens, scores: scores]),
    }
    seconds, outputs = race(jobs, repeats)
    next(model.parameters()).data[0, 0] += 1e-6
    seconds |= {"first": first, "after_a_change": timed(ours)[0]}
    return {
        "seconds": seconds,
        "speed_up": {key: seconds["generate"] / value for key, value in seconds.items() if key != "generate"},
        "identical": all(each == outputs["generate"] for each in outputs.values()),
    }


def translation(count: int, size: int) -> dict[str, Any]:
    model, tokenizer = load(T5)
    return speed(model, news(T5, tokenizer, count, size), 3, num_beams=4, max_new_tokens=200)


def continuation(beams: int, tokens: int, repeats: int) -> dict[str, Any]:
    model, tokenizer = load(SMOL)
    return speed(model, prompt(tokenizer), repeats, num_beams=beams, min_new_tokens=tokens, max_new_tokens=tokens)


def memory() -> dict[str, Any]:
    """The peak of the whole process in MB, with transformers and its own copy of the weights."""
    model, tokenizer = load(SMOL)
    options = {"num_beams": 256, "num_return_sequences": 256, "max_new_tokens": 4}
    call = partial(rows, engine.accelerate(model).generate, prompt(tokenizer), **options)
    return {"first": timed(call)[0], "seconds": timed(call)[0], "peak": peak_memory()}


def parity(name: str, tokens: int) -> dict[str, Any]:
    """200 inputs in padded batches. For each difference, how close a call `generate` itself had to make."""
    model, tokenizer = load(name)
    options, differences = {"num_beams": 4, "max_new_tokens": tokens, "pad_token_id": tokenizer.pad_token_id}, []
    for number, batch in enumerate(news(name, tokenizer, 200, 20)):
        ours, theirs = engine.generate(model, **batch, **options), model.generate(**batch, **options)
        width = min(ours.shape[1], theirs.shape[1])
        for row in (ours[:, :width] != theirs[:, :width]).any(1).nonzero()[:, 0].tolist():
            alone = {key: value[row : row + 1] for key, value in batch.items()}
            differences.append({"input": 20 * number + row, "margin": closest_call(model, alone, options)})
        assert ours.shape == theirs.shape or differences
    return {"inputs": 200, "identical": 200 - len(differences), "differences": differences}


def closest_call(model: Any, batch: Batch, options: dict[str, Any]) -> float:
    """The least gap between two candidates that `generate` parted, at the edge of the beam or in its last ranking."""
    output, beams = model.generate(**batch, **options, **SCORES, num_return_sequences=2), options["num_beams"]
    ends = torch.tensor(model.generation_config.eos_token_id)
    gaps, running = [-output.sequences_scores.diff().item()], torch.tensor([0.0] + [-1e9] * (beams - 1))
    for scores in output.scores:
        sums, places = (running[:, None] + scores).flatten().topk(4 * beams)
        going_on = sums[~torch.isin(places % scores.shape[1], ends)]
        gaps += [(each[beams - 1] - each[beams]).item() for each in (sums, going_on)]
        running = going_on[:beams]
    return min(gaps)


CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "t5-small": lambda: translation(48, 16),
    "smollm2-B4": lambda: continuation(4, 32, 3),
    "smollm2-B50": lambda: continuation(50, 4, 2),
    "smollm2-B256-memory": memory,
    "parity-t5-small": lambda: parity(T5, 64),
    "parity-distilgpt2": lambda: parity(GPT2, 16),
    "parity-smollm2": lambda: parity(SMOL, 16),
}

if __name__ == "__main__":
    if len(names := sys.argv[1:] or list(CASES)) == 1:
        file = Path(os.environ.get("WIDEBEAM_RESULTS", ROOT / "benchmarks" / "results"), "generate.json")
        result = CASES[names[0]]()
        save("generate", (json.loads(file.read_bytes())["results"] if file.exists() else {}) | {names[0]: result})
    else:
        for each in names:
            process(["-m", "benchmarks.generate", each])
