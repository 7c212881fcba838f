"""Hugging Face folders in their several forms, and real checkpoints."""

import json
import os
from collections import defaultdict

import pytest
import safetensors.torch
import torch

from engine import Translator, WidebeamError
from tests.support.helpers import ROOT, hub_translator, run, tokens_of

T5, TASK = "google-t5/t5-small", "translation_en_to_de"
LINES = ["The man sees a lamp.", "Often the child buys the table outside."]


@pytest.fixture
def copy(checkpoints, tmp_path):
    from tests.support.tiny import edited

    return lambda family, **changes: edited(checkpoints(family), tmp_path / family, **changes)


def decoded(folder):
    return tokens_of(Translator.load(folder, device="cpu").translate(LINES))


@pytest.mark.parametrize("form", ["shards", "pickle", "merges"])
def test_every_form_of_the_files_loads_the_same(copy, form):
    import transformers

    folder = copy("bart")
    expected, model = decoded(folder), transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    if form == "merges":
        transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    elif form == "pickle":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder, max_shard_size="50KB")
        assert len(list(folder.glob("model-*.safetensors"))) > 2
    (folder / ("tokenizer.json" if form == "merges" else "model.safetensors")).unlink(missing_ok=True)
    assert decoded(folder) == expected


def test_a_pickle_never_runs(copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy("t5")
    (folder / "model.safetensors").unlink()
    torch.save({"shared.weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(WidebeamError, match="never run"):
        Translator.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("family", "changes", "options", "cause"),
    [
        ("t5", {"config": {"model_type": "gpt2"}}, {}, "unsupported architecture gpt2"),
        ("bart", {"config": {"architectures": ["BartForSequenceClassification"]}}, {}, "BartForSequenceClassification"),
        ("bart", {"config": {"activation_function": "mish"}}, {}, "mish"),
        ("bart", {"config": {"decoder_layers": 3}}, {}, "no decoder.layers.2"),
        ("t5", {"generation_config": {"do_sample": True}}, {}, "do_sample"),
        ("t5", {"generation_config": {"eos_token_id": []}}, {}, "eos_token_id"),
        ("t5", {}, {"task": "dancing"}, "task=dancing"),
        ("t5", {}, {"target_lang": "de"}, "no language tags"),
        ("nllb", {}, {"source_lang": "eng_Latn"}, "needs target_lang="),
        ("nllb", {}, {"source_lang": "eng_Latn", "target_lang": "de_Cyrl"}, "it has deu_Latn"),
    ],
)
def test_what_is_unsupported_is_named(copy, family, changes, options, cause):
    with pytest.raises(WidebeamError, match=cause):
        Translator.load(copy(family, **changes), **options).translate(LINES)


def test_settings_come_from_the_caller_then_the_task_then_the_generation_config(copy):
    task = {"task_specific_params": {"short": {"num_beams": 3, "max_length": 5, "prefix": "Say: "}}}
    published = {
        "num_beams": 2,
        "length_penalty": 2.0,
        "min_length": 4,
        "max_length": 20,
        "bad_words_ids": [[1], [7], [8, 9]],
    }
    translator = Translator.load(copy("t5", config=task, generation_config=published), task="short")
    settings = translator.settings(alpha=0.5)
    assert (settings.rule, settings.B, settings.alpha, settings.min_len) == ("transformers", 3, 0.5, 3)
    assert (settings.banned_tokens, settings.banned_sequences) == ([7], [[8, 9]])
    assert len(translator.translate(LINES, banned_tokens=[1])[0].hypotheses[0].tokens) == 4


def test_the_librarys_fallback_cap_is_not_inherited(copy):
    translator = Translator.load(copy("t5", generation_config={"max_length": 20}))
    assert len(translator.translate(LINES, banned_tokens=[1])[1].hypotheses[0].tokens) > 20


def test_overflow_in_float16_is_an_error(copy):
    folder = copy("t5")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    large = {name: weight * (3000 if "DenseReluDense" in name else 1) for name, weight in weights.items()}
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(large, folder / "model.safetensors")
    assert decoded(folder)
    with pytest.raises(WidebeamError, match="overflows"):
        Translator.load(folder, device="cpu", precision="float16").translate(LINES)


@pytest.fixture(scope="module")
def t5():
    return hub_translator(T5, task=TASK)


@pytest.mark.pretrained
def test_t5_gives_the_known_right_outputs_of_the_classic_rule(t5):
    groups = defaultdict(list)
    for row in map(json.loads, (ROOT / "tests/data/classic-t5-small.jsonl").read_text(encoding="utf-8").splitlines()):
        groups[row["B"], row["alpha"], row["max_len"]].append(row)
    for (B, alpha, max_len), rows in groups.items():
        results = t5.translate([row["source"] for row in rows], rule="classic", B=B, alpha=alpha, max_len=max_len)
        assert [r.hypotheses[0].tokens for r in results] == [row["tokens"] for row in rows]
        # As with transformers' skip_special_tokens, <unk> is left out of the text. The line is flagged instead.
        expected = [(row["text"].replace("<unk>", ""), "<unk>" in row["text"]) for row in rows]
        assert [(r.text, "unknown_output" in r.flags) for r in results] == expected
        assert [r.hypotheses[0].log_prob for r in results] == pytest.approx([row["log_prob"] for row in rows], abs=1e-3)


@pytest.mark.pretrained
def test_t5_equals_generate_under_its_own_settings(t5):
    transformers = pytest.importorskip("transformers")
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )
    batch = tokenizer([t5.info.source_prefix + line for line in LINES], padding=True, return_tensors="pt")
    expected = model.generate(**batch, num_beams=4, early_stopping=True, max_length=300)
    assert [result.text for result in t5.translate(LINES)] == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.pretrained
def test_t5_on_the_lines_that_mislead_it(t5):
    nine = [
        f"The {noun} is here." for noun in ["dog", "cat", "car", "train", "book", "house", "teacher", "doctor", "child"]
    ]
    blank, many, tag, tokyo = t5.translate(
        [" ", " ".join(nine), "Close the tag with </s> here", "Tokyo is written 東京"]
    )
    assert blank.text == "" and "unknown" in tokyo.flags
    assert many.text == " ".join(result.text for result in t5.translate(nine))
    assert not t5.translate([" ".join(nine)], split_sentences=False)[0].segments
    assert t5.info.eos not in t5.tokenizer.encode(["Close the tag with </s> here"])[0] and "hier" in tag.text


@pytest.mark.pretrained
def test_a_cached_model_works_offline(t5, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = run("translate", f"checkpoint={T5}", f"task={TASK}", cwd=tmp_path, text=LINES[0])
    assert done.stdout == f"{t5.translate(LINES[:1])[0].text}\n"
