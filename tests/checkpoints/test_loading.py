"""Checkpoints with unusual configs, folders that are not quite models, and what loading leaves alone."""

import json
import shutil
from contextlib import contextmanager

import pytest

hf = pytest.importorskip("transformers")

import torch  # noqa: E402

from engine import Translator, WidebeamError, export_m2m100  # noqa: E402
from tests.support.helpers import ROOT, tokens_of  # noqa: E402
from tests.support.tiny import LANGUAGES, LINES, edited  # noqa: E402

STORED = ROOT / "tests/data/format-1"
TASKS = {"task_specific_params": {"summarization": {"prefix": "summarize: "}, "spell": {"prefix": "spell: "}}}


def load(folder, **options):
    return Translator.load(folder, device="cpu", **options)


@pytest.fixture
def copy(checkpoints, tmp_path):
    return lambda family, **changes: edited(checkpoints(family), tmp_path / family, **changes)


def decoded(folder, **options):
    return tokens_of(load(folder, **options).translate(LINES[:4], B=3, max_len=8))


def generated(folder):
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    rows = [
        model.generate(**tokenizer([line], return_tensors="pt"), num_beams=3, max_new_tokens=8) for line in LINES[:4]
    ]
    return [[[token for token in row[0, 1:].tolist() if token != tokenizer.eos_token_id]] for row in rows]


def test_auto_map_on_known_model_type_loads_without_running_its_code(checkpoints, copy, tmp_path):
    directory = copy(
        "llama",
        config={"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}},
        tokenizer_config={"auto_map": {"AutoTokenizer": ["custom.Tokenizer", None]}},
    )
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    assert decoded(directory) == decoded(checkpoints("llama"))
    assert not (tmp_path / "executed").exists()


def test_is_gated_act_overrides_the_name_of_the_projection(copy):
    folder = copy("flan", config={"feed_forward_proj": "gelu", "dense_act_fn": "gelu", "is_gated_act": True})
    assert decoded(folder) == generated(folder)


@pytest.mark.parametrize("has_generation_config", [False, True])
def test_the_old_name_for_forcing_bos(copy, has_generation_config):
    folder = copy("bart", config={"force_bos_token_to_be_generated": True})
    if not has_generation_config:
        (folder / "generation_config.json").unlink()
    assert decoded(folder) == generated(folder)
    assert load(folder).settings().forced_first == (None if has_generation_config else 0)


@pytest.mark.parametrize(
    ("stated", "asked"), [("zho", "zh"), ("de", "deu_Latn"), ("jap", "ja"), ("gem", "sv"), ("ROMANCE", "fr")]
)
def test_a_fixed_language_may_be_named_in_any_way(checkpoints, copy, stated, asked):
    folder = copy("marian", tokenizer_config={"source_lang": stated, "target_lang": "eng"})
    assert decoded(folder, source_lang=asked, target_lang="en") == decoded(checkpoints("marian"))
    with pytest.raises(WidebeamError, match="target_lang=de, but this model or task has eng"):
        load(folder, target_lang="de")


def test_a_language_tag_may_be_named_in_any_way(checkpoints):
    for family, other in (("nllb", "m2m100"), ("m2m100", "nllb")):
        assert decoded(checkpoints(family), **LANGUAGES[other]) == decoded(checkpoints(family), **LANGUAGES[family])


def test_marians_tags_come_from_target_lang_or_the_prefix(copy):
    folder, tags = copy("marian"), [">>fra<<", ">>cmn_Hans<<", ">>cmn_Hant<<"]
    pieces = list(json.loads((folder / "vocab.json").read_bytes()))
    pieces[-4:-1] = tags
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    choices = [{"target_lang": "fr"}, {"source_prefix": ">>cmn_Hans<< "}, {"target_lang": "zh-TW"}]
    for tag, options in zip(tags, choices, strict=True):
        assert load(folder, **options).info.source_head == (pieces.index(tag),)
    for options, cause in [({}, "needs target_lang="), ({"target_lang": "fr", **choices[1]}, "has cmn_Hans")]:
        with pytest.raises(WidebeamError, match=cause):
            decoded(folder, **options)


def test_a_model_with_prompts_must_be_told_its_task(checkpoints, copy, cli, tmp_path):
    folder = copy("t5", config=TASKS)
    with pytest.raises(WidebeamError, match="task= from summarization, spell"):
        decoded(folder)
    assert decoded(folder, source_prefix="") == decoded(checkpoints("t5"))
    (tmp_path / "in.txt").write_text(LINES[0])
    keys = ["translate", f"checkpoint={folder}", "input=in.txt", "device=cpu"]
    refused = cli(*keys)
    assert refused.code != 0 and not refused.out and "summarization, spell" in refused.err
    for empty in ("source_prefix=", 'source_prefix=""', "source_prefix=''"):
        assert cli(*keys, empty).out == load(checkpoints("t5")).translate(LINES[:1])[0].text + "\n"


def test_a_table_of_settings_alone_needs_no_task(checkpoints, copy):
    folder = copy("bart", config={"prefix": " ", "task_specific_params": {"summarization": {"num_beams": 4}}})
    assert decoded(folder) == decoded(checkpoints("bart"))


def test_of_the_helpers_only_the_reverse_model_needs_a_prompt(checkpoints, copy):
    plain, prompted = checkpoints("t5"), copy("t5", config=TASKS)
    assert decoded(plain, anti_lm=prompted) == decoded(plain, anti_lm=plain)
    assert decoded([plain, prompted]) == decoded([plain, plain])
    assert decoded(plain, reverse=prompted, reverse_prefix="") == decoded(plain, reverse=plain)
    with pytest.raises(WidebeamError, match="give a prompt as reverse_prefix="):
        load(plain, reverse=prompted)


def test_a_trainers_folder_names_the_checkpoint_that_was_meant(checkpoints, tmp_path):
    for step in (500, 1000, 900):
        shutil.copytree(checkpoints("t5"), tmp_path / f"checkpoint-{step}")
    with pytest.raises(WidebeamError, match=r"probably meant checkpoint=.*checkpoint-1000$"):
        load(tmp_path)
    state = {"best_model_checkpoint": "/elsewhere/checkpoint-900"}
    (tmp_path / "checkpoint-1000/trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(WidebeamError, match=r"probably meant checkpoint=.*checkpoint-900$"):
        load(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(WidebeamError, match="PEFT adapter"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["t5", "marian", "m2m100"])
def test_a_folder_with_no_tokeniser_says_where_to_get_one(checkpoints, tmp_path, family):
    folder = edited(checkpoints(family), tmp_path / "checkpoint-5", config={"_name_or_path": "someone/base"})
    loose = [file for file in folder.iterdir() if file.name not in ("config.json", "model.safetensors")]
    for file in loose:
        shutil.move(file, tmp_path)
    with pytest.raises(WidebeamError, match="has no tokeniser") as caught:
        load(folder)
    assert f"from_pretrained({str(tmp_path.resolve())!r}).save_pretrained({str(folder)!r})" in str(caught.value)
    with pytest.raises(WidebeamError, match=r"from_pretrained\('someone/base'\)"):
        load(shutil.copytree(folder, tmp_path / "far/away"))


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("family", ["gru", "transformer", "t5", "marian"])
def test_loading_neither_depends_on_nor_changes_the_callers_state(checkpoints, family):
    folder = STORED / family if (STORED / family).is_dir() else checkpoints(family)
    lines = LINES[:4]
    before = torch.get_rng_state()
    expected = load(folder).score(lines, lines)
    assert torch.equal(torch.get_rng_state(), before)
    states = [torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")]
    for state in (*states, *map(default_dtype, [torch.float64, torch.bfloat16, torch.float16])):
        with state:
            translator = load(folder)
        assert translator.score(lines, lines) == expected


def test_export_leaves_an_occupied_place_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for output in (tmp_path, tmp_path / "notes.txt", tmp_path / "notes.txt/model"):
        with pytest.raises(WidebeamError, match=output.name):
            export_m2m100(STORED / "transformer", output)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("notes.txt", "mine")]
