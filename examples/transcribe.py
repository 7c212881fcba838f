"""Transcribe an English WAV file with wav2vec2 and CTC beam search. It needs transformers, for the acoustic model."""

import argparse
import sys
import wave
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCTC, AutoProcessor

import engine

MODEL, RATE = "facebook/wav2vec2-base-960h", 16_000
LONGEST = 120  # seconds; the model's attention grows with the square


def read_wav(path: Path) -> np.ndarray:
    """Mono samples at 16 kHz."""
    with wave.open(str(path)) as file:
        if (
            file.getsampwidth() != 2
            or not file.getframerate() / 10 <= file.getnframes() <= LONGEST * file.getframerate()
        ):
            raise wave.Error(f"it must be 16-bit PCM, from 0.1 to {LONGEST} seconds long")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels()).mean(1)
        count = round(len(samples) * RATE / file.getframerate())
    return np.fft.irfft(np.fft.rfft(samples), count).astype(np.float32)  # the model normalises the volume


class Recogniser:
    def __init__(self) -> None:
        self.processor, self.model = AutoProcessor.from_pretrained(MODEL), AutoModelForCTC.from_pretrained(MODEL)
        self.symbols: list[str] = self.processor.tokenizer.convert_ids_to_tokens(range(self.model.config.vocab_size))

    @torch.inference_mode()
    def log_probs(self, samples: np.ndarray) -> torch.Tensor:
        """[T, V]. Symbol 0 is the blank."""
        return self.model(**self.processor(samples, sampling_rate=RATE, return_tensors="pt")).logits[0].log_softmax(1)

    def spell(self, tokens: list[int]) -> str:
        return " ".join("".join(self.symbols[token] for token in tokens).replace("|", " ").split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", type=Path)
    path = parser.parse_args().wav
    try:
        samples = read_wav(path)
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"cannot read {path}: {error}")
    recogniser = Recogniser()
    for found in engine.ctc_beam_search(recogniser.log_probs(samples)[None], B=16)[0][:3]:
        print(f"{found.log_prob:7.2f}  {recogniser.spell(found.tokens)}")


if __name__ == "__main__":
    main()
