"""The plain beam's step as two kernels. `search.scoring` and `search.beam` define what they do."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.kernels.arguments import COVERAGE, FINISHED, LENGTH, LOG_PROB, PARENT, SCORE, TOKEN, Bans
from engine.kernels.cpu.calls import empty, native, unpack
from engine.kernels.cpu.programs import share
from engine.kernels.cpu.selection import LANES, log_sum_exp, select
from engine.kernels.jit import F32, Array, helper
from engine.policy import AT_BETTER, AT_CAP, NO_BOUND, RUNNING, Policy

_PROPOSE = "f3 b2 l2 l2 l2 l2 b2 l1 n n n n n l3 f3 f3"


@native(_PROPOSE)
def _propose(arguments: int, rows: int, part: int, parts: int) -> None:
    (
        logits, live, lengths, step, last, forced, broken,
        bans, eos, min_len, renormalises, forced_last, forced_is_free,
        tokens, gains, log_probs,
    ) = unpack(arguments, _PROPOSE)  # fmt: skip
    peaks = np.empty(LANES, F32)
    for r in range(*share(rows, part, parts)):
        n, b = divmod(r, live.shape[1])
        row, best, where = logits[n, b], gains[n, b], tokens[n, b]
        if not live[n, b]:
            where[:], best[:], log_probs[n, b] = eos, -np.inf, 0
            continue
        token = forced[n, min(step[n, 0], forced.shape[1] - 1)]
        token = forced_last if forced_last >= 0 and step[n, 0] == last[n, 0] else token
        select(row, best, where, peaks)
        normaliser = shift = log_sum_exp(row, best[0])
        if not np.isfinite(normaliser):
            broken[n, 0] = True
        if token >= 0:
            where[:], best[:], log_probs[n, b] = token, -np.inf, row[token] - normaliser
            best[0] = 0 if forced_is_free else row[token] - normaliser
            continue
        if len(bans) or lengths[n, b] < min_len:
            for ban in bans:
                row[ban] = -np.inf
            if lengths[n, b] < min_len:
                row[eos] = -np.inf
            select(row, best, where, peaks)
            shift = log_sum_exp(row, best[0]) if renormalises else normaliser
        for k in range(len(best)):
            log_probs[n, b, k] = best[k] - normaliser
            best[k] -= shift


def propose(logits: Tensor, beam: Any, bans: Bans, count: int) -> tuple[Tensor, Tensor, Tensor]:
    slots, beams, size = logits.shape
    results = empty(slots, beams, count, dtype=torch.long), empty(slots, beams, count), empty(slots, beams, count)
    state = beam.live, beam.lengths, beam.step, beam.last, beam.forced, beam.broken
    _propose(slots * beams, size / 4, logits, *state, *bans, *results)
    return results


@helper
def _insert(best: Array, score: np.float32) -> None:
    place = len(best)
    while place > 0 and best[place - 1] < score:
        place -= 1
        if place + 1 < len(best):
            best[place + 1] = best[place]
        best[place] = score


_ADVANCE = "l3 f3 f3 l2 b2 l2 f2 l2 l2 l2 l2 l2 l2 f2 f3 l2 b2 l2 b2 l1 i4 f4 n n n n n n n"


@native(_ADVANCE)
def _advance(arguments: int, slots: int, part: int, parts: int) -> None:
    (
        offered, gains, log_probs,
        tokens, live, lengths, scores, parents, nodes, steps, last, forced, uncounted,
        alphas, best, found, top_ended, stop, running, homes, integers, floats,
        eos, candidates, cap_finishes, guards_prefix, bound, enough, enough_unranked,
    ) = unpack(arguments, _ADVANCE)  # fmt: skip
    _, beams, count = offered.shape
    sums, peaks = np.empty(beams * count, F32), np.empty(LANES, F32)
    taken, picks = np.empty(candidates, F32), np.empty(candidates, np.int64)
    for n in range(*share(slots, part, parts)):
        if not running[n, 0]:
            continue
        step, length = steps[n, 0], lengths[n, 0] + 1
        at_cap = step == last[n, 0]
        for i in range(len(sums)):
            total = scores[n, i // count] + gains[n, i // count, i % count]
            sums[i] = total if np.isfinite(total) else -np.inf
        select(sums, taken, picks, peaks)

        # Record each candidate, count those that finish, and take the score of those that leave the beam.
        guarded = guards_prefix and 0 < step < forced.shape[1] and forced[n, step - 1] >= 0 > forced[n, step]
        words, numbers, void = integers[homes[n], step], floats[homes[n], step], False
        for c in range(candidates):
            parent, k = divmod(picks[c], count)
            ends = offered[n, parent, k] == eos
            too_soon = guarded and ends and 0 < c < beams
            finishes = (ends or (cap_finishes and at_cap)) and c < beams and not too_soon and taken[c] > -np.inf
            words[c, TOKEN], words[c, PARENT] = offered[n, parent, k], nodes[n, parent]
            words[c, LENGTH], words[c, FINISHED] = length, finishes
            numbers[c, SCORE], numbers[c, LOG_PROB], numbers[c, COVERAGE] = taken[c], log_probs[n, parent, k], 0
            if finishes:
                found[n, 0] += 1
                for a in range(alphas.shape[1]):
                    _insert(best[n, a], taken[c] / F32(max(length, 1)) ** alphas[n, a])
            top_ended[n, 0] |= ends and c == 0
            void |= too_soon
            if ends or (void and c >= beams):
                taken[c] = -np.inf

        # The first B that go on become the beam. If they are too few, the others fill it as empty places.
        b = 0
        for goes_on in (True, False):
            for c in range(candidates):
                if b < beams and (taken[c] > -np.inf) == goes_on:
                    scores[n, b], tokens[n, b], parents[n, b] = taken[c], words[c, TOKEN], picks[c] // count
                    lengths[n, b], nodes[n, b], live[n, b] = length, step * candidates + c, goes_on
                    b += 1

        leader, goes_on = scores[n, 0], False
        for a in range(alphas.shape[1]):
            alpha, stops = alphas[n, a], found[n, 0] >= enough
            if enough_unranked and alpha == 0:
                stops = top_ended[n, 0] and found[n, 0] >= enough_unranked
            if bound != NO_BOUND:
                far = bound == AT_CAP or (bound == AT_BETTER and alpha > 0)
                reach = last[n, 0] + 1 - uncounted[n, 0] if far else length
                stops |= leader / F32(max(reach, 1)) ** alpha <= best[n, a, best.shape[2] - 1]
            if stops or at_cap or leader == -np.inf:
                stop[n, a] = min(stop[n, a], step)
            goes_on |= stop[n, a] == RUNNING
        running[n, 0] = goes_on
        steps[n, 0] += goes_on
        if not goes_on:
            live[n] = False


def advance(offered: tuple[Tensor, Tensor, Tensor], beam: Any, trellis: Tensor, policy: Policy) -> None:
    _advance(
        len(beam.homes), 0, *offered,
        beam.tokens, beam.live, beam.lengths, beam.scores, beam.parents, beam.nodes,
        beam.step, beam.last, beam.forced, beam.uncounted,
        beam.alphas, beam.best, beam.found, beam.top_ended, beam.stop, beam.running, beam.homes,
        trellis, trellis.view(torch.float32), *policy,
    )  # fmt: skip
