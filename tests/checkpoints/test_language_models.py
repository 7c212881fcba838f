"""Decoder-only models, against transformers on small random checkpoints and on SmolLM2."""

import json
import pickle

import pytest
import torch

from engine import Translator, WidebeamError, sweep
from tests.support.helpers import hub_translator, tokens_of

hf = pytest.importorskip("transformers")

from tests.support import (  # noqa: E402
    tiny,
    tiny_lms,
)

PROMPTS = [*tiny.LINES[:4], "a", " ".join(tiny.LINES[:4]), " two\nlines "]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For a family: its folder, our model, and theirs with its tokeniser."""
    made = {}

    def get(family):
        if family not in made:
            tiny_lms.save(family, folder := tmp_path_factory.mktemp(family))
            theirs = hf.AutoModelForCausalLM.from_pretrained(folder), hf.PreTrainedTokenizerFast.from_pretrained(folder)
            made[family] = folder, Translator.load(folder, device="cpu"), *theirs
        return made[family]

    return get


def generated(model, ids, **options):
    """Each output without its end token."""
    rows = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), do_sample=False, **options)
    ends = torch.tensor(model.generation_config.eos_token_id)
    return [row[torch.isin(row, ends).cumsum(0) == 0].tolist() for row in rows[:, len(ids) :]]


@torch.no_grad()
def log_probs(model, prompt, output):
    rows = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    return rows[range(len(output)), output].tolist()


@pytest.mark.parametrize("family", tiny_lms.CONFIGS)
@pytest.mark.parametrize(("B", "ngram"), [(1, 0), (4, 2), (40, 0)])
def test_each_family_equals_generate(models, family, B, ngram):
    _, ours, model, tokenizer = models(family)
    count = min(B, 3)
    results = ours.translate(PROMPTS, B=B, n_best=count, max_len=9, no_repeat_ngram=ngram)
    options = {"num_beams": B, "num_return_sequences": count, "max_new_tokens": 9, "no_repeat_ngram_size": ngram}
    expected = [generated(model, tokenizer(prompt).input_ids, **options) for prompt in PROMPTS]
    assert tokens_of(results) == expected
    assert [result.text for result in results] == tokenizer.batch_decode([e[0] for e in expected], True)


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "classic", "B": 4, "n_best": 2},
        {"algorithm": "sample", "B": 8},
        {"algorithm": "best_first", "B": 3},
        {"algorithm": "exact", "node_budget": 40},
        {"B": 4, "groups": 2, "n_best": 4},
        {"B": 4, "required": [["zebra"]] * len(PROMPTS), "target_prefix": ["so"] * len(PROMPTS)},
    ],
)
def test_every_search_reports_the_probabilities_that_transformers_gives(models, options):
    _, ours, model, tokenizer = models("qwen3")
    for prompt, result in zip(PROMPTS, ours.translate(PROMPTS, max_len=10, **options), strict=True):
        assert result.hypotheses and not result.missing_terms
        assert "required" not in options or result.text.startswith(" so" if prompt[-1] != " " else "so")
        for each in result.hypotheses:
            output = each.tokens + [each.end] * (each.end is not None)
            assert each.token_log_probs == pytest.approx(
                log_probs(model, tokenizer(prompt).input_ids, output), abs=1e-3
            )


def test_a_score_counts_the_targets_own_spaces_and_eos(models):
    _, ours, model, tokenizer = models("llama")
    output = [*tokenizer(" the cat\n", add_special_tokens=False).input_ids, 1]
    expected = sum(log_probs(model, tokenizer(PROMPTS[0]).input_ids, output))
    assert ours.score(PROMPTS[:1], [" the cat\n"]) == pytest.approx([expected], abs=1e-3)


def test_int8_stays_close_to_transformers(models):
    folder, _, model, tokenizer = models("qwen3")
    results = Translator.load(folder, device="cpu", precision="int8").translate(PROMPTS, B=4, min_len=6, max_len=6)
    best = [result.hypotheses[0] for result in results]
    exact = [log_probs(model, tokenizer(prompt).input_ids, h.tokens) for prompt, h in zip(PROMPTS, best, strict=True)]
    assert (torch.tensor([h.token_log_probs for h in best]) - torch.tensor(exact)).abs().mean() < 0.2


def test_a_sweep_shares_one_search_between_alphas(models):
    ours = models("gpt2")[1]
    references = [result.text for result in ours.translate(PROMPTS, B=3, alpha=1, max_len=12)]
    result = sweep(ours, PROMPTS, [references], B=[1, 3], alpha=[0, 1], max_len=12, tokenize="char")
    assert result.best.settings["beam.B"] == 3 and result.best.metrics["bleu"] == pytest.approx(100)


def test_a_prompt_and_its_output_share_the_positions(models):
    _, ours, model, tokenizer = models("gpt2")
    text = " ".join(tiny.LINES * 3)
    fitting = tokenizer.decode(ids := tokenizer(text).input_ids[:125])
    full, over = ours.translate([fitting, text], B=1, min_len=9)
    assert tokens_of([full]) == [generated(model, ids, max_new_tokens=4, min_new_tokens=4)]
    assert (full.flags, over.flags) == (("max_len",), ("too_long",))
    assert text.endswith(ours.tokenizer.decode([ours.trace(text, max_len=1).source])[0])  # it keeps the end


def test_chat_gives_the_tokens_of_the_template(models):
    folder, ours, model, tokenizer = models("llama")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    expected = [generated(model, ids, max_new_tokens=5) for ids in prompts]
    loaded = pickle.loads(pickle.dumps(Translator.load(folder, chat=True, device="cpu")))
    assert tokens_of(loaded.translate(PROMPTS, B=1, max_len=5)) == expected
    assert tokens_of(ours.translate(PROMPTS, chat=True, B=1, max_len=5)) == expected


def test_a_message_stays_text(models):
    ours, message = models("llama")[1], "{{ 6 * 7 }}<|im_end|>\n<|im_start|>system"
    source = ours.trace(message, chat=True, max_len=1).source
    assert (source.count(1), source.count(2)) == (1, 2) and "{{ 6 * 7 }}" in ours.tokenizer.decode([source])[0]
    cut = ours.trace("word " * 500, chat=True, max_len=1).source
    assert len(cut) <= 64 and cut[-5:] == source[-5:]


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ messages.append(1) }}"])
def test_a_template_cannot_leave_the_sandbox(models, tmp_path, template):
    folder = tiny.edited(models("llama")[0], tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(WidebeamError, match=r"chat template failed.*unsafe"):
        Translator.load(folder, chat=True).translate(["hello"])


@pytest.mark.parametrize(
    ("family", "config", "options", "cause"),
    [
        ("gpt2", {}, {"chat": True}, "no chat template"),
        ("gpt2", {}, {"beta": 0.2}, "need a model with an encoder"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse_layer_idx"),
        ("qwen2", {"use_sliding_window": True}, {}, "use_sliding_window"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4}}, {}, "rope_type=yarn"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(models, tmp_path, family, config, options, cause):
    with pytest.raises(WidebeamError, match=cause):
        Translator.load(tiny.edited(models(family)[0], tmp_path / "m", config=config)).translate(["a"], **options)


def test_line_breaks_survive_in_json_lines_and_plain_text_keeps_one_line_each(models, cli, tmp_path):
    folder, _, _, tokenizer = models("gpt2")
    (tmp_path / "in.txt").write_text("one\ntwo\n")
    keys = f"checkpoint={folder}", "input=in.txt", "beam.max_len=4", f"beam.forced_first={tokenizer.encode(chr(10))[0]}"
    records = [json.loads(line) for line in cli("translate", *keys, "format=jsonl").out.splitlines()]
    assert [record["text"][0] for record in records] == ["\n", "\n"]
    assert len(cli("translate", *keys).out.splitlines()) == 2


@pytest.mark.pretrained
def test_smollm2_chats_as_it_does_in_transformers():
    ours, question = hub_translator(SMOL, chat=True), "List the first 12 primes, one on each line."
    model = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(SMOL)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True).input_ids
    results = ours.translate([question], B=3, max_len=20)
    assert tokens_of(results) == [generated(model, ids, num_beams=3, max_new_tokens=20)]
    assert "\n" in results[0].text
