"""The three engines behind one interface, text to text, with the same search: stop once B hypotheses have finished.

Run as a module, it serves one engine over stdin and stdout, so that each has its own process and its own peak memory.
"""

import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import WORK, peak_memory, timed

MAX_LEN = 256


@dataclass(frozen=True)
class Spec:
    engine: str
    model: str  # a Hugging Face folder
    prefix: str
    precision: str
    device: str = "cpu"
    workers: int = 1  # for the peers: so many batches at once, sharing the cores
    length: int | None = None  # of every output, for random weights, which would never end one

    @property
    def threads(self) -> int:
        return max(1, len(os.sched_getaffinity(0)) // self.workers)


class Widebeam:
    def __init__(self, spec: Spec) -> None:
        from engine import Translator

        self.spec, options = spec, {"device": spec.device, "precision": spec.precision}
        self.translator = Translator.load(spec.model, source_prefix=spec.prefix, **options)

    def translate(self, lines: Sequence[str], B: int, alpha: float, batch: int) -> list[str]:
        options: dict[str, Any] = {"rule": "ctranslate2", "split_sentences": False, "truncate": True}
        options |= {"min_len": self.spec.length, "max_len": self.spec.length or MAX_LEN}
        return [result.text for result in self.translator.translate(lines, B=B, alpha=alpha, **options)]


class Generate:
    def __init__(self, spec: Spec) -> None:
        import torch
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        torch.set_num_threads(spec.threads)
        self.spec, self.tokenizer = spec, AutoTokenizer.from_pretrained(spec.model)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(spec.model, dtype=getattr(torch, spec.precision)).to(
            spec.device
        )

    def translate(self, lines: Sequence[str], B: int, alpha: float, batch: int) -> list[str]:
        import torch

        ids = self.tokenizer([self.spec.prefix + line for line in lines]).input_ids
        order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        search = {"num_beams": B, "max_new_tokens": MAX_LEN} | (
            {"length_penalty": alpha, "early_stopping": True} if B > 1 else {}
        )

        @torch.inference_mode()
        def decode(start: int) -> list[list[int]]:
            inputs = self.tokenizer.pad(
                {"input_ids": [ids[i] for i in order[start : start + batch]]}, return_tensors="pt"
            )
            return self.model.generate(**inputs.to(self.spec.device), **search).tolist()

        with ThreadPoolExecutor(self.spec.workers) as pool:
            batches = (pool.map if self.spec.workers > 1 else map)(decode, range(0, len(order), batch))
            outputs = dict(zip(order, (tokens for some in batches for tokens in some), strict=True))
        return self.tokenizer.batch_decode([outputs[index] for index in range(len(ids))], skip_special_tokens=True)


class CTranslate2:
    """With the `tokenizers` library alone, which starts faster than transformers and tokenises as fast."""

    def __init__(self, spec: Spec) -> None:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # it imports these if it can, for its converter
        sys.modules.setdefault("transformers", None)  # type: ignore[arg-type]
        import ctranslate2
        import tokenizers

        self.spec, self.tokenizer = spec, tokenizers.Tokenizer.from_file(f"{spec.model}/tokenizer.json")
        self.tidy = json.loads(Path(spec.model, "tokenizer_config.json").read_bytes()).get(
            "clean_up_tokenization_spaces"
        )
        layout = {"inter_threads": spec.workers, "intra_threads": spec.threads}
        self.model = ctranslate2.Translator(
            str(converted(spec.model)), spec.device, compute_type=spec.precision, **layout
        )

    def search(self, lines: Sequence[str], B: int, alpha: float, batch: int) -> list[list[int]]:
        sources = [each.tokens for each in self.tokenizer.encode_batch([self.spec.prefix + line for line in lines])]
        search = {"beam_size": B, "length_penalty": alpha, "max_decoding_length": self.spec.length or MAX_LEN}
        search["min_decoding_length"] = self.spec.length or 1
        found = self.model.translate_batch(sources, max_batch_size=batch, **search)  # which sorts by length
        return [[self.tokenizer.token_to_id(token) or 0 for token in each.hypotheses[0]] for each in found]

    def translate(self, lines: Sequence[str], B: int, alpha: float, batch: int) -> list[str]:
        from engine.tokenization.tokenizer import tidied

        texts = self.tokenizer.decode_batch(self.search(lines, B, alpha, batch))
        return tidied(texts) if self.tidy else texts


def converted(model: str) -> Path:
    from engine.checkpoints.digest import digest

    folder = WORK / f"ctranslate2-{digest(model, Path(model, 'config.json').stat().st_mtime_ns)[:12]}"
    if not (folder / "model.bin").exists():
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(model).convert(str(folder), force=True)
    return folder


ENGINES: dict[str, Any] = {"widebeam": Widebeam, "generate": Generate, "ctranslate2": CTranslate2}


def serve(spec: Spec) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    engine = ENGINES[spec.engine](spec)
    torch = sys.modules.get("torch") if spec.device == "cuda" else None
    for line in sys.stdin:
        seconds, texts = timed(lambda: engine.translate(**json.loads(line)))  # noqa: B023
        answer = {"seconds": seconds, "texts": [text.strip() for text in texts], "memory_mb": peak_memory()}
        if spec.device == "cuda":  # CTranslate2 has an allocator of its own, which reports nothing
            answer["memory_mb"] = torch.cuda.max_memory_reserved() / 2**20 if torch else None
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(Spec(**json.loads(sys.argv[1])))
