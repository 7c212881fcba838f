"""Tiny random transformers models of every family, made in memory, with token ids to give them."""

import copy
from functools import cache

import torch
import transformers as hf

SIZE, PAD, EOS, START = 48, 1, 2, 3

_T5 = {"d_model": 32, "d_kv": 8, "num_heads": 3, "d_ff": 48, "num_layers": 2}
_BART = {"d_model": 32, "max_position_embeddings": 40, "scale_embedding": True, "forced_eos_token_id": None} | {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 48))
}
_LLAMA = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 40,
}  # fmt: skip
SHAPES = {
    "t5": _T5,
    "mt5": _T5,
    **dict.fromkeys(["bart", "mbart", "marian", "pegasus", "m2m_100"], _BART),
    "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 40},
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
}
LANGUAGE_MODELS = ("gpt2", "llama", "qwen2", "qwen3")


def model(family):
    """A copy of its own for each caller."""
    return copy.deepcopy(_model(family))


@cache
@torch.no_grad()
def _model(family):
    tokens = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": START}
    if family not in LANGUAGE_MODELS:
        tokens["decoder_start_token_id"] = START
    torch.manual_seed(0)
    kind = hf.AutoModelForCausalLM if family in LANGUAGE_MODELS else hf.AutoModelForSeq2SeqLM
    made = kind.from_config(hf.AutoConfig.for_model(family, vocab_size=SIZE, **SHAPES[family], **tokens)).eval()
    for name, weight in made.named_parameters():
        if weight.dim() == 1:
            weight.normal_(name.endswith("weight"), 0.2)
        else:  # small embeddings, or a tied model would only repeat its input
            gain = 0.6 if name.endswith((".q.weight", ".k.weight")) else 1.2 if len(weight) == SIZE else 2.5
            weight.normal_(0, gain * (4 if name == "shared.weight" and family == "t5" else 1) * 32**-0.5)
    if family == "m2m_100":  # its position code treats a generated pad specially
        made.generation_config.suppress_tokens = [PAD]
    _make_endings_likely(made)
    return made


def _make_endings_likely(made):
    """Give EOS nearly the output row of a token that the model likes, so that some outputs end and others don't."""
    table = made.get_output_embeddings().weight
    own, batch = table[EOS].clone(), inputs(made, count=8) | {"max_new_tokens": 6, "num_beams": 3}
    for liked in made.generate(**batch)[:, -4:].flatten().bincount().argsort(descending=True, stable=True).tolist():
        table[EOS] = table[liked] + 0.3 * own
        if 2 <= (made.generate(**batch) == EOS).any(1).sum() <= 6:
            return
    raise AssertionError("no output ends, so the tests would be weak")


def inputs(made, side=None, count=5, seed=0):
    """Rows of several lengths, padded on the side that is usual for the model."""
    side = side or ("right" if made.config.is_encoder_decoder else "left")
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, SIZE, (count, 9), generator=generator)
    mask = torch.arange(9) < torch.tensor([(9, 4, 7, 1, 6)[row % 5] for row in range(count)])[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids.masked_fill(~mask, PAD), "attention_mask": mask.long()}


def original(made, *args, **kwargs):
    """What transformers gives, even if the model has been accelerated."""
    return type(made).generate(made, *args, **kwargs)
