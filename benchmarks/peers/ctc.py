"""pyctcdecode and flashlight-text, from log-probabilities [N, T, V] to the best labelling of each utterance."""

from itertools import groupby
from multiprocessing import get_context
from typing import Any


class PyctcdecodeAdapter:
    package, environment = "pyctcdecode", "ctc"

    def __init__(self, symbols: list[str], beam_width: int, process_count: int) -> None:
        from pyctcdecode import build_ctcdecoder

        # One character per symbol and no word mark, so that its text maps exactly to its labelling.
        self._letters = ["", *(chr(0x100 + index) for index in range(1, len(symbols)))]
        self._decoder, self._beam_width = build_ctcdecoder(self._letters), beam_width
        self._pool = get_context("fork").Pool(process_count)

    def __call__(self, scores: Any) -> list[list[int]]:
        texts = self._decoder.decode_batch(self._pool, list(scores), beam_width=self._beam_width)
        return [[self._letters.index(letter) for letter in text] for text in texts]


class FlashlightAdapter:
    package, environment = "flashlight", "ctc"

    def __init__(self, symbols: list[str], beam_width: int) -> None:
        from flashlight.lib.text import decoder as fl

        options = fl.LexiconFreeDecoderOptions(beam_width, len(symbols), 25, 0, 0, True, fl.CriterionType.CTC)
        self._decoder = fl.LexiconFreeDecoder(options, fl.ZeroLM(), symbols.index("|"), 0, [])

    def __call__(self, scores: Any) -> list[list[int]]:
        alignments = (self._decoder.decode(item.ctypes.data, *item.shape)[0].tokens[1:-1] for item in scores)
        return [[token for token, _ in groupby(alignment) if token] for alignment in alignments]
