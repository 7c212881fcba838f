"""`memory_mb` bounds the buffers of all workers together."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from engine import Term, Translator
from engine.models.pool import Pool
from engine.runtime.cancellation import CancellationScope
from tests.support.helpers import random_network
from tests.support.oracles import Digits

MEMORY_MB = 2


class BlockEos(Term):
    """Keeps a search running until `released` is set."""

    max_gain = 0

    def __init__(self):
        self.started, self.released = threading.Event(), threading.Event()

    def apply(self, scores, beam):
        self.started.set()
        if not self.released.wait(0.05):
            scores[:, :, 2].fill_(-1e9)


def test_priority_worker_shares_the_memory_budget(monkeypatch):
    pools, initialise_pool = [], Pool.__init__
    monkeypatch.setattr(Pool, "__init__", lambda pool, *args: (initialise_pool(pool, *args), pools.append(pool))[0])
    network, info = random_network("transformer")
    translator = Translator(network, Digits(), info, workers=1, memory_mb=MEMORY_MB)
    term = BlockEos()
    with ThreadPoolExecutor(1) as executor:
        long_call = executor.submit(translator.translate, ["5"], max_len=1000, terms=[term])
        assert term.started.wait(60)
        CancellationScope().run_function(lambda: translator.translate(["5 6"], B=2))
        term.released.set()
        long_call.result()
    assert len(pools) == 2
    assert sum(layer.nbytes for pool in pools for layer in pool.layers) <= (MEMORY_MB << 20) * 2 / 3 + 1024


def test_cached_structures_share_the_memory_budget():
    network, info = random_network("transformer")
    translator = Translator(network, Digits(), replace(info, max_source=16), workers=1, memory_mb=MEMORY_MB)
    for beam_width in range(2, 8):
        translator.translate(["5"], B=beam_width, max_len=200)
    batches = translator.engine.worker_pool.workers[0]._cached_batches.values()
    assert sum(batch.search.trellis.nodes.nbytes for batch in batches) <= (MEMORY_MB << 20) / 3
