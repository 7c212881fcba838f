"""Checksums of tensors, at the speed of memory."""

import ctypes
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

_PIECE = 1 << 24  # bytes
_MOST_THREADS = 8  # more would not read the memory any faster


def of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """The tensors are all on one device."""
    tensors = [tensor.detach().contiguous() for tensor in tensors]
    return (on_host if tensors[0].is_cpu else on_device)(tensors)


def on_host(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    # By address, because `Tensor.numpy` would forbid the user's storage ever to be resized.
    pieces = [
        (tensor.data_ptr() + start, min(_PIECE, tensor.nbytes - start))
        for tensor in tensors
        for start in range(0, tensor.nbytes, _PIECE)
    ]
    pieces.sort(key=lambda piece: piece[1])  # so that dealing them out gives each thread as much
    threads = min(torch.get_num_threads(), _MOST_THREADS, sum(size for _, size in pieces) // _PIECE)
    if threads < 2:
        return tuple(_hashes(pieces))
    with ThreadPoolExecutor(threads) as pool:
        hands = pool.map(_hashes, [pieces[turn::threads] for turn in range(threads)])
        return tuple(each for row in itertools.zip_longest(*hands) for each in row if each is not None)


def _hashes(pieces: Sequence[tuple[int, int]]) -> list[int]:
    return [xxhash.xxh3_64_intdigest((ctypes.c_char * size).from_address(address)) for address, size in pieces]


def on_device(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Checksums on a GPU: the sum of each piece's words times random 64-bit keys. It waits for the device once."""
    device, sums = tensors[0].device, []
    generator = torch.Generator(device).manual_seed(0)
    keys = torch.randint(-(2**63), 2**63 - 1, (_PIECE // 4,), generator=generator, device=device)
    for tensor in tensors:
        aligned = (tensor.nbytes | int(tensor.storage_offset()) * tensor.itemsize) % 4 == 0
        words = tensor.flatten().view(torch.int32 if aligned else torch.int16)
        sums += [(piece * keys[: len(piece)]).sum() for piece in words.split(len(keys))]
    return tuple(torch.stack(sums).tolist())
