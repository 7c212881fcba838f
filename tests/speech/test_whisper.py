"""The model, the rule and the seeking, against openai-whisper on a small random model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.simulation import simulated_gpu
from benchmarks.whispers import answers
from engine import Transcriber, Translator, WidebeamError
from engine.models.speech import Front
from engine.runtime.memory_planner import GPU_CONFIG

whisper = pytest.importorskip("whisper")
from tests.support import tiny_whisper as tiny  # noqa: E402

NOISES = tiny.noises(4)
PLAIN = {"vad": False, "retry": False}


@pytest.fixture(scope="module")
def ours(whisper_folder):
    return Transcriber.load(whisper_folder, device="cpu")


def decoded(model, samples, **options):
    mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(samples), model.dims.n_mels)
    return whisper.decode(model, mel, whisper.DecodingOptions(fp16=False, **options))


def assert_same(found, expected):
    assert [answer.hypotheses[0].tokens for answer in found] == [result.tokens for result in expected]
    assert [answer.language for answer in found] == [result.language for result in expected]
    assert [answer.mean_log_prob for answer in found] == pytest.approx([r.avg_logprob for r in expected], abs=1e-3)
    assert [answer.no_speech for answer in found] == pytest.approx([r.no_speech_prob for r in expected], rel=1e-2)


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"B": 5}, {"beam_size": 5}),
        ({"B": 5, "timestamps": False, "language": "German"},
         {"beam_size": 5, "without_timestamps": True, "language": "de"}),
        ({"B": 1, "task": "translate"}, {"task": "translate"}),
        ({"B": 3, "patience": 2, "alpha": 0.9, "timestamps": False},
         {"beam_size": 3, "patience": 2, "length_penalty": 0.9, "without_timestamps": True}),
        ({"B": 5, "patience": 0.5}, {"beam_size": 5, "patience": 0.5}),
        ({"B": 4, "max_len": 7}, {"beam_size": 4, "sample_len": 7}),
        ({"B": 2, "language": "en", "prompt": "far too long " * 9},
         {"beam_size": 2, "language": "en", "prompt": "far too long " * 9}),
    ],
)  # fmt: skip
def test_a_window_is_decoded_as_openai_whisper_decodes_it(ours, whisper_folder, options, theirs):
    with tiny.theirs(whisper_folder) as model:
        expected = [decoded(model, noise, **theirs) for noise in NOISES]
    assert len({tuple(result.tokens) for result in expected}) > 1
    assert_same(answers(ours, NOISES, **{"max_len": tiny.POSITIONS // 2} | options), expected)


def test_the_shape_of_turbo_with_an_english_vocabulary_in_its_older_files(tmp_path):
    folder = tiny.save(tmp_path, bins=128, decoder_layers=1, multilingual=False)
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(definition["model"]["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "added_tokens.json").write_text(json.dumps({t["content"]: t["id"] for t in definition["added_tokens"]}))
    with tiny.theirs(folder, multilingual=False) as model:
        expected = [decoded(model, noise, beam_size=3, language="en") for noise in NOISES[:3]]
    transcriber = Transcriber.load(folder, device="cpu")
    assert_same(answers(transcriber, NOISES[:3], B=3, max_len=tiny.POSITIONS // 2), expected)
    with pytest.raises(WidebeamError, match="only transcribes English"):
        transcriber.transcribe(NOISES[0], language="de")


def update_generation_config(directory, **values):
    path = directory / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))
    return directory


def get_token_id(name):
    return tiny.END + tiny.CONTROLS.index(name)


FORCED_GERMAN_TRANSLATION = [[1, get_token_id("de")], [2, get_token_id("translate")]]


@pytest.mark.parametrize(
    ("config", "equivalent_options"),
    [
        ({"language": "german"}, {"language": "de"}),
        ({"language": "<|es|>", "task": "translate"}, {"language": "es", "task": "translate"}),
        ({"task": "translate"}, {"task": "translate"}),
        ({"forced_decoder_ids": FORCED_GERMAN_TRANSLATION}, {"language": "de", "task": "translate"}),
        ({"forced_decoder_ids": [[1, None], [2, get_token_id("translate")]]}, {"task": "translate"}),
        ({"language": "es", "forced_decoder_ids": FORCED_GERMAN_TRANSLATION}, {"language": "es"}),
    ],
)
def test_generation_config_sets_default_language_and_task(ours, whisper_folder, tmp_path, config, equivalent_options):
    directory = update_generation_config(shutil.copytree(whisper_folder, tmp_path / "tuned"), **config)
    tuned, options = Transcriber.load(directory, device="cpu"), {"B": 1, "max_len": 8, **PLAIN}
    assert tuned.transcribe(NOISES[0], **options) == ours.transcribe(NOISES[0], **options, **equivalent_options)
    overridden = tuned.transcribe(NOISES[0], language="auto", task="transcribe", **options)
    assert overridden == ours.transcribe(NOISES[0], **options)


@pytest.mark.parametrize("config", [{"language": "klingon"}, {"task": "summarise"}, {"forced_decoder_ids": [1, 2]}])
def test_invalid_generation_config_is_rejected(whisper_folder, tmp_path, config):
    directory = update_generation_config(shutil.copytree(whisper_folder, tmp_path / "tuned"), **config)
    with pytest.raises(WidebeamError, match=f"generation config .* is invalid: {next(iter(config))}"):
        Transcriber.load(directory, device="cpu")


def test_every_language_name_of_openai_whisper_is_accepted(ours):
    controls = replace(ours.controls, languages=dict.fromkeys(whisper.tokenizer.LANGUAGES, 0))
    expected = whisper.tokenizer.TO_LANGUAGE_CODE
    assert {name: controls.resolve_language(name) for name in expected} == expected


def test_turbo_rejects_translation_unless_fine_tuned_for_it(tmp_path):
    directory = tiny.save(tmp_path, bins=128, encoder_layers=32, decoder_layers=4)
    with pytest.raises(WidebeamError, match="turbo was not trained to translate"):
        Transcriber.load(directory, device="cpu").transcribe([], task="translate")
    tuned = Transcriber.load(update_generation_config(directory, task="translate"), device="cpu")
    assert tuned.transcribe([], task="translate") == []


@pytest.mark.parametrize("sounding", [0, 1, 2, 17, 30, 32, 33, 34, 35, 39, 40])
def test_the_front_equals_whispers_convolutions_however_much_is_padding(sounding):
    torch.manual_seed(sounding)
    front, x = Front(5, 8), torch.randn(2, 40, 5)
    x[:, sounding:] = -0.7
    expected = x.mT
    for stride, layer in enumerate((front.first, front.second), 1):
        torch.nn.init.normal_(layer.weight, std=0.3)
        torch.nn.init.normal_(layer.bias)
        expected = F.gelu(F.conv1d(expected, layer.weight.unflatten(1, (3, -1)).mT, layer.bias, stride, padding=1))
    torch.testing.assert_close(front(x), expected.mT.flatten(0, 1), atol=1e-4, rtol=1e-4)


def test_sequential_seeks_and_prompts_as_openai_whisper_does(ours, whisper_folder):
    samples, options = np.concatenate(tiny.noises(9, 11.3)), {"language": "en"}
    with tiny.theirs(whisper_folder) as model:
        theirs = whisper.transcribe(
            model, samples, temperature=0, beam_size=3, fp16=False, initial_prompt="so", **options
        )
    expected = [segment for segment in theirs["segments"] if segment["text"]]
    [found] = ours.transcribe(samples, sequential=True, B=3, prompt="so", **PLAIN, **options)
    assert any(segment["seek"] % 3000 for segment in expected)
    assert [segment.text for segment in found.segments] == [segment["text"].strip() for segment in expected]
    # Ours stay within the recording.
    times = np.minimum([[segment["start"], segment["end"]] for segment in expected], found.duration)
    assert np.array([[segment.start, segment.end] for segment in found.segments]) == pytest.approx(times, abs=0.011)


def test_a_window_does_not_depend_on_its_neighbours_or_on_the_memory(ours, whisper_folder):
    options = {"B": 3, "prompt": "so", **PLAIN}
    together = ours.transcribe(NOISES, **options)
    cramped = Transcriber.load(whisper_folder, device="cpu", workers=1, memory_mb=3).transcribe(NOISES, **options)
    assert cramped == together
    assert [replace(ours.transcribe(n, **options)[0], audio="") for n in NOISES[:2]] == [
        replace(result, audio="") for result in together[:2]
    ]


def test_one_search_serves_several_rankings(ours):
    rankings, options = [(None, 0), (0.0, 0), (3.0, 0)], {"timestamps": False, **PLAIN}
    shared = ours.transcribe_ranked(NOISES, rankings, **options)
    assert shared == [ours.transcribe(NOISES, alpha=alpha, **options) for alpha, _ in rankings]
    assert [result.text for result in shared[1]] != [result.text for result in shared[2]]


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "int8"])
def test_every_precision_hears_much_the_same(ours, whisper_folder, precision):
    lower = Transcriber.load(whisper_folder, device="cpu", precision=precision)
    exact, rough = (answers(each, NOISES[:2], B=2, max_len=3) for each in (ours, lower))
    assert [np.log(a.no_speech) for a in rough] == pytest.approx([np.log(a.no_speech) for a in exact], abs=1)
    assert [a.mean_log_prob for a in rough] == pytest.approx([a.mean_log_prob for a in exact], abs=0.5)


CAPTURED = [{"B": 3, "prompt": "so", "hotwords": ["ab", "abc d"]}, {"B": 2, "timestamps": False, "language": "de"}]


@pytest.mark.parametrize("options", CAPTURED)
def test_its_step_replays_and_its_admission_never_waits_for_a_value(ours, whisper_folder, options, monkeypatch):
    eager = ours.transcribe(NOISES, max_len=12, **options, **PLAIN)
    monkeypatch.setattr("engine.models.packed.pack", lambda *_, **__: None)  # as on a GPU
    with simulated_gpu(replace(GPU_CONFIG, max_rows=6, max_blocks=5000)) as counts:
        replayed = Transcriber.load(whisper_folder, device="cpu").transcribe(NOISES, max_len=12, **options, **PLAIN)
    assert [(r.text, r.language) for r in replayed] == [(r.text, r.language) for r in eager]
    assert counts.steps > counts.captures > 0 and not counts.reads


@pytest.mark.gpu
@pytest.mark.parametrize("options", [*CAPTURED, {"sequential": True}])
def test_a_gpu_transcribes_as_the_cpu_does(ours, whisper_folder, options):
    gpu = Transcriber.load(whisper_folder, device="cuda", precision="float32")
    found, expected = ([r.text for r in each.transcribe(NOISES, **options, **PLAIN)] for each in (gpu, ours))
    assert sum(a == b for a, b in zip(found, expected, strict=True)) >= len(NOISES) - 1  # a near-tie aside


def test_models_of_text_and_of_speech_are_not_mistaken_for_each_other(whisper_folder, checkpoints, tmp_path):
    with pytest.raises(WidebeamError, match=r"use transcribe\.py"):
        Translator.load(whisper_folder)
    with pytest.raises(WidebeamError, match="transcribing needs Whisper"):
        Transcriber.load(checkpoints("bart"))
    shutil.copytree(whisper_folder, tmp_path / "mixed")
    shutil.copy(checkpoints("bart") / "tokenizer.json", tmp_path / "mixed")
    with pytest.raises(WidebeamError, match="is not Whisper's"):
        Transcriber.load(tmp_path / "mixed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 3}, r"did you mean transcribe\(..., B=3\)"),
        ({"initial_prompt": "x"}, "did you mean .*prompt="),
        ({"language": "Klingon"}, "language=Klingon is not among"),
        ({"task": "summarise"}, "task must be one of"),
        ({"groups": 5}, "beam.groups=5 does not apply to speech"),
        ({"max_len": 1000}, "beam.max_len must be"),
        ({"hotwords": "Schoeffer"}, "is no file"),
    ],
)
def test_a_wrong_option_is_refused_before_any_audio_is_read(ours, options, message):
    with pytest.raises(WidebeamError, match=message):
        ours.transcribe_iter(["missing.wav"], **options)


def test_the_callers_threads_and_random_numbers_are_left_alone(whisper_folder):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    Transcriber.load(whisper_folder, device="cpu").transcribe(NOISES[0], B=1, vad=False, max_len=3)
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), state)
