"""Torch's thread count, which each thread has separately."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_thread_count_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child would inherit a held lock without the thread that frees it
    os.register_at_fork(
        before=_thread_count_lock.acquire,
        after_in_parent=_thread_count_lock.release,
        after_in_child=_thread_count_lock.release,
    )


def get_torch_thread_count() -> int:
    """This thread's count. A new thread should ask for it before it does anything else with torch.

    Torch sets a thread up on its first use, and that is not safe in two threads at once. After a fork it rebuilds a
    shared pool, which the second thread finds missing.
    """
    with _thread_count_lock:
        return torch.get_num_threads()


def count_usable_cores(count: int) -> int:
    """Torch's thread count, which follows OMP_NUM_THREADS, within the process's CPU affinity and cgroup quota."""
    from joblib import cpu_count  # 60 ms that a small job on a small model never needs

    return max(1, min(count, cpu_count()))


def set_torch_thread_count(count: int) -> None:
    """Set the count for this thread alone."""
    if get_torch_thread_count() == count:
        return
    # Setting it also sets the default of threads yet to come. So put that back, from a thread that does nothing else.
    counted, changed = threading.Event(), threading.Event()

    def restore() -> None:
        default = torch.get_num_threads()
        counted.set()
        changed.wait()
        torch.set_num_threads(default)

    with _thread_count_lock:
        restorer = threading.Thread(target=restore)
        restorer.start()
        counted.wait()
        torch.set_num_threads(count)
        changed.set()
        restorer.join()


@contextmanager
def use_one_torch_thread() -> Iterator[None]:
    """Keep the caller's torch operations on one thread while the workers have the cores. More would only spin."""
    count = get_torch_thread_count()
    set_torch_thread_count(1)
    try:
        yield
    finally:
        set_torch_thread_count(count)
