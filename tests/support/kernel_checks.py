"""Each kernel against its plain twin. Run as a module, it checks the Triton kernels in Triton's interpreter."""

import math
from contextlib import contextmanager
from itertools import chain
from types import SimpleNamespace
from unittest.mock import patch

import torch

from engine.kernels import plain
from engine.kernels.arguments import Rotation, Table
from engine.search import beam, scoring
from tests.support.helpers import tokens_of


def check_top_k(backend, device, dtype):
    torch.manual_seed(0)
    for width, k in [(1, 1), (5, 5), (20, 8), (64, 3), (300, 5), (2500, 9), (700, 32), (200, 100)]:
        x = (4 * torch.randn(5, width)).to(device, dtype)
        x[1] = x[1].round() + 0.0  # ties
        x[2, 1:] = -torch.inf
        x[3, : width // 2] = -torch.inf
        for ours, theirs in zip(backend.top_k(x, k), plain.top_k(x, k), strict=True):
            torch.testing.assert_close(ours, theirs)
        x[0, -1], x[1, 0], x[2], x[4] = torch.nan, torch.inf, -torch.inf, torch.nan
        _, columns, totals = backend.top_k(x, k)
        assert totals.isfinite().tolist() == [False, False, False, True, False]
        assert columns.min() >= 0 and columns.max() < width


def check_add_norm(backend, device, dtype):
    torch.manual_seed(0)
    for width in (6, 192):
        x, delta, (weight, bias) = (torch.randn(rows, width).to(device, dtype) for rows in (3, 3, 2))
        for arguments in [(x + 2, delta, weight, bias), (x, None, weight, bias), (x.float(), delta, weight, None)]:
            for ours, theirs in zip(backend.add_norm(*arguments, 1e-5), plain.add_norm(*arguments, 1e-5), strict=True):
                torch.testing.assert_close(ours, theirs)


def check_activate(backend, device, dtype):
    torch.manual_seed(0)
    hidden = (3 * torch.randn(3, 2100)).to(device, dtype)
    for activation in plain.ACTIVATIONS:
        for gated in (False, True):
            expected = plain.activate(hidden.float(), activation, gated).to(dtype)
            torch.testing.assert_close(
                backend.activate(hidden, activation, gated),
                expected,
                atol=2e-5,
                rtol=1e-2 if dtype != torch.float32 else 1e-5,
            )


def check_mix(backend, device, dtype):
    torch.manual_seed(0)
    for width in (1, 7, 1000):
        first, second = (20 * torch.randn(2, 4, width)).to(device, dtype)
        first[1, 1:], second[1, 2:], first[2, -1], second[3, 0] = -torch.inf, -torch.inf, torch.nan, torch.inf
        expected = torch.logaddexp(first.double().log_softmax(1) + math.log(3), second.double().log_softmax(1))
        ours = backend.mix(first, 3, second)
        torch.testing.assert_close(ours[:2].clamp(min=-70), expected[:2].float().clamp(min=-70), rtol=1e-6, atol=1e-5)
        assert ours[2:].isnan().all()


def random_table(slots, beams, span, lengths, device):
    """Beams that share the first half of their past, and then go their own ways."""
    rows = (1 + torch.randperm(slots * beams * span)).view(slots, beams, span).int()
    for slot, length in enumerate(lengths):
        rows[slot, :, : length // 2] = rows[slot, 0, : length // 2].clone()
    lengths = torch.tensor(lengths, dtype=torch.int32)
    return Table(*(x.to(device) for x in (rows, lengths, lengths // 2)))


def check_attend(backend, device, dtype):
    torch.manual_seed(0)
    cases = [(3, 2, 2, 16, "past"), (3, 2, 2, 16, "source"), (1, 2, 2, 48, "past"), (34, 2, 2, 16, "source")]
    cases += [(18, 2, 2, 8, "past"), (1, 4, 2, 16, "prompt"), (12, 6, 2, 16, "prompt")]
    cases += [(3, 4, 2, 16, "past"), (40, 6, 2, 16, "prompt")]
    for beams, heads, groups, depth, kind in cases:
        projected = torch.randn(2, beams, heads + 2 * groups * (kind != "source"), depth).to(device, dtype)
        lengths = [37 if beams < 9 or kind == "source" else 7, 1]
        table = random_table(2, 1 if kind == "source" else beams, 40, lengths, device)
        prompt = random_table(2, 1, 70, [0, 67], device) if kind == "prompt" else None
        pool = torch.randn(table.rows.numel() + 141, 2, groups, depth).to(device, dtype)
        if prompt:
            prompt.rows.add_(table.rows.numel())
        pool[0], pool[table.rows[1, :, 1:].long()] = torch.nan, torch.nan  # what lies past the end must not count
        bias = torch.randn(20, heads).to(device) if (beams, kind) == (3, "past") else None
        ours = backend.attend(projected, heads, (our_pool := pool.clone()), table, prompt, bias, 0.3)
        theirs = plain.attend(projected.float(), heads, (their_pool := pool.float()), table, prompt, bias, 0.3)
        torch.testing.assert_close(ours.float(), theirs, rtol=0, atol=1e-5 if dtype == torch.float32 else 3e-2)
        torch.testing.assert_close(our_pool.float(), their_pool, equal_nan=True)


def check_attend_long_source(backend, device, dtype):
    torch.manual_seed(0)
    block_ids = torch.randperm(2200).int().view(2, 1, -1).to(device)
    lengths = torch.tensor([1093, 3], dtype=torch.int32, device=device)
    table = Table(block_ids, lengths, lengths)
    query = torch.randn(2, 5, 3, 32).to(device, dtype)
    pool = torch.randn(2200, 2, 3, 32).to(device, dtype)
    expected = plain.attend(query.float(), 3, pool.float(), table, None, None, 0.3)
    actual = backend.attend(query, 3, pool, table, None, None, 0.3)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 3e-2)


def check_attend_within(backend, device, dtype):
    torch.manual_seed(0)
    lengths = [1, 170, 0, 5, 5]
    projected, ends = torch.randn(181, 12, 24).to(device, dtype), torch.tensor(lengths).cumsum(0).to(device)
    for heads, causal, bias in [(4, False, None), (4, False, torch.randn(17, 4).to(device)), (10, True, None)]:
        ours = backend.attend_within(projected, heads, lengths, ends, causal, bias, 0.3)
        theirs = plain.attend_within(projected.float(), heads, lengths, ends, causal, bias, 0.3)
        torch.testing.assert_close(ours.float(), theirs, rtol=0, atol=1e-5 if dtype == torch.float32 else 3e-2)
    for nonfinite in (torch.nan, torch.inf):  # in one value of the fourth sequence
        projected[172, 8:, 3] = nonfinite
        is_finite = backend.attend_within(projected, 4, lengths, ends, False, None, 0.3).flatten(1).isfinite().all(1)
        assert is_finite.tolist() == [True] * 171 + [False] * 5 + [True] * 5


def check_rotate(backend, device, dtype):
    torch.manual_seed(0)
    projected, table, norms = (torch.randn(*shape).to(device, dtype) for shape in ((3, 5, 24), (9, 24), (2, 24)))
    for extra in ((), (*norms, 1e-5)):
        rotation = Rotation(table, torch.tensor([8, 0, 3], device=device), *extra)
        torch.testing.assert_close(backend.rotate(projected.clone(), 3, rotation), plain.rotate(projected, 3, rotation))


def check_extend(backend, device, dtype):
    """On a GPU the slots take their rows in any order, so each step starts both from the same table."""
    torch.manual_seed(0)
    for beams in (1, 3):
        table = Table(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in ((3, beams, 6), 3, 3)))
        starts = torch.tensor([4, -1, 0], dtype=torch.int32, device=device)
        free, cursor = torch.arange(1, 99, dtype=torch.int32, device=device), starts.new_zeros(1, dtype=torch.long)
        for _ in range(8):  # which runs past the end of the table
            parents = torch.randint(beams, (3, beams)).to(device)
            twin, twin_cursor = Table(*(x.clone() for x in table)), cursor.clone()
            positions = backend.extend(table, parents, starts, 7, free, cursor)
            assert torch.equal(positions, plain.extend(twin, parents, starts, 7, free, twin_cursor))
            assert all(map(torch.equal, (*table[1:], cursor), (*twin[1:], twin_cursor)))
            last = int(positions[-1])
            assert torch.equal(table.rows[:, :, :last], twin.rows[:, :, :last]) and not table.rows[1].any()
            assert torch.equal(*(t.rows[:, :, last].flatten().sort().values for t in (table, twin)))


CHECKS = [
    check_top_k,
    check_add_norm,
    check_activate,
    check_mix,
    check_attend,
    check_attend_long_source,
    check_attend_within,
    check_rotate,
    check_extend,
]

FUSED_CASES = [
    {"B": 3, "n_best": 2, "alpha": 0.6},
    {"B": 1, "min_len": 2},
    {"rule": "transformers", "B": 2, "n_best": 2, "banned_tokens": [0, 3], "forced_first": 2, "forced_last": 1},
    {"rule": "transformers", "B": 2, "early_stopping": "never", "renormalize": True, "min_len": 2},
    {"rule": "transformers", "B": 3, "early_stopping": True, "no_repeat_ngram": 2},
    {"rule": "ctranslate2", "B": 7, "n_best": 3, "banned_tokens": [4]},
    {"rule": "ctranslate2", "B": 3, "min_len": 0, "forced_first": 2, "patience": 1.5},
]


@contextmanager
def torch_step():
    """The step's definition, in place of the two fused kernels."""
    with patch.object(beam, "WIDEST_FUSED", 0), patch.object(scoring, "MOST_FUSED_CHOICES", 0):
        yield


def check_fused_step(make_translator, lines, options, rankings=((0, 0), (0.6, 0), (2, 0))):
    fused = make_translator().translate_ranked(lines, rankings, **options)
    with torch_step():
        defined = make_translator().translate_ranked(lines, rankings, **options)
    for ours, theirs in zip(chain(*fused), chain(*defined), strict=True):
        assert (tokens_of([ours]), ours.flags, ours.evaluations) == (
            tokens_of([theirs]),
            theirs.flags,
            theirs.evaluations,
        )
        for first, second in zip(ours.hypotheses, theirs.hypotheses, strict=True):
            torch.testing.assert_close(*([h.score, *h.token_log_probs] for h in (first, second)), rtol=0, atol=1e-4)


def prepare_the_interpreter_once():
    """Triton swaps its whole language for the interpreter's at every call, and back, which doubles the time here."""
    from triton.runtime import interpreter

    swap, swapped = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ not in swapped:
            swapped.add(function.__module__)
            swap(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = once


if __name__ == "__main__":
    from engine import Translator, kernels
    from engine.kernels import cuda
    from tests.support.helpers import random_network
    from tests.support.oracles import Digits, HashModel

    prepare_the_interpreter_once()
    for check in CHECKS:
        for dtype in (torch.float32, torch.float16)[: 1 if check is check_extend else 2]:
            check(cuda, "cpu", dtype)
    network, info = random_network("relative")
    expected = Translator(network, Digits(), info).translate(["5 6 7", "9"], B=2, max_len=4)
    kernels.select_backend = lambda device, dtype: "cuda"
    translator = Translator(network, Digits(), info, workers=1)
    assert tokens_of(translator.translate(["5 6 7", "9"], B=2, max_len=4)) == tokens_of(expected)
    for seed, options in enumerate(FUSED_CASES):
        check_fused_step(HashModel(5, seed, eos_bias=0.5).translator, ["1", "2 3"], options | {"max_len": 5})
    assert not kernels.fallback.is_triton_disabled()
