"""BART and Pegasus, and the base of every family that shares BART's config keys and weight names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from engine.checkpoints.pretrained.families.base import Block, Family, activation, attention, refuse_unless
from engine.errors import WidebeamError
from engine.models.transformer import TransformerConfig


class LikeBart(Family):
    """The base of the families with BART's names.

    Left unchanged, it is a pre-norm Transformer with M2M100's sinusoids.
    """

    legacy_tensors = re.compile(r"(encoder|decoder)\.(version|embed_positions\.(weights|_float_tensor))")

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        for key in ("attention_heads", "ffn_dim"):
            if config[f"encoder_{key}"] != config[f"decoder_{key}"]:
                raise WidebeamError(f"unsupported setting in config.json: decoder_{key} differs from encoder_{key}")
        refuse_unless(config, share_encoder_decoder_embeddings=True)
        return TransformerConfig(
            vocab_size=config["vocab_size"],
            width=config["d_model"],
            heads=config["encoder_attention_heads"],
            hidden=config["encoder_ffn_dim"],
            encoder_layers=config["encoder_layers"],
            decoder_layers=config["decoder_layers"],
            max_positions=config.get("max_position_embeddings", 1024),
            activation=activation(config.get("activation_function", "gelu")),
            scale_embedding=config.get("scale_embedding", False),
            tied=config.get("tie_word_embeddings", True),
        )

    def blocks(self, side: str, layer: int, shape: TransformerConfig) -> Iterator[Block]:
        at = f"{side}.layers.{layer}"
        for place, name in enumerate(["self_attn", "encoder_attn"] if side == "decoder" else ["self_attn"]):
            q, k, v, o = (f"{at}.{name}.{letter}_proj" for letter in ("q", "k", "v", "out"))
            yield f"{at}.{name}_layer_norm", attention(q, k, v, o, to_source=place == 1)
        yield f"{at}.final_layer_norm", {"project": [f"{at}.fc1"], "out": [f"{at}.fc2"]}

    def outer_norms(self, side: str) -> list[str]:
        return [f"{side}.layer_norm"]

    def positions(self, side: str) -> str:
        return f"{side}.embed_positions.weight"


class Bart(LikeBart):
    title = "BART"
    classes: tuple[str, ...] = ("ForConditionalGeneration", "BartModel")
    source_start: str | None = "<s>"

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        return replace(super().shape(config), pre_norm=False, positions="learned")

    def outer_norms(self, side: str) -> list[str]:
        return [f"{side}.layernorm_embedding"]

    def adapt(self, name: str, weight: Tensor) -> Tensor:
        return weight[2:] if name.endswith("embed_positions.weight") else weight  # BART skips two positions


class Pegasus(LikeBart):
    title = "Pegasus"
    overflows_float16 = starts_from_pad = True

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        return replace(super().shape(config), positions="marian")


FAMILIES = {"bart": Bart(), "pegasus": Pegasus()}
