"""Do real models give their home libraries' tokens? Every difference is put to the test of being a near-tie."""

import sys
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.common import FLAN, T5, TASK, corpus, save
from benchmarks.engines import MAX_LEN, CTranslate2, Spec, converted
from engine import Translation, Translator
from engine.checkpoints.hub import locate


def generate(name: str, texts: list[str], eos: int, **settings: Any) -> list[list[int]]:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    rows = []
    for start in range(0, len(texts), 25):
        with torch.inference_mode():
            rows += model.generate(
                **tokenizer(texts[start : start + 25], padding=True, return_tensors="pt"), **settings
            ).tolist()
    return [row[1 : [*row, eos].index(eos, 1)] for row in rows]


def compare(
    translator: Translator, lines: list[str], ours: list[Translation], theirs: list[list[int]], alpha: float
) -> dict[str, Any]:
    """For each difference, how far apart the model scores the two outputs."""
    gaps = []
    for line, result, other in zip(lines, ours, theirs, strict=True):
        if (tokens := result.hypotheses[0].tokens) != other:
            first, second = translator.score([line, line], [tokens, other])
            gaps.append(
                {
                    "line": lines.index(line),
                    "gap": first / (len(tokens) + 1) ** alpha - second / (len(other) + 1) ** alpha,
                }
            )
    return {"lines": len(lines), "identical": len(lines) - len(gaps), "differences": gaps}


def translation(name: str) -> dict[str, Any]:
    translator, lines = Translator.load(name, task=TASK, device="cpu"), sorted(corpus("news", 200)[0], key=len)
    prefix, folder = translator.info.source_prefix, str(locate(name))
    theirs = generate(name, [prefix + line for line in lines], 1, num_beams=4, early_stopping=True, max_length=300)
    results = {"generate": compare(translator, lines, translator.translate(lines, split_sentences=False), theirs, 1)}
    converted(folder)
    theirs = CTranslate2(Spec("ctranslate2", folder, prefix, "float32", workers=2)).search(lines, 4, 0.6, 25)
    ours = translator.translate(lines, split_sentences=False, rule="ctranslate2", alpha=0.6, max_len=MAX_LEN)
    return results | {"ctranslate2": compare(translator, lines, ours, theirs, 0.6)}


def summaries(name: str = "facebook/bart-large-cnn") -> dict[str, Any]:
    translator, texts = Translator.load(name, device="cpu"), corpus("news", 3, join=20)[0]
    return {"generate": compare(translator, texts, translator.translate(texts), generate(name, texts, 2), 2)}


if __name__ == "__main__":
    checks = {
        "t5-small": lambda: translation(T5),
        "flan-t5-small": lambda: translation(FLAN),
        "bart-large-cnn": summaries,
    }
    save("parity", {name: checks[name]() for name in sys.argv[1:] or checks})
