"""From padded token ids and their mask to sources, which have no padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.integrations.transformers.arguments import Call
from engine.integrations.transformers.refusals import Unsupported
from engine.models.transformer import TransformerConfig


class Shifted(list[int]):
    """A source whose first token is not at position 0. transformers counts the padding in front of an encoder's."""

    offset = 0


def unpadded(call: Call, shape: TransformerConfig, config: dict[str, Any]) -> list[list[int]]:
    ids, before = _ids(call.inputs, "input_ids", shape), _ids(call.before, "decoder_input_ids", shape)
    mask = np.ones(ids.shape, bool) if call.mask is None else call.mask.detach().double().cpu().numpy()
    if mask.shape != ids.shape or len(before) != len(ids):
        raise Unsupported("the shapes of input_ids, attention_mask and decoder_input_ids don't agree")
    if not ((mask == 0) | (mask == 1)).all() or not mask.any(1).all():
        raise Unsupported("attention_mask has a row of zeros, or a value other than 0 and 1")
    mask = mask.astype(bool)
    sources = [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)]
    if not shape.encoder_layers:
        if not mask[:, -1].all():  # transformers then continues from the padding
            raise Unsupported("the prompts are padded on the right: set the tokeniser's padding_side to left")
        return sources

    starts, ends = mask.argmax(1), ids.shape[1] - mask[:, ::-1].argmax(1)
    if (ends - starts != mask.sum(1)).any():
        raise Unsupported("attention_mask hides tokens in the middle of an input")
    if shape.positions == "relative":
        return sources
    if shape.positions == "m2m100":  # M2M100 finds the padding by its id, and not by the mask
        pad = config["pad_token_id"]
        if ((ids != pad) != mask).any() or (before == pad).any():
            raise Unsupported("attention_mask does not hide just the padding, which this model treats specially")
        starts, ends = np.zeros_like(starts), ends - starts
    if ends.max() > shape.max_positions:
        raise Unsupported(f"an input is longer than the model's {shape.max_positions} positions")
    return [
        _shifted(source, start) if start else source for source, start in zip(sources, starts.tolist(), strict=True)
    ]


def _ids(tokens: Tensor, name: str, shape: TransformerConfig) -> NDArray[np.int64]:
    if tokens.dim() != 2 or not tokens.numel() or tokens.is_floating_point():
        raise Unsupported(f"{name} is not a matrix of token ids")
    ids = np.array(tokens.tolist(), np.int64)
    if ids.min() < 0 or ids.max() >= shape.vocab_size:
        raise Unsupported(f"{name} has an id outside the model's vocabulary")
    return ids


def _shifted(source: list[int], offset: int) -> Shifted:
    shifted = Shifted(source)
    shifted.offset = offset
    return shifted
