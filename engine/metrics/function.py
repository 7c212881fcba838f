"""A user's function as a metric."""

import importlib
import inspect
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from engine.errors import WidebeamError
from engine.io.paths import expanded
from engine.metrics.metric import Metric, MetricSettings, Texts


class Function(Metric):
    """The mean of `function(hypothesis, reference)`, which is also given `source=` if it takes that.

    Where a sentence has several references, the best value counts.
    """

    key, decimals = "score", 4

    def __init__(self, settings: MetricSettings, texts: Texts) -> None:
        super().__init__(settings, texts)
        self._function = settings.metric if callable(settings.metric) else load(settings.metric)
        self.label = getattr(self._function, "__name__", type(self._function).__name__).strip("<>")
        self.lower_is_better = settings.lower_is_better
        self._takes_source = "source" in inspect.signature(self._function).parameters
        self.count(self.references[0][0], 0)  # a function that can't work fails before any decoding

    def count(self, hypothesis: str, line: int) -> Sequence[float]:
        values = [self._call(hypothesis, reference, line) for reference in self.references[line]]
        return max(values, key=self.merit), 1

    def _call(self, hypothesis: str, reference: str, line: int) -> float:
        source = {"source": self.texts.sources[line]} if self._takes_source else {}
        try:
            value = self._function(hypothesis, reference, **source)
        except Exception as error:
            raise WidebeamError(
                f"the metric {self.label}(hypothesis, reference) failed on line {line + 1} with "
                f"{type(error).__name__}: {error}"
            ) from error
        try:
            if not isinstance(value, str) and math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, RuntimeError):
            pass
        raise WidebeamError(f"the metric {self.label} must return a finite number, but line {line + 1} gave {value!r}")

    def tolerance(self, best: float) -> float:
        """A hundredth of the best score, since the scale of a user's function is unknown."""
        return float(f"{abs(best) / 100:.2g}")

    def details(self) -> list[str]:
        place = [self.settings.metric] if isinstance(self.settings.metric, str) else []
        return [*place, *["lower is better"] * self.lower_is_better]


def absolute(place: str) -> str:
    """The same place from any folder, if it is in a file."""
    where, colon, name = place.rpartition(":")
    return f"{expanded(where).absolute()}{colon}{name}" if where.endswith(".py") else place


def load(place: str) -> Callable[..., Any]:
    """The function at FILE.py:NAME or MODULE:NAME. Its code is run, so the place must be one that the user typed."""
    where, _, name = place.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not expanded(where).is_file():
        raise WidebeamError(f"metric={place}, but there is no file {where}")
    # As `python FILE` and `python -m MODULE` do, so that the code finds its neighbours.
    sys.path.append(str(expanded(where).parent.absolute() if is_file else Path.cwd()))
    try:
        names = runpy.run_path(str(expanded(where))) if is_file else vars(importlib.import_module(where))
    except Exception as error:
        raise WidebeamError(f"metric={place}: importing {where} raised {type(error).__name__}: {error}") from error
    if not callable(names.get(name)):
        functions = ", ".join(key for key, value in names.items() if inspect.isfunction(value)) or "none"
        raise WidebeamError(f"metric={place}, but {where} has no function {name}. It has: {functions}")
    return names[name]
