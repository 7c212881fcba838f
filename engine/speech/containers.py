"""Opens a media file with PyAV, decodes one audio track, and detects truncation and corruption."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from engine.errors import WidebeamError
from engine.io.paths import is_stream
from engine.speech import framing
from engine.speech.recordings import Recording

with suppress(ImportError):  # `check_installed` names the extra, once someone wants to transcribe
    import av

CLOCK_TOLERANCE_SECONDS = 0.25
"""The largest difference between an intact file's timestamps and its sample count."""

# These formats store no duration, so FFmpeg estimates one from the file size or the last timestamp.
_ESTIMATED_DURATION_FORMATS = {"aac", "ac3", "amr", "dts", "eac3", "mpeg", "mpegts", "ogg"}
# These are bare sequences of frames, so FFmpeg may pass tags and padding to the decoder.
_ELEMENTARY_FORMATS = {"aac", "ac3", "eac3", "mp3"}
# FFmpeg reads these only up to the data size in their header.
_CHUNKED_FORMATS = {"aiff", "caf", "w64", "wav"}
# A WAV that was written to a pipe has 0, or a number near 2 or 4 GiB, as its data size.
_STREAMED_WAV = re.compile(rb"RIFF.{,500}?data(\0\0\0\0|\0\0\0\x80|..\xff[\x7f\xff])", re.DOTALL)
_MAX_MP3_FRAME_SIZE = 1441


class _Fault(NamedTuple):
    """A packet that is incomplete or can't be decoded."""

    seconds: float  # the duration decoded before it
    offsets: range  # its bytes in the file
    is_padding: bool = False  # all its bytes are equal


class AudioTrack:
    """One audio stream of an open container. Exhaust `decode_frames`, and then call `check_integrity`."""

    def __init__(self, file: Any, container: Any, stream: Any, is_unsized: bool) -> None:
        """`file` is the container's `TagScanner`. `is_unsized` is true for a WAV whose data size is ignored."""
        self.file, self.container, self.stream, self.is_unsized = file, container, stream, is_unsized
        self.start_seconds: float = (container.start_time or 0) / av.time_base
        self._faults: list[_Fault] = []
        self._audio_end = 0  # the byte offset after the last packet that was decoded

    def decode_frames(self) -> Iterator[Any]:
        """Yield the decoded frames. Skip the packets that can't be decoded, and record them."""
        seconds = 0.0
        try:
            for packet in self.container.demux(self.stream):
                offsets = range(0) if packet.pos is None else range(packet.pos, packet.pos + packet.size)
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    self._faults.append(_Fault(seconds, offsets, len(set(bytes(packet))) == 1))
                    continue
                self._audio_end = max(self._audio_end, offsets.stop)
                seconds += sum(frame.samples / frame.rate for frame in frames)
                if packet.is_corrupt and not self.is_unsized:  # it is shorter than FFmpeg expected
                    self._faults.append(_Fault(seconds, offsets))
                yield from frames
        except av.InvalidDataError:  # from the demuxer. Returning lets the caller flush its buffered samples
            self._faults.append(_Fault(seconds, range(0)))

    def check_integrity(self, decoded_seconds: float) -> None:
        """Raise if the track is truncated or corrupt, or if its header made FFmpeg stop early."""
        format_name, declared = self.container.format.name, self._get_declared_seconds(decoded_seconds)
        if declared is not None and decoded_seconds < declared - CLOCK_TOLERANCE_SECONDS:
            raise WidebeamError(f"it is cut short, at {decoded_seconds:.1f} s of {declared:.1f} s")
        fault_times = [fault.seconds for fault in self._faults if not self._is_metadata(fault)]
        if format_name == "ogg" and self.file.seekable() and not framing.has_complete_last_page(self.file):
            fault_times.append(decoded_seconds)
        if fault_times:
            raise WidebeamError(f"it is damaged or cut short at {fault_times[0]:.1f} s")
        is_chunked = format_name in _CHUNKED_FORMATS and self._audio_end and self.file.seekable()
        if is_chunked and framing.has_samples_at(self.file, self._audio_end):
            raise WidebeamError(f"its header declares {decoded_seconds:.1f} s, but more data follows")

    def _is_metadata(self, fault: _Fault) -> bool:
        """Padding counts only after the last frame. Between frames, it has probably overwritten audio."""
        if self.container.format.name not in _ELEMENTARY_FORMATS:
            return False
        return self.file.overlaps_tag(fault.offsets) or (fault.is_padding and fault.offsets.start >= self._audio_end)

    def _get_declared_seconds(self, decoded_seconds: float) -> float | None:
        """Return the track's duration according to the header, or None if the header has none."""
        container, stream = self.container, self.stream
        if self.is_unsized or container.format.name in _ESTIMATED_DURATION_FORMATS:
            return None
        if container.format.name == "mp3":
            # FFmpeg estimates the duration if there is no Xing header, or if the file is larger than that declares.
            # Only an MP3 with such a header starts after 0.
            has_all_declared_bytes = 0 < self.file.xing_end <= self._audio_end + _MAX_MP3_FRAME_SIZE
            if has_all_declared_bytes or not stream.start_time:
                return None
        if stream.duration:
            declared = float(stream.duration * stream.time_base)
        elif container.duration and len(container.streams) == 1:
            declared = container.duration / av.time_base
        else:
            return None
        # Depending on the muxer, the header holds the duration or the end time. The two differ by the start time.
        from_start = declared - self.start_seconds
        return from_start if decoded_seconds <= from_start + CLOCK_TOLERANCE_SECONDS else declared


@contextmanager
def open_track(recording: Recording, track_index: int | None = None) -> Iterator[AudioTrack]:
    """FFmpeg gets an open file and no protocols, so neither a name nor a playlist can make it fetch anything."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(recording.open_file())
        if not (header := file.peek(1)):
            raise WidebeamError("it is empty")
        is_unsized = bool(_STREAMED_WAV.match(header))
        if header.startswith(b"RIFF") and header[8:12] == b"WAVE" and not is_unsized:
            if not file.seekable():  # validating the data size needs random access
                pipe, file = file, stack.enter_context(TemporaryFile())
                shutil.copyfileobj(pipe, file)
            data_end = framing.find_wav_data_end(file)
            is_unsized = data_end is not None and framing.has_samples_at(file, data_end)
            file.seek(0)
        scanner: Any = framing.TagScanner(file)
        options = {"protocol_whitelist": "none"} | ({"ignore_length": "1"} if is_unsized else {})
        try:
            container = stack.enter_context(av.open(scanner, "r", container_options=options))
        except (av.FFmpegError, OSError):
            raise WidebeamError("it is not audio or video, or is cut short") from None
        scanner.is_enabled = container.format.name in _ELEMENTARY_FORMATS
        yield AudioTrack(scanner, container, _select_stream(container.streams.audio, track_index), is_unsized)


def _select_stream(streams: Any, track_index: int | None) -> Any:
    """Return stream `track_index`. For None, return the first decodable stream, preferring those marked default."""
    if track_index is not None:
        check_track_index(track_index, len(streams))
        if streams[track_index].codec_context is None:
            raise WidebeamError(f"FFmpeg has no decoder for audio_track={track_index}")
        return streams[track_index]
    if not (decodable := [stream for stream in streams if stream.codec_context is not None]):
        raise WidebeamError("it has no sound track")
    return next((stream for stream in decodable if stream.disposition & av.stream.Disposition.default), decodable[0])


def check_track_index(track_index: int, track_count: int) -> None:
    if track_index >= track_count:
        raise WidebeamError(
            f"audio_track={track_index} is out of range: it has {track_count} track(s), numbered from 0"
        )


def estimate_duration(recording: Recording) -> float | None:
    """Return a file's approximate duration in seconds, from its header alone."""
    if recording.path is None or is_stream(recording.path):  # a pipe can be read only once
        return None
    try:
        with open_track(recording) as track:
            if not track.container.duration:
                return None
            declared = float(track.container.duration / av.time_base)
            return declared - track.start_seconds if declared > track.start_seconds else declared
    except (WidebeamError, OSError):
        return 0.0
