"""Every feature through Python, the command and the server, on one input and on many. In seconds.

MODEL is a Multi30k model from train.py. It also stands in for the second model of the features that need one.
"""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.common import T5, TASK, WORK, corpus, save, timed
from benchmarks.interfaces import Command, InPython, OverHttp
from benchmarks.speech import TINY
from benchmarks.whispers import clips
from engine import Line

_GLOSSARY = {"man": "Herr", "woman": "Dame", "dog": "Vierbeiner", "street": "Gasse"}


@dataclass(frozen=True)
class Feature:
    name: str
    loading: dict[str, Any]
    inputs: Sequence[Any]  # texts, `Line`s, or the paths of recordings
    options: dict[str, Any] = field(default_factory=dict)


def of_our_model(model: str) -> Iterator[Feature]:
    """At B=2, on the 1,000 captions of test 2016."""
    lines, targets = corpus("captions")
    nouns = sorted({word for target in targets for word in re.findall(r"\b[A-Z][a-z]{4,}\b", target)})

    def feature(name: str, loading: Any = (), inputs: Sequence[Any] = lines, **options: Any) -> Feature:
        return Feature(name, {"checkpoint": model} | dict(loading), inputs, {"B": 2} | options)

    yield feature("beam")
    yield feature("greedy", B=1)
    yield feature("bans and penalties", no_repeat_ngram=3, repetition_penalty=1.2, min_len=3)
    yield feature("banned words", banned_tokens=["Mann", "Frau"])
    yield feature("GNMT coverage", length_penalty="gnmt", beta=0.2)
    yield feature("glossary", glossary=_GLOSSARY)
    yield feature(
        "target prefix", inputs=[Line(line, target[:12]) for line, target in zip(lines, targets, strict=True)]
    )
    yield feature("100 hotwords", hotwords=nouns[:100])
    yield feature("catalogue of 1,000", allowed=targets)
    yield feature("diverse, 2 groups", groups=2)
    yield feature("sampling, top-p", algorithm="sample", B=1, top_p=0.9)
    yield feature("MBR over 4, chrF", mbr="chrf", B=4)
    yield feature("best-first", algorithm="best_first")
    yield feature("exact, 50 nodes", algorithm="exact", node_budget=50)
    yield feature("int8", {"precision": "int8"})
    yield feature("anti-LM", {"anti_lm": model}, anti_lm_steps=3)
    yield feature("bidirectional MMI", {"reverse": model})
    yield feature("ensemble of 2", {"checkpoint": [model, model]})


def of_pretrained_models() -> Iterator[Feature]:
    """Each with its own default search."""
    news, recordings = corpus("news", 48)[0], clips()[0][:8]
    pages = [f'<p><b>{{name}}:</b> {a} <a href="/more">{b}</a></p>' for a, b in zip(news[::2], news[1::2], strict=True)]
    t5, whisper = {"checkpoint": T5, "task": TASK}, {"checkpoint": TINY}
    yield Feature("t5-small, sentences", t5, news)
    yield Feature("t5-small, the same as HTML", t5, pages)
    prompts = [" ".join(line.split()[:10]) for line in news]
    yield Feature("distilgpt2, 16 tokens", {"checkpoint": "distilbert/distilgpt2"}, prompts, {"B": 4, "max_len": 16})
    yield Feature("whisper-tiny, clips", whisper, recordings)
    yield Feature("whisper-tiny, hotwords", whisper, recordings, {"hotwords": ["Gutenberg", "Schoeffer"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", default="", help="run the features whose names match this regular expression")
    parser.add_argument("--python", action="store_true", help="leave out the command and the server")
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    interfaces = [InPython()] if arguments.python else [InPython(), Command(), OverHttp()]
    results: dict[str, dict[str, Any]] = {}
    try:
        for feature in (*of_our_model(arguments.model), *of_pretrained_models()):
            if not re.search(arguments.only, feature.name):
                continue
            row = results[feature.name] = dict[str, Any](inputs=len(feature.inputs))
            for interface in (each for each in interfaces if each.offers(feature.options)):
                run = interface.prepare(feature.loading, feature.options, feature.inputs[-2:])
                alone = sorted(timed(partial(run, [each]))[0] for each in feature.inputs[: interface.repeats])
                row[interface.name] = [alone[len(alone) // 2], timed(partial(run, feature.inputs))[0]]
            print(feature.name, row, file=sys.stderr, flush=True)
    finally:
        for interface in interfaces:
            interface.close()
    save("features", results)


if __name__ == "__main__":
    main()
