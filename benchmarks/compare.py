"""widebeam, `transformers.generate` and CTranslate2, side by side on a CPU. docs/performance.md gives the method."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import FLAN, T5, corpus, exported, race, save
from benchmarks.engines import Spec
from benchmarks.servers import PROMPT, Servers, cold, convert
from engine import corpus_bleu
from engine.checkpoints.hub import locate

# What each library reads to leave out the instructions after AVX2, VNNI among them.
_ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "ATEN_CPU_CAPABILITY": "avx2",
    "CT2_FORCE_CPU_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    text: str
    lines: int
    B: int = 4
    join: int = 1
    headline: bool = False  # a wider sweep for the peers, and latency and start-up too
    typical: bool = False  # lines near the median length, as one stretch of a long sorted job would have


def cases(own: str | None) -> list[Case]:
    return [
        Case("t5-small, news, B=4", T5, "news", 256, headline=True),
        Case("t5-small, news, B=1", T5, "news", 128, B=1, typical=True),
        Case("t5-small, news, B=16", T5, "news", 32, B=16, typical=True),
        Case("t5-small, captions, B=4", T5, "captions", 64, typical=True),
        Case("t5-small, long, B=4", T5, "news", 16, join=5, typical=True),
        Case("flan-t5-small, news, B=4", FLAN, "news", 96, typical=True),
        *([Case("Multi30k model, captions, B=4", own, "captions", 1000, headline=True)] if own else []),
    ]


def nearest_median(case: Case, count: int) -> tuple[list[str], list[str]]:
    pairs = sorted(zip(*corpus(case.text, join=case.join), strict=True), key=lambda pair: len(pair[0]))
    chosen = pairs[max(0, (len(pairs) - count) // 2) :][:count]
    return [source for source, _ in chosen], [reference for _, reference in chosen]


def tune(spec: Spec, case: Case, servers: Servers, known: dict[str, int]) -> tuple[Spec, int]:
    """A peer's best batch size and thread layout. Cases after a headline keep its layout."""
    rows = [64, 128, 256] if case.headline else [64, 128]
    lines = nearest_median(case, min(case.lines, 64 if case.model == T5 and case.lines > 128 else case.lines))[0]
    layouts = {1, len(os.sched_getaffinity(0))}
    key, times = f"{spec.engine} {spec.precision}", {}
    for workers in sorted(layouts) if case.headline or key not in known else [known[key]]:
        server = servers[trial := replace(spec, workers=workers)]
        server.ask(lines[:1], case.B, 1)
        for batch in sorted({max(1, min(count // case.B, len(lines) // workers)) for count in rows}):
            times[trial, batch] = server.ask(lines, case.B, batch)["seconds"]
        servers.stop(trial)  # so that its peak memory is that of the chosen setting alone
    best = min(times, key=times.__getitem__)
    known[key] = best[0].workers
    return best


def best_alone(spec: Spec, line: str, B: int, servers: Servers) -> Spec:
    """For one sentence, a peer gets all the cores or just one, whichever is quicker."""
    counts = [1] if spec.engine == "widebeam" else {1, len(os.sched_getaffinity(0))}
    layouts = [replace(spec, workers=count) for count in counts]
    return min(layouts, key=lambda each: min(servers[each].ask([line], B, 1)["seconds"] for _ in range(3)))


def measure(case: Case, peers: Sequence[str], repeats: int, servers: Servers, known: dict[str, int]) -> dict[str, Any]:
    lines, references = nearest_median(case, case.lines) if case.typical else corpus(case.text, case.lines, case.join)
    folder, prompt = (str(locate(case.model)), PROMPT) if case.model in (T5, FLAN) else (str(exported(case.model)), "")
    wanted = [(engine, p) for engine in ("widebeam", *peers) for p in ("float32", "int8")[: 1 + (engine != "generate")]]
    results: dict[str, dict[str, Any]] = {}
    chosen: dict[str, tuple[Spec, int]] = {}
    for engine, precision in wanted:
        name, spec = f"{engine} {precision}", Spec(engine, folder, prompt, precision)
        try:
            if engine == "ctranslate2":
                convert(folder)
            spec, batch = (spec, 0) if engine == "widebeam" else tune(spec, case, servers, known)
            for count in (1, 8):
                servers[spec].ask(lines[:count], case.B, max(batch, 1))
            chosen[name], results[name] = (spec, batch), {"workers": spec.workers, "batch": batch} if batch else {}
        except (OSError, subprocess.CalledProcessError) as error:
            results[name] = {"could_not_run": str(error)}
            servers.stop(spec)

    jobs = {name: partial(servers[spec].ask, lines, case.B, batch) for name, (spec, batch) in chosen.items()}
    seconds, answers = race(jobs, repeats if case.headline else min(repeats, 2))
    for name, answer in answers.items():
        same = [a == b for a, b in zip(answer["texts"], answers["widebeam float32"]["texts"], strict=True)]
        results[name] |= {
            "sentences_per_second": len(lines) / seconds[name],
            "bleu": corpus_bleu(answer["texts"], [references]).score,
            "identical": sum(same) / len(same),
            "memory_mb": answer["memory_mb"],
        }
    if case.headline:
        some = lines[:: max(1, len(lines) // (12 if case.model == T5 else 100))]
        for name, (spec, _) in chosen.items():
            results[name]["startup_seconds"] = cold(spec, ["A dog runs."], case.B, 1)
        alone = {name: best_alone(spec, lines[0], case.B, servers) for name, (spec, _) in chosen.items()}
        # In turns of a few sentences, so that each engine has warm caches but all meet the same noise.
        times = dict.fromkeys(alone, 0.0)
        for turn in range(4):
            for name, spec in alone.items():
                times[name] += sum(servers[spec].ask([line], case.B, 1)["seconds"] for line in some[turn::4])
        for name, total in times.items():
            results[name]["latency_ms"] = 1000 * total / len(some)
    servers.stop()
    return {"lines": len(lines), "engines": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--own", help="the folder of a Transformer from train.py")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose names match this regular expression")
    parser.add_argument("--avx2", action="store_true", help="against CTranslate2 alone, as on a CPU without VNNI")
    arguments = parser.parse_args()
    os.environ.update(_ONLY_AVX2 if arguments.avx2 else {})
    results, servers, known = {}, Servers(), dict[str, int]()
    try:
        for case in cases(arguments.own and str(Path(arguments.own).resolve())):
            if re.search(arguments.only, case.name):
                slow_peer = (case.headline or case.B > 4) and not arguments.avx2  # elsewhere it only costs time
                peers = ["ctranslate2", *["generate"] * slow_peer]
                case = replace(case, headline=False) if arguments.avx2 else case
                results[case.name] = measure(case, peers, arguments.repeats, servers, known)
                print(case.name, results[case.name], file=sys.stderr, flush=True)
    finally:
        servers.stop()
    path = save("compare-avx2" if arguments.avx2 else "compare-cpu", results)
    if not arguments.avx2:
        from benchmarks.chart import draw

        draw(path)


if __name__ == "__main__":
    main()
