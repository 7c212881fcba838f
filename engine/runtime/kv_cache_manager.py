"""The host's accounting of one batch's KV cache blocks. A block holds the keys and values of one token.

Steps allocate blocks on the device, and nothing frees them one at a time: see `models.pool`. The host keeps a lower
bound on the number of free blocks, so it never has to wait for the device to learn it.
"""

from engine.search.beam import BeamSearch

_UNLIMITED = 1 << 60  # the free blocks of a network that has no KV cache


class KVCacheExhaustedError(Exception):
    """A single request needs more blocks than the KV cache has."""


class KVCacheManager:
    """`poll_block_count` is always the most blocks that the steps between two polls can allocate."""

    def __init__(self, search: BeamSearch, max_pending_polls: int) -> None:
        self.capacity = search.shape.pools.size
        self._search = search
        self._max_pending_polls = max_pending_polls

    @property
    def min_free_count(self) -> int:
        return min((pool.left for pool in self._search.pools), default=_UNLIMITED)

    def get_token_budget(self, poll_block_count: int) -> int:
        """Return the source tokens that can be admitted without starving the running requests."""
        return self.min_free_count - (1 + 2 * self._max_pending_polls) * poll_block_count

    def needs_collection(self, poll_block_count: int) -> bool:
        """Whether to collect now, so that the result arrives before the free blocks run out."""
        return self.min_free_count < max(self.capacity // 4, 2 * (1 + self._max_pending_polls) * poll_block_count)

    def reserve_blocks(self, block_count: int) -> None:
        for pool in self._search.pools:
            pool.spend(block_count)

    def collect_free_blocks(self, max_step: int) -> None:
        """Free the blocks that no beam refers to. `min_free_count` includes them after `sync_free_count`."""
        self._search.reclaim(max_step)

    def sync_free_count(self) -> None:
        """Wait for the last collection's count."""
        for pool in self._search.pools:
            pool.settle()

    def select_preempted_slots(self, running_count: int, poll_block_count: int, max_step: int) -> range:
        """Collect synchronously. If the next steps still don't fit, return the newest quarter of the slots."""
        self.collect_free_blocks(max_step)
        self.sync_free_count()
        if self.min_free_count >= poll_block_count:
            return range(0)
        if running_count == 1:
            raise KVCacheExhaustedError
        return range(running_count * 3 // 4, running_count)
