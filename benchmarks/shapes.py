"""Models with the shapes of published ones and random weights, for benchmarks that need no download."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from engine import ModelInfo, Translator
from engine.checkpoints import pretrained
from engine.checkpoints.pretrained import families
from engine.models.transformer import Transformer
from engine.runtime.devices import choose_device, choose_precision, prepare

T5_SMALL = {
    "model_type": "t5", "vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_heads": 8, "num_layers": 6,
}  # fmt: skip
WHISPER_BASE = {
    "model_type": "whisper", "vocab_size": 51865, "d_model": 512, "num_mel_bins": 80, "activation_function": "gelu",
    "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048, "max_source_positions": 1500,
    "decoder_layers": 6, "decoder_attention_heads": 8, "decoder_ffn_dim": 2048, "max_target_positions": 448,
}  # fmt: skip
QWEN3 = {
    "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
    "num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 40960, "rope_theta": 1e6,
    "num_hidden_layers": 28, "tie_word_embeddings": True,
}  # fmt: skip


class TokenIdTokenizer:
    """Each token is written as its id."""

    unk = None

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        return [list(map(int, text.split())) for text in texts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [" ".join(map(str, sequence)) for sequence in sequences]


def create_random_text(token_count: int, seed: int = 0) -> str:
    return " ".join(map(str, np.random.default_rng(seed).integers(1, 9000, token_count)))


def create_random_model(config: dict[str, Any], device_name: str, **info_fields: Any) -> Translator:
    """On a CPU, which only rehearses a benchmark, the model has one layer in each stack."""
    device = choose_device(device_name)
    if device.type == "cpu":
        config = config | {key: 1 for key in config if key.endswith("_layers")}
    shape = families.of(config).shape(config)
    torch.manual_seed(0)
    with device:
        network = Transformer(shape)
    network.initialise()
    info_fields = pretrained.sizes(network, config) | {"defaults": {"rule": "transformers"}} | info_fields
    info = ModelInfo(shape.vocab_size, start=0, eos=0, **info_fields)
    precision = choose_precision("auto", device, info)
    prepare(network, device, precision)
    return Translator(network, TokenIdTokenizer(), info, device=str(device), precision=precision)
