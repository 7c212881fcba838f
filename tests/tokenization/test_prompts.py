"""A language model's raw prompt and the text that continues it, against transformers' tokenisers."""

import json
import pickle

import pytest

hf = pytest.importorskip("transformers")

import tokenizers  # noqa: E402
from tokenizers import decoders, normalizers, pre_tokenizers  # noqa: E402

from engine import Translator  # noqa: E402
from tests.checkpoints.test_language_models import SMOL, generated  # noqa: E402
from tests.support import (  # noqa: E402
    tiny,
    tiny_lms,
)
from tests.support.helpers import hub_translator, tokens_of  # noqa: E402
from tests.support.serving import serving  # noqa: E402

PROMPTS = ["<|im_start|>user\nthe cat<|im_end|>\n", "<s>the <|im_end|> cat", " the cat<|im_end|>", "<|im_start|>"]
TOKENIZER_CONFIGS = {
    "prepend": {"tokenizer_class": "TokenizersBackend"},
    "metaspace": {"tokenizer_class": "TokenizersBackend"},
    "llama": {"tokenizer_class": "LlamaTokenizer"},
    "llama_legacy": {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
}


def create_sentencepiece_backend(form):
    """Llama 2's tokenizer.json, which adds its prefix space in a normaliser. Newer files use a Metaspace step."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    controls = ["<s>", "<|im_end|>", "<|im_start|>", "<|endoftext|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=controls, initial_alphabet=list("\n<|_>"), show_progress=False
    )
    backend.train_from_iterator(tiny.TEXT, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    if form != "metaspace":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    return backend


@pytest.fixture(scope="module", params=TOKENIZER_CONFIGS)
def sentencepiece_llama(request, checkpoints, tmp_path_factory):
    """Our model, and transformers' tokeniser for the same directory."""
    config = TOKENIZER_CONFIGS[request.param] | {"unk_token": "<|endoftext|>"}
    directory = tiny.edited(checkpoints("llama"), tmp_path_factory.mktemp("llama") / "model", tokenizer_config=config)
    create_sentencepiece_backend(request.param).save(str(directory / "tokenizer.json"))
    return Translator.load(directory, device="cpu"), hf.AutoTokenizer.from_pretrained(directory)


@pytest.mark.parametrize("first_token", ["▁the", "e"])
def test_sentencepiece_prompt_plus_output_is_the_whole_text(sentencepiece_llama, first_token):
    translator, tokenizer = sentencepiece_llama
    options = {"B": 2, "max_len": 5, "forced_first": tokenizer.convert_tokens_to_ids(first_token)}
    (result,) = translator.translate(["a cat"], **options)
    whole_ids = tokenizer("a cat").input_ids + result.hypotheses[0].tokens
    assert "a cat" + result.text == tokenizer.decode(whole_ids, skip_special_tokens=True)
    assert translator.trace("a cat", **options).best.text == result.text


@pytest.mark.parametrize("target", [" the cat", "the cat", "\nthe", "  the"])
def test_sentencepiece_target_keeps_its_own_spaces(sentencepiece_llama, target):
    translator, tokenizer = sentencepiece_llama
    whole_ids = tokenizer("a").input_ids + translator.target_tokens(target)
    assert tokenizer.decode(whole_ids, skip_special_tokens=True) == "a" + target


@pytest.mark.parametrize(("prompt", "separator"), [("a cat", " "), ("a cat\n", "")])
def test_sentencepiece_prefix_and_catalogue_continue_the_prompt(sentencepiece_llama, prompt, separator):
    translator, tokenizer = sentencepiece_llama
    (prefixed,) = translator.translate([prompt], target_prefix=["the man"], B=2, max_len=8)
    assert prefixed.text.startswith(f"{separator}the man")
    (chosen,) = translator.translate([prompt], allowed=["the man"], B=2)
    whole_ids = tokenizer(prompt).input_ids + chosen.hypotheses[0].tokens
    assert tokenizer.decode(whole_ids, skip_special_tokens=True) == f"{prompt}{separator}the man"


def test_sentencepiece_prompt_tokens_match_transformers(sentencepiece_llama):
    translator, tokenizer = sentencepiece_llama
    assert translator.source_tokens(PROMPTS) == tokenizer(PROMPTS).input_ids


@pytest.mark.parametrize("family", tiny_lms.CONFIGS)
def test_raw_prompt_with_special_tokens_matches_generate(checkpoints, family):
    directory = checkpoints(family)
    model = hf.AutoModelForCausalLM.from_pretrained(directory)
    prompt_ids = hf.PreTrainedTokenizerFast.from_pretrained(directory)(PROMPTS).input_ids
    translator = pickle.loads(pickle.dumps(Translator.load(directory, device="cpu")))
    assert translator.source_tokens(PROMPTS) == prompt_ids
    assert translator.source_tokens([PROMPTS[0][14:]], source_prefix=PROMPTS[0][:14]) == prompt_ids[:1]
    expected = [generated(model, ids, num_beams=2, max_new_tokens=5) for ids in prompt_ids]
    assert tokens_of(translator.translate(PROMPTS, B=2, max_len=5)) == expected


def test_special_tokens_in_a_target_stay_text(checkpoints):
    translator = Translator.load(checkpoints("qwen3"), device="cpu")
    assert translator.tokenizer.decode([translator.target_tokens(PROMPTS[0])]) == PROMPTS[:1]


def test_command_and_server_read_special_tokens(checkpoints, cli, tmp_path):
    directory = checkpoints("gpt2")
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(directory)
    prompt_ids = tokenizer(PROMPTS[1]).input_ids
    (output_ids,) = generated(hf.AutoModelForCausalLM.from_pretrained(directory), prompt_ids, max_new_tokens=5)
    expected = tokenizer.decode(output_ids, skip_special_tokens=True)
    (tmp_path / "in.txt").write_text(PROMPTS[1])
    done = cli("translate", f"checkpoint={directory}", "input=in.txt", "beam.B=1", "beam.max_len=5", "format=jsonl")
    assert json.loads(done.out)["text"] == expected
    with serving(Translator.load(directory)) as server:
        _, answer = server.ask("/v1/completions", {"prompt": PROMPTS[1], "temperature": 0, "max_tokens": 5})
    assert answer["usage"]["prompt_tokens"] == len(prompt_ids)
    assert answer["choices"][0]["text"] == expected


@pytest.mark.pretrained
def test_smollm2_rendered_template_equals_chat():
    translator, message = hub_translator(SMOL), "What is the capital of France?"
    prompt = hf.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        [{"role": "user", "content": message}], add_generation_prompt=True, tokenize=False
    )
    assert translator.source_tokens([prompt]) == translator.source_tokens([message], chat=True)
