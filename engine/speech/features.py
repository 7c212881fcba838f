"""The log-mel spectrogram that Whisper hears: a frame for every 10 ms."""

import math

import numpy as np
import torch
from torch import Tensor

from engine.kernels.memory import upload
from engine.runtime.threads import use_one_torch_thread
from engine.speech.audio import Samples
from engine.speech.recordings import RATE

HOP, SPAN = 160, 400  # samples from one frame to the next, and in one
_RANGE = 8.0  # powers of ten below the peak that are told apart


class Spectrograms:
    def __init__(self, bins: int, frames: int, device: torch.device) -> None:
        self.frames, self.device = frames, device
        self._filters, self._taper = _mel_filters(bins).to(device), torch.hann_window(SPAN, device=device)

    def of_window(self, samples: Samples) -> Tensor:
        """[frames, bins], of these samples followed by silence."""
        padded = np.pad(np.pad(samples, (0, self.frames * HOP - len(samples))), SPAN // 2, "reflect")
        powers = self.log_powers(padded)[: self.frames]
        with use_one_torch_thread():
            return scaled(powers, powers.max())

    def log_powers(self, samples: Samples) -> Tensor:
        """[frames, bins], for each whole frame. The first is centred on sample SPAN / 2."""
        with torch.autocast(self.device.type, enabled=False), use_one_torch_thread():
            spectra = torch.fft.rfft(upload(samples, self.device).unfold(0, SPAN, HOP) * self._taper)
            return ((spectra.real.square() + spectra.imag.square()) @ self._filters).clamp_(min=1e-10).log10_()


def scaled(log_powers: Tensor, peak: Tensor | float) -> Tensor:
    return (log_powers.clamp(min=peak - _RANGE) + 4) / 4


def _mel_filters(bins: int) -> Tensor:
    """[frequencies, bins]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at 15 mels."""
    growth = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(RATE / 2000) / growth, bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))
    frequencies = np.fft.rfftfreq(SPAN, 1 / RATE)
    triangles = [np.interp(frequencies, corners[at : at + 3], [0, 1, 0]) for at in range(bins)]
    return torch.from_numpy(np.stack(triangles, 1) * 2 / (corners[2:] - corners[:-2])).float()
