"""The plain beam's step as two kernels. `search.scoring` and `search.beam` define what they do."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import arguments
from engine.kernels.arguments import Bans
from engine.kernels.cuda.selection import lanes_for, pick, scan
from engine.policy import AT_BETTER, AT_CAP, NO_BOUND, RUNNING, Policy

# A kernel can read only the globals that are marked as constants.
_TOKEN, _PARENT, _LENGTH, _FINISHED, _SCORE, _LOG_PROB, _COVERAGE = map(tl.constexpr, range(arguments.FIELDS))
_FIELDS, _RUNNING = tl.constexpr(arguments.FIELDS), tl.constexpr(RUNNING)
_NO_BOUND, _AT_CAP, _AT_BETTER = map(tl.constexpr, (NO_BOUND, AT_CAP, AT_BETTER))


@triton.jit
def _log_add_exp(first, second):
    peak = tl.maximum(first, second)
    shift = tl.where(peak == -float("inf"), 0.0, peak)
    return shift + tl.log(tl.exp(first - shift) + tl.exp(second - shift))


@triton.jit(do_not_specialize=["beams", "count", "prefix", "ban_count", "eos", "min_len", "forced_last"])
def propose_kernel(
    logits, live, lengths, steps, last, forced, broken, bans, tokens, gains, log_probs,
    size, beams, count, prefix, ban_count, eos, min_len, forced_last,
    RENORMALISES: tl.constexpr, FORCED_IS_FREE: tl.constexpr, COUNT: tl.constexpr, BANS: tl.constexpr,
    LANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One program per beam. The program of an empty beam reads no logits."""
    row = tl.program_id(0).to(tl.int64)
    slot, places = row // beams, tl.arange(0, COUNT)
    logits += row * size
    columns = tl.zeros([COUNT], tl.int64) + eos
    gain, log_prob = tl.full([COUNT], -float("inf"), tl.float32), tl.zeros([COUNT], tl.float32)
    if tl.load(live + row):
        step = tl.load(steps + slot)
        token = tl.load(forced + slot * prefix + tl.minimum(step, prefix - 1))
        token = tl.where((forced_last >= 0) & (step == tl.load(last + slot)), forced_last, token)

        # The last place among the bans is for EOS, if it is too soon and not listed anyway.
        index = tl.arange(0, BANS)
        listed = tl.load(bans + index, index < ban_count, -1)
        too_soon = (tl.load(lengths + row) < min_len) & (tl.max((listed == eos).to(tl.int32), 0) == 0)
        listed = tl.where(index == tl.where(too_soon, BANS - 1, -1), eos, listed)
        applies = tl.where(token < 0, listed, -1) >= 0
        lost = tl.load(logits + listed, applies, -float("inf")).to(tl.float32)
        shift = tl.where(tl.max(lost, 0) == -float("inf"), 0.0, tl.max(lost, 0))
        banned = shift + tl.log(tl.sum(tl.exp(lost - shift), 0))
        tl.debug_barrier()  # every thread has read them before any writes
        tl.store(logits + listed, tl.full([BANS], -float("inf"), tl.float32).to(logits.dtype.element_ty), applies)
        tl.debug_barrier()

        best, where, allowed = scan(logits, size, LANES)
        normaliser = _log_add_exp(allowed, banned)
        tl.store(broken + slot, True, (normaliser != normaliser) | (tl.abs(normaliser) == float("inf")))
        if token < 0:
            for place in range(count):
                value, column, best, where = pick(logits, size, best, where, LANES, DEPTH)
                gain, columns = tl.where(places == place, value, gain), tl.where(places == place, column, columns)
            log_prob = gain - normaliser
            gain -= allowed if RENORMALISES else normaliser
        else:
            columns = tl.zeros([COUNT], tl.int64) + token
            log_prob += tl.load(logits + token).to(tl.float32) - normaliser
            gain = tl.where(places == 0, 0.0 if FORCED_IS_FREE else log_prob, gain)
    tl.store(tokens + row * count + places, columns, places < count)
    tl.store(gains + row * count + places, gain, places < count)
    tl.store(log_probs + row * count + places, log_prob, places < count)


def _padded(size: int) -> int:
    return max(2, triton.next_power_of_2(size))


def propose(logits: Tensor, beam: Any, bans: Bans, count: int) -> tuple[Tensor, Tensor, Tensor]:
    slots, beams, size = logits.shape
    tokens, gains, log_probs = (
        logits.new_empty(slots, beams, count, dtype=dtype) for dtype in (torch.long, torch.float32, torch.float32)
    )
    *lanes, warps = lanes_for(size)
    propose_kernel[(slots * beams,)](
        logits, beam.live, beam.lengths, beam.step, beam.last, beam.forced, beam.broken,
        bans.tokens if len(bans.tokens) else tokens, tokens, gains, log_probs,
        size, beams, count, beam.forced.shape[1], len(bans.tokens), bans.eos, bans.min_len, bans.forced_last,
        bans.renormalises, bans.forced_is_free, _padded(count), _padded(len(bans.tokens) + 1), *lanes, num_warps=warps,
        enable_fp_fusion=True,
    )  # fmt: skip
    return tokens, gains, log_probs


@triton.jit
def _ranked(score, length, alpha):
    return score / tl.exp(alpha * tl.log(tl.maximum(length, 1).to(tl.float32)))


_SIZES = ["beams", "count", "prefix", "rankings", "pool", "span", "eos", "candidates", "enough", "enough_unranked"]


@triton.jit(do_not_specialize=_SIZES)
def advance_kernel(
    offered, gains, log_probs, tokens, live, lengths, scores, parents, nodes, steps, lasts, forced, uncounted,
    alphas, best, founds, top_endeds, stops, running, homes, integers, floats,
    beams, count, prefix, rankings, pool, span, eos, candidates, enough, enough_unranked,
    CAP_FINISHES: tl.constexpr, GUARDS_PREFIX: tl.constexpr, BOUND: tl.constexpr,
    OFFERS: tl.constexpr, CANDIDATES: tl.constexpr,
):  # fmt: skip
    """One program per slot. It reads all that it needs of the old beam before it writes the new one."""
    slot = tl.program_id(0).to(tl.int64)
    if tl.load(running + slot):
        step, last, length = tl.load(steps + slot), tl.load(lasts + slot), tl.load(lengths + slot * beams) + 1
        index, c = tl.arange(0, OFFERS), tl.arange(0, CANDIDATES)
        left, real = index < beams * count, c < candidates
        sums = tl.load(scores + slot * beams + index // count, left, 0.0)
        sums += tl.load(gains + slot * beams * count + index, left, -float("inf"))
        sums = tl.where(sums < float("inf"), sums, -float("inf"))
        taken, picks = tl.full([CANDIDATES], -float("inf"), tl.float32), tl.zeros([CANDIDATES], tl.int32)
        for place in range(candidates):
            value = tl.max(tl.where(left, sums, -float("inf")), 0)
            chosen = tl.min(tl.where(left & (sums == value), index, OFFERS - 1), 0)
            left &= index != chosen
            taken, picks = tl.where(c == place, value, taken), tl.where(c == place, chosen, picks)

        # Record each candidate, and count those that finish.
        token = tl.load(offered + slot * beams * count + picks, real, -1)
        ends = token == eos
        too_soon = c < 0
        if GUARDS_PREFIX:
            inside = (step > 0) & (step < prefix)
            before, now = (
                tl.load(forced + slot * prefix + step - 1, inside, -1),
                tl.load(forced + slot * prefix + step, inside, 0),
            )
            too_soon = ends & (c > 0) & (c < tl.where((before >= 0) & (now < 0), beams, 0))
        finishes = ends | (c < tl.where(step == last, beams, 0)) if CAP_FINISHES else ends
        finishes = finishes & (c < beams) & ~too_soon & (taken > -float("inf"))
        at = ((tl.load(homes + slot) * span + step) * candidates + c) * _FIELDS
        tl.store(integers + at + _TOKEN, token.to(tl.int32), real)
        tl.store(integers + at + _PARENT, tl.load(nodes + slot * beams + picks // count, real, 0).to(tl.int32), real)
        tl.store(integers + at + _LENGTH, length.to(tl.int32), real)
        tl.store(integers + at + _FINISHED, finishes.to(tl.int32), real)
        tl.store(floats + at + _SCORE, taken, real)
        tl.store(floats + at + _LOG_PROB, tl.load(log_probs + slot * beams * count + picks, real, 0.0), real)
        tl.store(floats + at + _COVERAGE, 0.0, real)
        found = tl.load(founds + slot) + tl.sum(finishes.to(tl.int32), 0)
        top_ended = tl.load(top_endeds + slot) | (tl.max((ends & (c == 0)).to(tl.int32), 0) > 0)

        # The first B that go on become the beam. If they are too few, the others fill it as empty places.
        usable = tl.where(tl.max(too_soon.to(tl.int32), 0) > 0, beams, candidates)
        goes_on = (taken > -float("inf")) & ~ends & (c < usable)
        ahead = tl.cumsum(goes_on.to(tl.int32), 0)
        b = tl.where(goes_on, ahead - 1, tl.max(ahead, 0) + c - ahead)
        leader = tl.max(tl.where(goes_on, taken, -float("inf")), 0)

        unstopped = 0
        for ranking in range(rankings):
            alpha = tl.load(alphas + slot * rankings + ranking)
            done = tl.where(
                (enough_unranked > 0) & (alpha == 0), top_ended & (found >= enough_unranked), found >= enough
            )
            if BOUND != _NO_BOUND:  # merge the newly finished into the sorted best, each to its rank among both
                kept = best + (slot * rankings + ranking) * pool
                old = tl.load(kept + c, c < pool, -float("inf"))
                new = tl.where(finishes, _ranked(taken, length, alpha), -float("inf"))
                better = (new[None, :] > new[:, None]) | ((new[None, :] == new[:, None]) & (c[None, :] < c[:, None]))
                old_rank = c + tl.sum((new[None, :] > old[:, None]).to(tl.int32), 1)
                new_rank = tl.sum(better.to(tl.int32) + (old[None, :] >= new[:, None]).to(tl.int32), 1)
                tl.debug_barrier()
                tl.store(kept + old_rank, old, old_rank < pool)
                tl.store(kept + new_rank, new, new_rank < pool)
                worst = tl.maximum(
                    tl.max(tl.where(old_rank == pool - 1, old, -float("inf")), 0),
                    tl.max(tl.where(new_rank == pool - 1, new, -float("inf")), 0),
                )
                reach = length
                if BOUND == _AT_CAP:
                    reach = last + 1 - tl.load(uncounted + slot)
                if BOUND == _AT_BETTER:
                    reach = tl.where(alpha > 0, last + 1 - tl.load(uncounted + slot), length)
                done |= _ranked(leader, reach, alpha) <= worst
            stop = tl.load(stops + slot * rankings + ranking)
            stop = tl.where(done | (step == last) | (leader == -float("inf")), tl.minimum(stop, step), stop)
            tl.debug_barrier()
            tl.store(stops + slot * rankings + ranking, stop)
            unstopped += (stop == _RUNNING).to(tl.int32)

        tl.debug_barrier()
        at, placed = slot * beams + b, b < beams
        tl.store(scores + at, tl.where(goes_on, taken, -float("inf")), placed)
        tl.store(tokens + at, token, placed)
        tl.store(parents + at, (picks // count).to(tl.int64), placed)
        tl.store(lengths + at, length, placed)
        tl.store(nodes + at, step * candidates + c, placed)
        tl.store(live + at, goes_on.to(tl.int32) * unstopped > 0, placed)
        tl.store(founds + slot, found)
        tl.store(top_endeds + slot, top_ended)
        tl.store(steps + slot, step + tl.minimum(unstopped, 1))
        tl.store(running + slot, unstopped > 0)


def advance(offered: tuple[Tensor, Tensor, Tensor], beam: Any, trellis: Tensor, policy: Policy) -> None:
    slots, beams, count = offered[0].shape
    pool = beam.best.shape[2]
    advance_kernel[(slots,)](
        *offered, beam.tokens, beam.live, beam.lengths, beam.scores, beam.parents, beam.nodes,
        beam.step, beam.last, beam.forced, beam.uncounted, beam.alphas, beam.best if pool else beam.alphas,
        beam.found, beam.top_ended, beam.stop, beam.running, beam.homes, trellis, trellis.view(torch.float32),
        beams, count, beam.forced.shape[1], beam.alphas.shape[1], pool, trellis.shape[1],
        policy.eos, policy.candidates, policy.enough, policy.enough_unranked,
        policy.cap_finishes, policy.guards_prefix, policy.bound, _padded(beams * count), _padded(policy.candidates),
        num_warps=1 if beams <= 16 else 4, enable_fp_fusion=True,
    )  # fmt: skip
