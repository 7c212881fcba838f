"""The thread of one worker: starting it, waking it, and letting it execute parts of another worker's CPU kernels."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from engine.runtime.threads import get_torch_thread_count
from engine.runtime.worker import Worker

THREAD_NAME = "widebeam-worker"


class WorkerThread:
    """The operating system's thread exits when it has been idle for a while, and `start` creates another."""

    def __init__(self, worker: Worker, device: torch.device) -> None:
        self.worker = worker
        self.is_alive = False
        self.is_idle = True
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._wakeup = threading.Event()
        self._work_queue: Any = None  # the parts of its kernels that other threads may run: see kernels/cpu/programs.py

    @property
    def has_parallelizable_work(self) -> bool:
        is_busy = self.worker.unfinished_count > 0 and self.worker.uses_cpu_kernels
        return is_busy and self._work_queue is not None and self._work_queue.wants_help

    def start(self, run_iteration: Callable[["WorkerThread"], bool]) -> None:
        """Call `run_iteration` on a new thread until it returns False."""
        threading.Thread(target=self._run_loop, args=(run_iteration,), name=THREAD_NAME, daemon=True).start()
        self.is_alive = True

    def _run_loop(self, run_iteration: Callable[["WorkerThread"], bool]) -> None:
        """Autocast, gradient mode and the default device are thread-local, so the caller's do not apply here."""
        get_torch_thread_count()  # initialises torch for this thread, under a lock
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if self._stream is not None:
                torch.cuda.set_device(self._device)
                stack.enter_context(torch.cuda.stream(self._stream))
            while run_iteration(self):
                pass
        if (work_queue := self._work_queue) is not None:
            work_queue.summon = None  # the callback would keep an unused pool, and its model, in memory

    def wake(self) -> None:
        """End `wait_for_wakeup` or `steal_work`."""
        self.is_idle = False
        self._wakeup.set()
        if self._work_queue is not None:
            self._work_queue.dismiss()

    def wait_for_wakeup(self, timeout_seconds: float) -> bool:
        self.is_idle = True
        is_woken = self._wakeup.wait(timeout_seconds)
        if is_woken:
            self.is_idle = False
            self._wakeup.clear()
        return is_woken

    def steal_work(self, other: "WorkerThread") -> None:
        self._get_work_queue().assist(other._work_queue, self._wakeup.is_set)

    def set_helper_callback(self, wake_helpers: Callable[[], None]) -> None:
        """`wake_helpers` is called before each step whose kernels are large enough to share."""
        self._get_work_queue().summon = wake_helpers

    def _get_work_queue(self) -> Any:
        from engine.kernels.cpu.calls import thread  # a GPU does not need Numba

        self._work_queue = thread.board
        return self._work_queue
