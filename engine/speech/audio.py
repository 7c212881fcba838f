"""Reading a recording as mono samples at 16 kHz, a block at a time. PyAV resamples."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import WidebeamError, check_number
from engine.speech.containers import CLOCK_TOLERANCE_SECONDS, check_track_index, open_track
from engine.speech.recordings import RATE, Recording

with suppress(ImportError):  # `check_installed` names the extra, once someone wants to transcribe
    import av

Samples = NDArray[np.float32]

BLOCK = 1 << 18  # samples: 16 seconds
_MOST_CHANNELS = 64
_MAX_GAP_SECONDS = 3600  # a larger jump in timestamps is a clock reset
_INVERTED_CORRELATION = -0.5


class Reader:
    """Iterate over it once, for blocks of BLOCK samples and a shorter last one. A fault ends them and sets `error`."""

    def __init__(self, recording: Recording, track_index: int | None = None) -> None:
        self.recording, self.track_index = recording, track_index
        self.count = 0  # samples so far
        self.error: str | None = None

    def __iter__(self) -> Iterator[Samples]:
        held, size = list[Samples](), 0
        for piece in self._pieces():
            held.append(piece)
            size, self.count = size + len(piece), self.count + len(piece)
            while size >= BLOCK:
                joined = np.concatenate(held) if len(held) > 1 else held[0]
                yield joined[:BLOCK]
                held, size = [joined[BLOCK:]], size - BLOCK
        if size:
            yield np.concatenate(held)

    def _pieces(self) -> Iterator[Samples]:
        recording = self.recording
        try:
            for piece in self._read_source():
                if not np.isfinite(piece).all():
                    raise WidebeamError("it has samples that are NaN or infinite")
                if recording.longest is not None and self.count > recording.longest * RATE:
                    raise WidebeamError(f"it is over the limit of {recording.longest / 60:g} minutes")
                yield piece
            if not self.count:
                raise WidebeamError("it has no samples")
        except (WidebeamError, av.FFmpegError, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            self.error = f"cannot read {'all of ' if self.count else ''}{recording.name}: {cause}"

    def _read_source(self) -> Iterator[Samples]:
        if not self.recording.is_encoded:
            check_track_index(self.track_index or 0, 1)
            yield from _from_array(self.recording.samples, self.recording.rate)
            return
        with open_track(self.recording, self.track_index) as track:
            yield from _resample_frames(track.decode_frames(), track.start_seconds)
            track.check_integrity(self.count / RATE)


class Downmixer:
    """Averages channels, after negating those whose polarity is inverted and that would cancel the others."""

    def __init__(self) -> None:
        self._signs: Samples | None = None  # kept between blocks, so that a pause does not reset them

    def mix_channels(self, block: Samples) -> Samples:
        """[samples, channels] to [samples]. A block should be about a second long, for a reliable correlation."""
        if block.shape[1] == 1:
            return block[:, 0]
        if self._signs is None:
            self._signs = np.ones(block.shape[1], np.float32)
        channels = np.ascontiguousarray(block.T)
        with np.errstate(invalid="ignore", over="ignore"):  # the reader reports samples that are not finite
            centered = (channels - channels.mean(1, keepdims=True)) * self._signs[:, None]
            norms = np.linalg.norm(centered, axis=1)
            loudest = norms.argmax()
            is_inverted = (centered * centered[loudest]).sum(1) < _INVERTED_CORRELATION * norms * norms[loudest]
            self._signs[is_inverted] *= -1
            return (channels * self._signs[:, None]).mean(0)


def _resample_frames(frames: Iterable[Any], start_seconds: float = 0.0) -> Iterator[Samples]:
    """Yield mono samples at RATE. Silence fills the gaps in the timestamps, so that subtitles stay synchronised."""
    for (gap_seconds, *_), pairs in itertools.groupby(_label_frames(frames, start_seconds), lambda pair: pair[0]):
        if gap_seconds:
            yield np.broadcast_to(np.float32(0), round(gap_seconds * RATE))
        resampler, downmixer = av.AudioResampler("flt", rate=RATE, frame_size=RATE), Downmixer()
        for frame in itertools.chain((frame for _, frame in pairs), [None]):
            for resampled in resampler.resample(frame):
                interleaved: Any = resampled.to_ndarray()
                yield downmixer.mix_channels(interleaved.reshape(resampled.samples, -1))


def _label_frames(frames: Iterable[Any], clock: float) -> Iterator[tuple[tuple[float, int], Any]]:
    """Label each frame with (the gap before its run in seconds, the run's index).

    A run is a sequence of frames with one sample format and no gaps.
    """
    label, previous_format = (0.0, 0), None
    for frame in frames:
        jump = 0.0 if frame.time is None else frame.time - clock
        gap_seconds = jump if CLOCK_TOLERANCE_SECONDS < jump < _MAX_GAP_SECONDS else 0.0
        sample_format = frame.format.name, frame.layout.name, frame.rate
        if gap_seconds or sample_format != previous_format:
            label, previous_format = (gap_seconds, label[1] + 1), sample_format
        clock += frame.samples / frame.rate + jump * (abs(jump) > CLOCK_TOLERANCE_SECONDS)
        yield label, frame


def _from_array(given: Any, rate: Any) -> Iterator[Samples]:
    check_number("its rate", rate, 1000, 1_000_000)
    if hasattr(given, "detach"):  # a tensor, which may be on a GPU or in bfloat16
        given = (given.float() if given.is_floating_point() else given).detach().cpu()
    samples = np.asarray(given) if hasattr(given, "__array__") else None
    if samples is None or samples.dtype.kind not in "fiu":
        kind = type(given).__name__ if samples is None else f"an array of {samples.dtype}"
        raise WidebeamError(f"it is {kind}, and not a path, an array of samples or a pair (samples, rate)")
    if not samples.size:
        return
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise WidebeamError(f"its shape is {list(samples.shape)}, and not [samples] or [samples, channels]")
    samples = samples.reshape(len(samples), -1)
    samples = samples.T if samples.shape[1] > len(samples) else samples
    zero, scale = _range_of(samples)
    size, downmixer = round(rate), Downmixer()
    blocks = (samples[start : start + size].astype(np.float32) for start in range(0, len(samples), size))
    scaled = (downmixer.mix_channels((block - zero) / scale) for block in blocks)
    yield from scaled if rate == RATE else _resample_frames(_frame(block, size) for block in scaled)


def _range_of(samples: NDArray[Any]) -> tuple[float, float]:
    """The value of silence, and the distance from it to full volume. 16-bit samples often come in a wider type."""
    if samples.dtype.kind != "f" and samples.itemsize <= 2:
        half = 2.0 ** (8 * samples.itemsize - 1)
        return half * (samples.dtype.kind == "u"), half
    peak = max(float(samples.max()), -float(samples.min()))
    return 0.0, next((2.0**bits for bits in (0, 15, 23) if peak <= 2.0**bits * (1 if bits else 8)), 2.0**31)


def _frame(samples: Samples, rate: int) -> Any:
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.rate = rate
    return frame
