"""Dividing one file of pairs into train, val and test."""

import logging
import unicodedata
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.datasets.pairs import Pairs
from engine.datasets.pairs_file import PairsFile
from engine.errors import WidebeamError

MOST_HELD_OUT = 2000  # pairs in a split that we draw

log = logging.getLogger(__name__)


def divide(file: PairsFile, others: Mapping[str, Pairs], seed: int) -> dict[str, Pairs]:
    """Ready splits, from `others` or from the file's own column, are taken as they are. Missing ones are drawn.

    A drawn split has the sources with the lowest seeded hashes, so it does not depend on the order of the rows. No
    other split has any of its sources, in any case or spacing.
    """
    marks = np.array(file.splits or ["train"])
    text = {split: file.pairs[marks == split] for split in ("val", "test") if split in marks}
    if twice := text.keys() & others.keys():
        raise WidebeamError(f"data.{min(twice)}_file is given, but {file.path} has {min(twice)} rows of its own")
    text |= others
    train = file.pairs[marks == "train"] if file.splits else file.pairs
    hashes = _hashes(train, seed)
    taken = np.concatenate([hashes[:0], *(_hashes(pairs, seed) for pairs in text.values())])
    if shared := np.isin(taken, hashes).sum():
        log.warning(f"{shared:,} source(s) of the ready {' and '.join(text)} split also occur in train")

    distinct, firsts = np.unique(hashes, return_index=True)
    free, wanted = firsts[~np.isin(distinct, taken)], [split for split in ("val", "test") if split not in text]
    if len(free) <= len(wanted) and (wanted or not len(train)):
        raise WidebeamError(f"{file.path} has {len(free)} different source(s) to train on, which is too few to divide")
    size = min(max(len(free) // 20, min(len(free) // 10, 200), 1), MOST_HELD_OUT)
    drawn = free[: size * len(wanted)]
    text |= {split: train[np.sort(drawn[turn :: len(wanted)])] for turn, split in enumerate(wanted)}
    text["train"] = train[~np.isin(hashes, hashes[drawn])]

    sizes = ", ".join(f"{len(text[split]):,} for {split}" for split in ("train", "val", "test"))
    origin = f" ({' and '.join(wanted)} drawn with data.split_seed={seed})" if wanted else ""
    repeats = len(train) - len(text["train"]) - len(drawn)
    log.info(f"Pairs: {sizes}{origin}" + f". Left out {repeats:,} that repeat a source of val or test" * bool(repeats))
    return text


def _hashes(pairs: Pairs, seed: int) -> NDArray[Any]:
    texts = (" ".join(unicodedata.normalize("NFC", source).casefold().split()) for source in pairs.side(0))
    return np.fromiter((blake2b(f"{seed} {text}".encode(), digest_size=8).digest() for text in texts), "S8").view("<u8")
