"""Whisper's figures other than speed: parity, long recordings, gaps, hotwords and memory."""

import argparse
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jiwer
import numpy as np
import torch

from benchmarks.common import WORK, corpus, process, save
from benchmarks.whispers import (
    FasterWhisper,
    answers,
    clips,
    error_rate,
    music,
    noise,
    normalised,
    openai_model,
    samples_of,
    write_audio,
)
from engine import Transcriber
from engine.speech.audio import Samples
from engine.speech.recordings import RATE

TINY = "openai/whisper-tiny"
_GAP = 40 * RATE
_NAMES = """Chinese Netherlands Gutenberg Bible Gothic Roman Maintz Peter Schoeffer Strasburg Basle Paris Lubeck Italy
Germany France Sweynheim Pannartz Subiaco Rome"""  # all that the clips have


def parity(model: str) -> dict[str, Any]:
    """Tokens against openai-whisper's `decode`. A difference is listed with both mean log-probabilities."""
    import whisper

    windows, ours, theirs = samples_of(clips()[0]), Transcriber.load(model, device="cpu"), openai_model(model)
    with torch.inference_mode():
        heard = [
            theirs.encoder(whisper.log_mel_spectrogram(whisper.pad_or_trim(x), theirs.dims.n_mels)[None])[0]
            for x in windows
        ]
    results = {}
    for timestamps in (True, False):
        options = whisper.DecodingOptions(beam_size=5, fp16=False, without_timestamps=not timestamps)
        expected = [whisper.decode(theirs, each, options) for each in heard]
        pairs = list(zip(answers(ours, windows, B=5, timestamps=timestamps), expected, strict=True))
        others = [(a.mean_log_prob, b.avg_logprob) for a, b in pairs if a.hypotheses[0].tokens != b.tokens]
        results["with timestamps" if timestamps else "without"] = {
            "identical": len(pairs) - len(others),
            "others": others,
            "largest gap in mean log-probability": max(abs(a.mean_log_prob - b.avg_logprob) for a, b in pairs),
        }
    return results


def long(model: str) -> dict[str, list[float]]:
    """Word error rates on the clips as one recording, with each engine's defaults.

    A few words decide such a rate, and they change with where the cuts fall. So the clips are joined in their own
    order, and then starting from three other clips.
    """
    (paths, texts), ours, theirs = (
        clips(),
        Transcriber.load(model, device="cpu"),
        FasterWhisper(model, "cpu", "float32"),
    )
    parts, rates = samples_of(paths), defaultdict[str, list[float]](list)
    for first in range(0, len(parts), len(parts) // 4):
        samples: Any = np.concatenate(parts[first:] + parts[:first])
        found = {"widebeam": ours.transcribe(samples)[0].text}
        found["faster-whisper"] = " ".join(segment.text for segment in theirs.transcribe([samples], 8))
        if not first:
            found["widebeam, sequential"] = ours.transcribe(samples, sequential=True)[0].text
        for name, text in found.items():
            rates[name].append(error_rate(" ".join(texts[first:] + texts[:first]), text))
    return rates


def gaps(model: str) -> dict[str, Any]:
    """The clips with 40 s between each and the next. A segment is in a gap if it is half a second outside its clip."""
    (paths, texts), ours, results = clips(), Transcriber.load(model, device="cpu"), {}
    parts = samples_of(paths)
    lengths = np.array([len(part) for part in parts])
    ends = (np.cumsum(lengths + _GAP) - _GAP) / RATE
    fillers: dict[str, Callable[[int], Samples]] = {
        "silence": lambda _: np.zeros(_GAP, np.float32),
        "noise": lambda seed: noise(_GAP, seed),
        "music": lambda seed: music(_GAP, seed),
    }
    for name, filler in fillers.items():
        [found] = ours.transcribe(np.concatenate([x for at, part in enumerate(parts) for x in (part, filler(at))]))
        inside = [((s.start > ends - lengths / RATE - 0.5) & (s.end < ends + 0.5)).any() for s in found.segments]
        outside = [(s.start, s.end, s.text) for s, fits in zip(found.segments, inside, strict=True) if not fits]
        results[name] = {"segments": len(inside), "in gaps": outside, "WER": error_rate(" ".join(texts), found.text)}
    return results


def _mistakes(references: Sequence[str], texts: Sequence[str], names: Sequence[str]) -> tuple[list[str], int]:
    """Each occurrence of a name that is wrong, and the number of errors that are not in place of a name."""
    aligned = jiwer.process_words(list(map(normalised, references)), list(map(normalised, texts)))
    wrong, others, spelt = list[str](), 0, {name.lower(): name for name in names}
    for words, chunks in zip(aligned.references, aligned.alignments, strict=True):
        for chunk in (chunk for chunk in chunks if chunk.type != "equal"):
            own = [spelt[word] for word in words[chunk.ref_start_idx : chunk.ref_end_idx] if word in spelt]
            size = max(chunk.ref_end_idx - chunk.ref_start_idx, chunk.hyp_end_idx - chunk.hyp_start_idx)
            wrong, others = wrong + own, others + size - len(own)
    return wrong, others


def absent_names(count: int) -> list[str]:
    """Words with a capital, from inside the sentences of news, that the clips do not have."""
    spoken = set(re.findall(r"\w+", " ".join(clips()[1]).lower()))
    found = {word for line in corpus("news2016")[0] for word in re.findall(r"(?<=[a-z] )[A-Z][a-z]{2,}\b", line)}
    return random.Random(0).sample(sorted(word for word in found if word.lower() not in spoken), count)


def hotwords(model: str) -> dict[str, Any]:
    (paths, references), ours, names = clips(), Transcriber.load(model, device="cpu"), _NAMES.split()

    def measure(given: Sequence[str]) -> dict[str, Any]:
        texts = [result.text for result in ours.transcribe(paths, language="en", hotwords=given)]
        wrong, others = _mistakes(references, texts, names)
        return {"wrong names": wrong, "other errors": others, "WER": error_rate(" ".join(references), " ".join(texts))}

    plain = measure([])
    return {"none": plain, "the wrong names": measure(plain["wrong names"]), "100 absent": measure(absent_names(100))}


def memory(model: str) -> dict[str, float]:
    """The peak of transcribe.py in MB, on the clips repeated to each length, with the quickest settings."""
    samples, results = np.concatenate(samples_of(clips()[0])), {}
    for minutes in (12, 120):
        whole, rest = divmod(minutes * 60 * RATE, len(samples))
        path = write_audio(WORK / f"speech-{minutes}-minutes.flac", [*[samples] * whole, samples[:rest]])
        keys: tuple[str, ...] = (
            f"checkpoint={model}",
            f"input={path}",
            f"output={path.with_suffix('.srt')}",
            "device=cpu",
        )
        keys += ("precision=int8", "beam.B=1")
        results[f"{minutes} minutes"] = process(["transcribe.py", *keys])
    return results


def main() -> None:
    parts: dict[str, Any] = {part.__name__: part for part in (parity, long, gaps, hotwords, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=TINY)
    arguments = parser.parse_args()
    name = arguments.model.rstrip("/").rpartition("/")[2].removeprefix("whisper-")
    save(f"speech-{arguments.part}-{name}", parts[arguments.part](arguments.model))


if __name__ == "__main__":
    main()
