"""What is true of a cache between two commands, and the questions it answers."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from kvoracle import subjects
from kvoracle.allocator import AllocatorOracle
from kvoracle.cache.snapshot import CachedPage, Copy, CopyPolicy, Row
from kvoracle.geometry import Geometry
from kvoracle.pool import FREE, HELD, PENDING

Table = dict[bytes, CachedPage]  # By key: the tokens up to the page's end.


class End(Enum):
    FINISHED = auto()
    ABORTED = auto()
    RETRACTED = auto()


class SwaLock(Enum):
    HELD = auto()
    RELEASED = auto()
    EITHER = auto()  # A preallocation may drop it.


@dataclass
class Request:
    tokens: bytes  # The prompt, then the output.
    prompt_length: int
    shield: int  # It attends to the positions below this, wherever its window is.
    branch: int = 0  # The cached length of its prompt, if its match was shorter; else 0.
    started: bool = False  # It has been given slots of its own.
    drafted: int = 0  # Slots are reserved up to here.
    swa_lock: SwaLock = SwaLock.HELD
    row: Row = field(default=Row((), 0, 0, 0))
    turn_start: int = 0  # Where it was last resumed, while that turn can be aborted.
    ending: End | None = None  # Put off until its steps have retired.

    @property
    def prompt_left(self) -> int:
        left = self.prompt_length - self.row.committed
        return left if left > 0 else 0  # It is asked often, and `max` is slow.

    def next_positions(self, count: int) -> range:
        return range(self.row.committed, self.row.committed + count)


class Holdings(NamedTuple):
    """The pages that have an owner."""

    full: Iterable[int]
    swa: Iterable[int]
    pairings: list[tuple[int, int, int]]  # The first full slot, the first peer, and how many.


class Tally(NamedTuple):
    """Of cached pages."""

    pages: int = 0
    live: int = 0
    full_evictable: int = 0
    swa_evictable: int = 0

    @classmethod
    def of(cls, pages: Collection[CachedPage]) -> "Tally":
        live = [page for page in pages if page.live]
        full_evictable = sum(not page.full_locked for page in pages)
        return cls(len(pages), len(live), full_evictable, sum(not p.swa_locked for p in live))

    def sizes(self, page_size: int) -> dict[str, int]:
        """As a cache reports them, in tokens."""
        return {
            "full_evictable": self.full_evictable * page_size,
            "full_protected": (self.pages - self.full_evictable) * page_size,
            "swa_evictable": self.swa_evictable * page_size,
            "swa_protected": (self.live - self.swa_evictable) * page_size,
        }


class CacheState:
    """Of one tier: the device, or the host."""

    def __init__(
        self, geometry: Geometry, caches_prefixes: bool = True, is_host: bool = False
    ) -> None:
        self.geometry = geometry
        self.page_size = geometry.page_size
        self.caches_prefixes = caches_prefixes
        self.pools = AllocatorOracle(geometry)
        self.requests: dict[str, Request] = {}
        self.retracted: dict[str, Request] = {}
        self.table: Table = {}  # It is replaced, and never changed.
        self.tally = Tally()
        self.shift = int(geometry.bigram)  # A bigram key has one token past its page's end.
        self.steps_in_flight: list[dict[str, int]] = []  # Each step's first query, by request.
        self.is_host = is_host
        self.tier = subjects.HOST if is_host else subjects.DEVICE
        self.host = CacheState(geometry.host, is_host=True) if geometry.host_pages else None
        self.copies: dict[str, Copy] = {}
        self.copy_policy = CopyPolicy()
        self.shared: Table = {}  # The device's table, in a host that extends it.

    def adopt(self, holdings: Holdings) -> None:
        """A page that has lost its owner is free, or inside a group pending."""
        pools, hybrid = self.pools, self.geometry.hybrid
        for pool, pages in [(pools.full, holdings.full), (pools.swa, holdings.swa)][: 1 + hybrid]:
            pool.put_all(HELD, PENDING if self.in_group else FREE)
            pool.put(pages, HELD)
        if hybrid:
            pools.mapping = np.zeros_like(pools.mapping)  # A trusted one is the target's own.
            pools.mapping[-1] = -1
            for pairing in holdings.pairings:
                pools.pair(*pairing)

    def tally_with(self, pages: Collection[CachedPage]) -> Tally:
        """If those were cached too, each in the place of any with its key."""
        old = Tally.of([self.table[page.prefix] for page in pages if page.prefix in self.table])
        return Tally(*(a - b + c for a, b, c in zip(self.tally, old, Tally.of(pages), strict=True)))

    @property
    def host_tier(self) -> "CacheState":
        """`host`, where there must be one."""
        assert self.host is not None
        return self.host

    @property
    def in_group(self) -> bool:
        return self.pools.in_group

    def path(self, tokens: bytes, stop: int, start: int = 0) -> list[bytes]:
        """The keys of the whole pages below `stop` that reach past `start`."""
        size = self.page_size
        ends = range(max(0, start) // size * size + size, stop + 1, size)
        return [tokens[: end + self.shift] for end in ends]

    def window_keys(self, tokens: bytes, stop: int) -> list[bytes]:
        """The keys of the pages in the window that ends at `stop`. With one pool, none."""
        return self.path(tokens, stop, stop - self.geometry.window) if self.geometry.hybrid else []

    def end_of(self, key: bytes) -> int:
        return len(key) - self.shift

    def is_live(self, key: bytes) -> bool:
        return key in self.table and self.table[key].live

    def idle_leaves(self, among: Collection[bytes]) -> list[bytes]:
        """Those that are cached, unlocked, and end a branch."""
        parents = {key[: -self.page_size] for key in self.table} if among else set()
        cached = (key for key in among if key in self.table and key not in parents)
        return [key for key in cached if not self.table[key].full_locked]

    def holds(self, key: bytes) -> bool:
        """Whether it has that page's full slots."""
        return key in self.shared or (key in self.table and bool(self.table[key].slots))

    def has_peers(self, key: bytes) -> bool:
        return self.is_live(key) or (key in self.shared and self.shared[key].live)

    def peers_of(self, page: CachedPage) -> Sequence[int]:
        return page.peers or self.pools.mapping[list(page.slots)].tolist()

    def first_query_in_flight(self, name: str) -> int | None:
        return next((step[name] for step in self.steps_in_flight if name in step), None)

    def peerless(self, row: Row) -> range:
        """The request's own positions whose peers are gone. The floor says nothing of the rest."""
        shield = self.geometry.pages_for(row.shield) * self.page_size
        return range(max(row.protected, shield), row.floor)

    def is_valid_match(self, tokens: bytes, length: int) -> bool:
        """All of it is cached, and its last window is live."""
        keys = self.path(tokens, length)
        is_cached = length % self.page_size == 0 and all(map(self.holds, keys))
        return is_cached and self._has_window(keys, length)

    def longest_match(self, tokens: bytes, spare: bool = True) -> int:
        """With `spare` it leaves out the last token, which is computed for its logits."""
        keys = list(takewhile(self.holds, self.path(tokens, self.end_of(tokens) - spare)))
        ends = (self.end_of(key) for key in reversed(keys))
        return next((end for end in ends if self._has_window(keys, end)), 0)

    def _has_window(self, keys: list[bytes], length: int) -> bool:
        """Whether the window that ends there is live. `keys` are those of the path to it."""
        first, stop = max(0, length - self.geometry.window), length // self.page_size
        window = keys[first // self.page_size : stop] if self.geometry.hybrid else ()
        return all(map(self.has_peers, reversed(window)))

    def has_room_for(self, tokens: bytes, length: int, source: "CacheState") -> bool:
        """For a copy that makes this a valid match, by evicting anything else that is unlocked."""
        path = set(self.path(tokens, length))
        window = self.window_keys(tokens, length)
        copied = (
            filter(source.is_live, path) if window and self.copy_policy.copies_all_peers else window
        )
        absent = sum(key not in self.table or not self.table[key].slots for key in path)
        full, swa = self.evictable(sparing=path)
        return (
            absent <= self.pools.full.free_count() + full
            and sum(not self.is_live(key) for key in copied) <= self.pools.swa.free_count() + swa
        )

    def room_in_row(self, request: Request) -> int:
        return max(0, self.geometry.row_length - request.row.committed)

    def pages_to_reach(self, name: str, length: int) -> int:
        """The new pages that a request needs for that length."""
        pages_for = self.geometry.pages_for
        return max(0, pages_for(length) - pages_for(len(self.requests[name].row.slots)))

    def evictable(self, sparing: Iterable[bytes] = ()) -> tuple[int, int]:
        """Unlocked cached pages, of the full pool and of the SWA pool."""
        tally, spared = self.tally, {*sparing, *self.shared}
        kept = Tally.of([self.table[key] for key in self.table.keys() & spared])
        return tally.full_evictable - kept.full_evictable, tally.swa_evictable - kept.swa_evictable

    def freed_since(self, before: Table) -> tuple[int, int]:
        """The cached tokens that have gone, from the full pool and from the SWA pool."""
        then, now = before.values(), self.table.values()
        full = sum(bool(page.slots) for page in then) - sum(bool(page.slots) for page in now)
        swa = sum(page.live for page in then) - sum(page.live for page in now)
        return full * self.page_size, swa * self.page_size

    def stale_pages(self, name: str) -> int:
        """A request's own peers that lie well behind its window, with no step to read them.

        Under overlap a floor lags, and a request could wait for ever on pages that it holds itself.
        """
        geometry, size, row = self.geometry, self.page_size, self.requests[name].row
        if not (geometry.overlap and geometry.window and self.first_query_in_flight(name) is None):
            return 0
        needed_from = row.committed // size - geometry.pages_for(geometry.window) - 2
        return max(0, needed_from - max(self.peerless(row).start, row.floor) // size)
