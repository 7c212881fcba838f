"""Whisper's shape and weights. `checkpoints.speech` reads the rest of its checkpoint."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.checkpoints.pretrained.families.bart import LikeBart
from engine.checkpoints.pretrained.families.base import refuse_unless
from engine.models.transformer import Transformer, TransformerConfig


class Whisper(LikeBart):
    title = "Whisper"
    embeddings = ("decoder.embed_tokens",)
    output = "proj_out"
    is_speech = True

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        refuse_unless(config, scale_embedding=False)
        return replace(
            super().shape(config),
            positions="learned",
            max_positions=config["max_target_positions"],
            audio_positions=config["max_source_positions"],
            mel_bins=config["num_mel_bins"],
        )

    def completed(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add zero biases for the keys.

        Whisper's have none, but our one layer for queries, keys and values needs them.
        """
        keys = {name.removesuffix("weight"): w for name, w in weights.items() if name.endswith("k_proj.weight")}
        return {f"{name}bias": torch.zeros_like(weight[:, 0]) for name, weight in keys.items()} | weights

    def adapt(self, name: str, weight: Tensor) -> Tensor:
        return weight.transpose(1, 2).flatten(1) if weight.dim() == 3 else weight  # a convolution

    def names(self, network: Transformer) -> dict[str, list[str]]:
        layers = {"front.first": "encoder.conv1", "front.second": "encoder.conv2"}
        front = {
            f"{ours}.{kind}": [f"{theirs}.{kind}"] for ours, theirs in layers.items() for kind in ("weight", "bias")
        }
        return super().names(network) | front


FAMILIES = {"whisper": Whisper()}
