"""Request rows, window eviction and prefix caching above an allocator. See docs/kvpool-cache.md."""

from kvpool.cache.base import Cache
from kvpool.cache.chunk import ChunkCache
from kvpool.cache.host import Copy
from kvpool.cache.radix import RadixCache
from kvpool.cache.request import Request
from kvpool.cache.results import CachedRun, PerPool, Preallocation, Sizes

__all__ = [
    "Cache",
    "CachedRun",
    "ChunkCache",
    "Copy",
    "PerPool",
    "Preallocation",
    "RadixCache",
    "Request",
    "Sizes",
]
