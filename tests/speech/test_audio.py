"""Reading recordings, finding the voice in them, and cutting them."""

from importlib import metadata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.whispers import music, noise, samples_of, write_audio
from engine import WidebeamError
from engine.speech import audio
from engine.speech.cutting import cut, is_faint, seconds_of_speech
from engine.speech.recordings import RATE, Recording, recordings
from engine.speech.voice import FRAME, VoiceDetector
from tests.support.helpers import corpus_file

pytest.importorskip("av")


def tone(rate=RATE, seconds=3):
    return (0.3 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)).astype(np.float32)


def read(given):
    reader = audio.Reader(next(recordings(given)))
    return np.concatenate([np.empty(0), *reader]), reader.error


FILES = [
    ("wav", "pcm_s16le", 44100, "stereo"),
    ("wav", "pcm_s24le", 8000, "7.1"),
    ("flac", "flac", 16000, "mono"),
    ("mp3", "mp3", 48000, "mono"),
    ("m4a", "aac", 48000, "5.1"),
    ("ogg", "libopus", 48000, "mono"),
    ("webm", "libopus", 48000, "stereo"),
]


@pytest.mark.parametrize(("suffix", "codec", "rate", "layout"), FILES)
def test_a_file_gives_its_sound_and_one_cut_short_is_named(tmp_path, suffix, codec, rate, layout):
    path = write_audio(tmp_path / f"a: %d ü.{suffix}", [tone()], codec, rate, layout)
    samples, error = read(path)
    assert error is None and len(samples) == pytest.approx(3 * RATE, abs=400)
    assert np.corrcoef(samples[: 2 * RATE], tone()[: 2 * RATE])[0, 1] > 0.95
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 + 1])
    samples, error = read(path)
    assert str(path) in error and "cut short" in error and len(samples) < 2.5 * RATE


def test_a_wav_that_was_streamed_or_tagged_in_latin_1_is_whole(tmp_path):
    whole = write_audio(tmp_path / "a.wav", [tone()], "pcm_s16le").read_bytes()
    at = whole.index(b"data") + 4
    for changed in (whole[:at] + b"\xff" * 4 + whole[at + 4 :], whole.replace(b"Lavf", b"L\xe4vf")):
        (tmp_path / "b.wav").write_bytes(changed)
        assert read(tmp_path / "b.wav")[1] is None and len(read(tmp_path / "b.wav")[0]) == 3 * RATE


def test_what_is_not_audio_is_named_and_a_playlist_opens_nothing(tmp_path):
    write_audio(tmp_path / "a.wav", [tone()], "pcm_s16le")
    contents = {"empty.wav": "", "text.mp3": "Hello.\n" * 99, "list.wav": "ffconcat version 1.0\nfile a.wav\n"}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    for name in (*contents, "missing.wav"):
        samples, error = read(tmp_path / name)
        assert not len(samples) and error.startswith(f"cannot read {tmp_path / name}: ")


def test_arrays_of_any_type_shape_and_rate_give_the_same_sound():
    whole = (tone() * 32768).astype(np.int16)
    stereo = np.stack([2 * tone(), 0 * tone()])
    alike = [whole, whole.astype(np.int64), whole.astype(np.float32), (whole // 256 + 128).astype(np.uint8), stereo]
    for array in (*alike, stereo.T, torch.tensor(tone()).bfloat16(), tone().astype(np.float64), (tone(44100), 44100)):
        samples, error = read([array])
        assert error is None and samples[50:-50] == pytest.approx(tone()[50:-50], abs=0.01)


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.empty(0), "no samples"), (np.full(9, np.nan), "NaN"), (np.zeros((80, 3000)), "shape"), (None, "NoneType")],
)
def test_a_bad_array_is_named(array, cause):
    assert read([array])[1].startswith("cannot read array 1") and cause in read([array])[1]


def test_a_folder_stands_for_the_recordings_in_it(tmp_path):
    for name in ("b.MP3", "a/c.wav", "notes.txt", "._b.mp3"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [found.path for found in recordings(tmp_path)] == [tmp_path / "a/c.wav", tmp_path / "b.MP3"]
    (tmp_path / "a/c.wav").unlink()
    with pytest.raises(WidebeamError, match="has no file"):
        list(recordings([tmp_path / "a"]))


def voice_in(samples):
    heard = VoiceDetector(torch.device("cpu")).listen(audio.Reader(Recording("", samples=samples)))
    return np.concatenate([voice for _, voice in heard])


def run_silero_onnx(samples):
    """Run Silero's own ONNX graph frame by frame, in ONNX's reference evaluator."""
    reference = pytest.importorskip("onnx.reference")
    path = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_op15.onnx")
    model, context_size = reference.ReferenceEvaluator(str(path)), 64
    padded, state = np.pad(samples, (context_size, -len(samples) % FRAME)), np.zeros((2, 1, 128), np.float32)
    for start in range(0, len(samples), FRAME):
        frame = padded[None, start : start + context_size + FRAME]
        probability, state = model.run(None, {"input": frame, "state": state, "sr": np.array(RATE)})
        yield probability.item()


def test_the_detector_equals_its_makers_and_hears_a_quiet_voice(monkeypatch):
    [speech] = samples_of(corpus_file("speech/LJ001-0002.flac"))
    assert seconds_of_speech(voice_in(speech / 1000)) == pytest.approx(len(speech) / RATE, abs=0.3)
    monkeypatch.setattr(audio, "BLOCK", 16 * FRAME)
    monkeypatch.setattr("engine.speech.voice._MOST_GAIN", 1)
    assert voice_in(speech) == pytest.approx(list(run_silero_onnx(speech)), abs=1e-3)


def test_silence_noise_and_music_are_not_speech():
    others = [np.zeros(4 * RATE, np.float32), *(make(4 * RATE, seed) for make in (noise, music) for seed in range(3))]
    assert not any(seconds_of_speech(voice_in(samples)) for samples in others)


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(6, 1500)), max_size=6), st.integers(0, 400), st.booleans())
def test_windows_hold_each_frame_of_speech_once_and_no_long_pause(stretches, block, keep_all):
    voice = np.array([value for pause, run in stretches for value in [0] * pause + [1] * run] + [0] * 3, np.float32)
    samples, size = np.repeat(np.arange(len(voice), dtype=np.float32), FRAME)[:-7], block + 100
    blocks = [(samples[at * FRAME : (at + size) * FRAME], voice[at : at + size]) for at in range(0, len(voice), size)]
    counts = np.zeros(len(voice))
    for window in cut(blocks, 30 * RATE, RATE, keep_all):
        assert 0 < len(window.samples) <= 30 * RATE and window.samples[0] == window.first / FRAME
        counts[window.samples[::FRAME].astype(int)] += 1
        assert keep_all or (window.voice.any() and "0" * 160 not in "".join(map(str, window.voice.astype(int))))
    assert counts.max() <= 1 and counts[(voice > 0) | keep_all].all()


def test_a_cut_falls_in_a_pause_or_else_at_the_quietest_moment():
    voice, samples = np.ones(1200, np.float32), np.ones(1200 * FRAME, np.float32)
    samples[800 * FRAME : 803 * FRAME] = 0.1
    assert len(next(cut([(samples, voice)], 30 * RATE, 0, False)).voice) in (801, 802)
    voice[850:860] = voice[900] = 0
    assert len(next(cut([(samples, voice)], 30 * RATE, 0, False)).voice) == 855


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [([0.7, 0.95, 0.95, 0.5], False), ([0.7, 0.93, 0.6, 0.7, 0.5, 0.5, 0.4], True), ([0.6] * 60, False)],
    ids=["word", "note", "long speech"],
)
def test_only_short_and_uncertain_speech_is_faint(probabilities, expected):
    voice = np.array([0, *probabilities, 0], np.float32)
    assert seconds_of_speech(voice) == pytest.approx(len(probabilities) * FRAME / RATE)
    assert is_faint(voice) == expected
