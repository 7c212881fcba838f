"""T5, and its later forms with a gated feed-forward layer, such as Flan-T5 and mT5."""

import re
from collections.abc import Iterator
from typing import Any

from engine.checkpoints.pretrained.families.base import Block, Family, activation, attention
from engine.models.transformer import TransformerConfig


class T5(Family):
    title = "T5, Flan-T5"
    classes = ("ForConditionalGeneration", "WithLMHeadModel")
    legacy_tensors = re.compile(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight")
    overflows_float16 = starts_from_pad = True

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        projection = config.get("feed_forward_proj", "relu")
        function = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
        # The original T5 scales and ties its output, and later ones do neither. transformers 5 saves them all as tied.
        original = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        return TransformerConfig(
            vocab_size=config["vocab_size"],
            width=config["d_model"],
            heads=config["num_heads"],
            head_width=config["d_kv"],
            hidden=config["d_ff"],
            encoder_layers=config["num_layers"],
            decoder_layers=config.get("num_decoder_layers") or config["num_layers"],
            rms_norm=True,
            norm_eps=config.get("layer_norm_epsilon", 1e-6),
            positions="relative",
            relative_buckets=config.get("relative_attention_num_buckets", 32),
            relative_reach=config.get("relative_attention_max_distance", 128),
            activation=activation(config.get("dense_act_fn", function)),
            gated=config.get("is_gated_act", projection.startswith("gated-")),
            bias=False,
            scale_embedding=False,
            scale_attention=False,
            scale_output=original,
            tied=original and config.get("tie_word_embeddings", True),
        )

    def blocks(self, side: str, layer: int, shape: TransformerConfig) -> Iterator[Block]:
        attentions = ["SelfAttention", "EncDecAttention"] if side == "decoder" else ["SelfAttention"]
        for place, name in enumerate(attentions):
            at = f"{side}.block.{layer}.layer.{place}"
            q, k, v, o = (f"{at}.{name}.{letter}" for letter in "qkvo")
            yield f"{at}.layer_norm", attention(q, k, v, o, to_source=place == 1)
        at = f"{side}.block.{layer}.layer.{len(attentions)}"
        inputs = [f"{at}.DenseReluDense.{name}" for name in (["wi_0", "wi_1"] if shape.gated else ["wi"])]
        yield f"{at}.layer_norm", {"project": inputs, "out": [f"{at}.DenseReluDense.wo"]}

    def outer_norms(self, side: str) -> list[str]:
        return [f"{side}.final_layer_norm"]

    def positions(self, side: str) -> str:
        return f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"


class MT5(T5):
    title = "mT5"

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        """mT5 never scales its output, and has an output layer of its own even where transformers 5 says "tied"."""
        return super().shape({"feed_forward_proj": "gated-gelu"} | config | {"scale_decoder_outputs": False})


FAMILIES = {"t5": T5(), "mt5": MT5()}
