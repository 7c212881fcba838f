"""Decoding on several processes that `torchrun` started.

Rank 0 runs the command: it reads, tokenises and writes, so every line is handled once and in order. The other ranks
only decode the requests that it sends them.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from engine.core import Engine
from engine.errors import WidebeamError
from engine.runtime.jobs import Indices, Job

# A process that dies is noticed at once, by its closed connection. This only bounds the wait for a silent machine.
_TIMEOUT = timedelta(hours=2)
_MAX_REQUESTS_PER_MESSAGE = 4096

_rank_executors: list[ThreadPoolExecutor] = []  # to each other rank, so that its requests and answers stay in step


def get_local_device(device: str) -> str:
    """Under `torchrun`, each process on a machine takes a GPU of its own."""
    uses_gpu = device == "cuda" or (device == "auto" and torch.cuda.is_available())
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if uses_gpu else device


@contextmanager
def run_as_coordinator() -> Iterator[None]:
    dist.init_process_group("gloo", timeout=_TIMEOUT)
    _rank_executors.extend(ThreadPoolExecutor(1) for _ in range(1, dist.get_world_size()))
    try:
        yield
    finally:
        for rank, executor in enumerate(_rank_executors, 1):
            executor.submit(_send_message, None, rank)  # fails quietly if that rank is the one that was lost
            executor.shutdown()
        dist.destroy_process_group()


def register_remote_ranks(engine: Engine, model: object) -> None:
    """Let `engine` send requests to the other ranks. `model` tells them what to load."""
    engine.remote_ranks += [partial(_dispatch_requests, rank, model) for rank in range(1, len(_rank_executors) + 1)]


def serve_coordinator(load: Callable[[Any], Engine]) -> None:
    """Decode for rank 0 until it is done. `load` turns its description of a model into an engine."""
    dist.init_process_group("gloo", timeout=_TIMEOUT)
    while (message := _receive_message(0)) is not None:
        model, *arguments = message
        try:
            with load(model).submit(*arguments) as job:
                response: Any = job.collect_outcomes()
        except WidebeamError as error:
            response = error
        _send_message(response, 0)
    dist.destroy_process_group()


def _dispatch_requests(rank: int, model: object, job: Job, indices: Indices) -> None:
    for start in range(0, len(indices), _MAX_REQUESTS_PER_MESSAGE):
        _rank_executors[rank - 1].submit(
            _run_remote_search, rank, model, job, indices[start : start + _MAX_REQUESTS_PER_MESSAGE].tolist()
        )


def _run_remote_search(rank: int, model: object, job: Job, indices: list[int]) -> None:
    if job.is_done:
        return
    try:
        _send_message((model, [job.requests[index] for index in indices], job.settings, job.rankings), rank)
        response = _receive_message(rank)
        if isinstance(response, WidebeamError):
            raise WidebeamError(f"on rank {rank}: {response}")
        job.put_outputs(indices, response.copy)
    except Exception as error:
        job.fail(error)


@contextmanager
def _convert_connection_errors(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WidebeamError(f"lost contact with rank {rank}, so the job is incomplete: {str(error)[:200]}") from None


def _send_message(message: object, rank: int) -> None:
    with _convert_connection_errors(rank):
        dist.send_object_list([message], rank)


def _receive_message(rank: int) -> Any:
    messages = [None]
    with _convert_connection_errors(rank):
        dist.recv_object_list(messages, rank)
    return messages[0]
