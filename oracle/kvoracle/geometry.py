"""The shape of the pools under test."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property


class Variant(StrEnum):
    HYBRID = "hybrid"  # A full pool and an SWA pool, joined by the mapping.
    SINGLE = "single"  # A full pool alone.
    PURE_SWA = "pure-swa"  # One pool that serves as both, with an identity mapping.

    def allows(self, page_size: int) -> bool:
        return page_size == 1 or self is not Variant.PURE_SWA


class Feature(StrEnum):
    HOST = "host"
    BIGRAM = "bigram"
    OVERLAP = "overlap"
    STREAMING = "streaming"
    PRIORITY = "priority"
    MAMBA = "mamba"
    SPECULATION = "speculation"
    TRANSFER = "transfer"


@dataclass(frozen=True)
class Geometry:
    variant: Variant
    page_size: int
    pages: int
    swa_pages: int = 0  # Only a hybrid has a second pool.
    window: int = 0  # In tokens. An allocator has none, and nor has a single pool.
    # The rest are the features of a cache or a scheduler.
    host_pages: int = 0
    host_swa_pages: int = 0
    bigram: bool = False  # A page is keyed by the token after it too.
    overlap: bool = False  # A step still runs while the next is scheduled.
    streaming: bool = False  # A request keeps its row from turn to turn.
    priority: bool = False  # A request of a higher one goes first, and may preempt others.
    mamba: bool = False  # The model has recurrent layers too.
    speculation: bool = False  # A step verifies drafts.
    transfer: bool = False  # A prompt's KV may be loaded from elsewhere.

    def __post_init__(self) -> None:
        if self.page_size < 1:
            raise ValueError(f"the page size must be at least 1, not {self.page_size}")
        if self.pages < 1:
            raise ValueError(f"a pool needs at least 1 page, not {self.pages}")
        if self.hybrid and self.swa_pages < 1:
            raise ValueError(f"a hybrid needs at least 1 SWA page, not {self.swa_pages}")
        if not self.hybrid and self.swa_pages:
            raise ValueError(f"the {self.variant} variant has one pool, so it takes no SWA pages")
        if not self.variant.allows(self.page_size):
            raise ValueError(f"the pure-swa variant has page size 1, not {self.page_size}")
        if self.window < 0 or (self.window and self.variant is Variant.SINGLE):
            raise ValueError(f"the {self.variant} variant cannot have a window of {self.window}")
        if bool(self.host_swa_pages) != (self.hybrid and self.host_pages > 0):
            raise ValueError("a host tier has SWA pages for a hybrid, and only then")

    @property
    def features(self) -> frozenset[Feature]:
        flags = vars(self) | {Feature.HOST: self.host_pages}
        return frozenset(feature for feature in Feature if flags[feature])

    @property
    def host(self) -> "Geometry":
        """Of the host tier. With one pool there is no window to keep apart."""
        variant, window = (self.variant, self.window) if self.hybrid else (Variant.SINGLE, 0)
        pages = self.host_pages, self.host_swa_pages
        return Geometry(variant, self.page_size, *pages, window, bigram=self.bigram)

    @cached_property
    def hybrid(self) -> bool:
        return self.variant is Variant.HYBRID

    @property
    def row_count(self) -> int:
        """How many requests a cache must be able to run at once."""
        return min(max(8, self.pages // 32), 256)

    @property
    def row_length(self) -> int:
        """No request grows longer. With window eviction, one can outgrow an all-SWA pool."""
        longest = self.pages_for(2 * self.window + 32768)
        return min(2 * self.pages + 32, longest) * self.page_size

    def pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)
