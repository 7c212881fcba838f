"""Viterbi and CTC on arrays, on scores that are not log-probabilities, and on very long inputs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import engine
from engine import WidebeamError

LABELS, LENGTHS = [[1, 2], [3, 3]], [6, 4]
CTC = {
    "greedy": lambda x, labels, lengths: engine.ctc_greedy(x, lengths),
    "beam": lambda x, labels, lengths: engine.ctc_beam_search(x, lengths),
    "log_prob": engine.ctc_log_prob,
    "align": engine.ctc_align,
    "enumerate": engine.ctc_enumerate,
}


def logits(*shape, seed=0):
    return 2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def arrays(tensor):
    """The same numbers, held in each way that torch would not take as it is."""
    plain = tensor.numpy()
    yield from (plain, np.asfortranarray(plain), plain.astype(plain.dtype.newbyteorder()))
    yield plain[::-1].copy()[::-1]
    yield np.frombuffer(plain.tobytes(), plain.dtype).reshape(plain.shape)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CTC)
def test_ctc_takes_arrays(name):
    scores = logits(2, 6, 4).log_softmax(2)
    expected = CTC[name](scores, LABELS, LENGTHS)
    for array in arrays(scores):
        assert CTC[name](array, np.array(LABELS, np.uint16), np.array(LENGTHS, np.uint32)) == expected
    assert torch.equal(scores, logits(2, 6, 4).log_softmax(2))


def test_viterbi_and_collapse_take_arrays():
    emissions, transitions = logits(2, 6, 4), logits(4, 4)
    expected = engine.viterbi(emissions, transitions, LENGTHS)
    for pair in zip(arrays(emissions), arrays(transitions), strict=True):
        assert engine.viterbi(*pair, np.array(LENGTHS)) == expected
    assert engine.viterbi(np.array([[[0, 2], [3, 0]]]), np.zeros((2, 2), int))[0].tokens == [1, 0]
    assert list(map(type, engine.ctc_collapse(np.array([1, 1, 0, 2])))) == [int, int]


@pytest.mark.parametrize("name", CTC)
def test_frames_must_sum_to_one(name):
    raw = logits(2, 6, 4)
    scores = raw.log_softmax(2)
    for wrong, advice in [
        (scores.transpose(1, 2), r"\[N, V, T\]"),
        (raw.log_softmax(1), "middle axis"),
        (raw - 20, "log_softmax"),
        (scores.exp(), r"probabilities.log\(\)"),
        (scores / np.log(10), "not 1"),
        (scores.index_fill(1, torch.tensor([3]), -torch.inf), "frame 3 of item 0 sum to 0"),
        (scores.tolist(), "tensor or a NumPy array"),
    ]:
        with pytest.raises(WidebeamError, match=advice):
            CTC[name](wrong, LABELS, LENGTHS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounded_log_probabilities_are_accepted(dtype):
    scores = (logits(1, 50, 30_000) / 20).to(dtype).log_softmax(2)
    assert engine.ctc_greedy(scores) == engine.ctc_greedy(scores.float())


@pytest.mark.parametrize("labels", [[[1.5], [1]], [1, 2], ["ab", "c"], [[1], None], [[-1], [1]]])
def test_labels_must_be_lists_of_ids(labels):
    with pytest.raises(WidebeamError, match="must be a list of ids"):
        engine.ctc_log_prob(logits(2, 6, 4).log_softmax(2), labels)


def best_path(start, moves, emissions):
    """Viterbi with back-pointers, in NumPy's float64. Returns the last scores, and a function that reads a path."""
    scores, pointers = start + emissions[0], []
    for frame in emissions[1:]:
        reached = scores[:, None] + moves
        pointers.append(reached.argmax(0))
        scores = reached.max(0) + frame

    def path(last):
        states = [last]
        for back in reversed(pointers):
            states.append(int(back[states[-1]]))
        return states[::-1]

    return scores, path


def test_viterbi_finds_the_best_path_through_100_000_frames():
    emissions, transitions = logits(1, 100_000, 5).log_softmax(2), logits(5, 5).log_softmax(1)
    scores, path = best_path(0, transitions.double().numpy(), emissions[0].double().numpy())
    (found,) = engine.viterbi(emissions, transitions)
    assert found.tokens == path(int(scores.argmax())) and found.log_prob == pytest.approx(scores.max(), abs=1e-4)


def test_ctc_is_right_on_long_float32_input():
    steps, labels = 20_000, [1, 2, 3] * 10
    raw = logits(1, steps, 5) / 50
    raw[:, :, 4] += 40  # a symbol that is not among the labels takes nearly all, so the sums grow large
    scores, states = raw.log_softmax(2), np.array([0, *(x for label in labels for x in (label, 0))])
    loss = F.ctc_loss(scores.double().transpose(0, 1), torch.tensor([labels]), [steps], [30], reduction="sum")
    assert engine.ctc_log_prob(scores, [labels]) == pytest.approx([-float(loss)], abs=1e-4)

    gap = np.arange(61) - np.arange(61)[:, None]
    moves = np.where((gap == 0) | (gap == 1) | ((gap == 2) & (states != 0)), 0, -np.inf)
    last, path = best_path(moves[0], moves, scores[0].double().numpy()[:, states])
    assert engine.ctc_align(scores, [labels])[0].tokens == states[path(59 + int(last[59:].argmax()))].tolist()


def test_the_prefix_beam_tells_close_labellings_apart_after_many_frames():
    scores = (logits(1, 3000, 400) / 100).log_softmax(2)
    scores[0, -2] = torch.tensor([1.0] + [0] * 399).log()
    for blank, ending in ((0.49995, [1]), (0.50005, [])):
        scores[0, -1] = torch.tensor([blank, 1 - blank] + [0] * 398).log()
        tokens = engine.ctc_beam_search(scores, B=1)[0][0].tokens
        assert tokens == engine.ctc_beam_search(scores[:, :-1], B=1)[0][0].tokens + ending


def test_an_alignment_past_the_limit_is_refused():
    with pytest.raises(WidebeamError, match="over the limit"):
        engine.ctc_align(torch.full((1, 100_000, 3), 1 / 3).log(), [[1, 2] * 15_000])
