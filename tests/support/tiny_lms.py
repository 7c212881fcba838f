"""Small random language models of each family, with a tokeniser, as transformers itself saves them."""

import tokenizers
import torch
import transformers as hf

from tests.support.tiny import TEXT

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content | trim }}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 128}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 128}),
    "llama": (hf.LlamaConfig, _SHAPE | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama3": (
        hf.LlamaConfig,
        _SHAPE | {"rope_parameters": _LLAMA_3 | {"rope_theta": 50.0, "original_max_position_embeddings": 32}},
    ),
    "qwen2": (hf.Qwen2Config, _SHAPE | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "qwen3": (hf.Qwen3Config, _SHAPE | {"head_dim": 16, "num_key_value_heads": 1}),
}


def _tokenizer(family):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    controls = ["<s>", "<|im_end|>", "<|im_start|>", "<|endoftext|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=controls, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator(TEXT, trainer)
    if family.startswith("llama"):
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", pad_token="<|endoftext|>",
        chat_template=None if family == "gpt2" else TEMPLATE, padding_side="left",
    )  # fmt: skip


@torch.no_grad()
def save(family, folder):
    tokenizer, (kind, shape) = _tokenizer(family), CONFIGS[family]
    torch.manual_seed(0)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 3}
    model = hf.AutoModelForCausalLM.from_config(kind(**shape, **tokens))
    for name, weight in model.named_parameters():
        weight.normal_(*((0, 0.3) if weight.dim() == 2 else (name.endswith("weight"), 0.2)))
    model.lm_head.weight[[1, 3]] *= 2  # so that some outputs end
    if family.startswith("qwen"):  # as the published ones have
        model.generation_config.update(eos_token_id=[1, 3], do_sample=True, top_k=20, repetition_penalty=1.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
