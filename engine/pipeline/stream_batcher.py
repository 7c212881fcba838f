"""Cutting a stream of unknown length and pace into bounded batches."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from types import TracebackType

IDLE_TIMEOUT_SECONDS = 0.02  # seconds without input after which a batch goes as it is
MAX_DELAY_SECONDS = 0.25  # seconds that a steady trickle may hold back its first line


class StreamBatcher[T]:
    """Reads ahead on a thread of its own, since only then can a pause be noticed, by at most one batch."""

    def __init__(self, items: Iterable[T], size: int) -> None:
        self._size = size
        self._items: deque[T] = deque()
        self._changed = threading.Condition()
        self._exhausted = self._closed = False
        self._error: BaseException | None = None
        threading.Thread(target=self._read_items, args=(items,), name="widebeam-reader", daemon=True).start()

    def _read_items(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._items.append(item)
                    if len(self._items) in (1, self._size):
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._items) < self._size or self._closed)
                    if self._closed:
                        break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._exhausted = True
            self._changed.notify_all()

    def get_batch(self, wait: bool) -> list[T]:
        """The next batch. It is empty at the end, and, without `wait`, unless it is full or the last."""

        def is_complete() -> bool:
            return len(self._items) >= self._size or self._exhausted

        with self._changed:
            if wait:
                self._changed.wait_for(lambda: self._items or self._exhausted)
                deadline, seen = time.monotonic() + MAX_DELAY_SECONDS, 0
                while seen < len(self._items) and time.monotonic() < deadline:
                    seen = len(self._items)
                    self._changed.wait_for(is_complete, IDLE_TIMEOUT_SECONDS)
                if self._error is not None and not self._items:  # only once all before it has been answered
                    raise self._error
            elif not is_complete():
                return []
            batch = list(self._items)
            self._items.clear()
            self._changed.notify_all()
            return batch

    def __enter__(self) -> "StreamBatcher[T]":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
