"""Writing a fine-tuned Hugging Face model as a Hugging Face folder again, through its family's table of names."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from engine.checkpoints import folder, layout, remembered
from engine.checkpoints.layout import CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, read_json, read_optional_json
from engine.checkpoints.pretrained import families, weights
from engine.checkpoints.pretrained.families.base import Family
from engine.checkpoints.settings import ModelSettings
from engine.io.outputs import replacing, write_text
from engine.models.protocol import ModelInfo
from engine.models.transformer import Transformer

TOKENIZER_FILES = (
    *dict.fromkeys(name for files in layout.TOKENIZER_FORMS.values() for name in files),
    TOKENIZER_CONFIG,
    layout.ADDED_TOKENS,
    layout.SPECIAL_TOKENS_MAP,
)


def their_weights(family: Family, network: Transformer, ours: dict[str, Tensor]) -> dict[str, Tensor]:
    """The stacks' part of `ours`, which has a tensor for each of the network's parameters, under their names."""
    table = family.names(network).items()
    return {
        part: piece for name, parts in table for part, piece in zip(parts, ours[name].chunk(len(parts)), strict=True)
    }


@dataclass(frozen=True)
class Lengths:
    """Limits on the output that replace the checkpoint's, where those would cut or stretch what it has learnt."""

    min_len: int | None = None
    steps: int | None = None  # EOS included


class TunedFolder:
    """`origin` is the folder of the model that training started from, and `settings` what it was loaded with."""

    def __init__(self, origin: Path, network: Transformer, settings: ModelSettings) -> None:
        self.config = read_json(origin / CONFIG)
        self.settings = remembered.applied(self.config, settings)
        self.family, shape = families.read(self.config, origin)
        self._generation = read_json(origin / GENERATION_CONFIG) if (origin / GENERATION_CONFIG).is_file() else None
        self._options = read_optional_json(origin / TOKENIZER_CONFIG)
        self._files = {name: (origin / name).read_bytes() for name in TOKENIZER_FILES if (origin / name).is_file()}

        original = dict(weights.read(origin))
        self._spelling = {name.removeprefix(self.family.prefix): name for name in original}
        tables = {f"{name}.weight": "embedding" for name in self.family.embeddings}
        tables[f"{self.family.output}.weight"] = "embedding" if network.config.tied else "output.weight"
        found = [name for name in tables if name in self._spelling]
        self._tables = {name: tables[name] for name in (found[:1] if shape.tied and network.config.tied else found)}
        # What we don't train stays as it was: whole tensors, and rows that we never read.
        trained = their_weights(self.family, network, dict(network.named_parameters()))
        self._kept = {
            name: original[spelt].float().clone()
            for name, spelt in self._spelling.items()
            if name not in tables and (name not in trained or trained[name].shape != original[spelt].shape)
        }

    def save_weights(self, network: Transformer, output: Path) -> None:
        ours = {name: weight.detach().cpu() for name, weight in network.named_parameters()}
        theirs = dict(self._kept) | {name: ours[table].clone() for name, table in self._tables.items()}
        for name, weight in their_weights(self.family, network, ours).items():
            if name in self._kept:
                self.family.adapt(name, self._kept[name]).copy_(weight)  # `adapt` gives a view of the kept weight
            else:
                theirs[name] = weight
        spelt = {self._spelling[name]: weight for name, weight in theirs.items()}
        with replacing(output / folder.WEIGHTS) as scratch:
            scratch.write_bytes(safetensors.torch.save(spelt, {"format": "pt"}))

    def finish(self, info: ModelInfo, controls: dict[str, int], lengths: Lengths, output: Path) -> None:
        """Write the other files. The task's settings and the languages become the defaults that transformers reads."""
        config = self.config | remembered.record(self.settings, info.overflows_float16)
        config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
        limits = {} if lengths.min_len is None else {"min_length": lengths.min_len + 1, "min_new_tokens": None}
        limits |= {} if lengths.steps is None else {"max_length": lengths.steps + 1, "max_new_tokens": None}
        chosen: dict[str, Any] = dict(limits)
        if self.settings.task is not None:
            tasks = config["task_specific_params"]
            config["task_specific_params"] = tasks | {self.settings.task: tasks[self.settings.task] | limits}
            chosen = {key: value for key, value in tasks[self.settings.task].items() if key != "prefix"} | limits
        chosen |= {"decoder_start_token_id": info.start, "forced_bos_token_id": info.defaults.get("forced_first")}

        tags = {index: self.family.language_of(token) for token, index in controls.items()}
        sides = {
            "src_lang": (*info.source_head, *info.source_tail),
            "tgt_lang": (chosen["forced_bos_token_id"], info.start),
        }
        languages = {key: tags[index] for key, ids in sides.items() for index in ids if tags.get(index)}
        contents = {TOKENIZER_CONFIG: self._options | languages} if len(languages) == 2 else {}
        if self._generation is None:  # an older checkpoint has these settings in its config
            config |= chosen
        else:  # unless this mark is gone, transformers may take them from there all the same
            contents[GENERATION_CONFIG] = self._generation | chosen | {"_from_model_config": False}

        (output / layout.TOKENIZER).unlink(missing_ok=True)  # an earlier start here may have left another model's
        for name, content in self._files.items():
            with replacing(output / name) as scratch:
                scratch.write_bytes(content)
        for name, values in (contents | {CONFIG: config}).items():  # the config marks the folder as finished
            write_text(output / name, json.dumps(values, indent=2) + "\n")
