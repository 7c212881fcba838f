"""On a CPU the encoder is recorded and replayed, as a step is. For a short sentence, Python is most of its cost."""

import torch
from torch import Tensor

from engine.kernels.cpu.calls import Recording
from engine.models.attention import Encode, Sequences


class RecordedEncoder:
    def __init__(self, encode: Encode) -> None:
        self._encode, self._size = encode, 0

    def __call__(self, sources: Sequences, rows: Tensor) -> None:
        if (needed := max(len(rows), len(sources.sizes))) > self._size:
            self._record(max(128, 1 << (needed - 1).bit_length()))
        held, count = self._sources, len(rows)
        held.tokens[:count], held.positions[:count], self._rows[:count] = sources.tokens, sources.positions, rows
        held.ends[: len(sources.ends)] = sources.ends
        self._recording.replay(count)

    def _record(self, size: int) -> None:
        """Record the encoder for up to `size` tokens in all, however many sources they are divided among."""
        self._sources, self._rows = Sequences([[0] * size], torch.device("cpu")), torch.zeros(size, dtype=torch.int32)
        self._sources.ends = torch.zeros(size, dtype=torch.long)
        self._recording, self._size = Recording(lambda: self._encode(self._sources, self._rows), size), size
