"""The model that a run trains: a new one, one of ours, or a Hugging Face checkpoint. Each writes its own folder."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from engine.checkpoints import folder, layout, loading, runs
from engine.checkpoints.hub import locate
from engine.checkpoints.pretrained.families import FAMILIES
from engine.checkpoints.tuned import Lengths, TunedFolder
from engine.errors import WidebeamError
from engine.io.outputs import write_text
from engine.io.paths import expanded
from engine.models.protocol import ModelInfo
from engine.models.transformer import Transformer
from engine.tokenization.sentencepiece_tokenizer import SentencePieces
from engine.tokenization.tokenizer import Subwords
from engine.training.corpus import Corpus, Languages
from engine.training.settings import DataSettings, Recipe

_MOST_FOR_VOCABULARY = 200_000  # pairs, at even intervals. More would only take longer
_LOCATED: dict[str, Any] = {"revision": None, "subfolder": None}  # these have led to a folder already


class Trainee(ABC):
    network: folder.Network
    tokenizer: Subwords | SentencePieces
    info: ModelInfo
    title: str  # for messages
    learning_rate = 3e-4  # unless the recipe has one
    fixed_token: int | None = None  # see `Gradients`

    @abstractmethod
    def fit(self, languages: Languages, sources: NDArray[Any], targets: NDArray[Any]) -> None:
        """Take in the corpus's languages, and fit the limits on an output to the lengths of its pairs."""

    def begin(self, output: Path) -> None:  # noqa: B027
        """Write what resuming needs, besides Lightning's checkpoint."""

    @abstractmethod
    def save_weights(self, output: Path) -> None: ...

    @abstractmethod
    def finish(self, output: Path) -> None:
        """Make the folder whole."""


class Ours(Trainee):
    tokenizer: Subwords

    def __init__(self, card: folder.Card, network: folder.Network, tokenizer: Subwords, title: str) -> None:
        self.card, self.network, self.tokenizer, self.title = card, network, tokenizer, title
        self.info = card.info(network)

    def fit(self, languages: Languages, sources: NDArray[Any], targets: NDArray[Any]) -> None:
        """Nearly every target fits in slope × source length + offset. A cap from earlier training is never lowered."""
        card = self.card
        slope = max(round(1.25 * float(targets.sum() / sources.sum()), 2), card.cap_slope)
        offset = max(max(math.ceil(np.quantile(targets - slope * sources, 0.999)), 0) + 5, card.cap_offset)
        source, target = languages[0] or card.source_lang, languages[1] or card.target_lang
        self.card = replace(card, source_lang=source, target_lang=target, cap_slope=slope, cap_offset=offset)
        self.info = self.card.info(self.network)

    def begin(self, output: Path) -> None:
        write_text(output / folder.TOKENIZER, self.tokenizer.definition)

    def save_weights(self, output: Path) -> None:
        folder.save_weights(self.network, output)

    def finish(self, output: Path) -> None:
        folder.finish(self.card, output)


class Pretrained(Trainee):
    network: Transformer

    def __init__(self, path: Path, recipe: Recipe) -> None:
        network, self.tokenizer, self.info, _ = loading.load([str(path)], replace(recipe.model_settings, **_LOCATED))
        assert isinstance(network, Transformer)
        self.network, self.title, self._lengths = network.float(), str(recipe.checkpoint), Lengths()
        self._folder = TunedFolder(path, network, recipe.model_settings)
        config = self._folder.config
        own = config.get("dropout_rate", config.get("dropout", 0.1))
        _set_dropout(network, own if recipe.model.dropout is None else recipe.model.dropout)
        # As in transformers, the logits' bias is not trained, nor is the padding's embedding by being an input.
        if network.output.bias is not None:
            network.output.bias.requires_grad_(False)
        is_t5 = network.config.positions == "relative"
        self.fixed_token = None if is_t5 or self.info.start != self.info.pad else self.info.pad
        self.learning_rate = 5e-4 if is_t5 else 5e-5  # T5's weights are far larger than the others'

    def fit(self, languages: Languages, sources: NDArray[Any], targets: NDArray[Any]) -> None:
        info = self.info
        shortest, longest = (int(length) for length in np.quantile(targets, [0.01, 0.999]))  # EOS included
        caps = info.published_steps or info.cap_slope * sources + info.cap_offset
        self._lengths = Lengths(
            shortest - 1 if info.defaults.get("min_len", 0) >= shortest else None,
            min(max(2 * longest, 256), info.max_steps - 1) if np.mean(targets > caps) > 0.001 else None,
        )
        least = {} if self._lengths.min_len is None else {"min_len": self._lengths.min_len}
        steps = self._lengths.steps or info.published_steps
        self.info = replace(info, published_steps=steps, defaults={**info.defaults, **least})

    def save_weights(self, output: Path) -> None:
        self._folder.save_weights(self.network, output)

    def finish(self, output: Path) -> None:
        self._folder.finish(self.info, self.tokenizer.controls, self._lengths, output)


def from_checkpoint(recipe: Recipe) -> Trainee:
    path = locate(str(recipe.checkpoint), recipe.revision, recipe.subfolder)
    if layout.is_adapter(path):
        raise WidebeamError(
            f"{recipe.checkpoint} is a PEFT adapter, and fine-tuning starts from a whole model: merge it with "
            "merge_and_unload(), and save the result"
        )
    config = layout.read_json(path / layout.CONFIG)
    if not layout.is_ours(path):
        _refuse_other_kinds(config, str(recipe.checkpoint))
        return Pretrained(path, recipe)
    if recipe.source_prefix is not None:
        raise WidebeamError(f"source_prefix is for pretrained models, and {recipe.checkpoint} was trained without one")
    network, tokenizer, *_ = loading.load([str(path)], replace(recipe.model_settings, **_LOCATED))
    assert isinstance(tokenizer, Subwords) and isinstance(network, folder.Network)
    if recipe.model.dropout is not None:
        config["network"]["dropout"] = recipe.model.dropout
        _set_dropout(network, recipe.model.dropout)
    return Ours(folder.Card(**config), network, tokenizer, str(recipe.checkpoint))


def _refuse_other_kinds(config: dict[str, Any], name: str) -> None:
    family = FAMILIES.get(str(config.get("model_type")))
    if family and (family.is_speech or family.decoder_only):
        title = f"a {family.title} model" if family.is_speech else f"a decoder-only model ({config['model_type']})"
        raise WidebeamError(f"{name} is {title}: only encoder-decoders for text can be fine-tuned")


def _set_dropout(network: folder.Network, rate: float) -> None:
    for module in network.modules():
        if isinstance(module, nn.Dropout):
            module.p = rate
        elif hasattr(module, "config"):
            module.config = replace(module.config, dropout=rate)  # type: ignore[type-var]


def new(recipe: Recipe, text: Corpus, saved: Path | None) -> Trainee:
    """`saved` is the folder of a run that is being resumed."""
    tokenizer = folder.read_subwords(saved / folder.TOKENIZER) if saved else _vocabulary(recipe.data, text)
    shape = {**asdict(recipe.model), "vocab_size": len(tokenizer)}
    card = folder.Card(shape.pop("architecture"), shape, None, None, 0.0, 0)
    torch.manual_seed(recipe.seed)
    network = card.build()
    network.initialise()
    return Ours(card, network, tokenizer, f"a {card.architecture}")


def _vocabulary(data: DataSettings, text: Corpus) -> Subwords:
    if data.vocabulary is None:
        pairs = text.splits["train"]
        return Subwords.learn(chain.from_iterable(pairs[:: -(-len(pairs) // _MOST_FOR_VOCABULARY)]), data.vocab_size)
    other = expanded(data.vocabulary)
    if not (other / runs.RECIPE).is_file():
        raise WidebeamError(f"data.vocabulary={other} is not the folder of a training run")
    if runs.record(other)["recipe"].get("checkpoint") and not layout.is_ours(other):
        raise WidebeamError(f"data.vocabulary={other} has a pretrained model's vocabulary, which a new model can't use")
    return folder.read_subwords(other / folder.TOKENIZER)
