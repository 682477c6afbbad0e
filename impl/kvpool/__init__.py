"""KV-cache slot allocators whose operations do not wait for the device. See docs/kvpool.md."""

from kvpool.debug import PageMismatchError
from kvpool.hybrid import HybridAllocator
from kvpool.pool import PoolAllocator
from kvpool.pure_swa import PureSWAAllocator

__all__ = ["HybridAllocator", "PageMismatchError", "PoolAllocator", "PureSWAAllocator"]
