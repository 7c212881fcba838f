"""Channel polarity, track selection, file objects, and which irregular files count as damaged."""

import io
import os
import struct
import threading
from fractions import Fraction

import numpy as np
import pytest

from engine import WidebeamError
from engine.speech.audio import Reader
from engine.speech.recordings import RATE, recordings

av = pytest.importorskip("av")

SECONDS = 3
SIGNAL = (0.3 * np.sin(2 * np.pi * 440 * np.arange(SECONDS * RATE) / RATE)).astype(np.float32)
PICTURE = np.random.default_rng(0).bytes(60_000)  # random bytes contain false MP3 sync words


def encode_audio(container_format, codec, tracks=(SIGNAL,), start_seconds=0, options=None, settings=None):
    """Return a file's bytes. A track is [samples] or [channels, samples], and `settings` has its stream attributes."""
    buffer, tracks = io.BytesIO(), [np.atleast_2d(track) for track in tracks]
    with av.open(buffer, "w", container_format, options=options) as container:
        streams = [container.add_stream(codec, rate=RATE, layout=f"{len(track)}c") for track in tracks]
        for stream, attributes in zip(streams, settings or [{}] * len(tracks), strict=True):
            for name, value in attributes.items():
                setattr(stream if name == "disposition" else stream.codec_context, name, value)
        for stream, track in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(track), "fltp", f"{len(track)}c")
            frame.rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), start_seconds * RATE
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def read_audio(audio, *reader_arguments):
    reader = Reader(next(recordings(audio)), *reader_arguments)
    return np.concatenate([np.empty(0), *reader]), reader.error


@pytest.fixture
def read_file(tmp_path):
    def write_and_read(data, *reader_arguments):
        (tmp_path / "audio").write_bytes(data)
        return read_audio(tmp_path / "audio", *reader_arguments)

    return write_and_read


@pytest.fixture(params=["file", "pipe"])
def read_file_or_pipe(request, tmp_path, read_file):
    def pipe_and_read(data):
        os.mkfifo(tmp_path / "pipe")
        threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[data], daemon=True).start()
        return read_audio(tmp_path / "pipe")

    return read_file if request.param == "file" else pipe_and_read


@pytest.mark.parametrize("gains", [(1, -1), (-1, 0.8), (0, 1, -1), (1, -1, 1, -1, 0, 0)])
def test_inverted_channels_do_not_cancel(read_file, gains):
    channels = np.outer(gains, SIGNAL).astype(np.float32)
    expected = SIGNAL * np.abs(gains).mean()
    for samples, _ in (read_file(encode_audio("wav", "pcm_f32le", [channels])), read_audio([channels])):
        assert samples * np.sign(samples @ expected) == pytest.approx(expected, abs=1e-4)


def test_polarity_may_change_within_a_recording():
    right = np.concatenate([SIGNAL, -SIGNAL, SIGNAL])
    samples, _ = read_audio([np.stack([np.tile(SIGNAL, 3), right])])
    assert np.abs(samples) == pytest.approx(np.abs(right), abs=1e-6)


def test_independent_channels_with_opposite_offsets_are_averaged():
    channels = np.random.default_rng(0).normal([[0.3], [-0.3]], 0.05, (2, SECONDS * RATE))
    assert read_audio([channels])[0] == pytest.approx(channels.mean(0), abs=1e-6)


def encode_tracks(default_flags):
    """Track i has the amplitude of SIGNAL times (i + 1) / 4, and a higher bit rate than the one before."""
    settings = [{"disposition": flag, "bit_rate": 32_000 * (index + 1)} for index, flag in enumerate(default_flags)]
    tracks = [SIGNAL * (index + 1) / 4 for index in range(len(default_flags))]
    return encode_audio("matroska", "mp3", tracks, options={"default_mode": "passthrough"}, settings=settings)


def identify_track(samples):
    return round(4 * samples.std() / SIGNAL.std()) - 1


@pytest.mark.parametrize(("default_flags", "expected"), [((1, 1), 0), ((0, 0), 0), ((0, 1, 1), 1)])
def test_first_default_track_is_selected(read_file, default_flags, expected):
    assert identify_track(read_file(encode_tracks(default_flags))[0]) == expected


@pytest.mark.parametrize("track_index", [0, 1, 2])
def test_track_index_overrides_default_track(read_file, track_index):
    assert identify_track(read_file(encode_tracks((0, 1, 0)), track_index)[0]) == track_index


def test_track_index_out_of_range_is_reported(read_file):
    assert "audio_track=2 is out of range: it has 2 track(s)" in read_file(encode_tracks((1, 0)), 2)[1]
    assert "audio_track=1 is out of range: it has 1 track(s)" in read_audio([SIGNAL], 1)[1]


@pytest.mark.parametrize("start_seconds", [1, 60])
@pytest.mark.parametrize(
    ("container_format", "codec", "options"),
    [
        ("webm", "libopus", None),
        ("opus", "libopus", None),
        ("matroska", "flac", None),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov+delay_moov"}),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov+frag_discont", "avoid_negative_ts": "disabled"}),
    ],
)
def test_late_start_time_is_not_truncation(read_file, container_format, codec, options, start_seconds):
    data = encode_audio(container_format, codec, start_seconds=start_seconds, options=options)
    samples, error = read_file(data)
    assert error is None
    assert len(samples) / RATE == pytest.approx(SECONDS, abs=0.15)
    assert "cut short" in read_file(data[: len(data) * 3 // 4])[1]


def build_ape_tag(value, has_header):
    item = struct.pack("<II", len(value), 0) + b"Title\0" + value
    header, footer = (
        b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, has_header << 31 | is_header << 29)
        for is_header in (True, False)
    )
    return header * has_header + item + footer


def build_id3_tag(value):
    return b"ID3\3\0\0" + bytes(len(value) >> shift & 127 for shift in (21, 14, 7, 0)) + value


MP3_SUFFIXES = {
    "zeros": lambda _: bytes(1000),
    "many zeros": lambda _: bytes(100_000),
    "APE footer": lambda _: build_ape_tag(b"A talk", has_header=False),
    "APE picture": lambda _: build_ape_tag(PICTURE, has_header=True),
    "APE picture without header": lambda _: build_ape_tag(PICTURE, has_header=False),
    "second file": lambda mp3: mp3,
    "zeros and second file": lambda mp3: bytes(777) + mp3,
    "second file with picture": lambda mp3: build_id3_tag(PICTURE) + mp3,
}


@pytest.mark.parametrize("write_xing", ["0", "1"])
@pytest.mark.parametrize("suffix", MP3_SUFFIXES)
def test_mp3_tags_padding_and_concatenation_are_not_damage(read_file_or_pipe, suffix, write_xing):
    mp3 = encode_audio("mp3", "mp3", options={"write_xing": write_xing})
    samples, error = read_file_or_pipe(mp3 + MP3_SUFFIXES[suffix](mp3))
    assert error is None
    assert np.count_nonzero(samples) / RATE == pytest.approx(SECONDS * (1 + ("second" in suffix)), rel=0.1)


@pytest.mark.parametrize("filler", [bytes(2000), PICTURE[:2000]], ids=["zeros", "random"])
@pytest.mark.parametrize("tail_size", [0, 2000])
def test_overwritten_mp3_frames_are_damage(read_file, filler, tail_size):
    mp3 = encode_audio("mp3", "mp3")
    end = len(mp3) - tail_size
    assert "cut short" in read_file(mp3[: end - len(filler)] + filler + mp3[end:] + build_ape_tag(b"x", True))[1]


def set_chunk_size(data, chunk_id, size, size_format="<I"):
    offset = data.index(chunk_id) + len(chunk_id)
    return data[:offset] + struct.pack(size_format, size) + data[offset + 4 :]


@pytest.mark.parametrize("chunk_ids", [[b"data"], [b"data", b"RIFF"]])
@pytest.mark.parametrize("signal", [SIGNAL, SIGNAL * (np.arange(len(SIGNAL)) > 2 * RATE)], ids=["tone", "silence"])
def test_wav_with_understated_size_is_read_completely(read_file_or_pipe, chunk_ids, signal):
    wav = encode_audio("wav", "pcm_s16le", [signal])
    for chunk_id in chunk_ids:
        wav = set_chunk_size(wav, chunk_id, RATE)
    samples, error = read_file_or_pipe(wav)
    assert error is None
    assert samples == pytest.approx(signal, abs=1e-4)


@pytest.mark.parametrize(
    "trailer", [b"id3 " + struct.pack("<I", len(PICTURE)) + PICTURE, build_id3_tag(PICTURE)], ids=["chunk", "tag"]
)
def test_metadata_after_wav_data_is_not_audio(read_file_or_pipe, trailer):
    samples, error = read_file_or_pipe(encode_audio("wav", "pcm_s16le") + trailer)
    assert error is None
    assert samples == pytest.approx(SIGNAL, abs=1e-4)


def test_aiff_with_understated_size_is_reported(read_file):
    aiff = set_chunk_size(encode_audio("aiff", "pcm_s16be"), b"SSND", RATE + 8, ">I")
    aiff = set_chunk_size(aiff, b"COMM\0\0\0\x12\0\1", RATE // 2, ">I")  # the sample count
    assert "its header declares 0.5 s, but more data follows" in read_file(aiff)[1]


def test_file_objects_and_bytes_are_decoded(tmp_path):
    wav, written = encode_audio("wav", "pcm_s16le"), io.BytesIO()
    written.write(wav)
    (tmp_path / "a.wav").write_bytes(wav)
    with (tmp_path / "a.wav").open("rb") as file:
        for audio in ([io.BytesIO(wav)], io.BytesIO(wav), [written], file, [file], wav, [bytearray(wav)]):
            assert read_audio(audio)[0] == pytest.approx(SIGNAL, abs=1e-4)


def test_unreadable_file_objects_are_reported():
    assert read_audio([io.BytesIO(b"not audio")])[1].startswith("cannot read file 1: it is not audio")
    closed = io.BytesIO()
    closed.close()
    for file, message in ((closed, "closed file"), (io.StringIO("text"), "text mode")):
        with pytest.raises(WidebeamError, match=message):
            read_audio([file])
