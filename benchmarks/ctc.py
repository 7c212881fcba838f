"""CTC beam search against pyctcdecode and flashlight-text, on 64 ten-second utterances at B=16.

The speech is espeak-ng's, reading news; the scores are wav2vec2's. `make peers` installs the other decoders.
"""

import argparse
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import engine
from benchmarks.common import WORK, corpus, race, save
from benchmarks.peers.ctc import FlashlightAdapter, PyctcdecodeAdapter
from benchmarks.peers.process import create_peer
from examples import transcribe

B, UTTERANCES, SECONDS = 16, 64, 10
Labels = list[list[int]]


def emissions(utterance_count: int) -> tuple[torch.Tensor, list[str]]:
    recogniser, cache = transcribe.Recogniser(), WORK / f"emissions-{utterance_count}.pt"
    if not cache.exists():
        rows = []
        for text in corpus("news", utterance_count, join=6)[0]:
            subprocess.run(
                ["espeak-ng", "-s", "150", "-w", WORK / "speech.wav", "--stdin"], input=text.encode(), check=True
            )
            rows.append(recogniser.log_probs(transcribe.read_wav(WORK / "speech.wav")[: SECONDS * transcribe.RATE]))
        torch.save(torch.stack(rows), cache)
    return torch.load(cache, weights_only=True), recogniser.symbols


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterance-count", type=int, default=UTTERANCES)
    utterance_count = parser.parse_args().utterance_count
    WORK.mkdir(parents=True, exist_ok=True)
    scores, symbols = emissions(utterance_count)
    jobs: dict[str, Callable[[], Labels]] = {
        "widebeam": lambda: [found[0].tokens for found in engine.ctc_beam_search(scores, B=B)]
    }
    results: dict[str, Any] = {}
    peers = {
        "pyctcdecode": (PyctcdecodeAdapter, symbols, B, torch.get_num_threads()),
        "flashlight-text": (FlashlightAdapter, symbols, B),
    }
    for name, arguments in peers.items():
        try:
            jobs[name] = partial(create_peer(*arguments), scores.numpy())
        except ImportError as error:
            results[name] = {"could_not_run": str(error)}
    seconds, labels = race(jobs, 3)
    log_probs = {name: np.array(engine.ctc_log_prob(scores.double(), found)) for name, found in labels.items()}
    for name, values in log_probs.items():
        gaps = values - log_probs["widebeam"]
        results[name] = {"seconds": seconds[name], "mean_log_prob": values.mean()}
        results[name] |= {"more_probable": int((gaps > 1e-6).sum()), "less_probable": int((gaps < -1e-6).sum())}
    save("ctc" if utterance_count == UTTERANCES else f"ctc-{utterance_count}", results)


if __name__ == "__main__":
    main()
