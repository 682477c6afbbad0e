"""What a target builds for the cache layer: a cache that a scheduler's commands can drive."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvcheck.layers.allocator.engine import AllocatorEngine
from kvoracle.cache.snapshot import Answers, CachedPage, CacheSnapshot, Row


class CacheEngine(ABC):
    """A thin adapter that holds no expectations.

    Its commands are those of `protocol.Cache`, with these differences, since it shows slots where
    the protocol shows pages:

    - Tokens are bytes, and `admit` is also told whether the prompt is shielded.
    - `prefill` and `decode` return the slots to write, or None to refuse.
    - Each command of the host tier is a method too, with the command's fields as its arguments.

    The readers run outside the sync watch, and change nothing.
    """

    allocator: AllocatorEngine
    """The allocator underneath. The checker can wrap its frees, to judge each of the cache's."""

    operations: Mapping[str, str]
    """The commands that it offers, by their verbs, each with the engine's own method."""

    caches_prefixes = True
    """False for a chunk cache, of which no reuse is expected."""

    judges_frees = True
    """False where the allocator does not have SGLang's method names."""

    def why_not(self, command: str, requests: Sequence[str]) -> str | None:
        """Why this engine's own scheduler never gives that command for those requests now."""
        return None

    def method(self, name: str) -> Callable[..., Any]:
        """The one that carries out a command."""
        method: Callable[..., Any] = getattr(self, name)
        return method

    def answers(self) -> Answers:
        """A reader: what it told its caller beside the last command's result."""
        return Answers()

    def with_host_tier(self, snapshot: CacheSnapshot) -> CacheSnapshot:
        """A reader: adds what the host holds, and the copies in flight."""
        return snapshot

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
    def rows(self, known: Mapping[str, Row]) -> Mapping[str, Row]:
        """Of every request that is admitted and not released. A `known` one need not be read."""

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """As the engine reports them: see `CacheSnapshot.sizes`."""


def pages_of_node(
    prefix: bytes,
    slots: ArrayLike,
    page_size: int,
    *,
    live: bool,
    full_locked: bool,
    swa_locked: bool,
    peers: ArrayLike | None = None,
) -> Sequence[CachedPage]:
    """A tree node's pages. `prefix` runs from the root to the node's end."""
    packed = (
        None if s is None else _Slots(np.ascontiguousarray(s, np.int64)) for s in (slots, peers)
    )
    return _pages(prefix, *packed, page_size, live, full_locked, swa_locked)


class _Slots(bytes):
    """Comparing them is far quicker than hashing them."""

    def __hash__(self) -> int:
        return hash(self[:8])


@lru_cache(256)  # A command leaves most nodes as they were.
def _pages(
    prefix: bytes, slots: bytes, peers: bytes | None, page_size: int, *flags: bool
) -> Sequence[CachedPage]:
    own, its_peers = (np.frombuffer(each or b"", np.int64).tolist() for each in (slots, peers))
    (live, full_locked, swa_locked), start, pages = flags, len(prefix) - len(own), []
    for first in range(0, len(own), page_size):
        part = slice(first, first + page_size)
        key, page_peers = prefix[: start + part.stop], None if peers is None else its_peers[part]
        pages.append(CachedPage(key, own[part], live, full_locked, swa_locked, page_peers))
    return pages
