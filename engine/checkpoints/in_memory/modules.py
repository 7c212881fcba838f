"""Finding a model's weights, and making sure that they are all there is to it.

Our Transformer computes what transformers' own classes do. So the model is walked beside one that transformers has just
made from the same config, and anything that the user has put in, other than PEFT's LoRA layers, is refused.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engine.checkpoints.pretrained.lora import Update
from engine.checkpoints.tensors import reject_unused_tensors, validate_tensor
from engine.errors import WidebeamError

_LIBRARIES = ("transformers.", "torch.nn.")
# transformers leaves these hooks in place: to collect attention weights, and to let gradients reach the embeddings.
_IDLE_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")
_TRAINING_HOOK = "transformers.integrations.neftune"  # a Trainer's noise
_ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4", None)
_HARMLESS_OVERRIDES = ("__init__", "__repr__", "post_init", "init_weights", "_init_weights", "save_pretrained")
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Weight(NamedTuple):
    base: Tensor
    updates: Sequence[Update] = ()

    def tensors(self) -> Iterator[Tensor]:
        yield self.base
        yield from (each for update in self.updates for each in update if isinstance(each, Tensor))


def stock_class(model: object) -> type:
    """The class of transformers that the model has or extends, if it computes as that class does."""
    classes = type(model).__mro__
    stock = next((kind for kind in classes if kind.__module__.startswith("transformers.models.")), None)
    if stock is None or not hasattr(stock, "generate"):
        raise WidebeamError(f"{type(model).__name__} is not one of transformers' own classes that can generate")
    for kind in classes[: classes.index(stock)]:
        for name, value in vars(kind).items():
            if callable(value) and callable(getattr(stock, name, None)) and name not in _HARMLESS_OVERRIDES:
                raise WidebeamError(f"{kind.__name__} has its own {name}()")
    return stock


def check_config(config: Any) -> None:
    """The settings that act at run time, and that no saved config has."""
    if config._attn_implementation not in _ATTENTIONS:
        raise WidebeamError(f"the model uses attn_implementation={config._attn_implementation}")
    if getattr(config, "is_causal", True) is False:
        raise WidebeamError("the model's config has is_causal=False")


class Walk:
    def __init__(self, model: nn.Module, stock: nn.Module) -> None:
        self.weights: dict[str, Weight] = {}
        self.training = self.drops_out = False
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            raise WidebeamError("a forward hook is registered for all modules")
        # PEFT's prompt learning replaces this one.
        if not _is_own_method(model, vars(model).get("prepare_inputs_for_generation"), "prepare_inputs_for_generation"):
            raise WidebeamError("the model's prepare_inputs_for_generation() has been replaced")
        self._check_calls(model, "the model")
        _check_forward(type(stock), "the model")
        self._visit(model, stock, "", ())

    def _visit(self, module: Any, stock: nn.Module, path: str, updates: Sequence[Update]) -> None:
        for name, like in _get_saved_tensors(stock).items():
            tensor: Any = getattr(module, name, None)
            if like is not None or tensor is not None:
                _check_tensor(tensor, like, path + name)
                self.weights[path + name] = Weight(tensor, updates if name == "weight" else ())
        for tensor in (each for update in updates for each in update if isinstance(each, Tensor)):
            validate_tensor(f"a LoRA factor of {path}weight", tensor, "the model")
        if (waves := stock._buffers.get("inv_freq")) is not None and not _same(module.inv_freq, waves):
            raise WidebeamError(f"{path}inv_freq is not what the model's config makes it")
        if isinstance(stock, nn.ModuleList) and len(module) != len(stock):
            raise WidebeamError(f"{path[:-1]} has {len(module)} layers, but the model's config says {len(stock)}")
        reject_unused_tensors([path + name for name in _find_extra_tensors(module, stock)], "the model")
        for name, usual in stock._modules.items():
            if usual is not None:
                child, changes = self._inside_wrappers(module._modules.get(name), path + name)
                _check_module(child, usual, path + name)
                self._visit(child, usual, f"{path}{name}.", changes)

    def _inside_wrappers(self, module: Any, path: str) -> tuple[Any, Sequence[Update]]:
        """The module that does the work, and what any PEFT layer around it adds to its weight."""
        if module is None:
            raise WidebeamError(f"{path} has been removed")
        self._check_calls(module, path)
        kind = type(module)
        if kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ in ("Linear", "Embedding"):
            self.drops_out |= any(getattr(each, "p", 0) and each.training for each in module.lora_dropout.values())
            inner, updates = self._inside_wrappers(module.base_layer, path)
            return inner, [*updates, *_updates(module, path)]
        if kind.__module__.startswith("peft.") and kind.__name__ == "ModulesToSaveWrapper":
            active = [] if module.disable_adapters else module.active_adapters
            has_copy = active and all(name in module.modules_to_save for name in active)
            return self._inside_wrappers(
                module.modules_to_save[active[0]] if has_copy else module.original_module, path
            )
        return module, ()

    def _check_calls(self, module: nn.Module, path: str) -> None:
        if module.training:
            self.training = True
            self.drops_out |= isinstance(module, nn.Dropout) and module.p > 0
        if module._forward_hooks or module._forward_pre_hooks:
            hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            if not all(_is_idle(hook, module) for hook in hooks):
                raise WidebeamError(f"{path} has a forward hook")
        # A Trainer with mixed precision wraps the model's own forward in autocast, which changes only the rounding.
        own = vars(module)
        if "forward" in own and not _is_own_method(module, own.get("_original_forward", own["forward"]), "forward"):
            raise WidebeamError(f"the forward() of {path} has been replaced")


def _get_saved_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own parameters and persistent buffers, without those of its children."""
    buffers = {name: each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {**module._parameters, **buffers}


def _find_extra_tensors(module: nn.Module, stock: nn.Module) -> Iterator[str]:
    """The names of the saved tensors that `module` has and `stock` lacks, including those of added children."""
    for name, tensor in _get_saved_tensors(module).items():
        if tensor is not None and name not in stock._parameters and name not in stock._buffers:
            yield name
    for name, child in module._modules.items():
        if child is not None and stock._modules.get(name) is None:
            yield from child.state_dict(prefix=f"{name}.")


def _is_idle(hook: object, module: nn.Module) -> bool:
    home = getattr(hook, "__module__", None)
    return home in _IDLE_HOOKS or (home == _TRAINING_HOOK and not module.training)


def _is_own_method(module: nn.Module, method: Any, name: str) -> bool:
    return method is None or method == getattr(type(module), name).__get__(module)


def _same(found: Tensor, usual: Tensor) -> bool:
    return found.shape == usual.shape and (found.is_meta or torch.allclose(found, usual.to(found), atol=0))


def _check_module(module: nn.Module, stock: nn.Module, path: str) -> None:
    kind = type(module)
    if kind is not type(stock):
        raise WidebeamError(f"{path} is a {kind.__module__}.{kind.__name__}, in place of a {type(stock).__name__}")
    _check_forward(kind, path)
    for name, usual in vars(stock).items():
        if type(usual) in (float, bool) and (found := getattr(module, name, None)) != usual and _matters(name):
            raise WidebeamError(f"{path}.{name} is {found}, but the model's config makes it {usual}")


def _check_forward(kind: type[nn.Module], path: str) -> None:
    """Refuse a `forward` that another library has patched into one of transformers' classes."""
    if not kind.forward.__module__.startswith(_LIBRARIES):
        raise WidebeamError(f"the forward() of {path} comes from {kind.forward.__module__}")


def _matters(attribute: str) -> bool:
    idle = ("training", "gradient_checkpointing", "p", "inplace")
    return not (attribute in idle or attribute.startswith("_") or "drop" in attribute)


def _check_tensor(tensor: Any, like: Tensor | None, path: str) -> None:
    if tensor is None or like is None or tensor.shape != like.shape:
        raise WidebeamError(f"{path} does not have the shape that the model's config gives it")
    if type(tensor) not in (Tensor, nn.Parameter):
        raise WidebeamError(f"{path} is a {type(tensor).__name__}, and not a plain tensor")
    if tensor.dtype not in _TYPES:
        raise WidebeamError(f"{path} is in {tensor.dtype}")


def _updates(layer: Any, path: str) -> Iterator[Update]:
    """The weight updates that one of PEFT's LoRA layers would apply at its next call."""
    undoing = layer.disable_adapters  # then the layer starts by taking merged adapters out of its weight
    embeds = type(layer).__name__ == "Embedding"
    downs, ups = (layer.lora_embedding_A, layer.lora_embedding_B) if embeds else (layer.lora_A, layer.lora_B)
    names = layer.merged_adapters if undoing else [] if layer.merged else layer.active_adapters
    names = [name for name in names if name in downs]
    for name in names:
        variant = type(layer.lora_variant[name]).__name__ if name in layer.lora_variant else None
        if variant and (variant != "DoraLinearVariant" or undoing or len(names) > 1):
            raise WidebeamError(f"{path} has an adapter that is more than LoRA: {variant}")
        if layer.lora_bias.get(name):
            raise WidebeamError(f"{path} has an adapter with lora_bias")
        down, up = (each[name] if embeds else each[name].weight for each in (downs, ups))
        magnitude = layer.lora_magnitude_vector[name].weight if variant else None
        scale = float(layer.scaling[name]) * (-1 if undoing else 1)
        yield Update(down, up, scale, embeds or layer.fan_in_fan_out, magnitude)
