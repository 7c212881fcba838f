"""chrF and BLEU of every pair of candidates, for minimum Bayes risk selection.

The clipped matches of two texts are Σ min(count₁, count₂). Give "the k-th occurrence of an n-gram" a column of its
own, and that sum is a dot product; so one matrix product per order scores every pair.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.metrics.bleu import BLEU

Array = NDArray[Any]

_CHRF_ORDER, _CHRF_BETA = 6, 2


def pairwise_chrf(texts: Sequence[str]) -> Array:
    """[i, j]: sacrebleu's default sentence chrF of text i with text j as its reference."""
    symbols = [np.frombuffer("".join(text.split()).encode("utf-32-le"), np.uint32) for text in texts]
    matches, totals = _matches(symbols, _CHRF_ORDER)
    return chrf(totals[:, None], totals[None], matches)


def chrf(ours: Array, theirs: Array, matches: Array) -> Array:
    """chrF from three counts [..., orders]: the output's n-grams, the reference's, and their matches."""
    orders = np.maximum(((ours > 0) & (theirs > 0)).sum(-1), 1)
    precision, recall = ((matches / np.maximum(total, 1)).sum(-1) / orders for total in (ours, theirs))
    weighted = _CHRF_BETA**2 * precision + recall
    return 100 * (1 + _CHRF_BETA**2) * precision * recall / np.where(weighted > 0, weighted, 1)


def pairwise_bleu(texts: Sequence[str], target_lang: str | None = None) -> Array:
    """[i, j]: the sentence BLEU of text i with text j as its reference."""
    bleu = BLEU.suited_to(texts, target_lang)
    ids: dict[object, int] = {}
    symbols = [np.array([ids.setdefault(token, len(ids)) for token in bleu.tokens(text)], np.int64) for text in texts]
    matches, totals = _matches(symbols, bleu.max_order)
    lengths = np.stack(np.broadcast_arrays(totals[:, None, 0], totals[None, :, 0]), 2)
    statistics = np.concatenate([lengths, matches, np.broadcast_to(totals[:, None], matches.shape)], 2)
    return bleu.from_statistics(statistics, effective_order=True)


def _matches(texts: Sequence[Array], orders: int) -> tuple[Array, Array]:
    """The clipped n-gram matches [M, M, orders] of all pairs, and each text's n-gram totals [M, orders]."""
    lengths = np.array([len(text) for text in texts])
    symbols = np.concatenate(texts).astype(np.int64)
    owners = np.repeat(np.arange(len(texts)), lengths)
    ends, starts = lengths.cumsum()[owners], np.arange(len(symbols))
    matches, ngrams = np.zeros((len(texts), len(texts), orders)), np.zeros_like(symbols)
    for order in range(orders):
        fits = starts + order < ends[starts]
        starts = starts[fits]
        ngrams = np.unique(ngrams[fits] << 32 | symbols[starts + order], return_inverse=True)[1]
        keys = np.sort(ngrams * len(texts) + owners[starts])
        occurrence = np.arange(len(keys)) - np.searchsorted(keys, keys)
        columns = np.unique(keys // len(texts) << 32 | occurrence, return_inverse=True)[1]
        has = np.zeros((len(texts), columns.max(initial=0) + 1), np.float32)
        has[keys % len(texts), columns] = 1
        matches[:, :, order] = has @ has.T
    return matches, np.maximum(lengths[:, None] - np.arange(orders), 0)
