"""Viterbi and CTC against enumeration and torch's own CTC loss."""

import itertools
import math
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine import WidebeamError

lengths = st.lists(st.integers(0, 5), min_size=1, max_size=3)
seeds = st.integers(0, 9999)


def frames(seed, lengths, symbols):
    scores = 2 * torch.randn(len(lengths), max(lengths), symbols, generator=torch.Generator().manual_seed(seed))
    scores = scores.log_softmax(2)
    for item, length in zip(scores, lengths, strict=True):
        item[length:] = torch.nan  # padding may hold anything
    return scores


def paths(scores):
    rows = scores.tolist()
    for path in itertools.product(range(scores.shape[1]), repeat=len(rows)):
        yield path, sum(row[symbol] for row, symbol in zip(rows, path, strict=True))


def collapsed(path, blank):
    return tuple(x for i, x in enumerate(path) if x != blank and (i == 0 or x != path[i - 1]))


def labellings(scores, blank):
    found = defaultdict(list)
    for path, score in paths(scores):
        found[collapsed(path, blank)].append((score, list(path)))
    return found


def total(alignments):
    return math.log(sum(math.exp(score) for score, _ in alignments)) if alignments else -math.inf


@given(seeds, lengths, st.integers(1, 4))
def test_viterbi_equals_enumeration(seed, lengths, symbols):
    emissions, transitions = frames(seed, lengths, symbols), frames(seed + 1, [symbols], symbols)[0]
    transitions[0, 1:2] = -torch.inf
    for item, length, found in zip(emissions, lengths, engine.viterbi(emissions, transitions, lengths), strict=True):
        moves = transitions.tolist()
        score, path = max((s + sum(moves[a][b] for a, b in itertools.pairwise(p)), p) for p, s in paths(item[:length]))
        assert (found.tokens, found.log_prob) == (list(path), pytest.approx(score, abs=1e-4))


def test_collapse():
    assert engine.ctc_collapse("hh_e_ll_lo") == engine.ctc_collapse("hh-e-ll-lo", "-") == "hello"
    assert engine.ctc_collapse([1, 1, 0, 1, 2, 0]) == engine.ctc_collapse(torch.tensor([1, 0, 1, 2, 2])) == [1, 1, 2]


@given(seeds, lengths, st.integers(0, 2), st.data())
def test_ctc_probability_and_alignment(seed, lengths, blank, data):
    scores, symbols = frames(seed, lengths, 3), st.sampled_from([x for x in range(3) if x != blank])
    labels = [data.draw(st.lists(symbols, max_size=3)) for _ in lengths]
    alignments = [labellings(s[:n], blank)[tuple(y)] for s, n, y in zip(scores, lengths, labels, strict=True)]
    expected = pytest.approx([total(each) for each in alignments], abs=1e-4)
    assert engine.ctc_log_prob(scores, labels, lengths, blank) == expected
    enumerated = engine.ctc_enumerate(scores, labels, lengths, blank)
    assert [each.log_prob for each in enumerated] == expected
    assert [each.count for each in enumerated] == [len(each) for each in alignments]
    if all(alignments):
        assert [a.tokens for a in engine.ctc_align(scores, labels, lengths, blank)] == [max(a)[1] for a in alignments]
    else:
        with pytest.raises(WidebeamError, match="no possible alignment"):
            engine.ctc_align(scores, labels, lengths, blank)


def test_ctc_probability_equals_torchs_loss(device):
    lengths, sizes = [60, 41, 25], [20, 7, 12]
    scores = frames(0, lengths, 6).nan_to_num().to(device)
    targets = torch.randint(1, 6, (3, 20), generator=torch.Generator().manual_seed(0))
    loss = F.ctc_loss(scores.cpu().transpose(0, 1), targets, lengths, sizes, reduction="none")
    labels = [row[:size] for row, size in zip(targets, sizes, strict=True)]
    assert engine.ctc_log_prob(scores, labels, lengths) == pytest.approx((-loss).tolist(), rel=1e-5)


@given(seeds, lengths, st.integers(0, 2))
def test_greedy_and_a_wide_prefix_beam_equal_enumeration(seed, lengths, blank):
    scores = frames(seed, lengths, 3)
    greedy, beams = engine.ctc_greedy(scores, lengths, blank), engine.ctc_beam_search(scores, lengths, 64, blank)
    for item, length, first, beam in zip(scores, lengths, greedy, beams, strict=True):
        assert tuple(first.tokens) == collapsed(max(paths(item[:length]), key=lambda pair: pair[1])[0], blank)
        expected = {labels: total(each) for labels, each in labellings(item[:length], blank).items()}
        assert {tuple(h.tokens): h.log_prob for h in beam} == pytest.approx(expected, abs=1e-4)
        assert len(beam) == len(expected) and tuple(beam[0].tokens) == max(expected, key=expected.get)


def plain_prefix_search(rows, width):
    beam = {(): (1.0, 0.0)}
    for row in rows:
        new = defaultdict(lambda: [0.0, 0.0])
        for prefix, (in_blank, in_label) in beam.items():
            new[prefix][0] += (in_blank + in_label) * row[0]
            for symbol in range(1, len(row)):
                repeats = prefix[-1:] == (symbol,)
                new[prefix][1] += in_label * row[symbol] * repeats
                new[(*prefix, symbol)][1] += (in_blank + in_label * (not repeats)) * row[symbol]
        beam = dict(sorted(new.items(), key=lambda item: -sum(item[1]))[:width])
    return sorted(map(list, beam))


@pytest.mark.parametrize(("symbols", "width"), [(3, 1), (3, 4), (5, 8), (30, 2), (30, 5)])
def test_a_narrow_prefix_beam_equals_a_plain_one(symbols, width, device):
    lengths = [30, 12, 21, 30]
    scores = frames(symbols + width, lengths, symbols)
    for item, length, beam in zip(
        scores, lengths, engine.ctc_beam_search(scores.to(device), lengths, width), strict=True
    ):
        assert sorted(h.tokens for h in beam) == plain_prefix_search(item[:length].double().exp().tolist(), width)
        exact = engine.ctc_log_prob(item[:length].expand(len(beam), -1, -1), [h.tokens for h in beam])
        assert [h.log_prob for h in beam] == pytest.approx(exact, abs=1e-3) == sorted(exact, reverse=True)


@pytest.mark.parametrize("sharpness", [1, 10, 40])
def test_beam_scores_are_exact_on_long_and_peaked_input(sharpness):
    scores = (frames(0, [400], 6) * sharpness).log_softmax(2)
    (beam,) = engine.ctc_beam_search(scores, B=4)
    exact = engine.ctc_log_prob(scores.double().expand(4, -1, -1), [h.tokens for h in beam])
    assert [h.log_prob for h in beam] == pytest.approx(exact, abs=1e-3)


@pytest.mark.gpu
def test_viterbi_on_a_gpu_equals_the_cpu():
    emissions, transitions = frames(0, [30, 9], 8), frames(1, [8], 8)[0]
    ours, theirs = (
        engine.viterbi(emissions.cuda(), transitions, [30, 9]),
        engine.viterbi(emissions, transitions, [30, 9]),
    )
    assert [path.tokens for path in ours] == [path.tokens for path in theirs]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: engine.ctc_beam_search(x[0]), r"shape \[N, T, V\].*log_probs\[None\]"),
        (lambda x: engine.ctc_beam_search(x, [31]), "lengths must be"),
        (lambda x: engine.ctc_beam_search(x, blank=4), "blank must be"),
        (lambda x: engine.ctc_beam_search(x + 5), "log_softmax"),
        (lambda x: engine.ctc_beam_search(x * torch.nan), "NaN"),
        (lambda x: engine.ctc_log_prob(x, [[0]]), "without the blank"),
        (lambda x: engine.ctc_enumerate(x, [[1]]), "over the limit"),
        (lambda x: engine.viterbi(x, torch.zeros(3, 3)), r"shape \[4, 4\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(WidebeamError, match=message):
        call(frames(0, [30], 4))
