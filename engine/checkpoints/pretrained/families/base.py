"""What a family of checkpoints must say about itself, to be read into our Transformer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from engine.checkpoints.pretrained.language_tags import LanguageChoice
from engine.errors import WidebeamError
from engine.models.protocol import ModelInfo
from engine.models.transformer import Transformer, TransformerConfig

Block = tuple[str, dict[str, list[str]]]
"""Their name for a block's norm; and for each of our layers in the block, the layers of theirs that it stacks."""

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class Family(ABC):
    """How to read one family of Hugging Face checkpoints.

    "Their" weights are the checkpoint's, and are named here without `prefix`. "Ours" are those of `Transformer`. A
    `side` is "encoder" or "decoder".
    """

    title: str  # for messages
    classes: tuple[str, ...] = ("ForConditionalGeneration",)  # how the names of its generating classes end
    prefix = "model."
    embeddings: tuple[str, ...] = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")  # copies of one table
    output = "lm_head"
    legacy_tensors: re.Pattern[str] | None = None  # matches tensors that older checkpoints hold and nothing reads
    saves_untrained_output = False  # a checkpoint whose config is tied may hold an output matrix that must be ignored
    transposed = False  # its linear layers, except the output, store their weights as [inputs, outputs]
    decoder_only = False
    is_speech = False  # its input is speech
    overflows_float16 = False
    splits_sentences = False  # all of its models translate, and were trained on single sentences
    starts_from_pad = False  # the decoder's first input is the padding token, unless the checkpoint names another
    source_start: str | None = None  # the token in front of a source, if the tokeniser's file puts none around it
    language_tag: re.Pattern[str] | None = None  # matches a tag. Its last matching group is the language
    tagged_keys: tuple[str, ...] = ("source_lang", "target_lang")  # the settings that choose a tag

    @property
    def vocabulary_matrices(self) -> list[str]:
        """The weights with a row for each token: the embeddings, then the output layer's."""
        return [f"{name}.weight" for name in (*self.embeddings, self.output)]

    @abstractmethod
    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        """Our Transformer's config, from config.json. Refuse any setting that our Transformer can't follow."""

    @abstractmethod
    def blocks(self, side: str, layer: int, shape: TransformerConfig) -> Iterator[Block]:
        """The blocks of one layer, in order: its attentions, and then its feed-forward part."""

    @abstractmethod
    def outer_norms(self, side: str) -> list[str]:
        """The norm of a stack that belongs to no block: the last if it is pre-norm, and else the first if any."""

    def positions(self, side: str) -> str:
        """The weight of a stack's learnt positions."""
        raise NotImplementedError

    def completed(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The checkpoint's weights, plus any that our Transformer needs and the checkpoint leaves out."""
        return weights

    def adapt(self, name: str, weight: Tensor) -> Tensor:
        """One of the checkpoint's weights, laid out as our Transformer needs it."""
        return weight

    def default_start(self, generation: dict[str, Any], eos: int, pad: int) -> int | None:
        """The decoder's first input, for a checkpoint whose generation settings name none."""
        return pad if self.starts_from_pad else None

    def language_of(self, token: str) -> str | None:
        """The language, as the checkpoint spells it, if the token is a language tag."""
        match = self.language_tag.fullmatch(token) if self.language_tag else None
        return match[match.lastindex or 0] if match else None

    def with_languages(self, info: ModelInfo, choice: LanguageChoice) -> ModelInfo:
        """Put the tags of the chosen languages where the model expects them. By default it has no tags."""
        choice.check_fixed(info)
        return info

    def names(self, network: Transformer) -> dict[str, list[str]]:
        """For each weight of our encoder and decoder, the names of the checkpoint's weights that it is made from."""
        shape, modules, table = network.config, dict[str, list[str]](), dict[str, list[str]]()
        for side in ("encoder", "decoder")[self.decoder_only :]:
            layers = getattr(shape, f"{side}_layers")
            blocks = [block for layer in range(layers) for block in self.blocks(side, layer, shape)]
            for index, (_, parts) in enumerate(blocks):
                modules |= {f"{side}.blocks.{index}.{ours}": theirs for ours, theirs in parts.items()}
            # Ours are the norm before all blocks and the norm after each. Theirs belong to a block, before or after it.
            inner, outer = [norm for norm, _ in blocks], self.outer_norms(side)
            places = ["first_norm"] * shape.first_norm + [f"norms.{index}" for index in range(len(blocks))]
            for place, norm in zip(places, inner + outer if shape.pre_norm else outer + inner, strict=True):
                modules[f"{side}.{place}"] = [norm]
        for name, _ in network.named_parameters():
            module, _, kind = name.rpartition(".")
            if kind == "positions":
                table[name] = [self.positions(module)]
            elif module in modules:
                table[name] = [f"{theirs}.{kind}" for theirs in modules[module]]
        return table


def activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise WidebeamError(f"unsupported activation {name!r}: widebeam has {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def attention(query: str, key: str, value: str, out: str, to_source: bool = False) -> dict[str, list[str]]:
    if to_source:
        return {"project": [query], "memory": [key, value], "out": [out]}
    return {"project": [query, key, value], "out": [out]}


def refuse_unless(config: dict[str, Any], **usual: object) -> None:
    """Each of these settings must have its usual value, if it is there at all."""
    for key, value in usual.items():
        if config.get(key) not in (None, value):
            raise WidebeamError(f"unsupported setting in config.json: {key}={str(config[key]).lower()}")
