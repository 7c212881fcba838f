"""`engine.accelerate`: it leaves the model alone, sees every change to it, and hands back what it can't reproduce."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import partial

import pytest

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import torch  # noqa: E402
from torch import nn  # noqa: E402

import engine  # noqa: E402
from engine import WidebeamError  # noqa: E402
from engine.checkpoints.in_memory import checksums  # noqa: E402
from engine.integrations.transformers import twin  # noqa: E402
from engine.runtime.worker_pool import join_worker_threads  # noqa: E402
from tests.support import in_memory  # noqa: E402
from tests.support.in_memory import EOS, PAD, SIZE, inputs, original  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEARCH = {"num_beams": 3, "max_new_tokens": 6}
SCORED = SEARCH | {"return_dict_in_generate": True, "output_scores": True}


@pytest.fixture
def said(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "engine.bridge"]


@pytest.fixture
def builds(monkeypatch):
    """One entry for each time that our network is made."""
    made, make = [], twin._create_engine
    monkeypatch.setattr(twin, "_create_engine", lambda reading: made.append(1) or make(reading))
    return made


def scores(model, inner=None):
    """They show any change to the weights. They must be transformers' own."""
    batch = inputs(model)
    ours, theirs = model.generate(**batch, **SCORED), original(inner or model, **batch, **SCORED)
    assert ours.get("cache") is None and torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.sequences_scores, theirs.sequences_scores, atol=1e-4, rtol=1e-4)
    return ours.sequences_scores


def differ(first, second):
    return not torch.allclose(first, second, atol=1e-3)


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_the_model_is_left_as_it_was(family, tmp_path, said):
    model = in_memory.model(family)
    untouched, signature, random = copy.deepcopy(model), inspect.signature(model.generate), torch.get_rng_state()
    assert engine.accelerate(engine.accelerate(model)) is model and inspect.signature(model.generate) == signature
    with torch.autocast("cpu"), torch.inference_mode():
        under_autocast = model.generate(**inputs(model), **SEARCH)
    assert torch.equal(under_autocast, untouched.generate(**inputs(model), **SEARCH))
    expected = scores(model)
    assert torch.equal(torch.get_rng_state(), random) and set(vars(model)) - set(vars(untouched)) == {"generate"}
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0)
    assert all(weight.requires_grad and weight.untyped_storage().resizable() for weight in model.parameters())
    assert (model.config, model.generation_config) == (untouched.config, untouched.generation_config)

    model.save_pretrained(tmp_path)
    with torch.inference_mode():
        loaded = copy.deepcopy(type(model).from_pretrained(tmp_path))
    assert not differ(scores(engine.accelerate(loaded)), expected)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.get_input_embeddings().weight.data.mul_(1.1)
        assert differ(scores(other), expected)
    assert not differ(scores(model), expected) and not said()


def test_the_model_and_its_twin_are_freed():
    model = engine.accelerate(in_memory.model("t5"))
    scores(model)
    first = weakref.ref(twin.twin_of(model)._engine.model.network.output)
    model.shared.weight.data.mul_(1.1)
    scores(model)
    second = twin.twin_of(model)._engine
    held = [first, weakref.ref(model), weakref.ref(second.model.network)]
    del model, second
    join_worker_threads()
    gc.collect()
    assert [each() for each in held] == [None] * 3


def _train(model, optimiser):
    batch = inputs(model)
    model(**batch, labels=batch["input_ids"]).loss.backward()
    optimiser.step()


def _swap_two_rows(model):
    weight = model.model.decoder.layers[0].fc1.weight.data
    weight[[0, 1]] = weight[[1, 0]]


def _untie(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.flip(0))


CHANGES = [
    lambda model: _train(model, torch.optim.SGD(model.parameters(), 0.1)),
    lambda model: _train(model, torch.optim.AdamW(model.parameters(), 0.01, fused=True)),
    lambda model: model.model.encoder.layers[1].self_attn.k_proj.weight.data[3, 5].add_(2),
    lambda model: model.model.decoder.layers[1].fc2.weight.data.neg_(),
    _swap_two_rows,
    lambda model: model.final_logits_bias.normal_(),
    lambda model: model.model.decoder.embed_positions.weight.data.mul_(2),
    lambda model: model.load_state_dict({name: 0.9 * each for name, each in model.state_dict().items()}),
    lambda model: model.to(torch.bfloat16).to(torch.float32),
    lambda model: model.resize_token_embeddings(SIZE + 9, mean_resizing=False),
    _untie,
]


def test_every_change_to_the_weights_is_seen_and_no_change_costs_no_rebuilding(builds, said):
    model = engine.accelerate(in_memory.model("marian"))
    before = scores(model)
    for count, change in enumerate(CHANGES, 2):
        change(model)
        after = scores(model)
        assert differ(after, before), count
        model.generate(**inputs(model), **SEARCH)
        assert len(builds) == count
        before = after
    assert not said()


def test_both_checksums_see_the_least_change(monkeypatch):
    monkeypatch.setattr(checksums, "_PIECE", 256)
    tensors = [torch.randn(40, 6), torch.randn(7).bfloat16()[1:], torch.randn(3).half()]
    for function in (checksums.on_host, checksums.on_device):
        seen = {function(tensors)}
        for tensor in tensors:
            tensor.view(-1).view(torch.int16)[-1] ^= 1
            seen.add(function(tensors))
            tensor.neg_()
            seen.add(function(tensors))
            tensor.copy_(tensor.flip(0))
            seen.add(function(tensors))
        assert len(seen) == 10 and function(tensors) in seen


def lora(**options):
    return peft.LoraConfig(r=2, init_lora_weights=False, **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {"task_type": "SEQ_2_SEQ_LM", "target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
        ("gpt2", {"task_type": "CAUSAL_LM", "target_modules": ["c_attn", "c_proj", "wte"], "use_rslora": True}),
    ],
)
def test_adapters_are_followed(family, options, said):
    inner = in_memory.model(family)
    plain = scores(engine.accelerate(inner))
    model = peft.get_peft_model(inner, lora(**options)).eval()
    first = scores(engine.accelerate(model), inner)
    model.add_adapter("other", lora(**options | {"target_modules": ["v" if family == "t5" else "c_fc"]}, use_dora=True))
    assert not differ(scores(model.eval(), inner), first) and differ(first, plain)
    with model.disable_adapter():
        assert not differ(scores(model, inner), plain)
    model.set_adapter("other")
    second = scores(model, inner)
    _train(model, torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1))
    assert differ(second, first) and differ(scores(model, inner), second)
    assert torch.equal(engine.generate(model, **inputs(inner), **SEARCH), original(inner, **inputs(inner), **SEARCH))
    model.set_adapter("default")
    if family == "t5":  # merging into GPT-2's embeddings would change the output layer too
        model.merge_adapter()
        assert not differ(scores(model, inner), first)
        with model.disable_adapter():
            assert not differ(scores(model, inner), plain)
        assert not differ(scores(model.merge_and_unload()), first)
    assert not said()


def test_the_generation_config_of_pefts_wrapper_counts():
    model = peft.get_peft_model(in_memory.model("llama"), lora(task_type="CAUSAL_LM")).eval()
    model.generation_config = hf.GenerationConfig(**SEARCH, eos_token_id=EOS, pad_token_id=PAD)
    assert torch.equal(engine.generate(model, **inputs(model)), model.generate(**inputs(model)))


class Streamer:
    def put(self, tokens):
        pass

    def end(self):
        pass


def refused_and_handed_back(model, said, reason, **options):
    """`engine.generate` names the reason, and `accelerate` gives what the original does, with one warning."""
    options = {"max_new_tokens": 4} | inputs(model) | options
    with pytest.raises(WidebeamError, match=reason):
        engine.generate(model, **options)
    outputs, before = [], len(said())
    for _ in range(3):
        torch.manual_seed(0)
        output = model.generate(**options)
        outputs.append(getattr(output, "sequences", output).tolist())
        engine.accelerate(model)
    assert outputs[0] == outputs[1] == outputs[2] and len(said()) == before + 1 and reason in said()[-1]


@pytest.mark.parametrize(
    ("family", "reason", "options"),
    [
        ("t5", "do_sample", {"do_sample": True}),
        ("t5", "do_sample", {"generation_config": hf.GenerationConfig(do_sample=True)}),
        ("t5", "streamer", {"streamer": Streamer()}),
        ("t5", "max_time", {"max_time": 1000.0}),
        ("t5", "stopping_criteria", {"stopping_criteria": [hf.EosTokenCriteria(21)]}),
        ("t5", "output_logits", {"output_logits": True, "return_dict_in_generate": True}),
        ("t5", "output_scores in a greedy", {"output_scores": True, "return_dict_in_generate": True}),
        ("t5", "inputs_embeds", {"input_ids": None, "inputs_embeds": torch.ones(5, 9, 32)}),
        ("t5", "in the middle", {"attention_mask": torch.tensor([[1, 0, 1] * 3] * 5)}),
        ("t5", "has EOS", {"decoder_input_ids": torch.tensor([[5, EOS, 6]] * 5)}),
        ("t5", "beam.alpha", {"num_beams": 2, "length_penalty": 9.0}),
        ("t5", "every token was banned", {"suppress_tokens": list(range(SIZE))}),
        ("m2m_100", "treats specially", {"attention_mask": None}),
        ("gpt2", "padded on the right", inputs(None, "right")),
        ("gpt2", "token_type_ids", {"token_type_ids": torch.ones(5, 9, dtype=torch.long)}),
        ("gpt2", "position_ids", {"position_ids": torch.arange(3, 12).repeat(5, 1)}),
        ("gpt2", "assisted", {"prompt_lookup_num_tokens": 2, "input_ids": torch.tensor([[5]]), "attention_mask": None}),
        ("llama", "end of the model's positions", {"min_new_tokens": 34, "max_new_tokens": 34}),
    ],
)
def test_an_option_that_cant_be_reproduced_is_handed_back(family, reason, options, said):
    refused_and_handed_back(in_memory.model(family), said, reason, **options)


class OwnForward(hf.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def _mlp(model):
    return model.model.layers[1].mlp


def _with_dropout(model):
    model.config.attention_dropout = model.model.layers[0].self_attn.attention_dropout = 0.5
    model.train()


EDITS = {
    "training mode": _with_dropout,
    "layers.1.mlp has a forward hook": lambda model: _mlp(model).register_forward_hook(lambda _, x, y: 2 * y) and None,
    "the model's generate": lambda model: setattr(model, "generate", partial(model.generate, num_beams=2)),
    "has been replaced": lambda model: setattr(_mlp(model), "forward", lambda x: x),
    "act_fn is a torch.nn.modules.activation.Tanh": lambda model: setattr(_mlp(model), "act_fn", nn.Tanh()),
    "up_proj.bias": lambda model: setattr(_mlp(model), "up_proj", nn.Linear(32, 48)),
    "variance_epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 1.0),
    "inv_freq": lambda model: model.model.rotary_emb.inv_freq.div_(4) is None or None,
    "has 1 layers": lambda model: setattr(model.model, "layers", model.model.layers[:1]),
    "OwnForward has its own forward": lambda model: setattr(model, "__class__", OwnForward),
    "float64": lambda model: model.double(),
    "peft.tuners.ia3": lambda model: peft.get_peft_model(model, peft.IA3Config(init_ia3_weights=False)).eval(),
    "unsupported architecture opt": lambda model: hf.OPTForCausalLM(
        hf.OPTConfig(vocab_size=SIZE, hidden_size=8, ffn_dim=8, num_hidden_layers=1, num_attention_heads=1)
    ).eval(),
}


@pytest.mark.parametrize("reason", EDITS)
def test_a_model_that_cant_be_reproduced_is_handed_back(reason, said):
    model = in_memory.model("llama")
    refused_and_handed_back(EDITS[reason](model) or model, said, reason)


def test_a_learnt_prompt_is_handed_back(said):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(in_memory.model("llama"), config).eval()
    expected = model.generate(**inputs(model), **SEARCH)
    assert torch.equal(engine.accelerate(model).generate(**inputs(model), **SEARCH), expected) and len(said()) == 1
    with pytest.raises(WidebeamError, match="learnt prompt"):
        engine.generate(model, **inputs(model), **SEARCH)


def test_what_changes_nothing_is_not_handed_back(said):
    model = engine.accelerate(in_memory.model("llama"))
    model.enable_input_require_grads()
    model(**inputs(model), output_hidden_states=True)  # which leaves hooks behind
    model.config.pad_token_id, model.config.use_cache = 7, False
    scores(model.train())  # it has no dropout
    rounded = copy.deepcopy(model)
    rounded.load_state_dict({name: each.bfloat16() for name, each in model.state_dict().items()})
    exact = original(rounded, **inputs(model), **SEARCH)
    assert torch.equal(model.bfloat16().generate(**inputs(model), **SEARCH), exact)
    ending = model.generate(**inputs(model), max_new_tokens=500, eos_token_id=list(range(SIZE)))
    model.generate = partial(model.generate, max_new_tokens=2)
    assert ending.shape == (5, 10) and model.generate(**inputs(model)).shape == (5, 11) and not said()


def test_a_processor_may_itself_generate(said):
    model = engine.accelerate(in_memory.model("gpt2"))

    def looking_ahead(ids, scores):
        ahead = model.generate(ids[:, -1:], attention_mask=torch.ones_like(ids[:, -1:]), max_new_tokens=1)
        return scores.scatter(1, ahead[:, -1:], -torch.inf)

    options = inputs(model) | SEARCH | {"logits_processor": [looking_ahead]}
    assert torch.equal(model.generate(**options), original(model, **options))
    assert len(said()) == 1 and "inside a logits processor" in said()[0]


def test_mistakes_are_errors_and_no_keyword_is_dropped(said):
    model = engine.accelerate(in_memory.model("t5"))
    for options, cause in [({"num_beam": 3}, "num_beam"), ({"num_beams": 2, "num_return_sequences": 3}, "smaller")]:
        for generate in (model.generate, lambda **keys: engine.generate(model, **keys)):
            with pytest.raises(WidebeamError, match=cause):
                generate(**inputs(model), **options)
    assert not said()
    with pytest.raises(WidebeamError, match="outside the model's vocabulary"):
        engine.generate(model, torch.tensor([[SIZE]]))
    with pytest.raises(WidebeamError, match="expected a transformers model that can generate, not a str"):
        engine.accelerate("google-t5/t5-small")


def test_a_trainer_reports_the_same_metrics(checkpoints, tmp_path, builds, said):
    pytest.importorskip("accelerate")
    from engine import corpus_bleu
    from tests.support.tiny import PAIRS

    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoints("t5"))
    rows = [tokenizer(source, text_target=target) for source, target in PAIRS["train"][:32]]

    def metrics(output):
        texts = [tokenizer.batch_decode(ids.clip(0), skip_special_tokens=True) for ids in output]
        return {"bleu": corpus_bleu(texts[0], [texts[1]]).score, "sum": int(output.predictions.sum())}

    def history(prepare):
        arguments = hf.Seq2SeqTrainingArguments(
            tmp_path, max_steps=6, eval_strategy="steps", eval_steps=2, learning_rate=0.01, save_strategy="no",
            predict_with_generate=True, generation_num_beams=3, generation_max_length=10, use_cpu=True,
            disable_tqdm=True, neftune_noise_alpha=1,
        )  # fmt: skip
        model = prepare(hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoints("t5")))
        collator = hf.DataCollatorForSeq2Seq(tokenizer, model)
        trainer = hf.Seq2SeqTrainer(model, arguments, collator, rows, rows[:12], compute_metrics=metrics)
        trainer.train()
        evaluations = [entry for entry in trainer.state.log_history if "eval_sum" in entry]
        return [(entry["eval_loss"], entry["eval_bleu"], entry["eval_sum"]) for entry in evaluations]

    expected = history(lambda model: model)
    assert history(engine.accelerate) == expected and len({total for *_, total in expected}) == 3
    assert len(builds) == 3 and not said()
