"""A checkpoint's weights, from its files into our Transformer."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from engine.checkpoints import folder
from engine.checkpoints.layout import WEIGHT_FORMATS, weight_files
from engine.checkpoints.pretrained.families.base import Family
from engine.checkpoints.tensors import reject_unused_tensors, validate_tensor
from engine.errors import WidebeamError
from engine.models.positions import sinusoids
from engine.models.transformer import Transformer, TransformerConfig

_POSITION_TOLERANCE = 2**-8  # twice the rounding error of a sinusoid in bfloat16


def collect_weights(
    family: Family, shape: TransformerConfig, state: Iterable[tuple[str, Tensor]], origin: Path | str
) -> dict[str, Tensor]:
    """Validate the items of a checkpoint's state dict, and return those that affect its output, without the prefix."""
    collected: dict[str, Tensor] = {}
    for saved_name, weight in state:
        name = saved_name.removeprefix(family.prefix)
        if family.legacy_tensors and family.legacy_tensors.fullmatch(name):
            continue
        validate_tensor(saved_name, weight, origin)
        if name in collected and not torch.equal(collected[name], weight):
            raise WidebeamError(f"{origin} has two different weights named {name}")
        collected[name] = weight
    if (
        shape.tied
        and family.saves_untrained_output
        and any(f"{name}.weight" in collected for name in family.embeddings)
    ):
        collected.pop(f"{family.output}.weight", None)
    return collected


def get_embedding(family: Family, weights: Mapping[str, Tensor], origin: Path | str) -> Tensor:
    """The input embedding matrix. A tied checkpoint may hold it only under the output layer's name."""
    copies = [weights[key] for name in family.embeddings if (key := f"{name}.weight") in weights]
    embedding = copies[0] if copies else weights.get(f"{family.output}.weight")
    if embedding is None:
        raise WidebeamError(f"the weights in {origin} have no embeddings")
    if not all(torch.equal(copy, embedding) for copy in copies[1:]):
        raise WidebeamError(f"unsupported: the encoder and the decoder in {origin} have different embeddings")
    return embedding


def has_separate_output(family: Family, weights: Mapping[str, Tensor], embedding: Tensor) -> bool:
    """Whether the output matrix differs from `embedding`. As in transformers, that overrides a tied config."""
    output = weights.get(f"{family.output}.weight")
    return output is not None and not torch.equal(output, embedding)


def drop_shared_embedding(weights: dict[str, Tensor]) -> None:
    """For weights that name every embedding matrix. transformers computes with the encoder's and the decoder's."""
    weights.pop("shared.weight", None)


def build_network(
    family: Family, shape: TransformerConfig, weights: dict[str, Tensor], origin: Path | str, allow_unused: bool = False
) -> Transformer:
    """Build the network from `weights`, which are named without the family's prefix.

    It empties `weights`, so that each tensor is freed once it has been rearranged. The others are shared, not copied.
    """
    theirs = dict(family.completed(weights))
    weights.clear()
    ours = {"embedding": get_embedding(family, theirs, origin)}
    if has_separate_output(family, theirs, ours["embedding"]):
        ours["output.weight"] = theirs[f"{family.output}.weight"]
    for name in family.vocabulary_matrices:
        theirs.pop(name, None)
    if (bias := theirs.pop("final_logits_bias", None)) is not None and bias.any():
        ours["output.bias"] = bias[0]
    if shape.positions == "marian":
        shape = _resolve_positions(family, shape, theirs)
    network = Transformer(replace(shape, tied="output.weight" not in ours, output_bias="output.bias" in ours))

    for name, parts in family.names(network).items():
        if missing := [part for part in parts if part not in theirs]:
            raise WidebeamError(f"the weights in {origin} don't fit its config: no {missing[0]}")
        pieces = [family.adapt(part, theirs.pop(part)) for part in parts]
        ours[name] = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    if not allow_unused:
        reject_unused_tensors(theirs, origin)
    folder.assign_weights(network, ours, origin)
    return network


def _resolve_positions(family: Family, shape: TransformerConfig, weights: dict[str, Tensor]) -> TransformerConfig:
    """Marian and Pegasus may save their sinusoids. Remove them from `weights`, unless training has changed them."""
    names = [name for side in ("encoder", "decoder") if (name := family.positions(side)) in weights]
    for table in (weights[name].float() for name in names):
        expected = sinusoids(shape.positions, len(table), shape.width)
        if table.shape != expected.shape or not torch.allclose(table, expected, rtol=0, atol=_POSITION_TOLERANCE):
            return replace(shape, positions="learned")
    for name in names:
        del weights[name]
    return shape


def read(path: Path, formats: tuple[str, ...] = WEIGHT_FORMATS) -> Iterator[tuple[str, Tensor]]:
    files = weight_files(path, formats=formats)
    if not files:
        raise WidebeamError(f"{path} has neither {' nor '.join(formats)}, nor all of their shards")
    for file in files:
        yield from (folder.read_safetensors if file.suffix == ".safetensors" else _read_pickle)(file).items()


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise WidebeamError(f"{path} is damaged or holds more than weights, and its code is never run") from None
    except (OSError, RuntimeError, EOFError) as error:
        raise WidebeamError(f"cannot read the weights in {path}: {error}") from None
