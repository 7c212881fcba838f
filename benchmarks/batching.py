"""Batched decoding against one sentence at a time. The argument is a Multi30k model from train.py."""

import sys

from benchmarks.common import corpus, peak_memory, save, timed
from engine import Translator

if __name__ == "__main__":
    translator, lines = Translator.load(sys.argv[1], device="cpu"), corpus("captions")[0]
    translator.translate(lines[:1])
    together, batched = timed(lambda: translator.translate(lines))
    apart, alone = timed(lambda: [translator.translate([line])[0] for line in lines[::4]])
    speeds = {"batched": len(batched) / together, "alone": len(alone) / apart}
    same = sum(a.text == b.text for a, b in zip(batched[::4], alone, strict=True)) / len(alone)
    save("batching", {"sentences_per_second": speeds, "identical": same, "memory_mb": peak_memory()})
