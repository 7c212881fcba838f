"""Every tensor of a checkpoint is used as transformers uses it, or is rejected by name."""

import json
import re
import shutil

import pytest

hf = pytest.importorskip("transformers")
pytest.importorskip("peft")

import safetensors.torch  # noqa: E402
import torch  # noqa: E402

from engine import Translator, WidebeamError  # noqa: E402
from tests.checkpoints.test_adapters import adapted, assert_scores_as, pretrained  # noqa: E402
from tests.support import tiny  # noqa: E402
from tests.support.helpers import ROOT, hub_translator  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROJECTION = "model.layers.0.mlp.up_proj.weight"


def update_weights(directory, create_updates, file_name="model.safetensors"):
    """Add or replace the tensors that `create_updates` returns for the saved ones."""
    weights = safetensors.torch.load((directory / file_name).read_bytes())
    (directory / file_name).write_bytes(safetensors.torch.save(weights | create_updates(weights), {"format": "pt"}))
    return directory


@pytest.fixture
def copy_checkpoint(checkpoints, tmp_path):
    return lambda family, **changes: tiny.edited(checkpoints(family), tmp_path / family, **changes)


def compute_scores(directory, family=None):
    translator = Translator.load(directory, device="cpu", **tiny.LANGUAGES.get(family, {}))
    return translator.score(tiny.LINES[:3], tiny.LINES[:3])


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8", "int32"])
def test_quantised_weight_is_rejected_in_every_precision(copy_checkpoint, dtype, precision):
    directory = copy_checkpoint("llama", config={"compression_config": {"format": "float-quantized"}})
    update_weights(directory, lambda saved: {PROJECTION: saved[PROJECTION].to(getattr(torch, dtype))})
    with pytest.raises(WidebeamError, match=f"{PROJECTION} has dtype {dtype}"):
        Translator.load(directory, device="cpu", precision=precision)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", f"{PROJECTION}_scale"),
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("qwen3", "lm_head.bias"),
        ("gpt2", "transformer.h.2.attn.c_attn.bias"),
        ("t5", "decoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"),
        ("marian", "model.encoder.layernorm_embedding.weight"),
    ],
)
def test_unused_weight_is_rejected(copy_checkpoint, family, name):
    directory = update_weights(copy_checkpoint(family), lambda _: {name: torch.ones(4)})
    with pytest.raises(WidebeamError, match=f"unused weights in .*{name.partition('.')[2]}"):
        Translator.load(directory)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        (f"{PROJECTION}_scale", torch.ones(1), "unused weights .*up_proj.weight_scale"),
        (PROJECTION, torch.ones(48, 32), "two different weights named layers.0.mlp.up_proj.weight"),
        ("step", 3, "step has type int"),
        ("mask", torch.eye(2).to_sparse(), "mask has layout sparse_coo"),
    ],
)
def test_every_pickled_shard_is_validated(copy_checkpoint, name, value, expected):
    directory = copy_checkpoint("llama")
    torch.save(safetensors.torch.load_file(directory / "model.safetensors"), directory / "pytorch_model-1.bin")
    torch.save({name: value}, directory / "pytorch_model-2.bin")
    (directory / "model.safetensors").unlink()
    index = {"weight_map": {"first": "pytorch_model-1.bin", "second": "pytorch_model-2.bin"}}
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    with pytest.raises(WidebeamError, match=expected):
        Translator.load(directory)


@pytest.mark.parametrize(
    ("in_adapter", "suffix", "dtype", "expected"),
    [
        (False, "weight", torch.float8_e4m3fn, "up_proj.weight has dtype float8_e4m3fn"),
        (False, "weight_scale", torch.float32, "unused weights .*up_proj.weight_scale"),
        (True, "lora_A.weight", torch.int8, "lora_A.weight has dtype int8"),
        (True, "lora_embedding_B", torch.float32, "unused weights .*up_proj.lora_embedding_B"),
    ],
)
def test_adapter_and_base_model_are_validated(copy_checkpoint, tmp_path, in_adapter, suffix, dtype, expected):
    base, adapter = copy_checkpoint("llama"), tmp_path / "adapter"
    adapted(base, adapter, target_modules=["up_proj"])
    name = "base_model.model." * in_adapter + PROJECTION.removesuffix("weight") + suffix
    directory, file_name = (adapter, "adapter_model.safetensors") if in_adapter else (base, "model.safetensors")
    update_weights(directory, lambda saved: {name: saved.get(name, torch.ones(1)).to(dtype)}, file_name)
    with pytest.raises(WidebeamError, match=expected):
        Translator.load(adapter)


@pytest.mark.parametrize(
    ("method", "value"),
    [
        ("register_buffer", torch.ones(1)),
        ("register_parameter", torch.nn.Parameter(torch.ones(1))),
        ("add_module", torch.nn.LayerNorm(2)),
    ],
)
def test_unused_weight_in_memory_is_rejected(checkpoints, method, value):
    model, tokenizer = pretrained(checkpoints("llama"))
    getattr(model.model.layers[0].mlp.up_proj, method)("weight_scale", value)
    with pytest.raises(WidebeamError, match=f"unused weights in the model: {PROJECTION}_scale"):
        Translator(model, tokenizer)


@pytest.mark.parametrize(("name", "expected"), [("embedding", "has dtype int8"), ("scale", "unused weights .*scale")])
def test_native_format_is_validated(tmp_path, name, expected):
    directory = shutil.copytree(ROOT / "tests/data/format-1/transformer", tmp_path / "model")
    update_weights(directory, lambda saved: {name: saved[name].to(torch.int8) if name in saved else torch.ones(1)})
    with pytest.raises(WidebeamError, match=expected):
        Translator.load(directory)


def test_fine_tuned_directory_may_hold_unused_tensors_of_its_origin(tmp_path):
    stored = ROOT / "tests/data/format-2/tuned"
    directory = update_weights(shutil.copytree(stored, tmp_path / "tuned"), lambda _: {"v_head.bias": torch.ones(1)})
    assert compute_scores(directory) == compute_scores(stored)


@pytest.mark.parametrize(
    ("family", "name", "dtype"),
    [
        ("gpt2", "transformer.h.0.attn.bias", torch.bool),
        ("gpt2", "transformer.h.1.attn.masked_bias", torch.float32),
        ("llama", "model.layers.1.self_attn.rotary_emb.inv_freq", torch.float32),
        ("t5", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight", torch.float32),
        ("bart", "model.encoder.version", torch.float32),
        ("m2m100", "model.decoder.embed_positions.weights", torch.float32),
    ],
)
def test_legacy_tensor_is_ignored(checkpoints, copy_checkpoint, family, name, dtype):
    directory = update_weights(copy_checkpoint(family), lambda _: {name: torch.ones(4, dtype=dtype)})
    assert compute_scores(directory, family) == compute_scores(checkpoints(family), family)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google/flan-t5-small", "distilbert/distilgpt2"])
def test_published_checkpoint_passes_validation(name):
    (result,) = hub_translator(name, source_prefix="").translate(["The capital of France is"], B=1, max_len=3)
    assert re.search(r"\w", result.text)


@pytest.mark.parametrize("family", ["marian", "pegasus"])
@pytest.mark.parametrize("scale", [1, 0.5])
def test_saved_positions_match_transformers(copy_checkpoint, family, scale):
    directory = copy_checkpoint(family)
    table = pretrained(directory)[0].model.encoder.embed_positions.weight.detach()
    names = [f"model.{side}.embed_positions.weight" for side in ("encoder", "decoder")]
    update_weights(directory, lambda _: {name: (table * scale).clone() for name in names})
    assert_scores_as(Translator.load(directory, device="cpu"), *pretrained(directory))


def add_different_output(directory):
    def create_output(saved):
        (embedding,) = (saved[name] for name in saved if re.search(r"(shared|embed_tokens|wte)\.weight", name))
        return {"lm_head.weight": embedding.flip(0)}

    return update_weights(directory, create_output)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bart", "pegasus"])
def test_saved_output_overrides_tied_config_as_in_transformers(copy_checkpoint, family):
    directory = add_different_output(copy_checkpoint(family))
    assert_scores_as(Translator.load(directory, device="cpu"), *pretrained(directory))


def test_saved_output_overrides_tied_config_under_an_adapter(copy_checkpoint, tmp_path):
    model, tokenizer = adapted(add_different_output(copy_checkpoint("llama")), tmp_path / "adapter")
    assert_scores_as(Translator.load(tmp_path / "adapter", device="cpu"), model, tokenizer)


@pytest.fixture
def fine_tune(cli, tmp_path):
    def run_training(origin):
        rows = [("en", "de"), *tiny.PAIRS["train"][:20]]
        (tmp_path / "pairs.tsv").write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
        done = cli("train", f"checkpoint={origin}", "data.file=pairs.tsv", "train.epochs=1", "device=cpu", "output=run")
        assert done.code == 0, done.err
        return tmp_path / "run"

    return run_training


def test_fine_tuning_saves_the_output_that_overrides_tied_config(copy_checkpoint, fine_tune):
    origin = add_different_output(copy_checkpoint("bart"))
    before, after = (safetensors.torch.load_file(each / "model.safetensors") for each in (origin, fine_tune(origin)))
    assert torch.allclose(after["lm_head.weight"], before["lm_head.weight"], atol=0.01)


def test_marian_ignores_saved_output_only_if_config_is_tied(checkpoints, copy_checkpoint, tmp_path):
    tied = add_different_output(copy_checkpoint("marian"))
    untied = tiny.edited(tied, tmp_path / "untied", config={"tie_word_embeddings": False})
    assert compute_scores(tied) == compute_scores(checkpoints("marian"))
    assert compute_scores(untied) != compute_scores(tied)


@pytest.mark.parametrize(
    ("family", "config", "expected"),
    [
        ("pegasus", {}, True),
        ("bart", {}, False),
        ("bart", {"dtype": "bfloat16"}, True),
        ("gpt2", {"torch_dtype": "bfloat16"}, True),
    ],
)
def test_overflows_float16_follows_family_and_config(copy_checkpoint, family, config, expected):
    assert Translator.load(copy_checkpoint(family, config=config), device="cpu").info.overflows_float16 is expected


def test_bfloat16_weights_overflow_float16_before_and_after_fine_tuning(copy_checkpoint, fine_tune):
    origin = update_weights(copy_checkpoint("bart"), lambda saved: {name: saved[name].bfloat16() for name in saved})
    assert Translator.load(origin, device="cpu").info.overflows_float16
    assert Translator.load(fine_tune(origin), device="cpu").info.overflows_float16
