"""Operations on float32 vectors of a constant size, given by their addresses.

Numba vectorises a loop only in strides of 32 or more, which leaves a short one mostly scalar. These are written in
LLVM's IR, which splits them into whatever registers the CPU has.
"""

import itertools
import math
from functools import reduce
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from engine.kernels.cpu.machine import LANES
from engine.kernels.jit import helper, intrinsic

FUSED = ["contract"]  # a product and a sum may be one instruction


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Write a call to one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def write_spread(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), count)(None))


def write_prefetch(builder: Any, pointer: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *map(ir.IntType(32), (0, 2, 1)))  # data, to read, soon


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Ask the cache for the line at this address, which need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        write_prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))
        return context.get_dummy_value()

    return numba.void(numba.intp), generate


@helper
def fetch(address: int, size: int) -> None:
    """Ask the cache for so many bytes."""
    for line in range(0, size, 64):
        prefetch(address + line)


def pointers_to(builder: Any, size: Any, *addresses: Any) -> list[Any]:
    kind = ir.VectorType(ir.FloatType(), size.literal_value)
    return [builder.inttoptr(address, kind.as_pointer()) for address in addresses]


def _write_load(builder: Any, address: Any, index: int, count: int, half: bool) -> Any:
    """The `index`th vector of so many numbers, as float32. If `half`, they are stored as float16."""
    stored = ir.VectorType(ir.HalfType() if half else ir.FloatType(), count)
    loaded = builder.load(builder.gep(builder.inttoptr(address, stored.as_pointer()), [ir.IntType(32)(index)]), align=2)
    return builder.fpext(loaded, ir.VectorType(ir.FloatType(), count)) if half else loaded


def _write_halves(builder: Any, first: Any, second: Any) -> list[Any]:
    """The even and the odd entries of two vectors, taken end to end."""
    places = ir.VectorType(ir.IntType(32), first.type.count)
    return [builder.shuffle_vector(first, second, places(list(range(at, 2 * places.count, 2)))) for at in range(2)]


@intrinsic
def dots(context: Any, count: Any, group: Any, size: Any, half: Any, first: Any, second: Any, results: Any) -> Any:
    """The dot products of `count` pairs of vectors that lie end to end. Each of the second serves a `group`.

    Summing across a register is slow, so the products share their sums: each round folds two registers into one.
    """
    lanes = math.gcd(size.literal_value, LANES)
    kind, pieces = ir.VectorType(ir.FloatType(), lanes), size.literal_value // lanes

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, is_half = [], half.literal_value
        for pair in range(count.literal_value):
            products = [
                builder.fmul(
                    _write_load(builder, arguments[4], pair * pieces + at, lanes, False),
                    _write_load(builder, arguments[5], pair // group.literal_value * pieces + at, lanes, is_half),
                    flags=FUSED,
                )
                for at in range(pieces)
            ]
            sums.append(reduce(lambda total, product: builder.fadd(total, product, flags=FUSED), products))
        for _ in range(lanes.bit_length() - 1):
            pairs = itertools.zip_longest(sums[::2], sums[1::2], fillvalue=kind(None))
            sums = [builder.fadd(*_write_halves(builder, *pair)) for pair in pairs]
        for index, vector in enumerate(sums):
            places = ir.VectorType(ir.IntType(32), min(lanes, count.literal_value - index * lanes))
            wanted = builder.shuffle_vector(vector, vector, places(list(range(places.count))))
            address = builder.add(arguments[6], arguments[6].type(4 * lanes * index))
            builder.store(wanted, builder.inttoptr(address, wanted.type.as_pointer()), align=4)
        return context.get_dummy_value()

    return numba.void(count, group, size, half, *[numba.intp] * 3), generate


@intrinsic
def add_scaled(
    context: Any, count: Any, group: Any, size: Any, half: Any, targets: Any, sources: Any, factors: Any
) -> Any:
    """target += factor × source, for `count` of each that lie end to end. Each source serves a `group`."""
    lanes = math.gcd(size.literal_value, LANES)
    kind, pieces = ir.VectorType(ir.FloatType(), lanes), size.literal_value // lanes

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.inttoptr(arguments[4], kind.as_pointer())
        for item in range(count.literal_value):
            factor = builder.extract_element(_write_load(builder, arguments[6], item, 1, False), ir.IntType(32)(0))
            for at in range(pieces):
                shared = item // group.literal_value * pieces + at
                source = _write_load(builder, arguments[5], shared, lanes, half.literal_value)
                added = builder.fmul(write_spread(builder, factor, lanes), source, flags=FUSED)
                target = builder.gep(first, [ir.IntType(32)(item * pieces + at)])
                builder.store(builder.fadd(builder.load(target, align=4), added, flags=FUSED), target, align=4)
        return context.get_dummy_value()

    return numba.void(count, group, size, half, *[numba.intp] * 3), generate


@intrinsic
def store(context: Any, size: Any, half: Any, target: Any, source: Any) -> Any:
    """Copy float32 numbers, rounding them to float16 if `half`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _write_load(builder, arguments[3], 0, size.literal_value, False)
        if half.literal_value:
            values = builder.fptrunc(values, ir.VectorType(ir.HalfType(), size.literal_value))
        builder.store(values, builder.inttoptr(arguments[2], values.type.as_pointer()), align=2)
        return context.get_dummy_value()

    return numba.void(size, half, numba.intp, numba.intp), generate


@intrinsic
def load(context: Any, size: Any, half: Any, target: Any, source: Any) -> Any:
    """The reverse of `store`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _write_load(builder, arguments[3], 0, size.literal_value, half.literal_value)
        builder.store(values, *pointers_to(builder, size, arguments[2]), align=4)
        return context.get_dummy_value()

    return numba.void(size, half, numba.intp, numba.intp), generate


@intrinsic
def add_rows(
    context: Any, size: Any, half: Any, target: Any, matrix: Any, numbers: Any, factors: Any, count: Any
) -> Any:
    """target += the sum of `count` rows of a matrix, each times a float32 factor. Their numbers are int32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, _, target, matrix, numbers, factors, count = arguments
        width, (target,) = size.literal_value, pointers_to(builder, size, target)
        total = cgutils.alloca_once_value(builder, builder.load(target, align=4))
        with cgutils.for_range(builder, count) as loop:
            number, factor = (
                builder.load(builder.gep(builder.inttoptr(address, kind.as_pointer()), [loop.index]))
                for address, kind in ((numbers, ir.IntType(32)), (factors, ir.FloatType()))
            )
            offset = builder.mul(
                builder.sext(number, matrix.type), matrix.type(width * (2 if half.literal_value else 4))
            )
            row = _write_load(builder, builder.add(matrix, offset), 0, width, half.literal_value)
            added = builder.fmul(write_spread(builder, factor, width), row, flags=FUSED)
            builder.store(builder.fadd(builder.load(total), added, flags=FUSED), total)
        builder.store(builder.load(total), target, align=4)
        return context.get_dummy_value()

    return numba.void(size, half, *[numba.intp] * 5), generate


@intrinsic
def add_weighted(
    context: Any, count: Any, size: Any, half: Any, targets: Any, block: Any, offset: Any, weights: Any
) -> Any:
    """To each of `count` targets, add the same few vectors, each times a weight of that target's own.

    `targets` and `weights` are an address, and the bytes to the next target and to the next vector's weights. `block`
    is where the vectors' addresses are listed, how many there are, and how far on in the list to fetch ahead. `offset`
    is added to each address.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (first, apart), (listed, length, ahead), (factors, step) = (
            cgutils.unpack_tuple(builder, arguments[at]) for at in (3, 4, 6)
        )
        width, listed = size.literal_value, builder.inttoptr(listed, listed.type.as_pointer())
        addresses = [builder.add(first, builder.mul(apart, apart.type(at))) for at in range(count.literal_value)]
        pointers = pointers_to(builder, size, *addresses)
        totals = [cgutils.alloca_once_value(builder, builder.load(pointer, align=4)) for pointer in pointers]
        with cgutils.for_range(builder, length) as loop:
            now, later = (
                builder.add(builder.load(builder.gep(listed, [index])), arguments[5])
                for index in (loop.index, builder.add(loop.index, ahead))
            )
            write_prefetch(builder, builder.inttoptr(later, cgutils.voidptr_t))
            vector = _write_load(builder, now, 0, width, half.literal_value)
            own = builder.add(factors, builder.mul(loop.index, step))
            for at, total in enumerate(totals):
                factor = builder.extract_element(_write_load(builder, own, at, 1, False), ir.IntType(32)(0))
                added = builder.fmul(write_spread(builder, factor, width), vector, flags=FUSED)
                builder.store(builder.fadd(builder.load(total), added, flags=FUSED), total)
        for pointer, total in zip(pointers, totals, strict=True):
            builder.store(builder.load(total), pointer, align=4)
        return context.get_dummy_value()

    pair, triple = (numba.types.UniTuple(numba.intp, length) for length in (2, 3))
    return numba.void(count, size, half, pair, triple, numba.intp, pair), generate


@intrinsic
def bits_where(context: Any, values: Any, comparison: Any, limit: Any) -> Any:
    """A bit for each of 64 values, set where it is ">" or "!=" the limit, or where either is NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded, limits = _write_load(builder, arguments[0], 0, 64, False), write_spread(builder, arguments[2], 64)
        return builder.bitcast(builder.fcmp_unordered(comparison.literal_value, loaded, limits), ir.IntType(64))

    return numba.int64(numba.intp, comparison, numba.float32), generate


@intrinsic
def lowest_bit(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return numba.int64(numba.int64), generate


@intrinsic
def combine(context: Any, size: Any, operation: Any, target: Any, source: Any) -> Any:
    """target = target + source for "fadd", and likewise for "fmul"."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = pointers_to(builder, size, *arguments[2:])
        operands = (builder.load(pointer, align=4) for pointer in pointers)
        builder.store(getattr(builder, operation.literal_value)(*operands), pointers[0], align=4)
        return context.get_dummy_value()

    return numba.void(size, operation, numba.intp, numba.intp), generate


@intrinsic
def raise_to(context: Any, size: Any, target: Any, source: Any, step: Any, count: Any) -> Any:
    """target = the maximum of itself and of `count` vectors that are `step` bytes apart, passing over NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (target,) = pointers_to(builder, size, arguments[1])
        peak = cgutils.alloca_once_value(builder, builder.load(target, align=4))
        with cgutils.for_range(builder, arguments[4]) as loop:
            address = builder.add(arguments[2], builder.mul(loop.index, arguments[3]))
            old, new = builder.load(peak), _write_load(builder, address, 0, size.literal_value, False)
            builder.store(builder.select(builder.fcmp_ordered(">", new, old), new, old), peak)
        builder.store(builder.load(peak), target, align=4)
        return context.get_dummy_value()

    return numba.void(size, *[numba.intp] * 4), generate


@intrinsic
def count_at_most(context: Any, size: Any, values: Any, limit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded, count = builder.load(*pointers_to(builder, size, arguments[1]), align=4), size.literal_value
        passing = builder.fcmp_ordered("<=", loaded, write_spread(builder, arguments[2], count))
        return builder.zext(builder.ctpop(builder.bitcast(passing, ir.IntType(count))), ir.IntType(64))

    return numba.int64(size, numba.intp, numba.float32), generate


@intrinsic
def hadamard(context: Any, size: Any, target: Any, source: Any, factors: Any) -> Any:
    """target = a Hadamard transform of source × factors. The size is a power of two."""
    lanes = min(size.literal_value, LANES)
    count = size.literal_value // lanes

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [
            builder.fmul(*(_write_load(builder, address, index, lanes, False) for address in arguments[2:]))
            for index in range(count)
        ]
        places = ir.VectorType(ir.IntType(32), lanes)
        for bit in (1 << power for power in range(lanes.bit_length() - 1)):  # partners within a register
            partners = places([lane ^ bit for lane in range(lanes)])
            signs = parts[0].type([-1.0 if lane & bit else 1.0 for lane in range(lanes)])
            parts = [
                builder.fadd(builder.shuffle_vector(x, x, partners), builder.fmul(x, signs, flags=FUSED), flags=FUSED)
                for x in parts
            ]
        for bit in (1 << power for power in range(count.bit_length() - 1)):  # the same steps, between registers
            parts = [(builder.fsub if i & bit else builder.fadd)(parts[i ^ bit], x) for i, x in enumerate(parts)]
        first = builder.inttoptr(arguments[1], parts[0].type.as_pointer())
        for index, x in enumerate(parts):
            builder.store(x, builder.gep(first, [ir.IntType(32)(index)]), align=4)
        return context.get_dummy_value()

    return numba.void(size, *[numba.intp] * 3), generate
