"""Tokenised training pairs, as one reproducible stream of length-bucketed batches."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
from numpy.typing import NDArray

from engine.training.settings import Recipe
from engine.training.tokens import Side, Tokens

IGNORED = -100
"""The label of a row that only fills its batch's shape."""

_WIDTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)  # each is one fixed shape at most
_CHECKS_IN_TUNING = 4  # a fine-tuning run is validated at least this many times


class Shape(NamedTuple):
    """Tokens travel as rows, without padding. Only attention lays them out in a grid of sentences × width."""

    sentences: int
    source_width: int
    target_width: int
    source_rows: int
    target_rows: int

    @property
    def parts(self) -> list[int]:
        """The sizes of the arrays in `Batch.numbers`."""
        return [self.sentences, *[self.source_rows] * 2, self.sentences, *[self.target_rows] * 3, 1]


class Batch(NamedTuple):
    shape: Shape
    numbers: NDArray[np.int64]
    """In one array, for one copy to the device: the sources' lengths, their rows' places in the grid and their tokens;
    the same for the decoder's inputs; the labels; and how many labels the whole step has, in all processes."""


class Batches(pl.LightningDataModule):
    """Step s gets the same batches in every run with the same seed, so a resumed run equals an unbroken one.

    To Lightning the whole stream is one epoch. With `fixed`, the batches hold the same pairs, but are filled up to one
    of a few shapes.
    """

    def __init__(self, tokens: Tokens, recipe: Recipe, processes: int) -> None:
        super().__init__()
        self.tokens, self.seed, self.fixed = tokens, recipe.seed, False
        self.processes, self.accumulate = processes, recipe.train.accumulate
        self.sizes = np.maximum(tokens.source.lengths, tokens.target.lengths)
        ascending = np.sort(self.sizes[tokens.usable])
        self.cuts = _cuts(ascending, recipe.train.batch_tokens)
        self.shapes = self._fixed_shapes(ascending)
        epoch = (len(self.cuts) + 1) / (processes * self.accumulate)
        self.steps = math.ceil(recipe.train.epochs * epoch)
        usual = epoch if recipe.checkpoint is None else min(epoch, self.steps / _CHECKS_IN_TUNING)
        self.check_every = recipe.train.check_every or min(math.ceil(usual), 2000)
        self._epoch: tuple[int, list[NDArray[Any]]] = (-1, [])

    def _fixed_shapes(self, ascending: NDArray[Any]) -> dict[int, Shape]:
        """For each of the widths, a shape that holds every batch of that width in any epoch."""
        ends = np.array([*self.cuts, len(ascending)])
        counts, sizes = np.diff(ends, prepend=0), ascending[ends - 1]
        kinds, shapes, lengths = np.searchsorted(_WIDTHS, sizes), {}, self.tokens.lengths()
        positions = self.tokens.info.source_positions or _WIDTHS[-1]
        for kind in np.unique(kinds).tolist():
            ours = kinds == kind
            fits = np.maximum(*lengths) <= sizes[ours].max()
            sentences, rows = int(counts[ours].max()), _aligned((counts * sizes)[ours].max())
            source, target = (min(_aligned(side[fits].max()), positions) for side in lengths)
            shapes[kind] = Shape(
                sentences, source, target, min(rows, sentences * source), min(rows, sentences * target)
            )
        return shapes

    def pairs(self, number: int) -> NDArray[Any]:
        """The indices of the pairs in a batch. The batches are numbered through all epochs and processes."""
        epoch, place = divmod(number, len(self.cuts) + 1)
        if self._epoch[0] != epoch:
            rng = np.random.default_rng([self.seed, epoch])
            shuffled = rng.permutation(self.tokens.usable)
            groups = np.split(shuffled[np.argsort(self.sizes[shuffled], kind="stable")], self.cuts)
            self._epoch = epoch, [groups[index] for index in rng.permutation(len(groups))]
        return self._epoch[1][place]

    def step(self, step: int, rank: int = 0) -> list[Batch]:
        """One process's batches, whose gradients make one step."""
        count = self.processes * self.accumulate
        everyones = [self.pairs(number) for number in range(step * count, (step + 1) * count)]
        labels = sum(self.tokens.target.lengths[indices].sum() for indices in everyones)
        return [self.batch(indices, labels) for indices in everyones[rank :: self.processes]]

    def batch(self, indices: NDArray[Any], labels_in_step: int) -> Batch:
        source, target = self.tokens.source, self.tokens.target
        if self.fixed:
            shape = self.shapes[int(np.searchsorted(_WIDTHS, self.sizes[indices].max()))]
        else:
            lengths = source.lengths[indices], target.lengths[indices]
            shape = Shape(len(indices), *(int(each.max()) for each in lengths), *(int(each.sum()) for each in lengths))
        labels, ends = target.take(indices), target.lengths[indices].cumsum()
        inputs = np.roll(labels, 1)
        inputs[ends % len(labels)] = self.tokens.info.start
        parts: tuple[Any, ...] = (
            *_layout(source, indices, shape.sentences, shape.source_width, shape.source_rows),
            _filled(source.take(indices), shape.source_rows, 0),
            *_layout(target, indices, shape.sentences, shape.target_width, shape.target_rows),
            _filled(inputs, shape.target_rows, 0),
            _filled(labels, shape.target_rows, IGNORED),
            [labels_in_step],
        )
        return Batch(shape, np.concatenate(parts, dtype=np.int64))

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """`Gradients` does that."""
        return batch

    def train_dataloader(self) -> Iterator[list[Batch]]:
        assert self.trainer is not None
        for step in range(self.trainer.global_step, self.steps):
            yield self.step(step, self.trainer.global_rank)


def _layout(side: Side, indices: NDArray[Any], sentences: int, width: int, rows: int) -> tuple[NDArray[Any], ...]:
    """Each sentence's length, and each row's place. Filler rows take places in the padding, which no real row sees."""
    lengths = _filled(side.lengths[indices], sentences, 0)
    is_padding = (np.arange(width) >= lengths[:, None]).ravel()
    return np.maximum(lengths, 1), np.argsort(is_padding, kind="stable")[:rows]  # attention to nothing would be NaN


def _filled(values: NDArray[Any], size: int, filler: int) -> NDArray[Any]:
    return np.concatenate([values, np.full(size - len(values), filler)])


def _aligned(size: int) -> int:
    """A GPU's kernels want multiples of 8."""
    return -(-int(size) // 8) * 8


def _cuts(sizes: NDArray[Any], budget: int) -> list[int]:
    """Where to cut ascending sizes so that no batch, once padded, has more tokens than the budget."""
    cuts, start = [], 0
    for index, size in enumerate(sizes.tolist()):
        if index > start and (index - start + 1) * size > budget:
            cuts.append(start := index)
    return cuts
