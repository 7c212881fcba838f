"""A transformers model in memory, as our Transformer. The model is only read, and transformers is not imported."""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from engine.checkpoints import pretrained
from engine.checkpoints.in_memory import checksums, modules
from engine.checkpoints.pretrained import families, weights
from engine.checkpoints.pretrained.families.base import Family
from engine.checkpoints.pretrained.lora import merged
from engine.errors import WidebeamError
from engine.models.transformer import Transformer, TransformerConfig


@dataclass(frozen=True)
class Reading:
    """What a model is made of at one moment. It refers to the model's own tensors."""

    name: str
    config: dict[str, Any]
    family: Family
    shape: TransformerConfig
    weights: dict[str, modules.Weight]
    device: torch.device
    drops_out: bool  # it is in training mode, and that makes its output random

    def fingerprint(self) -> Hashable:
        """A value that changes whenever the network built from this reading would.

        Edits through `.data` and some fused optimisers leave no other trace, so every byte is read. That costs about
        one decoding step, which reads them all too. Addresses count as well, because the network shares some memory.
        """
        tensors = {id(each): each for weight in self.weights.values() for each in weight.tensors()}
        places = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tensors.values()]
        recipes = [
            (name, [*map(id, weight.tensors())], [update.scale for update in weight.updates])
            for name, weight in self.weights.items()
        ]
        return self.shape, repr(recipes), tuple(places), checksums.of([*tensors.values()])

    def network(self) -> Transformer:
        """Build our Transformer from these weights. Call it inside `building`."""
        theirs = {name: _ordinary(merged(*weight)) for name, weight in self.weights.items()}
        # Marian and Pegasus keep their sinusoids as weights, which can have been changed like any others.
        shape = replace(self.shape, positions="learned") if self.shape.positions == "marian" else self.shape
        weights.drop_shared_embedding(theirs)
        return weights.build_network(self.family, shape, theirs, self.name)


class Reader:
    """Reads one model, again and again. It does not keep the model alive."""

    def __init__(self) -> None:
        self._stock: tuple[object, nn.Module] | None = None  # the class and config, and a model of them

    def __call__(self, model: Any) -> Reading:
        """A `WidebeamError` says why the model's output can't be reproduced."""
        if learns_prompts(model):
            raise WidebeamError("the model's PEFT adapter is a learnt prompt, and not LoRA")
        model = unwrapped(model)
        kind = modules.stock_class(model)
        config = model.config.to_dict() | {"architectures": [kind.__name__]}
        family, shape = families.read(config)
        modules.check_config(model.config)
        if self._stock is None or self._stock[0] != (kind, config):
            self._stock = (kind, config), _as_transformers_makes_it(kind, model.config)
        walk = modules.Walk(model, self._stock[1])
        found = {name.removeprefix(family.prefix): weight for name, weight in walk.weights.items()}
        devices = {tensor.device for weight in found.values() for tensor in weight.tensors()}
        if len(devices) > 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
            raise WidebeamError("the model's weights are not all on the CPU, or all on one CUDA device")
        drops_out = walk.drops_out or (walk.training and any(v for key, v in config.items() if "drop" in key))
        return Reading(kind.__name__, config, family, shape, found, device, drops_out)


@contextmanager
def building() -> Iterator[None]:
    """A network that shares a model's tensors can't mix those of inference mode with others."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_transformers_model(model: object) -> bool:
    return isinstance(model, nn.Module) and hasattr(model, "config") and hasattr(model, "save_pretrained")


def unwrapped(model: Any) -> Any:
    """The transformers model inside `torch.compile`'s wrapper and PEFT's."""
    model = getattr(model, "_orig_mod", model)
    return unwrapped(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def learns_prompts(model: Any) -> bool:
    """Whether it is PEFT's wrapper for prompt or prefix tuning, which changes the inputs and not the model inside."""
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))


class Followed:
    """A model and its tokeniser, to be loaded again whenever the model has changed."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "save_pretrained"):
            raise WidebeamError(
                f"a transformers model needs its transformers tokeniser as tokenizer=, not {type(tokenizer).__name__}"
            )
        self._model, self._tokenizer = model, tokenizer
        self._read, self._lock, self._loaded = Reader(), threading.Lock(), object()

    def catch_up(self, load: Callable[[pretrained.Parts, torch.device], None]) -> None:
        with self._lock:
            reading = self._read(self._model)
            generation = self._model.generation_config.to_dict()
            if (state := (reading.fingerprint(), generation)) == self._loaded:
                return
            # The tokeniser is saved and read back, so that it is treated just as a folder's is.
            with TemporaryDirectory(prefix="widebeam-") as folder, building():
                self._tokenizer.save_pretrained(folder)
                parts = pretrained.Parts(reading.name, reading.config, generation, Path(folder), reading.network)
                load(parts, reading.device)
            self._loaded = state


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.clone() if tensor.is_inference() else tensor.detach()).contiguous()


def _as_transformers_makes_it(kind: type, config: Any) -> nn.Module:
    """The modules that the config stands for, with no memory behind their weights."""
    try:
        with torch.device("meta"):
            stock = kind(copy.deepcopy(config))
        if rotary := getattr(stock.base_model, "rotary_emb", None):  # its frequencies are not among the weights
            stock.base_model.rotary_emb = type(rotary)(stock.config)
        return stock
    except Exception as error:  # a constructor can raise anything at a config that was edited
        raise WidebeamError(f"the model's config does not describe a {kind.__name__}: {error}") from None
