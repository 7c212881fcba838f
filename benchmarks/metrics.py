"""Our BLEU, and our pairwise utilities at 64 candidates, against sacrebleu. Times are in seconds."""

import random
from functools import partial
from typing import Any

import numpy as np
import sacrebleu

from benchmarks.common import data_folder, race, save
from engine import corpus_bleu
from engine.io.files import read_lines
from engine.metrics.pairwise import pairwise_bleu, pairwise_chrf


def one_by_one(metric: Any, texts: list[str]) -> list[list[float]]:
    return [[metric.sentence_score(text, [other]).score for other in texts] for text in texts]


if __name__ == "__main__":
    output, *references = (
        read_lines(data_folder() / f"wmt22/en-de.{n}.de") for n in ("hyp.Online-B", "ref.A", "ref.B")
    )
    jobs: dict[str, Any] = {
        "ours": partial(corpus_bleu, output, references),
        "sacrebleu": partial(sacrebleu.corpus_bleu, output, references),
    }
    results = {"corpus BLEU": race(jobs, 5)[0]}
    rng, words = random.Random(0), next(line for line in output if len(line.split()) == 24).split()
    candidates = [" ".join(word for word in words if rng.random() < 0.8) for _ in range(64)]
    for name, ours, theirs in (
        ("pairwise chrF", pairwise_chrf, sacrebleu.CHRF()),
        ("pairwise BLEU", pairwise_bleu, sacrebleu.BLEU(effective_order=True)),
    ):
        results[name], found = race(
            {"ours": partial(ours, candidates), "sacrebleu": partial(one_by_one, theirs, candidates)}, 3
        )
        np.testing.assert_allclose(found["ours"], found["sacrebleu"], rtol=0, atol=1e-9)
    save("metrics", results)
