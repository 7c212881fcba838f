"""Disabling dropout in a user's network while it decodes."""

import threading
from collections.abc import Iterable
from typing import Any

from torch import nn


class EvalMode:
    """Keeps the modules in eval mode while any job is active, and then restores each one's mode."""

    def __init__(self, networks: Iterable[Any]) -> None:
        # A network may be a plain object whose attributes are modules.
        parts = [part for network in networks for part in (network, *getattr(network, "__dict__", {}).values())]
        self._modules = list({module for part in parts if isinstance(part, nn.Module) for module in part.modules()})
        self._modules_to_restore: list[nn.Module] = []
        self._job_count = 0
        self._lock = threading.Lock()

    def acquire(self) -> None:
        with self._lock:
            self._job_count += 1
            for module in self._modules:
                if module.training:
                    module.training = False
                    self._modules_to_restore.append(module)

    def release(self) -> None:
        with self._lock:
            self._job_count -= 1
            while self._modules_to_restore and not self._job_count:
                self._modules_to_restore.pop().training = True
