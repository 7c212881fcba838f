"""The online softmax that both attention kernels use. Scores are in base 2, so that `exp2` needs no scaling."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
MIN_SCORE = tl.constexpr(-1e30)  # the initial maximum. It is finite, so that a fully masked block gives no NaN
MIN_TILE_SIZE = 16  # the smallest dimension that tensor cores multiply


@triton.jit
def compute_scores(query, keys, scale):
    return tl.dot(query, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)


@triton.jit
def accumulate_block(scores, values, maximum, total, output):
    """Add one block of keys to each query's running maximum, sum of weights and weighted sum of values."""
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    weights = tl.exp2(scores - new_maximum[:, None])
    decay = tl.exp2(maximum - new_maximum)
    output = tl.dot(weights.to(values.dtype), values, output * decay[:, None], input_precision="ieee")
    return new_maximum, total * decay + tl.sum(weights, 1), output


def pad_to_tile(size: int) -> int:
    return max(MIN_TILE_SIZE, triton.next_power_of_2(size))
