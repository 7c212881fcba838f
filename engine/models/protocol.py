"""All that the engine knows of a model.

Shapes: N sentences, B beams each, I source tokens, V vocabulary entries.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from engine.errors import WidebeamError


class State(Protocol):
    """One batch being decoded. Search never looks inside.

    For the coverage penalty it also needs `attention()`: the last step's weights [N, B, I] over the source.
    """

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Beam b of sentence n becomes last step's beam `parents[n, b]` followed by `tokens[n, b]`.

        Returns the next token's logits [N, B, V], which the search may overwrite.
        """

    def keep(self, sentences: Tensor, steps: int) -> None:
        """Go on with only these sentences (ascending indices), for at most `steps` steps before the next call."""


class Model(Protocol):
    """Best-first and exact search are much faster if it also has `tree(sources, lengths)`, which returns a `Tree`."""

    def start(self, sources: Tensor, lengths: Tensor, width: int) -> State:
        """Encode right-padded sources [N, I] for `width` beams each. `keep` is called before the first step."""


class Paths(NamedTuple):
    """R prefixes of any sentences and lengths. They become the nodes numbered from `first` on."""

    sentences: Tensor  # [R]
    depths: Tensor  # [R] how many tokens follow the start token
    tokens: Tensor  # [R] the last input
    inputs: Tensor  # [R, T] the start token, the prefix, then -1
    nodes: Tensor  # [R, T] its own node, its parent's, and so on up to the root; then 0
    first: int


class Tree(Protocol):
    def expand(self, paths: Paths) -> Tensor:
        """The next token's logits [R, V]. Every parent has been expanded by an earlier call."""


def attention_of(state: Any) -> Tensor:
    if not hasattr(state, "attention"):
        raise WidebeamError("beam.beta and beam.attention need a model whose state has an attention() method")
    return state.attention().float()


def tree_of(model: Any, sources: Tensor, lengths: Tensor) -> Tree:
    return model.tree(sources, lengths) if hasattr(model, "tree") else _Replay(model, sources, lengths)


@dataclass
class _Replay:
    """A tree for any model: decode each prefix again from its start."""

    model: Model
    sources: Tensor
    lengths: Tensor

    def expand(self, paths: Paths) -> Tensor:
        state = self.model.start(self.sources[paths.sentences], self.lengths[paths.sentences], 1)
        state.keep(torch.arange(len(paths.tokens), device=self.sources.device), paths.inputs.shape[1])
        for depth, column in enumerate(paths.inputs.T):
            tokens = torch.where(column < 0, paths.tokens, column)[:, None]
            logits = state.step(tokens, torch.zeros_like(tokens))[:, 0]
            if depth == 0:
                wanted = torch.empty_like(logits)
            wanted[paths.depths == depth] = logits[paths.depths == depth]
        return wanted


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a model that are not its arithmetic. Only the first three are required."""

    vocab_size: int
    start: int  # the decoder's first input
    eos: int
    pad: int = 0

    # A source is `source_head`, then the tokens of `source_prefix` and the text, then `source_tail`.
    source_prefix: str = ""
    source_head: tuple[int, ...] = ()
    source_tail: tuple[int, ...] = ()

    max_source: int = 1024  # tokens in all
    source_positions: int | None = None  # a position table, past which `max_source` can't be raised
    max_steps: int = 8192
    published_steps: int | None = None  # the cap that the model's authors give, EOS included
    cap_slope: float = 2.0  # the default cap is slope × source tokens + offset
    cap_offset: int = 10
    defaults: Mapping[str, Any] = field(default_factory=dict)  # beam settings

    decoder_only: bool = False  # a source is a prompt, which the output continues. They share `max_steps` positions
    is_speech: bool = False  # a source is a `models.speech.Sound`
    chat: Callable[[Sequence[str]], list[list[int]]] | None = None  # makes whole prompts, in place of head and tail
    splits_sentences: bool = False  # a translation model that was trained on single sentences
    source_lang: str | None = None
    target_lang: str | None = None

    # Numbers that the state holds per source token, and per beam and step. They size the batches and the pool.
    source_cost: int = 1024
    step_cost: int = 1024

    capturable: bool = False  # `step` writes its state in place and never waits for the device: see runtime/runners/
    overflows_float16: bool = False
