"""Our copy of a user's model, which is made again whenever the model has changed."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from engine.checkpoints import pretrained
from engine.checkpoints.in_memory import Reader, Reading, building
from engine.core import Engine
from engine.models.protocol import ModelInfo
from engine.runtime.jobs import CallerThreadExecutor, Job
from engine.runtime.settings import RuntimeSettings
from engine.search.requests import Request
from engine.search.settings import BeamSettings

_twins: "weakref.WeakKeyDictionary[Any, Twin]" = weakref.WeakKeyDictionary()


class Twin:
    """Holds our network for a user's model. It has no reference to that model, so it is freed when the model is."""

    def __init__(self) -> None:
        self.read = Reader()
        self.said: set[str] = set()  # the reasons for which calls have been handed back
        self._lock = threading.Lock()
        self._engine: Engine | None = None
        self._fingerprint: Hashable = None

    def submit(
        self, reading: Reading, requests: Sequence[Request], settings: BeamSettings, caller: CallerThreadExecutor | None
    ) -> Job:
        """Start a search with the weights as they are now."""
        fingerprint = reading.fingerprint()
        with self._lock:
            if self._engine is not None and fingerprint != self._fingerprint:
                self._engine.shutdown(cancel_jobs=False)
                self._engine = None  # first, so that two copies are not held at once
            if self._engine is None:
                self._engine, self._fingerprint = _create_engine(reading), fingerprint
            return self._engine.submit(requests, settings, [settings.ranking], caller)


def twin_of(model: Any) -> Twin:
    return _twins.get(model) or _twins.setdefault(model, Twin())


@building()
def _create_engine(reading: Reading) -> Engine:
    network = reading.network()
    # Each request and its settings name their own special tokens, and nothing is spelt.
    info = ModelInfo(reading.shape.vocab_size, start=0, eos=0, **pretrained.sizes(network, reading.config))
    model_precision = str(network.embedding.dtype).removeprefix("torch.")
    settings = RuntimeSettings(device=str(reading.device))
    return Engine(network, info, settings, convert_weights=True, preferred_precisions=[model_precision])
