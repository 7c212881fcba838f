"""Running a list of kernel calls in native code, with any idle threads helping.

A program is an array of 64-bit words. Each call in it has a header of four, and then its arguments: see `calls`.

The threads meet at a board, a few words of shared memory. The thread that runs the program cuts each large call into
parts and posts it there. Every thread, that one included, then claims parts until none is left. Nobody waits for a
helper that has not claimed a part, so one that comes late or never does no harm.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from engine.kernels.cpu.machine import AVX2
from engine.kernels.cpu.vectors import call
from engine.kernels.jit import Array, helper, intrinsic, kernel

HEADER = 4  # the call's length in words, its function's address, its rows, and its nanoseconds for each row

# The board's words. Those that different threads write are a cache line apart.
_UNCLAIMED, _CALL, _FUNCTION, _ROWS, _PARTS, _BUSY, _DONE, _HELPERS, _DISMISSED = 0, 1, 2, 3, 4, 5, 16, 32, 33
_LEAST_PART = 5000  # nanoseconds; a smaller one costs more to hand over than it saves
_WORTH_HELP = 20  # parts in a program, beyond the first of each call
_PATIENCE = 40_000  # looks at an empty board, about a millisecond, before a helper leaves
_NO_FLAGS = np.ones(0, np.bool_)
_WORD = ir.IntType(64)


class Board:
    """The shared memory in which one thread posts its kernel calls, so that idle threads can do parts of them."""

    def __init__(self) -> None:
        self.words = np.zeros(48, np.int64)
        self.wants_help = False  # other threads could save its latest recorded program much
        self.summon: Callable[[], None] | None = None  # wakes them

    def run(
        self, program: Array, used: int = 1, slots: int = 1, times: int = 1, running: Array = _NO_FLAGS, waste: int = 0
    ) -> int:
        """Make each call, on the rows of the first `used` of the `slots` that the program was written for.

        It is repeated up to so many `times`, and returns how often. It ends sooner if no slot is `running`, or if
        the repeats would spend more than `waste` runs of a slot on those that are not.
        """
        return _run(program, used, slots, times, running, waste, self.words)

    def assist(self, other: "Board", wanted_elsewhere: Callable[[], bool]) -> None:
        """Help the other board's thread, until it falls quiet or this one is dismissed."""
        self.words[_DISMISSED] = 0
        if not wanted_elsewhere():
            _assist(other.words, self.words)

    def expect(self, program: Array, used: int, slots: int) -> None:
        """Wake the idle threads, if this program has enough large calls to be worth sharing."""
        self.wants_help = _spare_parts(program, used, slots) > _WORTH_HELP
        if self.wants_help and self.summon is not None:
            self.summon()

    def dismiss(self) -> None:
        self.words[_DISMISSED] = 1


@intrinsic
def _invoke(context: Any, function: Any, arguments: Any, rows: Any, part: Any, parts: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.call(builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [_WORD] * 4).as_pointer()), values[1:])
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 5), generate


@intrinsic
def _atomic(context: Any, operation: Any, address: Any, value: Any) -> Any:
    """Apply "add" or "xchg" to a word in one indivisible step, and return what the word was."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[1], _WORD.as_pointer())
        return builder.atomic_rmw(operation.literal_value, pointer, values[2], "seq_cst")

    return numba.int64(operation, numba.int64, numba.int64), generate


@intrinsic
def _look(context: Any, address: Any) -> Any:
    """Read a word that another thread writes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], _WORD.as_pointer()), "acquire", 8)

    return numba.int64(numba.int64), generate


@intrinsic
def _pause(context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if AVX2:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return numba.void(), generate


@helper
def _claim_parts(board: Array) -> bool:
    """Do parts of the posted call while there are any. The call stays posted until all claimed parts are done."""
    at, worked = np.int64(board.ctypes.data), False
    while _look(at + 8 * _UNCLAIMED) > 0:
        left = _atomic("add", at + 8 * _UNCLAIMED, -1)
        if left > 0:
            _invoke(board[_FUNCTION], board[_CALL], board[_ROWS], board[_PARTS] - left, board[_PARTS])
            _atomic("add", at + 8 * _DONE, 1)
            worked = True
    return worked


@helper
def _most_parts(rows: int, cost: int) -> int:
    return max(1, max(rows, 4) * cost // _LEAST_PART)


@kernel
def _spare_parts(program: Array, used: int, slots: int) -> int:
    start, spare = 0, 0
    while start < len(program):
        spare += _most_parts(program[start + 2] * used // slots, program[start + 3]) - 1
        start += program[start]
    return spare


@helper
def _run_once(program: Array, used: int, slots: int, board: Array) -> None:
    at, start = np.int64(board.ctypes.data), 0
    _atomic("xchg", at + 8 * _BUSY, 1)  # a helper that arrives during a long call must wait for the next
    while start < len(program):
        function, rows = program[start + 1], -(-program[start + 2] * used // slots)
        arguments, helpers = np.int64(program.ctypes.data) + 8 * (start + HEADER), _look(at + 8 * _HELPERS)
        parts = min(_most_parts(rows, program[start + 3]), 2 * (helpers + 1)) if helpers else 1
        if parts > 1:
            board[_CALL], board[_FUNCTION], board[_ROWS], board[_PARTS], board[_DONE] = (
                arguments, function, rows, parts, 0,
            )  # fmt: skip
            _atomic("xchg", at + 8 * _UNCLAIMED, parts)
            _claim_parts(board)
            while _look(at + 8 * _DONE) < parts:
                _pause()
        else:
            _invoke(function, arguments, rows, 0, 1)
        start += program[start]
    _atomic("xchg", at + 8 * _BUSY, 0)


@kernel
def _run(program: Array, used: int, slots: int, times: int, running: Array, waste: int, board: Array) -> int:
    for done in range(1, times + 1):
        _run_once(program, used, slots, board)
        stopped = 0
        for flag in running:
            stopped += not flag
        waste -= stopped
        if waste < 0 or stopped == len(running):
            return done
    return times


@kernel
def _assist(board: Array, own: Array) -> None:
    at, idle = np.int64(board.ctypes.data), 0
    _atomic("add", at + 8 * _HELPERS, 1)
    while idle < _PATIENCE and not _look(np.int64(own.ctypes.data) + 8 * _DISMISSED):
        idle = 0 if _claim_parts(board) or _look(at + 8 * _BUSY) else idle + 1
        _pause()
    _atomic("add", at + 8 * _HELPERS, -1)


@helper
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` items that one of so many parts does."""
    return count * part // parts, count * (part + 1) // parts
