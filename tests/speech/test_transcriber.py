"""What becomes of a window's answer, and `transcribe.py`."""

import io
import itertools
import json
import re
import zlib

import numpy as np
import pytest

from benchmarks.whispers import answers, noise, samples_of, write_audio
from engine import Hypothesis, Segment, Transcriber
from engine.cli import transcripts
from engine.speech.decoding import WindowDecoder, WindowOutput
from engine.speech.recordings import RATE, Recording
from engine.speech.results import Passage
from engine.speech.tasks import results_of
from engine.speech.voice import FRAME, VoiceDetector
from tests.support.serving import serving

pytest.importorskip("whisper")
from tests.support import tiny_whisper as tiny

QUICK = ["device=cpu", "vad=false", "retry=false", "beam.B=2"]


@pytest.fixture(scope="module")
def transcriber(whisper_folder):
    return Transcriber.load(whisper_folder, device="cpu")


@pytest.fixture
def scripted(transcriber, monkeypatch):
    """Transcribe with the searches replaced by `answer(question, temperature)`: a list of outputs, and other fields."""

    def hypothesis(parts, score):
        encode = transcriber.tokenizer.encode
        ids = [t for p in parts for t in (encode([p])[0] if isinstance(p, str) else [tiny.FIRST_TIME + 50 * p])]
        return Hypothesis(ids, 0.0, -score, [-0.5] * (len(ids) + 1), end=tiny.END)

    def run(answer, seconds=10, **options):
        def attempt(decoder, question, temperature, *_):
            outputs, fields = answer(question, temperature)
            language = question.language or "en"
            usual = {"language": language, "language_probabilities": {language: 1}, "no_speech": 0}
            found = [hypothesis(parts, place) for place, parts in enumerate(outputs)]
            return WindowOutput(found, **usual | {"mean_log_prob": -0.1, "temperature": temperature} | fields)
            yield

        monkeypatch.setattr(WindowDecoder, "attempt", attempt)
        return transcriber.transcribe(noise(seconds * RATE, 0), vad=False, **options)[0]

    return run


def set_speech_intervals(monkeypatch, intervals):
    """Make the voice detector report speech in these (start, end) seconds of each block."""

    def listen(_, blocks):
        for block in blocks:
            times = np.arange(0, len(block), FRAME) / RATE
            yield block, sum((start <= times) & (times < end) for start, end in intervals).astype(np.float32)

    monkeypatch.setattr(VoiceDetector, "listen", listen)


def timed(result):
    return [(segment.start, segment.end, segment.text) for segment in result.segments]


def test_a_window_that_loops_is_retried_and_flagged_if_it_still_does(scripted):
    mended = scripted(lambda _, heat: ([[0, f" at {heat}", 9]], {"compression_ratio": 3 * (heat < 0.4)}))
    assert (mended.text, mended.flags) == ("at 0.4", ())
    assert mended.segments[0].temperature == 0.4
    stuck = scripted(
        lambda _, heat: ([[0, f" at {heat}", 9]], {"compression_ratio": 3, "mean_log_prob": -abs(heat - 0.6)})
    )
    assert (stuck.text, stuck.flags, stuck.segments[0].flags) == ("at 0.6", ("loops",), ("loops",))


def test_a_real_loop_is_found_and_sampled_again(transcriber):
    only_two = [token for token in range(tiny.END + len(tiny.NAMES)) if token not in (87, tiny.END)]
    options = {"banned_tokens": only_two, "min_len": 40, "timestamps": False, "vad": False, "language": "en", "B": 1}
    once, retried = (transcriber.transcribe(noise(RATE, 0), retry=retry, **options)[0] for retry in (False, True))
    assert "loops" in once.flags and "loops" in retried.flags and retried.evaluations > 6 * once.evaluations


def test_what_the_model_takes_for_silence_gives_no_text(scripted, monkeypatch):
    def run(**fields):
        result = scripted(lambda *_: ([[0, " Thank you.", 10]], {"no_speech": 0.9, **fields}))
        return result.text, result.flags

    assert run(mean_log_prob=-1.5) == run(faint=True) == ("", ("no_speech",))
    assert run() == ("Thank you.", ())
    set_speech_intervals(monkeypatch, [(0, 9)])
    assert run(mean_log_prob=-1.5) == ("", ("skipped",))


def test_what_an_output_leaves_unfinished_is_decoded_next(scripted):
    result = scripted(lambda question, _: ([[0, " two", 3] if question.first else [0, " one", 6, 6]], {}))
    assert timed(result) == [(0, 6, "one"), (6, 9, "two")] and result.text == "one two"


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([{"en": 0.9}, {"de": 0.9}, {"en": 0.9}], ["en", "de", "en"]),
        ([{"zh": 0.3, "de": 0.1}, {"de": 0.9}, {"es": 0.9}], ["de", "de", "es"]),
        ([{"en": 0.9}, {"zh": 0.3, "de": 0.2, "en": 0.1}, {"de": 0.9}], ["en", "de", "de"]),
        ([{"en": 0.9}, {"zh": 0.3, "de": 0.1, "en": 0.2}, {"de": 0.9}], ["en", "en", "de"]),
        ([{"es": 0.9}, {"ru": 0.55, "es": 0.4}, {"zh": 0.3, "es": 0.1}], ["es", "es", "es"]),
        ([{"en": 0.9}, {"de": 0.4, "en": 0.01}, {"en": 0.9}], ["en", "de", "en"]),
        ([{"zh": 0.3, "de": 0.25}, {"de": 0.4}, {"es": 0.3, "de": 0.2}], ["de", "de", "de"]),
    ],
)
def test_window_language_depends_on_its_probabilities_and_neighbours(scripted, probabilities, expected):
    first_samples = []

    def answer(question, _):
        if question.first not in first_samples:
            first_samples.append(question.first)
        detected = probabilities[first_samples.index(question.first)]
        language = question.language or max(detected, key=detected.get)
        return [[0, f" {language}"]], {"language": language, "language_probabilities": detected}

    result = scripted(answer, seconds=70)
    assert result.text.split() == expected
    assert [segment.language for segment in result.segments] == expected


def test_windows_without_a_reliable_language_are_not_buffered_indefinitely(transcriber, monkeypatch):
    monkeypatch.setattr("engine.speech.pipeline._MAX_PENDING_WINDOWS", 2)
    monkeypatch.setattr("engine.speech.languages.MIN_RELIABLE_PROBABILITY", 2)
    pipeline = transcriber.pipeline([None], {"vad": False, "retry": False, "B": 1, "max_len": 2})
    first_two_tasks = itertools.islice(pipeline.tasks(Recording("a", samples=noise(70 * RATE, 0))), 2)
    assert len(list(results_of(first_two_tasks, transcriber.engine, 2))) == 2


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize(
    ("output", "fields"), [([0, " Hi", 10], {"no_speech": 0.9, "mean_log_prob": -1.5}), ([0, " ", 10], {})]
)
def test_detected_speech_without_text_is_flagged(scripted, monkeypatch, sequential, output, fields):
    set_speech_intervals(monkeypatch, [(1, 1.4)])
    assert scripted(lambda *_: ([output], fields), sequential=sequential).flags == ("skipped",)


@pytest.mark.parametrize(("second_start", "expected_flags"), [(8, ("skipped",)), (5, ())])
def test_detected_speech_between_segments_is_flagged(scripted, monkeypatch, second_start, expected_flags):
    set_speech_intervals(monkeypatch, [(0, 2), (5, 5.4), (8, 10)])
    assert scripted(lambda *_: ([[0, " one", 2, second_start, " two", 10]], {})).flags == expected_flags


@pytest.mark.parametrize("word_seconds", [0.13, 0.4])
def test_short_utterance_after_the_last_timestamp_is_decoded(scripted, monkeypatch, word_seconds):
    set_speech_intervals(monkeypatch, [(0, 3), (6, 6 + word_seconds)])
    result = scripted(lambda question, _: ([[0, " two", 1] if question.first else [0, " one", 3]], {}))
    assert result.text == "one two"


def test_each_segment_has_its_own_distinct_alternatives(scripted):
    outputs = [[0, " a cat", 4, 4, " sat", 9], [0, " a cat", 5, 5, " sit", 9], [0, " a hat sat", 9], [0, " a bat sit"]]
    result = scripted(lambda *_: (outputs, {}), n_best=3, timestamps=True)
    found = [[(each.text, each.score) for each in segment.hypotheses] for segment in result.segments]
    assert found == [[("a cat", 0), ("a hat", -2), ("a bat", -3)], [("sat", 0), ("sit", -1)]]


def test_subtitles_have_their_times_and_their_text_stays_text():
    text = "<b>A & B</b> --> {\\an8}\n\nC"
    passages = [Passage("a", 4000, [Segment(3599.9996, 3661.5, [Hypothesis([], 0, 0, [], text)])])]
    vtt, srt = (list(transcripts.lines(passages, format, False)) for format in ("vtt", "srt"))
    assert vtt == [
        "WEBVTT",
        "",
        "1",
        "01:00:00.000 --> 01:01:01.500",
        "&lt;b&gt;A &amp; B&lt;/b&gt; --&gt; {\\an8} C",
        "",
    ]
    assert srt[:2] == ["1", "01:00:00,000 --> 01:01:01,500"] and len(srt) == 4
    assert not re.search(r"</?b|{\\|-->", srt[2]) and srt[2].replace("\u2060", "") == text.replace("\n\n", " ")


@pytest.mark.parametrize(
    ("text", "expected_lengths"),
    [
        ("今天天气很好" * 10, [21, 21, 18]),
        ("あ" * 21 + "。はい", [20, 4]),  # a line must not start with a full stop
        ("안녕하세요반갑습니다 " * 3, [21, 10]),
        ("ก" * 60, [42, 18]),
        ("word " * 10, [39, 9]),
        ("a" * 50 + " word", [50, 4]),
    ],
)
def test_subtitles_wrap_by_display_width(text, expected_lengths):
    passages = [Passage("a", 9, [Segment(0, 9, [Hypothesis([], 0, 0, [], text)])])]
    lines = list(transcripts.lines(passages, "srt", False))[2:-1]
    assert [len(line) for line in lines] == expected_lengths
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")


@pytest.fixture
def transcribe(cli, whisper_folder, tmp_path):
    write_audio(tmp_path / "in/long.flac", tiny.noises(7, 10))
    write_audio(tmp_path / "in/more/short.wav", tiny.noises(1), "pcm_s16le")
    return lambda *keys: cli("transcribe", f"checkpoint={whisper_folder}", *QUICK, *keys)


def test_a_bad_file_is_named_and_the_others_survive(transcribe, transcriber, tmp_path):
    (tmp_path / "in/bad.mp3").touch()
    done = transcribe("input=in", "format=jsonl", "beam.n_best=2", "prompt=Hello, you.")
    records = [json.loads(line) for line in done.out.splitlines()]
    assert done.code == 1 and "cannot read in/bad.mp3: it is empty" in done.err
    assert (records[0]["audio"], records[0]["flags"]) == ("in/bad.mp3", ["invalid"])
    expected = transcriber.transcribe("in", vad=False, retry=False, B=2, n_best=2, prompt="Hello, you.")
    assert [(r["audio"], r["start"], [h["text"] for h in r["hypotheses"]]) for r in records if r["text"]] == [
        (result.audio, s.start, [h.text for h in s.hypotheses]) for result in expected for s in result.segments
    ]
    (tmp_path / "old.txt").write_text("Kept.")
    assert transcribe("input=in/bad.mp3", "output=old.txt").code == 1 and (tmp_path / "old.txt").read_text() == "Kept."


def test_a_folder_gets_a_file_for_each_recording_and_loses_none(transcribe, tmp_path):
    assert "add output=FOLDER/" in transcribe("input=in", "output=all.srt").err
    assert transcribe("input=in", "output=out/", "format=srt").code == 0
    first = (tmp_path / "out/more/short.srt").read_text()
    (tmp_path / "out/long.srt").write_text("Edited.")
    (tmp_path / "out/more/short.srt").unlink()
    assert "out/long.srt exists" in transcribe("input=in", "output=out", "format=srt").err
    assert transcribe("input=in", "output=out", "format=srt", "resume=true").code == 0
    assert {path.name: path.read_text() for path in (tmp_path / "out").rglob("*.*")} == {
        "long.srt": "Edited.",
        "short.srt": first,
    }
    assert first.startswith("1\n00:00:0")


@pytest.mark.parametrize("sequential", ["false", "true"])
def test_an_interrupted_run_goes_on_where_it_stopped(transcribe, tmp_path, monkeypatch, sequential):
    keys, given, whole = ["input=in", "output=out.txt", f"sequential={sequential}"], [], Transcriber.transcribe_iter

    def counted(*args, **options):
        for passage in whole(*args, **options):
            given.append(passage)
            if len(given) == 3 and interrupting:
                raise KeyboardInterrupt
            yield passage

    monkeypatch.setattr(Transcriber, "transcribe_iter", counted)
    interrupting = True
    assert transcribe(*keys).code == 130 and not (tmp_path / "out.txt").exists()
    interrupting = False
    assert "add resume=true" in transcribe(*keys).err
    assert "other settings" in transcribe(*keys, "resume=true", "task=translate").err
    assert "input has changed" in transcribe("input=in/more", *keys[1:], "resume=true").err
    assert transcribe(*keys, "resume=true").code == 0 and not (tmp_path / "out.txt.partial").exists()
    assert given[3].end == given[2].end
    assert (tmp_path / "out.txt").read_text() == transcribe(keys[0], keys[2]).out != ""


def test_mistakes_in_the_keys_are_named(transcribe, cli, monkeypatch):
    assert "checkpoint=openai/whisper-base" in cli("transcribe", "input=in").err
    for keys, message in (
        (["input=nothing.mp3"], "cannot read nothing.mp3"),
        (["input=in", "beam.n_best=2"], "add format=jsonl"),
        (["input=in", "output=in/long.flac"], "would overwrite the input"),
        (["input=in", "initial_prompt=x"], "did you mean prompt=x"),
    ):
        assert message in transcribe(*keys).err
    monkeypatch.setattr("engine.speech.recordings.find_spec", lambda _: None)
    assert "pip install '.[audio]'" in transcribe("input=in").err


def test_audio_track_option_reaches_the_reader(transcribe):
    for sequential in ("false", "true"):
        error = transcribe("input=in/more", "audio_track=1", f"sequential={sequential}").err
        assert "audio_track=1 is out of range" in error
    assert "audio_track must be a whole number" in transcribe("input=in", "audio_track=-1").err


@pytest.mark.parametrize("sequential", [False, True])
def test_file_object_is_transcribed_like_its_path(transcriber, tmp_path, sequential):
    path = write_audio(tmp_path / "a.wav", tiny.noises(1), "pcm_s16le")
    audio = [io.BytesIO(path.read_bytes()), path]
    from_object, from_path = transcriber.transcribe(audio, vad=False, retry=False, min_len=3, sequential=sequential)
    assert from_object.text == from_path.text != ""


def test_verbose_json_validates_against_openai_types(transcriber, tmp_path):
    openai = pytest.importorskip("openai")
    path = write_audio(tmp_path / "a.flac", tiny.noises(4, 10))
    options = {"vad": False, "B": 2, "timestamps": False, "language": "de"}
    with serving(transcriber, options) as server:
        audio_api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).audio
        transcription, translation = (
            endpoint.with_raw_response.create(model="whisper-1", file=path, response_format="verbose_json").text
            for endpoint in (audio_api.transcriptions, audio_api.translations)
        )
    assert openai.types.audio.TranslationVerbose.model_validate_json(translation, strict=True).language == "english"
    first, second = openai.types.audio.TranscriptionVerbose.model_validate_json(transcription, strict=True).segments
    assert (first.seek, second.seek) == (0, round(100 * second.start))
    text = second.text.encode()
    assert second.compression_ratio == pytest.approx(len(text) / len(zlib.compress(text)))
    [output] = answers(transcriber, [samples_of(path)[0][round(second.start * RATE) :]], **options)
    assert second.no_speech_prob == pytest.approx(output.no_speech, rel=1e-3)
