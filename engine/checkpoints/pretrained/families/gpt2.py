"""GPT-2."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from engine.checkpoints.pretrained.families.base import Block, Family, activation, refuse_unless
from engine.models.transformer import TransformerConfig


class GPT2(Family):
    title = "GPT-2"
    classes = ("LMHeadModel",)
    prefix = "transformer."
    embeddings = ("wte",)
    legacy_tensors = re.compile(r"h\.\d+\.attn\.(bias|masked_bias)")  # the causal mask and its fill value
    decoder_only = transposed = True

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        refuse_unless(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
        return TransformerConfig(
            vocab_size=config["vocab_size"],
            width=config["n_embd"],
            heads=config["n_head"],
            hidden=config.get("n_inner") or 4 * config["n_embd"],
            encoder_layers=0,
            decoder_layers=config["n_layer"],
            norm_eps=config.get("layer_norm_epsilon", 1e-5),
            positions="learned",
            max_positions=config["n_positions"],
            activation=activation(config.get("activation_function", "gelu_new")),
            scale_embedding=False,
            scale_attention=config.get("scale_attn_weights", True),
            tied=config.get("tie_word_embeddings", True),
        )

    def blocks(self, side: str, layer: int, shape: TransformerConfig) -> Iterator[Block]:
        yield f"h.{layer}.ln_1", {"project": [f"h.{layer}.attn.c_attn"], "out": [f"h.{layer}.attn.c_proj"]}
        yield f"h.{layer}.ln_2", {"project": [f"h.{layer}.mlp.c_fc"], "out": [f"h.{layer}.mlp.c_proj"]}

    def outer_norms(self, side: str) -> list[str]:
        return ["ln_f"]

    def positions(self, side: str) -> str:
        return "wpe.weight"

    def adapt(self, name: str, weight: Tensor) -> Tensor:
        return weight.T.contiguous() if name.startswith("h.") and weight.dim() == 2 else weight  # [inputs, outputs]


FAMILIES = {"gpt2": GPT2()}
