"""The innermost tile of a matrix product, in LLVM's IR: Numba can't spell a product of bytes.

A word is 4 bytes of inputs: one float32, or four int8. A panel holds the weights of COLUMNS outputs, word by word.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from engine.kernels.cpu.machine import AVX512, LANES, VNNI
from engine.kernels.cpu.vectors import call, write_prefetch, write_spread
from engine.kernels.jit import intrinsic

# A tile has as many rows as the registers hold, or SHORT where that is enough. Each row is VECTORS registers across.
FLOAT_ROWS, INT8_ROWS = (8, 8) if AVX512 else (6, 4)
SHORT, VECTORS = 4, 2
COLUMNS = VECTORS * LANES
LINE = 4 * COLUMNS  # the bytes of a panel for one word
INT8_WORDS = 1 if VNNI else 2  # taken in each turn of the loop


class _Code:
    """Writes the instructions of a tile."""

    WORD, ADDRESS = ir.IntType(32), ir.IntType(64)
    BYTES, SHORTS, INTS = (ir.VectorType(ir.IntType(bits), 32 * LANES // bits) for bits in (8, 16, 32))
    FLOATS = ir.VectorType(ir.FloatType(), LANES)

    def __init__(self, builder: Any) -> None:
        self.b = builder

    def at(self, kind: Any, base: Any, index: Any, step: Any, offset: int = 0) -> Any:
        """A pointer to base + index × step + offset."""
        index, step = (self.ADDRESS(value) if isinstance(value, int) else value for value in (index, step))
        distance = self.b.add(self.b.mul(index, step), self.ADDRESS(offset))
        return self.b.bitcast(self.b.gep(self.b.inttoptr(base, cgutils.voidptr_t), [distance]), kind.as_pointer())

    def load(self, *where: Any) -> Any:
        return self.b.load(self.at(*where), align=1)

    def spread(self, value: Any) -> Any:
        return write_spread(self.b, value, LANES)

    def add_floats(self, total: Any, inputs: list[Any], weights: list[Any]) -> Any:
        operands = (self.b.bitcast(value, self.FLOATS) for value in (*inputs, *weights, total))
        return self.b.bitcast(call(self.b, f"llvm.fma.v{LANES}f32", self.FLOATS, *operands), self.INTS)

    def add_bytes(self, total: Any, inputs: list[Any], weights: list[Any]) -> Any:
        if VNNI:
            return call(self.b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", self.INTS, total, *inputs, *weights)
        # Four products of 7-bit numbers fit in 16 bits, so two words are added before they are widened.
        names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if AVX512 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        first, second = (
            call(self.b, f"llvm.x86.{names[0]}", self.SHORTS, *(self.b.bitcast(value, self.BYTES) for value in pair))
            for pair in zip(inputs, weights, strict=True)
        )
        ones = self.SHORTS([1] * 2 * LANES)
        return self.b.add(total, call(self.b, f"llvm.x86.{names[1]}", self.INTS, self.b.add(first, second), ones))


@intrinsic
def tile(context: Any, height: Any, int8: Any, floor: Any, rows: Any, weights: Any, along: Any) -> Any:
    """`height` rows of the inputs times one panel, plus the bias, and no less than `floor`.

    `rows` is the addresses of the first row's inputs, scale and outputs; the bytes between rows of inputs, and outputs;
    and how many rows there really are. The last of those is repeated to fill the tile.
    `weights` is the addresses of the panel and of its columns' zero points, scales and biases; then an address to
    fetch into the cache, and how many bytes that moves for each word.
    `along` is how many words a row of inputs has, and the bytes from one to the next.
    """
    words = INT8_WORDS if int8.literal_value else 1

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        code = _Code(b)
        inputs, row_scales, outputs, input_bytes, output_bytes, count = cgutils.unpack_tuple(b, arguments[3])
        panel, zeros, scales, biases, ahead, stride = cgutils.unpack_tuple(b, arguments[4])
        length, word_bytes = cgutils.unpack_tuple(b, arguments[5])
        turn = b.mul(word_bytes, code.ADDRESS(words))
        last = b.sub(count, code.ADDRESS(1))
        numbers = [
            call(b, "llvm.smin.i64", code.ADDRESS, code.ADDRESS(row), last) for row in range(height.literal_value)
        ]
        starts = [b.add(inputs, b.mul(number, input_bytes)) for number in numbers]
        add = code.add_bytes if int8.literal_value else code.add_floats
        sums = [[cgutils.alloca_once_value(b, code.INTS(None)) for _ in range(VECTORS)] for _ in numbers]

        with cgutils.for_range(b, b.udiv(length, code.ADDRESS(words))) as loop:
            write_prefetch(b, code.at(ir.IntType(8), ahead, loop.index, b.mul(stride, code.ADDRESS(words))))
            loaded = [
                [code.load(code.INTS, panel, loop.index, LINE * words, LINE * w + 4 * LANES * v) for w in range(words)]
                for v in range(VECTORS)
            ]
            for start, row in zip(starts, sums, strict=True):
                spread = [code.spread(code.load(code.WORD, start, loop.index, turn, 4 * w)) for w in range(words)]
                for total, some in zip(row, loaded, strict=True):
                    b.store(add(b.load(total), spread, some), total)

        least = code.spread(arguments[2])
        for number, row in zip(numbers, sums, strict=True):
            for v, total in enumerate(row):
                value = b.bitcast(b.load(total), code.FLOATS)
                if int8.literal_value:
                    value = b.sitofp(b.sub(b.load(total), code.load(code.INTS, zeros, v, 4 * LANES)), code.FLOATS)
                    value = b.fmul(value, code.load(code.FLOATS, scales, v, 4 * LANES))
                    value = b.fmul(value, code.spread(code.load(ir.FloatType(), row_scales, number, 4)))
                value = b.fadd(value, code.load(code.FLOATS, biases, v, 4 * LANES))
                value = b.select(b.fcmp_ordered("<", value, least), least, value)
                b.store(value, code.at(code.FLOATS, outputs, number, output_bytes, 4 * LANES * v), align=1)

    six = numba.types.UniTuple(numba.int64, 6)
    return numba.void(height, int8, numba.float32, six, six, numba.types.UniTuple(numba.int64, 2)), generate
