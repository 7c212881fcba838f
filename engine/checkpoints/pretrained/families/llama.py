"""Llama, and Qwen2 and Qwen3, which differ from it only in their attention."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine.checkpoints.pretrained.families.base import Block, Family, activation, attention, refuse_unless
from engine.errors import WidebeamError
from engine.models.positions import Rotary
from engine.models.transformer import TransformerConfig

MOST_POSITIONS = 32768  # our limit on a prompt and its output together, even if the model allows more


class Llama(Family):
    title = "Llama"
    classes = ("ForCausalLM",)
    embeddings = ("embed_tokens",)
    legacy_tensors = re.compile(r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq")
    decoder_only = True
    overflows_float16 = True  # most were trained in bfloat16

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        refuse_unless(config, use_sliding_window=False, partial_rotary_factor=1)
        return TransformerConfig(
            vocab_size=config["vocab_size"],
            width=config["hidden_size"],
            heads=config["num_attention_heads"],
            key_heads=config.get("num_key_value_heads"),
            head_width=config.get("head_dim"),
            hidden=config["intermediate_size"],
            encoder_layers=0,
            decoder_layers=config["num_hidden_layers"],
            rms_norm=True,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            positions="rotary",
            rotary=_rotary(config),
            max_positions=min(config["max_position_embeddings"], MOST_POSITIONS),
            activation=activation(config.get("hidden_act", "silu")),
            gated=True,
            bias=config.get("mlp_bias", False),
            attention_bias=(config.get("attention_bias", False),) * 2,
            scale_embedding=False,
            tied=config.get("tie_word_embeddings", False),
        )

    def blocks(self, side: str, layer: int, shape: TransformerConfig) -> Iterator[Block]:
        at = f"layers.{layer}"
        q, k, v, o = (f"{at}.self_attn.{letter}_proj" for letter in "qkvo")
        norms = {"query_norm": [f"{at}.self_attn.q_norm"], "key_norm": [f"{at}.self_attn.k_norm"]}  # where it has them
        yield f"{at}.input_layernorm", attention(q, k, v, o) | norms
        gate, up, down = (f"{at}.mlp.{name}_proj" for name in ("gate", "up", "down"))
        yield f"{at}.post_attention_layernorm", {"project": [gate, up], "out": [down]}

    def outer_norms(self, side: str) -> list[str]:
        return ["norm"]


class Qwen2(Llama):
    title = "Qwen2"

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        return replace(super().shape(config), attention_bias=(True, False))


class Qwen3(Llama):
    title = "Qwen3"

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        return replace(super().shape({"head_dim": 128} | config), head_norm=True)


def _rotary(config: dict[str, Any]) -> Rotary:
    """Read the rotary settings. Before transformers 5 they were `rope_scaling` and `rope_theta`."""
    values = config.get("rope_scaling") or config.get("rope_parameters") or {}
    refuse_unless(values, partial_rotary_factor=1)
    kind = values.get("rope_type") or values.get("type") or "default"
    base = float(values.get("rope_theta") or config.get("rope_theta") or Rotary().base)
    if kind == "default":
        return Rotary(base)
    if kind == "linear":
        return Rotary(base, values["factor"])
    if kind == "llama3":
        trained = values["original_max_position_embeddings"]
        return Rotary(base, values["factor"], trained / values["high_freq_factor"], trained / values["low_freq_factor"])
    raise WidebeamError(f"unsupported setting in config.json: rope_type={kind}")


FAMILIES = {"llama": Llama(), "qwen2": Qwen2(), "qwen3": Qwen3()}
