"""What a target builds for the cache layer: a cache that a scheduler's commands can drive."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence

from torch import Tensor

from kvcheck.allocator.adapter import AllocatorEngine
from kvoracle.cache.snapshot import CachedPage, CacheSnapshot, Copy, Row


class CacheEngine(ABC):
    """A thin adapter that holds no expectations. Requests are known by name, tokens are bytes.

    Commands run under the sync watch, and only when they are legal. One that allocates evicts as
    it sees fit, and refuses if a pool is still short. The three readers run outside the watch,
    and change nothing.
    """

    allocator: AllocatorEngine
    """The allocator underneath. The checker can wrap its frees, to judge each of the cache's."""

    operations: Mapping[str, str]
    """The commands that it offers, by their names below, each with the engine's own method."""

    caches_prefixes = True
    """False for a chunk cache, of which no reuse is expected."""

    judges_frees = True
    """False where the allocator does not have SGLang's method names."""

    def why_not(self, command: str, requests: Sequence[str]) -> str | None:
        """Why this engine's own scheduler never gives that command for those requests now."""
        return None

    @abstractmethod
    def admit(self, request: str, prompt: bytes, shielded: bool) -> None:
        """Match all but the last token, and lock the match.

        A shielded request always attends to its prompt. After `retract` the same name comes
        again, with its output appended to its prompt.
        """

    @abstractmethod
    def prefill(self, batch: Sequence[tuple[str, int]]) -> Tensor | None:
        """Allocate that many more prompt tokens for each request. Returns the slots to write."""

    @abstractmethod
    def decode(self, batch: Sequence[tuple[str, int]]) -> Tensor | None:
        """Append that token to each request. Returns the slots to write."""

    @abstractmethod
    def checkpoint(self, request: str) -> None:
        """Cache what an unfinished request has committed."""

    @abstractmethod
    def finish(self, request: str) -> None:
        """Cache what it has committed, and release it."""

    @abstractmethod
    def abort(self, request: str) -> None:
        """Release it without caching. It may have been admitted and no more."""

    @abstractmethod
    def evict(self, full_tokens: int, swa_tokens: int) -> None:
        """Free that many cached tokens of each pool, or all that are unlocked."""

    def retract(self, request: str) -> None:
        """Release it without caching, to be admitted again."""
        raise NotImplementedError

    def preallocate(self, request: str) -> bool:
        """Allocate all of a newly admitted prompt, with peers for its tail only. False refuses."""
        raise NotImplementedError

    def reserve(self, requests: Sequence[str], token_count: int) -> bool:
        """Allocate at least that far past each committed length, for drafts. False refuses."""
        raise NotImplementedError

    def commit(self, request: str, tokens: bytes) -> None:
        """Accept drafted tokens into reserved slots."""
        raise NotImplementedError

    def unlock_swa(self, request: str) -> None:
        """Drop the SWA half of its lock, now that its window has left the cached prefix."""
        raise NotImplementedError

    def flush(self) -> None:
        """Drop all that is cached. No request is running."""
        raise NotImplementedError

    def retire(self) -> None:
        """With overlap: the oldest prefill, decode or reservation has run."""
        raise NotImplementedError

    def resume(self, request: str, prompt: bytes) -> None:
        """Begin another turn in the same row, with that much more to prefill."""
        raise NotImplementedError

    def trim(self, request: str) -> None:
        """Give back the pages past its committed length."""
        raise NotImplementedError

    def abort_turn(self, request: str) -> None:
        """Go back to the last `resume`, or else release it as `retract` does."""
        raise NotImplementedError

    def back_up(self, copy: str, tokens: bytes) -> None:
        """Start to copy the longest match to the host, unless there is no need or no room."""
        raise NotImplementedError

    def write_back(self, copy: str) -> None:
        """Start to move unlocked pages to the host, likewise."""
        raise NotImplementedError

    def load_back(self, copy: str, prompt: bytes) -> None:
        """Start to copy the host's match to the device, likewise."""
        raise NotImplementedError

    def acknowledge(self, copy: str) -> None:
        raise NotImplementedError

    def evict_host(self, full_tokens: int, swa_tokens: int) -> None:
        raise NotImplementedError

    def host_tier(self) -> tuple[CacheSnapshot | None, Mapping[str, Copy]]:
        """A reader: what the host holds, and the copies in flight."""
        return None, {}

    def free_group_begin(self) -> None:
        self.allocator.allocator.free_group_begin()

    def free_group_end(self) -> None:
        self.allocator.allocator.free_group_end()

    def fingerprint(self) -> Hashable:
        """State that no snapshot shows, such as recency. It names no page."""
        return ()

    @abstractmethod
    def cached_pages(self) -> Sequence[CachedPage]:
        """In any order."""

    @abstractmethod
    def rows(self) -> Mapping[str, Row]:
        """Of every request that is admitted and not released."""

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """As the engine reports them: see `CacheSnapshot.sizes`."""


def pages_of_node(
    prefix: bytes,
    slots: Sequence[int],
    page_size: int,
    *,
    live: bool,
    full_locked: bool,
    swa_locked: bool,
    peers: Sequence[int] | None = None,
) -> Iterator[CachedPage]:
    """A tree node's pages. `prefix` runs from the root to the node's end."""
    start = len(prefix) - len(slots)
    for first in range(0, len(slots), page_size):
        part = slice(first, first + page_size)
        own_peers = None if peers is None else peers[part]
        key = prefix[: start + part.stop]
        yield CachedPage(key, slots[part], live, full_locked, swa_locked, own_peers)
