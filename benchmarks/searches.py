"""Quality and cost of each search. The arguments are two Multi30k models from train.py, then any parts to run."""

import itertools
import random
import re
import sys
from functools import partial
from typing import Any

import sacrebleu

import engine
from benchmarks.common import T5, TASK, corpus, race, save, timed
from engine import Translation, Translator, corpus_bleu
from engine.languages.words import has_term
from engine.search.settings import Ranking


def figures(seconds: float, results: list[Translation], references: list[str]) -> dict[str, float]:
    texts = [result.text for result in results]
    return {
        "bleu": corpus_bleu(texts, [references]).score,
        "chrf": sacrebleu.corpus_chrf(texts, [references]).score,
        "rows": sum(result.evaluations for result in results) / len(results),
        "seconds": seconds,
    }


def multi30k(first: str, second: str) -> dict[str, Any]:
    (sources, references), single = corpus("captions"), Translator.load(first)
    single.translate(sources[:9])
    runs: dict[str, tuple[Translator, dict[str, Any]]] = {
        "greedy": (single, {"B": 1}),
        "beam": (single, {}),
        "second model": (Translator.load(second), {}),
        "ensemble": (Translator.load([first, second]), {}),
        "mbr over the 8 best": (single, {"B": 8, "mbr": "chrf"}),
        "mbr over the 8 best, by BLEU": (single, {"B": 8, "mbr": "bleu"}),
        "mbr over 32 samples": (single, {"algorithm": "sample", "epsilon": 0.02, "mbr": "chrf"}),
        "one sample": (single, {"algorithm": "sample", "epsilon": 0.02}),
    }
    results: dict[str, Any] = {
        n: figures(*timed(partial(t.translate, sources, **k)), references) for n, (t, k) in runs.items()
    }
    grid = engine.sweep(
        single, sources, [references], length_penalty="gnmt", alpha=[0, 0.6, 1, 1.5], beta=[0, 0.1, 0.2, 0.4]
    )
    results["gnmt"] = {cell.label: {"bleu": cell.bleu, "rows": cell.cost} for cell in grid.cells}
    return results | {"gnmt seconds": grid.cells[0].metrics["search_seconds"]}


def half_precision(first: str, *_: str) -> dict[str, Any]:
    """The share of lines on which a shared search and separate ones agree."""
    sources, rankings, results = corpus("captions", 100)[0], [Ranking(0), Ranking(0.7), Ranking(1)], {}
    for precision in ("float16", "bfloat16"):
        translator = Translator.load(first, precision=precision)
        shared = itertools.chain(*translator.translate_ranked(sources, rankings))
        separate = [result for alpha, _ in rankings for result in translator.translate(sources, alpha=alpha)]
        results[precision] = sum(a.text == b.text for a, b in zip(shared, separate, strict=True)) / len(separate)
    return results


def best_first(*_: str) -> dict[str, Any]:
    translator, results = Translator.load(T5, task=TASK), {}
    for width, count in ((5, 200), (20, 24), (100, 6)):
        search = partial(translator.translate, corpus("news", count)[0], B=width, alpha=0, split_sentences=False)
        seconds, found = race(
            {"beam": partial(search, rule="competing"), "best_first": partial(search, algorithm="best_first")}, 1
        )
        results[f"B={width}"] = {
            "lines": count,
            "identical": sum(
                a.hypotheses[0].tokens == b.hypotheses[0].tokens for a, b in zip(*found.values(), strict=True)
            ),
            "rows": {name: sum(result.evaluations for result in each) / count for name, each in found.items()},
            "seconds": seconds,
        }
    return results


def required(*_: str, text: str = "news") -> dict[str, Any]:
    """Each line gets one or two random words of its reference, of those that the vocabulary can spell."""
    translator, (sources, references), rng = Translator.load(T5, task=TASK), corpus(text, 200), random.Random(0)
    terms = []
    for reference in references:
        words = [
            w for w in re.findall(r"\w+", reference) if translator.tokenizer.unk not in translator.target_tokens(w)
        ]
        terms.append(rng.sample(words, min(len(words), rng.choice([1, 2]))))
    search = partial(translator.translate, sources, split_sentences=False)
    seconds, found = race({"free": search, "required": partial(search, required=terms)}, 1)
    return {
        name: figures(seconds[name], results, references)
        | {
            "complete": sum(
                all(has_term(r.text, term) for term in some) for some, r in zip(terms, results, strict=True)
            )
        }
        for name, results in found.items()
    }


if __name__ == "__main__":
    for part in (multi30k, half_precision, best_first, required):
        if part.__name__ in (sys.argv[3:] or [part.__name__]):
            save(part.__name__, part(*sys.argv[1:3]))
