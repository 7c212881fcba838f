"""Hugging Face checkpoints, read straight into our Transformer. None of their code is run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine.checkpoints import layout, remembered
from engine.checkpoints.layout import CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, read_json, read_optional_json
from engine.checkpoints.pretrained import adapters, families, generation, tokenizer_files, vocabulary, weights
from engine.checkpoints.pretrained.chat import Chat, read_template
from engine.checkpoints.settings import MissingTask, ModelSettings
from engine.errors import WidebeamError
from engine.models.protocol import ModelInfo
from engine.models.transformer import Transformer
from engine.tokenization.causal_tokenizer import CausalTokenizer
from engine.tokenization.sentencepiece_tokenizer import SentencePieces
from engine.tokenization.tokenizer import Subwords


class Parts(NamedTuple):
    """What makes a model, whether it is in one folder, in an adapter and its base, or in memory."""

    origin: Path | str  # for messages
    config: dict[str, Any]
    generation: dict[str, Any] | None  # its generation config, if it has one
    tokenizer: Path  # the folder that holds it
    network: Callable[[], Transformer]

    def __str__(self) -> str:
        return str(self.origin)


@dataclass(frozen=True)
class Description:
    """Works out a model's `ModelInfo` for any task, prompt and languages, without reading a file."""

    origin: Path | str
    config: dict[str, Any]
    published: dict[str, Any]  # generation settings
    tokenizer: Subwords | SentencePieces
    options: dict[str, Any]  # tokenizer_config.json
    sizes: dict[str, Any]  # the fields that the network sets
    chat: Chat | None

    def __call__(self, settings: ModelSettings) -> ModelInfo:
        settings = remembered.applied(self.config, settings)
        info = generation.describe(self.published, self.config, settings, self.origin)
        info = replace(vocabulary.with_control_tokens(info, self.config, self.options, self.tokenizer), **self.sizes)
        if settings.chat:
            if self.chat is None:
                raise WidebeamError(f"chat=true, but {self.origin} has no chat template")
            info = replace(info, chat=self.chat)
        info = vocabulary.with_languages(info, self.config, settings, self.options, self.tokenizer.controls)
        if settings.task is None and settings.source_prefix is None and (tasks := generation.prompts(self.config)):
            raise MissingTask(  # it was trained with a prompt for each task, and gives nonsense without one
                f"this model needs to be told its task: choose task= from {', '.join(tasks)}, or give a prompt as "
                'source_prefix=. If the lines carry their own prompt, say so with source_prefix=""',
                info,
            )
        return info

    def choices(self) -> dict[str, list[str]]:
        tags = vocabulary.tagged_languages(families.of(self.config), self.tokenizer.controls)
        return {"task": list(self.config.get("task_specific_params") or ()), **tags}


def check(path: Path) -> None:
    """Refuse a checkpoint that is unsupported, as far as its small files show."""
    config = read_json(path / CONFIG)
    if families.read(config, path, is_speech=None)[0].is_speech:
        return
    generation.describe(generation.published(config, _generation_config(path)), config, ModelSettings(), path)
    tokenizer_files.check(read_optional_json(path / TOKENIZER_CONFIG))


def parts(path: Path, base: Path, is_speech: bool = False) -> Parts:
    """Find the parts of the model in this folder. An adapter takes those that it lacks from `base`."""
    adapter = adapters.Adapter(path) if layout.is_adapter(path) else None
    config = read_json(base / CONFIG)
    family, shape = families.read(config, base, is_speech)
    if adapter is not None:
        shape = replace(shape, vocab_size=adapter.vocab_size(family) or shape.vocab_size)

    def build_network() -> Transformer:
        collected = weights.collect_weights(family, shape, weights.read(base), base)
        if adapter is not None:
            adapter.merge_into(collected, family, shape)
        # A directory that widebeam fine-tuned may hold tensors of its origin that were never part of the network.
        return weights.build_network(family, shape, collected, path, allow_unused=remembered.KEY in config)

    if adapter is None:
        return Parts(path, config, _generation_config(path), path, build_network)
    return Parts(
        path,
        config | {"vocab_size": shape.vocab_size},
        _generation_config(path) or _generation_config(base),
        path if layout.tokenizer_form(path) else base,
        build_network,
    )


def load(parts: Parts, settings: ModelSettings) -> tuple[Transformer, Subwords | SentencePieces, Description]:
    origin, config, published = parts.origin, parts.config, generation.published(parts.config, parts.generation)
    options = read_optional_json(parts.tokenizer / TOKENIZER_CONFIG)
    info = generation.describe(published, config, settings, origin)
    tokenizer = tokenizer_files.read(parts.tokenizer, config, options, info)
    network = parts.network()
    template = read_template(parts.tokenizer, options) if network.decoder_only else ""
    chat = Chat(template, tokenizer, options) if template and isinstance(tokenizer, CausalTokenizer) else None
    return network, tokenizer, Description(origin, config, published, tokenizer, options, sizes(network, config), chat)


def sizes(network: Transformer, config: dict[str, Any]) -> dict[str, Any]:
    """The fields of `ModelInfo` that follow from the network."""
    shape = network.config
    limits = () if shape.positions == "relative" else ("max_source", "source_positions", "max_steps")
    return dict.fromkeys(limits, shape.max_positions) | {
        "source_cost": network.source_cost,
        "step_cost": network.step_cost,
        "capturable": True,
        "decoder_only": network.decoder_only,
        "overflows_float16": _may_overflow_float16(network, config),
    }


def _may_overflow_float16(network: Transformer, config: dict[str, Any]) -> bool:
    """Nothing keeps the activations of a model that was trained in bfloat16 within the range of float16."""
    return (
        families.of(config).overflows_float16
        or "bfloat16" in (config.get("dtype"), config.get("torch_dtype"))
        or network.embedding.dtype == torch.bfloat16
        or remembered.get_overflows_float16(config)
    )


def _generation_config(path: Path) -> dict[str, Any] | None:
    return read_json(path / GENERATION_CONFIG) if (path / GENERATION_CONFIG).is_file() else None
