"""LoRA folders, against PEFT's own loading of them; and transformers models in memory, as a `Translator`."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import torch  # noqa: E402

from engine import Translator, WidebeamError  # noqa: E402
from engine.checkpoints.digest import model_digest  # noqa: E402
from tests.support.helpers import ROOT, tokens_of  # noqa: E402
from tests.support.tiny import LANGUAGES, LINES, edited  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pretrained(folder):
    encodes = hf.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = hf.AutoModelForSeq2SeqLM if encodes else hf.AutoModelForCausalLM
    return kind.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def adapted(base, folder, grown=False, **options):
    """Save an adapter whose weights have all moved. Returns the model that has it, and its tokeniser."""
    torch.manual_seed(0)
    model, tokenizer = pretrained(base)
    if grown:
        tokenizer.add_tokens(["lamp."])
        model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size + 3), mean_resizing=False)
        tokenizer.save_pretrained(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def assert_scores_as(translator, model, tokenizer):
    """The log-probability of each token of some outputs is what the model's own forward pass gives."""
    for line, result in zip(LINES[:3], translator.translate(LINES[:3], B=2, max_len=5), strict=True):
        best, source = result.hypotheses[0], tokenizer(line, return_tensors="pt").input_ids
        tokens = torch.tensor([best.tokens + [best.end] * (best.end is not None)])
        if model.config.is_encoder_decoder:
            fed = torch.cat([torch.tensor([[translator.info.start]]), tokens[:, :-1]], 1)
            logits = model(input_ids=source, decoder_input_ids=fed).logits
        else:
            logits = model(input_ids=torch.cat([source, tokens[:, :-1]], 1)).logits[:, -tokens.shape[1] :]
        expected = logits.log_softmax(2).gather(2, tokens[:, :, None]).flatten()
        assert best.token_log_probs == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {"task_type": "SEQ_2_SEQ_LM", "rank_pattern": {"v": 3}, "alpha_pattern": {"EncDecAttention.q": 20}}),
        ("t5", {"target_modules": ["wo", "lm_head"], "use_rslora": True}),
        ("flan", {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("bart", {"target_modules": ["fc1", "k_proj"], "bias": "all", "grown": True}),
        ("gpt2", {"task_type": "CAUSAL_LM", "target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("gpt2", {"target_modules": ["c_fc", "wte"], "grown": True}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "grown": True}),
        ("llama", {"modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_an_adapter_gives_what_peft_gives(checkpoints, tmp_path, family, options):
    model, tokenizer = adapted(checkpoints(family), tmp_path, **options)
    assert_scores_as(Translator.load(tmp_path, device="cpu"), model, tokenizer)
    assert_scores_as(Translator(model, tokenizer), model, tokenizer)


@pytest.fixture(scope="module")
def adapter(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapted(checkpoints("t5"), folder)
    return folder


def decoded(checkpoint, **options):
    return tokens_of(Translator.load(checkpoint, device="cpu", **options).translate(LINES[:4], B=2, max_len=6))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type=SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"some_later_variant": True}, "some_later_variant"),
        ({"lora_alpha": "many"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "has no base model"),
        ({"base_model_name_or_path": "/moved/away"}, "/moved/away does not exist. Name the model"),
        ({"base_model_name_or_path": "bart"}, "doesn't fit its base model"),
    ],
)
def test_an_adapter_that_cant_be_used_is_refused_by_name(checkpoints, adapter, tmp_path, changes, cause):
    if changes.get("base_model_name_or_path") == "bart":
        changes = {"base_model_name_or_path": str(checkpoints("bart"))}
    with pytest.raises(WidebeamError, match=cause):
        Translator.load(edited(adapter, tmp_path / "adapter", adapter_config=changes))


def test_an_adapter_is_read_without_peft_or_transformers(checkpoints, adapter):
    program = (
        f"import sys, engine; print(engine.Translator.load({str(adapter)!r}).score(['a lamp'], ['a']), "
        "{'peft', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    ours, base = (Translator.load(folder).score(["a lamp"], ["a"]) for folder in (adapter, checkpoints("t5")))
    assert done.stdout == f"{ours} set()\n" and ours != base


def test_an_adapters_folder_is_a_model_like_any_other(checkpoints, adapter, tmp_path, cli):
    base = shutil.copytree(checkpoints("t5"), tmp_path / "base")
    folder = edited(adapter, tmp_path / "run/checkpoint-5", adapter_config={"base_model_name_or_path": str(base)})
    with pytest.raises(WidebeamError, match=r"probably meant checkpoint=.*checkpoint-5$"):
        Translator.load(folder.parent)
    (tmp_path / "in.txt").write_text(LINES[0])
    keys = ["translate", f"checkpoint={folder}", "input=in.txt", "device=cpu"]
    assert cli(*keys).out == Translator.load(adapter).translate(LINES[:1])[0].text + "\n"
    assert "never overwritten" in cli(*keys, f"output={folder}/adapter_config.json").err

    before = model_digest(folder)
    (base / "generation_config.json").write_text(json.dumps({"num_beams": 2}))
    assert model_digest(folder) != before
    shutil.copytree(base, folder, dirs_exist_ok=True)  # whole weights beside an adapter have it merged in
    assert decoded(folder) == decoded(base)


@pytest.mark.parametrize("family", ["t5", "marian", "m2m100", "mbart50", "qwen3"])
def test_a_model_in_memory_translates_as_its_folder_does(checkpoints, family):
    (model, tokenizer), languages = pretrained(checkpoints(family)), LANGUAGES.get(family, {})
    expected = Translator.load(checkpoints(family), device="cpu", **languages)
    for translator in (
        Translator(model, tokenizer, **languages),
        Translator.load(model, tokenizer=tokenizer, **languages),
    ):
        assert translator.settings() == expected.settings()
        ours, theirs = (each.translate(LINES[:3], max_len=6) for each in (translator, expected))
        assert [result.text for result in ours] == [result.text for result in theirs]
        assert tokens_of(ours) == tokens_of(theirs)


def test_a_translator_follows_its_model_and_a_copy_does_not(checkpoints):
    model, tokenizer = pretrained(checkpoints("bart"))
    translator = Translator(model.train(), tokenizer, workers=1)
    copy, engine = pickle.loads(pickle.dumps(translator)), translator.engine
    before = translator.score(LINES[:2], LINES[:2])
    assert translator.engine is engine and model.training
    tokenizer.add_tokens(["lamp."])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.model.decoder.layers[0].fc1.weight.data.mul_(1.5)
    assert_scores_as(translator, model.eval(), tokenizer)
    assert translator.score(LINES[:2], LINES[:2]) != before == copy.score(LINES[:2], LINES[:2])
    assert translator.engine.settings.workers == 1


def test_mistakes_with_a_model_in_memory_are_named(checkpoints):
    model, tokenizer = pretrained(checkpoints("t5"))
    for call, cause in [
        (lambda: Translator.load(model), "needs its transformers tokeniser as tokenizer="),
        (lambda: Translator.load([model, model], tokenizer=tokenizer), "one transformers model"),
        (lambda: Translator.load(checkpoints("t5"), tokenizer=tokenizer), "tokenizer= is for a model in memory"),
        (lambda: Translator(model, tokenizer, revision="v1"), "no effect on a model in memory"),
        (lambda: Translator(model.encoder, tokenizer), "not one of transformers' own classes that can generate"),
        (lambda: Translator(torch.nn.Linear(2, 2), tokenizer), "needs a ModelInfo"),
    ]:
        with pytest.raises(WidebeamError, match=cause):
            call()
