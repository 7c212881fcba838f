"""`engine.generate` against transformers' `generate`, on tiny models of every family."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

hf = pytest.importorskip("transformers")

import torch  # noqa: E402

import engine  # noqa: E402
from engine import WidebeamError  # noqa: E402
from engine.runtime import memory_planner, worker  # noqa: E402
from tests.support import in_memory  # noqa: E402
from tests.support.in_memory import EOS, LANGUAGE_MODELS, PAD, SHAPES, SIZE, START, inputs, original  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DETAILS = {"return_dict_in_generate": True, "output_scores": True}
OPTIONS = [
    {"num_beams": 1},
    {"num_beams": 4, "num_return_sequences": 3},
    {"length_penalty": 2.0, "early_stopping": True},
    {"length_penalty": -0.5},
    {"length_penalty": 1.5, "early_stopping": "never"},
    {"max_new_tokens": None, "max_length": 14, "min_length": 12},
    {"max_new_tokens": None},
    {"max_new_tokens": 1, "forced_bos_token_id": 9, "forced_eos_token_id": 8},
    {"min_new_tokens": 5, "no_repeat_ngram_size": 2},
    {"min_new_tokens": 30, "no_repeat_ngram_size": 1, "renormalize_logits": True},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 1.7, "num_beams": 1},
    {"repetition_penalty": 0.8, "no_repeat_ngram_size": 2},
    {"forced_bos_token_id": 9, "forced_eos_token_id": EOS},
    {"forced_eos_token_id": [EOS, 7], "eos_token_id": [EOS, 7], "num_beams": 1},
    {"eos_token_id": [EOS, *range(10, 20)], "min_new_tokens": 2, "num_return_sequences": 3},
    {"eos_token_id": [EOS, *range(10, 20)], "num_beams": 1, "pad_token_id": None},
    {"eos_token_id": None},
    {"pad_token_id": 0},
    {"pad_token_id": 0, "num_beams": 1},
    {"bans": True},
    {"sequence_bias": [[[EOS], 1.5], [[5], 3.0], [[5, 6], 4.0]], "begin_suppress_tokens": list(range(20, 40))},
    {"exponential_decay_length_penalty": (2, 1.5), "encoder_no_repeat_ngram_size": 1},
    {"num_beams": 35, "num_return_sequences": 4, "max_new_tokens": 3},
    {"cache_implementation": "static", "temperature": 0.5},
    {"num_return_sequences": 3, **DETAILS},
    {"eos_token_id": [EOS, *range(10, 25)], "min_new_tokens": 1, "no_repeat_ngram_size": 2, **DETAILS},
    {"return_dict_in_generate": True},
    {"return_dict_in_generate": True, "num_beams": 1},
]


def same(model, batch, **options):
    options = {"num_beams": 3, "max_new_tokens": 8} | options
    ours, theirs = engine.generate(model, **batch, **options), original(model, **batch, **options)
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.tolist() == theirs.tolist() and ours.dtype == theirs.dtype and not ours.is_inference()
        return ours
    assert set(ours) == set(theirs) - {"cache", "past_key_values"}
    for key in set(ours) - {"scores"}:
        torch.testing.assert_close(ours[key], theirs[key], atol=1e-3, rtol=1e-4)
    if "scores" in ours:
        assert len(ours.scores) == len(theirs.scores)
        used = [
            model.compute_transition_scores(each.sequences, each.scores, each.get("beam_indices"), True)
            for each in (ours, theirs)
        ]
        torch.testing.assert_close(*used, atol=1e-3, rtol=1e-4)
    return ours.sequences


def bans(model, batch):
    """A token and some sequences that the search would otherwise use. One starts before the output does."""
    start = 1 if model.config.is_encoder_decoder else 9
    rows = original(model, **batch, num_beams=3, min_new_tokens=6, max_new_tokens=6)[:, start - 1 :].tolist()
    return {"bad_words_ids": [rows[0][:2], rows[1][2:5], rows[2][3:4], [EOS]], "suppress_tokens": [PAD, rows[4][1]]}


@pytest.mark.parametrize("family", SHAPES)
def test_every_family_and_option_equals_generate(family):
    """One family of each kind meets every option, and the others a third of them each."""
    model = in_memory.model(family)
    batch, turn = inputs(model), list(SHAPES).index(family) % 3
    for options in OPTIONS if family in ("t5", "llama") else OPTIONS[turn::3]:
        same(model, batch, **bans(model, batch) if "bans" in options else options)


@pytest.mark.parametrize("family", [family for family in SHAPES if family not in LANGUAGE_MODELS])
def test_an_encoders_input_may_be_padded_on_the_left(family):
    model = in_memory.model(family)
    same(model, inputs(model, "left"), **DETAILS)


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
def test_the_ways_to_give_inputs_and_settings(family):
    model = in_memory.model(family)
    batch, config = inputs(model), hf.GenerationConfig(num_beams=2, max_length=13, length_penalty=0.0)
    same(model, {"input_ids": batch["input_ids"]})
    same(model, {"inputs": batch["input_ids"].int(), "attention_mask": batch["attention_mask"].bool()})
    same(model, batch, labels=batch["input_ids"], synced_gpus=False, use_cache=False, streamer=None)
    model.generation_config.update(num_beams=4, no_repeat_ngram_size=1, max_new_tokens=4)
    for args in ([batch["input_ids"]], [batch["input_ids"], config]):
        assert torch.equal(engine.generate(model, *args), original(model, *args))
    assert config == hf.GenerationConfig(num_beams=2, max_length=13, length_penalty=0.0)


def test_a_language_model_needs_no_prompt_and_its_mask_may_have_holes():
    model = in_memory.model("llama")
    same(model, {}, forced_bos_token_id=9)
    batch = inputs(model)
    batch["attention_mask"][:, 6] = 0
    same(model, batch, repetition_penalty=1.5)


@pytest.mark.parametrize("family", ["t5", "mbart"])
def test_the_decoder_may_be_given_its_first_tokens(family):
    model = in_memory.model(family)
    batch, first = inputs(model), torch.arange(15).view(5, 3) + 10
    started = torch.cat([torch.full((5, 1), START), first], 1)
    same(model, batch, decoder_input_ids=first, forced_bos_token_id=9, no_repeat_ngram_size=1, min_length=7)
    same(model, batch, decoder_input_ids=started, decoder_attention_mask=torch.ones_like(started), num_beams=1)
    same(model, batch, decoder_input_ids=started, num_return_sequences=2, min_new_tokens=2, **DETAILS)
    same(model, batch, decoder_start_token_id=[5, 6, 7, 8, 9])


def test_greedy_search_of_one_input_gives_its_scores():
    model = in_memory.model("gpt2")
    options = inputs(model, count=1) | {"max_new_tokens": 5, "repetition_penalty": 1.3} | DETAILS
    torch.testing.assert_close(engine.generate(model, **options).scores, original(model, **options).scores)


class Counting(hf.LogitsProcessor):
    """Has state for each input, depends on the scores' level, and notes how it was called."""

    def __init__(self, inputs):
        self.pressure, self.calls = torch.zeros(inputs), []

    def __call__(self, input_ids, scores):
        self.calls.append((input_ids.clone(), scores.shape, threading.current_thread(), scores.is_inference()))
        self.pressure += torch.arange(len(self.pressure)) * 0.2
        scores = torch.where(scores > -2, scores, 1.5 * scores).clamp(min=-9)
        scores[:, EOS] = self.pressure.repeat_interleave(len(scores) // len(self.pressure)) - 15
        return scores.scatter(1, input_ids[:, -2:], -9.0)


@pytest.mark.parametrize("family", ["t5", "qwen3"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_processor_is_called_as_generate_calls_it(family, beams, monkeypatch):
    monkeypatch.setattr(memory_planner, "CPU_CONFIG", replace(memory_planner.CPU_CONFIG, max_rows=8, max_blocks=64))
    model, count = in_memory.model(family), 30  # which would otherwise take turns, on several workers
    options = inputs(model, count=count) | {"num_beams": beams, "max_new_tokens": 8, "min_new_tokens": 2}
    ours, theirs = Counting(count), Counting(count)
    expected = original(model, **options, logits_processor=[theirs], renormalize_logits=True)
    assert torch.equal(engine.generate(model, **options, logits_processor=[ours], renormalize_logits=True), expected)
    assert len(set((expected[:, -8:] == EOS).int().argmax(1).tolist())) > 2
    for (seen, *facts), (wanted, *expected_facts) in zip(ours.calls, theirs.calls, strict=True):
        assert facts == expected_facts and seen.shape == wanted.shape
        assert beams > 1 or torch.equal(seen, wanted)


@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_a_prefix_function_sees_only_prefixes_that_it_allowed(family):
    model = in_memory.model(family)
    start = 1 if model.config.is_encoder_decoder else 9
    entries = [[5, EOS], [5, 6, 7, 8, EOS], [9, 10, EOS], [9, 11, 12, EOS], [5, 13, EOS]]
    shifts = sqlite3.connect(":memory:")  # which only its own thread may use

    def allowed(row, tokens):
        (shift,), done = shifts.execute("select 3 * ?", [row]).fetchone(), tokens[start:].tolist()
        own = [[token if token == EOS else token + shift for token in entry] for entry in entries[: 2 + row]]
        return [EOS] if EOS in done else [entry[len(done)] for entry in own if entry[: len(done)] == done]

    for beams in (1, 2, 4):
        same(model, inputs(model), prefix_allowed_tokens_fn=allowed, num_beams=beams)
    options = inputs(model) | {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 8} | DETAILS
    ours, theirs = (each(model, **options, prefix_allowed_tokens_fn=allowed) for each in (engine.generate, original))
    real = theirs.sequences_scores > -1e6
    assert real.tolist() == (ours.sequences_scores > -1e6).tolist() and real[:4].tolist() == [True, True, False, False]
    assert torch.equal(ours.sequences[real], theirs.sequences[real, : start + 5])
    assert torch.equal(ours.sequences[2:4], ours.sequences[:2])
    shifts.close()


def test_a_greedy_search_bears_infinite_scores():
    def extreme(ids, scores):
        step = ids.shape[1]
        return scores.index_fill(1, torch.tensor([7, 9]), torch.inf) if step == 2 else scores - torch.inf ** (step - 3)

    model = in_memory.model("t5")
    same(model, inputs(model), logits_processor=[extreme], num_beams=1)


def test_an_error_in_a_processor_reaches_the_caller_and_harms_no_later_call():
    model = in_memory.model("t5")
    batch = inputs(model)
    with pytest.raises(ZeroDivisionError):
        engine.generate(model, **batch, num_beams=2, logits_processor=[lambda ids, scores: 1 // 0])
    with pytest.raises(WidebeamError, match=rf"shape, \[10, {SIZE}\]"):
        engine.generate(model, **batch, num_beams=2, logits_processor=[lambda ids, scores: scores[0]])
    same(model, batch, logits_processor=[lambda ids, scores: scores])


def test_inputs_that_dont_fit_in_memory_together_are_refused(monkeypatch):
    def short_of_memory(*arguments):
        raise MemoryError

    monkeypatch.setattr(worker, "BeamSearch", short_of_memory)
    model = in_memory.model("t5")
    with pytest.raises(WidebeamError, match="out of memory on 5 inputs at once"):
        engine.generate(model, **inputs(model), logits_processor=[Counting(5)])


def test_threads_may_call_at_once():
    model = in_memory.model("llama")

    def call(function, seed):
        processors = [Counting(5)] * (seed % 2)
        return function(model, **inputs(model, seed=seed), num_beams=3, max_new_tokens=6, logits_processor=processors)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(call, [engine.generate] * 8, range(8)))
    assert [each.tolist() for each in found] == [call(original, seed).tolist() for seed in range(8)]
