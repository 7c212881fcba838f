"""Silero's voice detector: for every 32 ms, the probability that someone is speaking.

The weights come from its makers' package, which is never imported, since that would set torch's thread count for the
whole process. They are run here on a block of frames at once, on the model's device.
"""

from collections.abc import Iterable, Iterator
from importlib import metadata

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from engine.kernels.memory import upload
from engine.runtime.threads import use_one_torch_thread
from engine.speech.audio import Samples

FRAME = 512  # samples
_CONTEXT, _SPAN = 64, 256  # samples that a frame sees of the one before, and in each of its four spectra
_STRIDES = (1, 2, 2, 1)
_LOUD, _MOST_GAIN = 0.25, 300.0


class VoiceDetector:
    def __init__(self, device: torch.device) -> None:
        file = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
        self.device, self._weights = device, load_file(str(file), str(device))
        memory = {f"{name[10:]}_l0": w for name, w in self._weights.items() if name.startswith("lstm_cell.")}
        self._memory = nn.LSTM(128, 128, device="meta").to_empty(device=device)  # draws no random numbers
        self._memory.load_state_dict(memory)

    def listen(self, blocks: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        """Each block of a recording, and a probability for each of its frames."""
        before, state = np.zeros(_CONTEXT, np.float32), None
        for block in blocks:
            samples = np.concatenate([before, block, np.zeros(-len(block) % FRAME, np.float32)])
            before = samples[-_CONTEXT:].copy()
            # The detector misses a quiet voice that Whisper still understands.
            samples *= np.clip(_LOUD / (np.abs(samples).max() + 1e-9), 1, _MOST_GAIN)
            with torch.inference_mode(), torch.autocast(self.device.type, enabled=False), use_one_torch_thread():
                hidden, state = self._memory(self._features(upload(samples, self.device)), state)
                logits = F.linear(hidden.relu(), self._weights["final_conv.weight"][:, :, 0])[:, 0]
                probabilities = (logits + self._weights["final_conv.bias"]).sigmoid().cpu().numpy()
            yield block, probabilities

    def _features(self, samples: Tensor) -> Tensor:
        frames = F.pad(samples.unfold(0, _CONTEXT + FRAME, FRAME), (0, _CONTEXT), "reflect")
        spectra = F.linear(frames.unfold(1, _SPAN, _SPAN // 2), self._weights["stft_conv.weight"][:, 0])
        x = torch.hypot(*spectra.chunk(2, 2))  # [frames, 4, frequencies]
        for layer, stride in enumerate(_STRIDES, 1):
            weight, bias = self._weights[f"conv{layer}.weight"], self._weights[f"conv{layer}.bias"]
            x = F.linear(F.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2), weight.flatten(1), bias).relu_()
        return x[:, 0]
