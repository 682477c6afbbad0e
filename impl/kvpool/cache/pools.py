"""The three kinds of allocator, seen as a full pool and an SWA pool."""

from kvpool.arguments import as_count
from kvpool.base import Allocator
from kvpool.cache.request import Request
from kvpool.cache.results import PerPool
from kvpool.hybrid import HybridAllocator
from kvpool.pure_swa import PureSWAAllocator


class Pools:
    """Inside the cache, a lone pool always counts as the full one, and the SWA figure is 0."""

    def __init__(self, allocator: Allocator) -> None:
        if not isinstance(allocator, Allocator):
            raise TypeError(f"allocator must be one of kvpool's, not {type(allocator).__name__}")
        self._allocator = allocator
        self.page_size = allocator.page_size
        self.hybrid = isinstance(allocator, HybridAllocator)
        self.all_swa = isinstance(allocator, PureSWAAllocator)

    def checked_window(self, window: int | None) -> int:
        """Return the window's size, or 0 for a model that has none."""
        name = type(self._allocator).__name__
        if not self.hybrid and not self.all_swa:
            if window is not None:
                raise ValueError(f"a {name} has no SWA side, so it takes no window")
            return 0
        if window is None:
            raise ValueError(f"a cache over a {name} needs a window")
        return as_count("window", window, minimum=1)

    def check_no_group(self, operation: str) -> None:
        if self._allocator.in_free_group:
            raise RuntimeError(
                f"{operation} inside an open free group: what it evicts would not be free yet"
            )

    def available(self) -> PerPool:
        allocator = self._allocator
        if isinstance(allocator, HybridAllocator):
            return PerPool(allocator.full_available_size(), allocator.swa_available_size())
        return PerPool(allocator.available_size(), 0)

    def demand(self, batch: list[Request], lengths: list[int], peerless_count: int = 0) -> PerPool:
        """Return the slots of the new pages that growing to `lengths` takes."""
        page_size = self._allocator.page_size
        slot_count = page_size * sum(
            -request.allocated // page_size - -length // page_size
            for request, length in zip(batch, lengths, strict=True)
        )
        return PerPool(slot_count, slot_count - peerless_count if self.hybrid else 0)

    def shortfall(self, demand: PerPool) -> PerPool:
        available = self.available()
        return PerPool(max(0, demand.full - available.full), max(0, demand.swa - available.swa))

    def can_cover(self, demand: PerPool, evictable: PerPool, spare_peer_count: int = 0) -> bool:
        """Tell whether `demand` fits once all of `evictable` and that many peers are freed."""
        full, swa = self.shortfall(demand)
        if self.all_swa:
            return full <= evictable.full + spare_peer_count
        return full <= evictable.full and swa <= evictable.swa + spare_peer_count

    def from_caller(self, full: int, swa: int) -> PerPool:
        return PerPool(max(full, swa), 0) if self.all_swa else PerPool(full, swa)

    def for_caller(self, counts: PerPool) -> PerPool:
        return PerPool(counts.full, counts.full) if self.all_swa else counts
