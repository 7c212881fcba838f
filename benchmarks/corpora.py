"""The time and memory that `train.py` takes to load a table of two million pairs.

The pairs are Multi30k's captions or newstest's longer sentences, repeated with a number so that they all differ.
"""

import argparse
import json
import sys
import time
from itertools import cycle, islice
from typing import Any

from benchmarks import common

TABLE, FOUND = common.WORK / "large.tsv", common.WORK / "large.json"


def load(tokenise: bool) -> dict[str, Any]:
    """In a process of its own, with all that training imports."""
    from engine.cli.train import recipe_for
    from engine.training import corpus, start
    from engine.training.data import Batches
    from engine.training.tokens import Tokens

    recipe = recipe_for(f"data.file={TABLE}")
    started = time.process_time()
    seconds, text = common.timed(lambda: corpus.load(recipe.data))
    found = {"file MB": TABLE.stat().st_size / 2**20, "read and split, s": seconds, "peak MB": common.peak_memory()}
    found["read and split, processor s"] = time.process_time() - started
    if tokenise:
        found["vocabulary, s"], model = common.timed(lambda: start.new(recipe, text, None))
        found["tokenise and batch, s"], _ = common.timed(
            lambda: Batches(Tokens(text.splits["train"], model.tokenizer, model.info, recipe.data), recipe, 1)
        )
        found["peak MB with the tokens"] = common.peak_memory()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", choices=["captions-train", "news"])
    parser.add_argument("--pairs", type=int, default=2_000_000)
    parser.add_argument("--tokenise", action="store_true", help="go on to the first batch")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        FOUND.write_text(json.dumps(load(options.tokenise)))
        return
    pairs = [[" ".join(side.split()) for side in pair] for pair in zip(*common.corpus(options.text), strict=True)]
    common.WORK.mkdir(parents=True, exist_ok=True)
    with TABLE.open("w", encoding="utf-8") as file:
        file.write("en\tde\n")
        file.writelines(f"{en} {n}\t{de} {n}\n" for n, (en, de) in enumerate(islice(cycle(pairs), options.pairs)))
    try:
        common.process(["-m", "benchmarks.corpora", *sys.argv[1:], "--child"])
    finally:
        TABLE.unlink()
    common.save(f"corpus-{options.text}", {"pairs": options.pairs} | json.loads(FOUND.read_text()))


if __name__ == "__main__":
    main()
