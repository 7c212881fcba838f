"""A LoRA adapter's folder, as PEFT saves it, merged into its base model's weights."""

import re
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from engine.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_FORMATS, read_json
from engine.checkpoints.pretrained import weights
from engine.checkpoints.pretrained.families.base import Family
from engine.checkpoints.pretrained.lora import Update, merged
from engine.checkpoints.tensors import reject_unused_tensors, validate_tensor
from engine.errors import WidebeamError, check_number
from engine.models.transformer import TransformerConfig

_ADVICE = "merge it into its base model with PEFT's merge_and_unload(), and save the result"

# The settings that are followed here, or that only say where the saved weights are or how they were trained.
_KNOWN = {
    "peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern",
    "use_rslora", "use_dora", "bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights", "fan_in_fan_out",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "inference_mode",
    "auto_mapping", "peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config",
}  # fmt: skip
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),  # the others change the base weights
}
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


def read_config(path: Path) -> dict[str, Any]:
    """Refuse an adapter that is more than an update to each weight."""
    config = read_json(path / ADAPTER_CONFIG)
    unusual = [key for key, choices in _CHOICES.items() if config.get(key) not in choices]
    for key in (*unusual, *(key for key, value in config.items() if value and key not in _KNOWN)):
        raise WidebeamError(f"unsupported adapter in {path}: {key}={config.get(key)}. widebeam reads LoRA: {_ADVICE}")
    for pattern in config.get("alpha_pattern") or ():
        try:
            re.compile(pattern)
        except re.error as error:
            raise WidebeamError(f"alpha_pattern in {path / ADAPTER_CONFIG} has {pattern!r}: {error}") from None
    return config


class Adapter:
    def __init__(self, path: Path) -> None:
        self.path, self.config = path, read_config(path)
        self.factors: dict[str, dict[str, Tensor]] = {}  # by module
        self.whole: dict[str, Tensor] = {}  # weights that take the place of the base model's
        for name, weight in weights.read(path, ADAPTER_FORMATS):
            validate_tensor(name, weight, path)
            name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _FACTOR.fullmatch(name):
                self.factors.setdefault(match[1], {})[match[2]] = weight
            else:
                self.whole[name] = weight

    def vocab_size(self, family: Family) -> int | None:
        """The vocabulary's size, if the adapter brings embeddings of its own. They may have been resized."""
        matrices = family.vocabulary_matrices
        return next(
            (len(weight) for name, weight in self.whole.items() if name.removeprefix(family.prefix) in matrices), None
        )

    def merge_into(self, theirs: dict[str, Tensor], family: Family, shape: TransformerConfig) -> None:
        """Apply the adapter, in place, to its base model's weights, which are named without the family's prefix."""
        self._put_whole_weights(theirs, family, shape)
        for module in self.factors:
            name = f"{module.removeprefix(family.prefix)}.weight"
            try:
                theirs[name] = merged(theirs[name], [self._update(module, family)])
            except (KeyError, RuntimeError):
                raise self._misfit(module) from None
        if (bias := theirs.get("final_logits_bias")) is not None:
            theirs["final_logits_bias"] = F.pad(bias, (0, shape.vocab_size - bias.shape[1]))
        weights.drop_shared_embedding(theirs)

    def _put_whole_weights(self, theirs: dict[str, Tensor], family: Family, shape: TransformerConfig) -> None:
        """An adapter can part the tables that its base model ties, so each is first given its own name."""
        *inputs, output = tables = family.vocabulary_matrices
        embedding = weights.get_embedding(family, theirs, f"the base model of {self.path}")
        is_tied = output not in theirs or (shape.tied and not weights.has_separate_output(family, theirs, embedding))
        tied = tables if is_tied else inputs
        theirs |= dict.fromkeys(tied, embedding)
        for name in sorted(self.whole, key=self._is_copy):
            own = name.removeprefix(family.prefix)
            if own not in theirs:
                raise self._misfit(name)
            theirs |= dict.fromkeys(tied if own in tied and not self._is_copy(name) else [own], self.whole[name])

    def _is_copy(self, name: str) -> bool:
        """Whether PEFT trained the weight in a copy of its module, which nothing else is tied to."""
        return name.rpartition(".")[0].endswith(tuple(self.config.get("modules_to_save") or ()))

    def _update(self, module: str, family: Family) -> Update:
        factors, patterns = self.factors[module], self.config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(alphas, self.config.get("lora_alpha", 8))
        check_number(f"lora_alpha in {self.path / ADAPTER_CONFIG}", alpha, 0)
        embeds = "embedding_A" in factors
        if embeds and "magnitude_vector" in factors:
            raise WidebeamError(f"unsupported adapter in {self.path}: DoRA on the embeddings. Instead, {_ADVICE}")
        keys = ("embedding_A", "embedding_B") if embeds else ("A", "B")
        unused_keys = factors.keys() - {*keys, "magnitude_vector"}
        reject_unused_tensors([f"{module}.lora_{key}" for key in unused_keys], self.path)
        down, up = (factors[key] for key in keys)
        scale = alpha / len(down) ** (0.5 if self.config.get("use_rslora") else 1)
        transposed = embeds or (family.transposed and module != family.output)
        return Update(down, up, scale, transposed, factors.get("magnitude_vector"))

    def _misfit(self, name: str) -> WidebeamError:
        base = self.config.get("base_model_name_or_path")
        return WidebeamError(f"the adapter in {self.path} doesn't fit its base model, {base}, at {name}")
