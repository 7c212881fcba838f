"""The model folder that training writes: weights, a tokeniser, and a config that marks it finished."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from engine.checkpoints.layout import CONFIG, TOKENIZER, read_json
from engine.checkpoints.tensors import reject_unused_tensors, validate_tensor
from engine.errors import WidebeamError
from engine.io.outputs import replacing, write_text
from engine.models.gru import GRU, GRUConfig
from engine.models.protocol import ModelInfo
from engine.models.transformer import Transformer, TransformerConfig
from engine.tokenization.tokenizer import EOS, PAD, Subwords

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"

Network = GRU | Transformer
ARCHITECTURES: dict[str, tuple[Any, Any]] = {"gru": (GRU, GRUConfig), "transformer": (Transformer, TransformerConfig)}


@dataclass(frozen=True)
class Card:
    """What config.json holds."""

    architecture: str
    network: dict[str, Any]
    source_lang: str | None
    target_lang: str | None
    cap_slope: float
    cap_offset: int
    widebeam_format: int = FORMAT_VERSION

    def build(self) -> Network:
        """The network, with its weights still to be drawn or loaded."""
        network, config = ARCHITECTURES[self.architecture]
        return network(config(**self.network))

    def info(self, network: Network) -> ModelInfo:
        positions = network.config.max_positions
        return ModelInfo(
            vocab_size=network.config.vocab_size,
            start=EOS,
            eos=EOS,
            pad=PAD,
            source_tail=(EOS,),
            max_source=positions,
            source_positions=positions,
            max_steps=positions,
            cap_slope=self.cap_slope,
            cap_offset=self.cap_offset,
            source_lang=self.source_lang,
            target_lang=self.target_lang,
            source_cost=network.source_cost,
            step_cost=network.step_cost,
            capturable=True,
        )


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path, backend="pread")
    except (OSError, safetensors.SafetensorError) as error:
        raise WidebeamError(f"cannot read the weights in {path}: {error}") from None


def read_subwords(path: Path) -> Subwords:
    try:
        return Subwords(path.read_text(encoding="utf-8"))
    except Exception as error:  # the library raises nothing narrower
        raise WidebeamError(f"cannot read the tokeniser in {path}: {error}") from None


def assign_weights(network: Network, weights: Mapping[str, Tensor], origin: Path | str) -> None:
    """Make these tensors the network's parameters, without copying them."""
    for name, parameter in network.named_parameters():
        if name not in weights or weights[name].shape != parameter.shape:
            raise WidebeamError(f"the weights in {origin} don't fit its config: no {name} of {list(parameter.shape)}")
        parameter.data = weights[name]


def save_weights(network: Network, folder: Path) -> None:
    weights = {name: weight.detach().cpu().clone() for name, weight in network.named_parameters()}
    with replacing(folder / WEIGHTS) as scratch:
        scratch.write_bytes(safetensors.torch.save(weights))


def finish(card: Card, folder: Path) -> None:
    """Write the config. It comes last, so a folder that has one is complete."""
    write_text(folder / CONFIG, json.dumps(asdict(card), indent=2) + "\n")


def load(folder: Path) -> tuple[Network, Subwords, ModelInfo]:
    config = read_json(folder / CONFIG)
    if (version := config.get("widebeam_format")) != FORMAT_VERSION:
        raise WidebeamError(f"{folder} has format {version}, and this widebeam reads {FORMAT_VERSION}: upgrade it")
    try:
        card = Card(**config)
        with torch.random.fork_rng(devices=[]):  # torch's recurrent layers draw weights as they are made
            network = card.build()
    except (TypeError, KeyError) as error:
        raise WidebeamError(f"{folder / CONFIG} is damaged: {error}") from None
    weights = read_safetensors(folder / WEIGHTS)
    for name, weight in weights.items():
        validate_tensor(name, weight, folder)
    assign_weights(network, weights, folder)
    reject_unused_tensors(weights.keys() - dict(network.named_parameters()).keys(), folder)
    return network, read_subwords(folder / TOKENIZER), card.info(network)
