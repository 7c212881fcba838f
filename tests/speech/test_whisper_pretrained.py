"""whisper-tiny on speech. eSpeak NG synthesised the clips in tests/data/speech."""

import itertools
import json
import os

import numpy as np
import pytest

from benchmarks.whispers import clips, error_rate, noise, samples_of, write_audio
from engine import Transcriber, WidebeamError
from engine.speech.recordings import RATE, Recording
from tests.support.helpers import ROOT, corpus_file

pytestmark = pytest.mark.pretrained
pytest.importorskip("av")

MODEL = "openai/whisper-tiny"
ENGLISH_WORDS, GERMAN_WORDS = "late this morning", "Damen und Herren"


@pytest.fixture(scope="module")
def transcriber():
    try:
        return Transcriber.load(MODEL, device="cpu")
    except WidebeamError as error:
        if "the hub did not give it" not in str(error) or os.environ.get("CI"):
            raise
        pytest.skip(f"{MODEL} is not cached and can't be downloaded")


def join_clips(*parts):
    """Each part is the name of a clip, or a number of seconds of silence."""
    return np.concatenate(
        [
            samples_of(ROOT / f"tests/data/speech/{part}.flac")[0]
            if isinstance(part, str)
            else np.zeros(part * RATE, np.float32)
            for part in parts
        ]
    )


def test_whisper_tiny_hears_speech_and_not_the_gap_and_takes_a_hotword(transcriber):
    corpus_file("speech")
    (first, second), (_, texts) = samples_of([clips()[0][at] for at in (1, 23)]), clips()
    samples = np.concatenate([first, noise(40 * RATE, 1), second])
    [result] = transcriber.transcribe(samples, hotwords=["Maintz", "Schoeffer"])
    assert result.language == "en"
    assert error_rate(f"{texts[1]} {texts[23]}", result.text) == 0
    assert all(segment.end < 2.5 or segment.start > 41.4 for segment in result.segments)


@pytest.mark.parametrize("pause_seconds", [1, 6])
def test_each_language_is_transcribed_in_that_language(transcriber, pause_seconds):
    [result] = transcriber.transcribe(join_clips("english", pause_seconds, "german"))
    assert ENGLISH_WORDS in result.text
    assert GERMAN_WORDS in result.text
    assert [code for code, _ in itertools.groupby(segment.language for segment in result.segments)] == ["en", "de"]
    assert result.language == "de"  # the longer one


def test_jsonl_has_each_segments_language(transcriber, cli, tmp_path):
    write_audio(tmp_path / "a.flac", [join_clips("english", 6, "german")])
    lines = cli("transcribe", f"checkpoint={MODEL}", "device=cpu", "input=a.flac", "format=jsonl").out.splitlines()
    assert [json.loads(line)["language"] for line in (lines[0], lines[-1])] == ["en", "de"]


def test_resuming_at_a_language_change_repeats_nothing(transcriber):
    samples = join_clips("english", 1, "german")
    first, *_ = transcriber.transcribe_iter(Recording("a", samples=samples))
    resumed = transcriber.transcribe_iter(Recording("a", samples=samples, done=first))
    assert [(passage.language, passage.last) for passage in resumed] == [("de", False), ("de", True)]


def test_short_leading_window_takes_the_next_windows_language(transcriber):
    [result] = transcriber.transcribe(join_clips("ja", 6, "german"))
    assert result.text.lower().startswith("ja")
    assert {segment.language for segment in result.segments} == {"de"}


@pytest.mark.parametrize("parts", [["left"], ["english", 8, "left"]])
def test_single_word_is_transcribed(transcriber, parts):
    assert transcriber.transcribe(join_clips(*parts))[0].text.lower().rstrip(".!").endswith("left")


def test_hotword_with_improbable_first_token_is_transcribed(transcriber):
    audio, options = [join_clips("siobhan"), join_clips("english")], {"language": "en"}
    without, with_hotword = (transcriber.transcribe(audio, hotwords=given, **options) for given in ([], ["Siobhan"]))
    assert "Siobhan" not in without[0].text
    assert with_hotword[0].text == "I spoke to Siobhan about the report."
    assert with_hotword[1].text == without[1].text
