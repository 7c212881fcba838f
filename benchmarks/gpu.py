"""widebeam beside CTranslate2 on a GPU. `gpu.sh` runs it, and docs/performance.md gives the method."""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import T5, WORK, corpus, exported, race, save
from benchmarks.engines import Spec
from benchmarks.servers import PROMPT, Servers, cold, convert
from engine import corpus_bleu
from engine.checkpoints.digest import model_digest
from engine.checkpoints.hub import locate

# BART-large's shape, under the names of each family's config.
_LARGE = {"d_model": 1024, "d_ff": 4096, "d_kv": 64, "num_heads": 16, "num_layers": 12, "num_decoder_layers": 12}
_LARGE |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 12), ("attention_heads", 16), ("ffn_dim", 4096))
}


def large_twin(folder: str) -> str:
    """About 400M random weights, of the same family and with the same vocabulary."""
    target = WORK / f"large-{model_digest(Path(folder))[:12]}"
    if not (target / "tokenizer_config.json").exists():
        import transformers as hf

        config = hf.AutoConfig.from_pretrained(folder)
        config.update({key: size for key, size in _LARGE.items() if key in config.to_dict()})
        hf.AutoModelForSeq2SeqLM.from_config(config).half().save_pretrained(target)
        hf.AutoTokenizer.from_pretrained(folder).save_pretrained(target)
    return str(target)


@dataclass
class Bench:
    ours: Spec
    theirs: Spec
    servers: Servers

    def best_layout(
        self, lines: Sequence[str], B: int, workers: Sequence[int], rows: Sequence[int]
    ) -> tuple[Spec, int]:
        times = {}
        for count in workers:
            server = self.servers[spec := replace(self.theirs, workers=count)]
            server.ask(lines[:: max(1, len(lines) // 64)], B, 8)  # which warms each of its workers
            for batch in {max(1, min(size // B, -(-len(lines) // count))) for size in rows}:
                times[spec, batch] = server.ask(lines, B, batch)["seconds"]
        return min(times, key=times.__getitem__)

    def throughput(
        self, lines: Sequence[str], references: Sequence[str] | None, B: int, layout: tuple[Spec, int]
    ) -> dict[str, Any]:
        self.servers[self.ours].ask(lines[:1], B, 0)
        first = self.servers[self.ours].ask(lines, B, 0)["seconds"]
        jobs = {"widebeam": (self.ours, 0), "ctranslate2": layout}
        seconds, answers = race({name: partial(self.servers[s].ask, lines, B, n) for name, (s, n) in jobs.items()}, 3)
        result: dict[str, Any] = {
            "sentences_per_second": {name: len(lines) / each for name, each in seconds.items()},
            "ratio": seconds["ctranslate2"] / seconds["widebeam"],
            "ratio_on_the_first_pass": seconds["ctranslate2"] / first,
            "peak_memory_mb": answers["widebeam"]["memory_mb"],
            "ctranslate2_layout": {"workers": layout[0].workers, "batch": layout[1]},
        }
        if references:
            result["bleu"] = {name: corpus_bleu(each["texts"], [references]).score for name, each in answers.items()}
        return result

    def latency(self, calls: Sequence[Sequence[str]], workers: Sequence[int]) -> dict[str, Any]:
        """Each call is made once to each engine. CTranslate2 is given its best number of workers."""
        specs = [self.ours, *(replace(self.theirs, workers=count) for count in workers)]
        times = [[self.servers[s].ask(c, 4, -(-len(c) // s.workers))["seconds"] for s in specs] for c in calls]
        ours, *theirs = (1000 * statistics.mean(column) for column in zip(*times, strict=True))
        return {"milliseconds": {"widebeam": ours, "ctranslate2": min(theirs)}, "ratio": min(theirs) / ours}


def measure(bench: Bench, large: str, count: int | None, results: dict[str, Any]) -> None:
    lines, references = corpus("news", count)
    others, workers, rows = corpus("news2016")[0], (1, 2, 4), (1024, 3072, 6144)

    def note(name: str, result: Any) -> None:
        results[name] = result
        print(name, json.dumps(result), file=sys.stderr, flush=True)

    # The first process compiles the kernels. The second finds them cached, as every later one will.
    starts = [cold(bench.ours, ["A dog runs."], 4, 1) for _ in range(2)]
    first, again = (bench.servers[bench.ours].ask(["A dog runs."], 4, 0) for _ in range(2))
    warm_up = {"seconds": first["seconds"] - again["seconds"], "memory_mb": first["memory_mb"]}
    note("warm-up", warm_up | {"one_line_process_seconds": starts[1], "the_first_time": starts[0]})

    layout = bench.best_layout(lines, 4, workers, rows)
    by_length = list({len(line.split()): line for line in others if len(line.split()) <= 40}.values())
    note("one sentence of a new length", bench.latency([[line] for line in by_length[: count or 24]], [1]))
    bench.servers.stop(bench.ours)  # so that its first pass follows nothing but one line
    note("the corpus", bench.throughput(lines, references, 4, layout))
    rng = random.Random(0)
    note("a call of 32 sentences", bench.latency([rng.sample(others, 32) for _ in range(1 if count else 8)], workers))
    note("greedy", bench.throughput(lines, references, 1, bench.best_layout(lines, 1, workers, rows)))

    documents = [" ".join(text.split()[:340]) for text in corpus("news", join=20)[0]]  # about 500 tokens
    for name, texts, length in (("400M, sentences", lines[:1000], 32), ("400M, documents", documents[:96], 100)):
        bench.servers.stop()
        ours, theirs = (replace(spec, model=large, length=length) for spec in (bench.ours, bench.theirs))
        big = Bench(ours, theirs, bench.servers)
        texts = texts[: count and 1]
        note(name, big.throughput(texts, None, 4, big.best_layout(texts, 4, (1, 4), (256, 2048))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=T5, help="a Hugging Face folder or name, or a Transformer from train.py")
    parser.add_argument("--prefix", default=PROMPT)
    parser.add_argument("--prepare", action="store_true", help="only make and convert the models")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, on a few lines, with no large model")
    arguments = parser.parse_args()
    path = locate(arguments.model)
    folder = str(exported(str(path)) if "widebeam_format" in (path / "config.json").read_text() else path)
    large = folder if arguments.rehearse else large_twin(folder)
    for each in {folder, large}:
        convert(each)
    if arguments.prepare:
        return
    device, half = ("cpu", "int8") if arguments.rehearse else ("cuda", "float16")
    ours, theirs = (
        Spec(e, folder, arguments.prefix, p, device) for e, p in (("widebeam", "auto"), ("ctranslate2", half))
    )
    bench, results = Bench(ours, theirs, Servers()), dict[str, Any]()
    try:
        measure(bench, large, 4 if arguments.rehearse else None, results)
    finally:  # what was measured before a time limit or a failure is kept
        bench.servers.stop()
        if not arguments.rehearse:
            save("compare-cuda", results)


if __name__ == "__main__":
    main()
