"""A wide beam's shortlist against a sort of all its continuations."""

import pytest
import torch

from engine.search.wide import best_blocks


@pytest.mark.parametrize(("beams", "vocab_size", "count"), [(3, 50, 4), (40, 700, 80), (9, 5003, 3), (70, 9001, 70)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_shortlist_contains_the_top_continuations(beams, vocab_size, count, has_ties, device):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(2, beams, vocab_size, generator=generator)
    offsets = torch.randn(2, beams, generator=generator)
    if has_ties:
        scores, offsets = scores.round(), offsets.round()
    offsets[1, 1:] = -torch.inf
    scores[0, -1, -1] = 20  # in the last, partial block
    expected = (scores + offsets[:, :, None]).flatten(1).argsort(dim=1, descending=True, stable=True)[:, :count]
    parents, tokens, is_real = (x.cpu() for x in best_blocks(scores.to(device), offsets.to(device), count))
    for row in range(2):
        indices = (parents[row] * vocab_size + tokens[row])[is_real[row]].tolist()
        assert indices == sorted(set(indices))
        assert set(expected[row].tolist()) <= set(indices)
