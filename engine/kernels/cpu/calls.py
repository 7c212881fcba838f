"""Calling the CPU kernels from Python, and recording calls so that they can be made again without it.

Every kernel is a native function `(arguments, rows, part, parts)`: the address of its packed arguments, how many rows
to do, and which part of that work. Its signature says what is packed. "f2" is a contiguous float32 tensor of two
dimensions; "i", "l", "c" and "b" are int32, int64, int8 and bool. "n" is an integer, and "x" a float. None is passed
as an empty tensor. A tensor that may be float32 or float16 is passed as its bytes.
"""

import math
import struct
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.np.arrayobj import populate_array
from torch import Tensor

from engine.kernels.cpu import programs
from engine.kernels.jit import Array, callback, intrinsic
from engine.kernels.memory import large_empty

_HOST = torch.device("cpu")
_TORCH = {"f": torch.float32, "i": torch.int32, "l": torch.int64, "c": torch.int8, "b": torch.bool}
_NUMBA = {"f": numba.float32, "i": numba.int32, "l": numba.int64, "c": numba.int8, "b": numba.boolean}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.board = programs.Board()


thread = _Thread()


class Native:
    def __init__(self, signature: str, function: Callable[[int, int, int, int], None]) -> None:
        self.function, codes = function, signature.split()
        self.kinds = [(_TORCH.get(code[0]), int(code[1:] or 0)) for code in codes]
        words = "".join("d" if code == "x" else "q" * (1 + int(code[1:] or 0)) for code in codes)
        self.layout = struct.Struct("q" * programs.HEADER + words)

    @cached_property
    def compiled(self) -> Any:
        return callback(self.function, 4)

    def __call__(self, rows: int, cost: float, *arguments: Any) -> None:
        """`cost` is roughly the nanoseconds for each row. It decides whether other threads may help."""
        words = [self.layout.size // 8, self.compiled.address, rows, int(cost)]
        for (dtype, dimensions), value in zip(self.kinds, arguments, strict=True):
            if dtype is None:
                words.append(value)
            elif value is None:
                words += [0] * (1 + dimensions)
            elif value.dtype is dtype and value.is_contiguous():
                words += value.data_ptr(), *value.shape
            else:
                raise TypeError(f"{self.function.__name__} needs contiguous {dtype}, not {value.dtype}")
        packed = self.layout.pack(*words)
        if thread.recording is None:
            thread.board.run(np.frombuffer(packed, np.int64))
        else:
            thread.recording.add(packed, arguments)


def native(signature: str) -> Callable[[Callable[[int, int, int, int], None]], Native]:
    return partial(Native, signature)


@intrinsic
def unpack(context: Any, address: Any, signature: Any) -> Any:
    """A kernel's arguments, as arrays and numbers."""
    if not isinstance(signature, numba.types.StringLiteral):
        return None
    scalars = {"n": numba.int64, "x": numba.float64}
    kinds = [
        scalars.get(code) or numba.types.Array(_NUMBA[code[0]], int(code[1:]), "C")
        for code in signature.literal_value.split()
    ]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        first = builder.inttoptr(arguments[0], word.as_pointer())
        words = (builder.load(builder.gep(first, [word(index)])) for index in range(1 << 16))
        values = []
        for kind in kinds:
            if not isinstance(kind, numba.types.Array):
                values.append(builder.bitcast(next(words), context.get_value_type(kind)))
                continue
            array, element = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
            data, shape = builder.inttoptr(next(words), element.as_pointer()), [next(words) for _ in range(kind.ndim)]
            strides = [word(context.get_abi_sizeof(element))]
            for size in shape[:0:-1]:
                strides.insert(0, builder.mul(size, strides[0]))
            populate_array(array, data, shape, strides, strides[-1], meminfo=None)
            values.append(array._getvalue())
        return context.make_tuple(builder, signature.return_type, values)

    return numba.types.Tuple(kinds)(numba.int64, signature), generate


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Room for a kernel's result."""
    if thread.recording is None:
        return torch.empty(shape, dtype=dtype, device=_HOST)
    return thread.recording.scratch(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


class Recording:
    """The CPU's counterpart of a CUDA graph: the kernel calls of a function, to be made again on the same memory.

    The function must compute nothing except through kernels. It is recorded for all `slots`, without being run. The
    rows of every call belong to the slots in order, so a replay can do just the first few.
    """

    def __init__(self, function: Callable[[], Any], slots: int) -> None:
        self.slots = slots
        self._calls: list[bytes] = []
        self._held: list[Tensor] = []
        self._blocks: list[tuple[Tensor, weakref.ref[Array]]] = []
        thread.recording = self
        try:
            self.result = function()
        finally:
            thread.recording = None
        self._program = np.frombuffer(b"".join(self._calls), np.int64)

    def add(self, packed: bytes, arguments: tuple[Any, ...]) -> None:
        self._calls.append(packed)
        scratch = {block.data_ptr() for block, _ in self._blocks}
        self._held += [x for x in arguments if isinstance(x, Tensor) and x.untyped_storage().data_ptr() not in scratch]

    def scratch(self, size: int) -> Tensor:
        """Bytes that no live tensor uses. Reusing them keeps a step's activations in the cache."""
        index = next((i for i, (block, user) in enumerate(self._blocks) if len(block) == size and user() is None), None)
        block = large_empty((size,), torch.uint8, _HOST) if index is None else self._blocks.pop(index)[0]
        view = block.numpy()  # the view lives exactly as long as the tensors made from it
        self._blocks.insert(0, (block, weakref.ref(view)))
        return torch.from_numpy(view)

    def replay(self, used: int, *repeats: Any) -> int:
        """`repeats` are the last arguments of `Board.run`."""
        thread.board.expect(self._program, used, self.slots)
        return thread.board.run(self._program, used, self.slots, *repeats)

    def replay_first_row(self, rows: int) -> None:
        """Do only the first of the first slot's `rows`. A call on whole slots reads leftovers in the others."""
        thread.board.expect(self._program, 1, self.slots * rows)
        thread.board.run(self._program, 1, self.slots * rows)
