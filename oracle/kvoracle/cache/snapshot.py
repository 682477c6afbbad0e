"""What a cache shows of itself. It has no nodes, as where those split is the target's choice."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvoracle.allocator import AllocatorSnapshot


class CachedPage(NamedTuple):
    prefix: bytes  # Every token from position 0 to the end of this page, a byte each.
    # With bigram keys, the prefix has the next token too.
    slots: Sequence[int]  # Its full slots.
    live: bool  # The cache counts it as having peers. Always true with one pool.
    full_locked: bool
    swa_locked: bool  # With one pool, the same as `full_locked`.
    peers: Sequence[int] | None = None  # Where the cache keeps its own record of them.


class Row(NamedTuple):
    """A request from admission to release. Until its first prefill it is just its match."""

    slots: Sequence[int]  # By position, up to the allocated length.
    committed: int
    protected: int  # The cache owns the positions below this, and the request the rest.
    floor: int  # The request's own peers are gone from max(protected, shield) up to here.
    shield: int = 0


class Copy(NamedTuple):
    to_host: bool
    prefixes: tuple[bytes, ...]  # What the target tier will have.
    source: tuple[list[int], list[int]]  # Full slots, and SWA slots.
    target: tuple[list[int], list[int]]
    arrived: bool = False  # All later work is ordered behind it, though it is not acknowledged.


class CopyPolicy(NamedTuple):
    """The liberties that a cache takes with its host tier. Each is safe, and each is declared."""

    copies_unasked: bool = False  # It starts and ends copies in any command.
    caches_at_start: bool = False  # A copy's pages are cached from its start, and not from its end.
    copies_all_peers: bool = False  # It copies each live peer of a prefix, and not only the window.
    evicts_before_declining: bool = False  # It may evict for a copy that it then does not start.
    drops_without_room: bool = False  # A write-back drops what the host has no room for.
    # The host need not have what the device has, nor give that up. A page there may be peers alone.
    host_extends_device: bool = False


class Answers(NamedTuple):
    """What it told the caller of the last command, beside the result. None where it is silent."""

    free_rows: int | None = None
    match: int | None = None  # The match length that it predicted just before an admission.
    freed: tuple[int, int] | None = None  # By an eviction: full tokens, then SWA tokens.
    slots: list[int] | None = None  # Of a reservation or a preallocation.
    starts: tuple[int, int] | None = None  # Of a preallocation's slots, and of those with peers.
    prompt_left: Mapping[str, int] | None = None  # By request.
    may_unlock: Mapping[str, bool] | None = None  # By request: whether its SWA lock may go now.


class CacheSnapshot(NamedTuple):
    allocator: AllocatorSnapshot
    pages: Sequence[CachedPage]
    rows: Mapping[str, Row]
    # In tokens, those that it reports of {full, swa}_{available, evictable, protected}.
    sizes: Mapping[str, int]
    answers: Answers = Answers()
    host: "CacheSnapshot | None" = None  # It has no rows.
    copies: Mapping[str, Copy] = {}
    awaited: Sequence[Copy] = ()  # Those that began and ended within the last command, in order.
    copy_policy: CopyPolicy = CopyPolicy()
    has_all_pages: bool = True  # Or else the others are as they were. Only in a light step.
