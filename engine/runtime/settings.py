"""Where and how a model runs."""

import re
from dataclasses import dataclass

from engine.errors import WidebeamError, check_choice, check_integer

PRECISIONS = ("auto", "float32", "float16", "bfloat16", "int8")


def check_device(device: object) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(device)):
        raise WidebeamError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")


@dataclass(frozen=True)
class RuntimeSettings:
    device: str = "auto"
    precision: str = "auto"
    workers: int | None = None  # on a CPU; unset, the cores that the process may use
    batch_size: int | None = None  # the most sentences in a batch; unset, as many as pay off
    memory_mb: int | None = None  # for the slots and the pools of all workers
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        check_device(self.device)
        check_choice("precision", self.precision, PRECISIONS)
        for name in ("workers", "batch_size", "memory_mb"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
