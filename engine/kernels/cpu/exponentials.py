"""The exponential and the logarithm in float32, as polynomials. The C library's would keep a loop from vectorising."""

import math
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from engine.kernels.cpu.vectors import FUSED, pointers_to
from engine.kernels.jit import F32, helper, intrinsic

# From r^5 down to 1: the polynomial with the least relative error (9e-08) for e^r, where |r| <= ln 2 / 2.
_EXP_SERIES = (0.008290315, 0.041897930, 0.166676362, 0.499991495, 0.999999707, 1.0)


def _write_exp(builder: Any, x: Any) -> Any:
    """e^x for x <= 0, to float32 accuracy, for a number or a vector. NaN stays NaN."""
    count = getattr(x.type, "count", None)
    integers = ir.VectorType(ir.IntType(32), count) if count else ir.IntType(32)

    def number(value: float, kind: Any = x.type) -> Any:
        return kind([value] * count if count else value)

    def multiply_add(first: Any, second: Any, third: Any) -> Any:
        return builder.fadd(builder.fmul(first, second, flags=FUSED), third, flags=FUSED)

    x = builder.select(builder.fcmp_ordered("<", x, number(-87.0)), number(-87.0), x)
    # x is n × ln 2 + r. Adding the rounder leaves n + 127, which is the exponent field of 2^n, in the lowest bits.
    rounder = number(1.5 * 2**23 + 127)
    rounded = multiply_add(x, number(1 / math.log(2)), rounder)
    r = multiply_add(builder.fsub(rounded, rounder, flags=FUSED), number(-math.log(2)), x)
    series = reduce(lambda total, factor: multiply_add(total, r, factor), map(number, _EXP_SERIES))
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, integers), number(23, integers)), x.type)
    return builder.fmul(series, power, flags=FUSED)


@intrinsic
def exp(context: Any, x: Any) -> Any:
    """e^x for x <= 0, in a form that vectorises."""
    return numba.float32(numba.float32), lambda context, builder, signature, values: _write_exp(builder, values[0])


@intrinsic
def exponentiate(context: Any, size: Any, sums: Any, peaks: Any, vectors: Any, step: Any, count: Any) -> Any:
    """Replace each of `count` vectors that are `step` bytes apart by e^(vector - peaks), and add them all to `sums`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, peaks = pointers_to(builder, size, *arguments[1:3])
        total, shift = cgutils.alloca_once_value(builder, builder.load(sums, align=4)), builder.load(peaks, align=4)
        with cgutils.for_range(builder, arguments[5]) as loop:
            (vector,) = pointers_to(builder, size, builder.add(arguments[3], builder.mul(loop.index, arguments[4])))
            values = _write_exp(builder, builder.fsub(builder.load(vector, align=4), shift, flags=FUSED))
            builder.store(values, vector, align=4)
            builder.store(builder.fadd(builder.load(total), values, flags=FUSED), total)
        builder.store(builder.load(total), sums, align=4)
        return context.get_dummy_value()

    return numba.void(size, *[numba.intp] * 5), generate


@helper
def log(x: np.float32) -> np.float32:
    """The logarithm of a positive, normal number, to float32 accuracy, in a form that vectorises. NaN stays NaN."""
    bits = np.float32(x).view(np.int32)
    twos = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # the other factor is then between √½ and √2
    factor = np.int32(bits - np.int32(twos << 23)).view(np.float32)
    r = (factor - F32(1)) / (factor + F32(1))
    series = F32(2) + r * r * (F32(2 / 3) + r * r * (F32(2 / 5) + r * r * F32(2 / 7)))
    return F32(twos) * F32(0.6931471806) + r * series if x == x else x
