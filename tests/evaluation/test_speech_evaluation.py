"""`evaluate.py` on a table of recordings."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest

import engine

pytest.importorskip("whisper")
jiwer = pytest.importorskip("jiwer")
from whisper.normalizers import EnglishTextNormalizer  # noqa: E402

from tests.support import tiny_whisper  # noqa: E402

SAID = ["Twenty-one colours, Mr. Brown!", "And the next."]
PLAIN = {"vad": False, "retry": False, "language": "en"}


def write(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((np.asarray(samples).clip(-1, 1) * 32767).astype("<i2").tobytes())


@pytest.fixture
def keys(whisper_folder, tmp_path):
    (tmp_path / "clips").mkdir()
    for number, samples in enumerate(tiny_whisper.noises(2)):
        write(tmp_path / f"clips/{number}.wav", samples)
    (tmp_path / "clips/said.tsv").write_text(f"text\taudio\n{SAID[0]}\t0.wav\n{SAID[1]}\t1.wav\n")
    return [
        f"checkpoint={whisper_folder}",
        "source=clips/said.tsv",
        "output=out",
        *(f"{k}={v}" for k, v in PLAIN.items()),
    ]


def test_a_sweep_equals_separate_transcriptions_scored_as_whisper_does(cli, keys, whisper_folder):
    done = cli("evaluate", "-m", *keys, "beam.B=1,3", "beam.alpha=null,1", "beam.max_len=8")
    assert done.code == 0, done.err
    assert "WER (lower is better)" in Path("out/report.html").read_text()
    transcriber, normalise = engine.Transcriber.load(whisper_folder), EnglishTextNormalizer()
    paths = [Path("clips/0.wav"), Path("clips/1.wav")]
    for cell, (B, alpha) in enumerate([(1, None), (1, 1), (3, None), (3, 1)]):
        texts = [found.text for found in transcriber.transcribe(paths, B=B, alpha=alpha, max_len=8, **PLAIN)]
        expected = 100 * jiwer.wer(*([" ".join(normalise(t).split()) for t in side] for side in (SAID, texts)))
        assert json.loads(Path(f"out/{cell}/metrics.json").read_text())["wer"] == pytest.approx(expected)
        assert Path(f"out/{cell}/hypotheses.txt").read_text().split() == " ".join(texts).split()
    sweep = engine.sweep(transcriber, paths, [SAID], B=[3], alpha=[1], patience=[1, 2], max_len=8, **PLAIN)
    assert sweep.cells[0].score == pytest.approx(expected) and sweep.compared == 2


def test_a_changed_recording_is_decoded_again(cli, keys):
    def reused():
        assert cli("evaluate", "-m", *keys, "beam.B=1", "beam.max_len=4").code == 0
        return json.loads(Path("out/0/metrics.json").read_text())["search_reused"]

    assert (reused(), reused()) == (False, True)
    write("clips/0.wav", tiny_whisper.noises(1, seed=5)[0])
    assert not reused()


def test_what_would_mislead_is_refused(cli, keys):
    assert "is for models of text" in cli("evaluate", *keys, "analysis=true").err
    assert "does not apply to speech" in cli("evaluate", *keys, "beam.beta=0.2").err
    assert "name a table" in cli("evaluate", keys[0]).err
    Path("clips/1.wav").write_text("no audio")
    assert "line 2: " in cli("evaluate", *keys, "beam.max_len=4").err
    Path("clips/1.wav").unlink()
    assert "names the recording '1.wav'" in cli("evaluate", *keys).err
