"""The cache that shares nothing between requests."""

from kvpool.cache.base import Cache
from kvpool.cache.prefixes import Prefixes


class ChunkCache(Cache):
    """Rows and window eviction with no tree. Nothing matches, and finishing only releases."""

    _prefill_interval = 0

    def _margin(self, window: int) -> int:
        return window

    def _new_prefixes(self, window: int) -> Prefixes:
        return Prefixes()
