"""A target's state between two steps, in the same terms for both layers.

It is read after a failure too, so nothing in a snapshot is trusted to be in range or distinct.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcheck.allocator.lockstep import AllocatorLockstep
from kvcheck.cache.lockstep import CacheLockstep
from kvcheck.lockstep import Lockstep
from kvoracle import AllocatorSnapshot, Geometry, Variant
from kvoracle.cache.snapshot import CachedPage, CacheSnapshot, Copy
from kvoracle.cache.state import CacheState, describe
from kvoracle.pool import HELD, PENDING, Pool
from kvoracle.state import AllocatorState


class Owner(NamedTuple):
    kind: str  # "row" (a run too), "cache" or "copy".
    key: str | bytes  # A name, or a cached prefix.
    start: int = 0
    stop: int = 0

    def __str__(self) -> str:
        if isinstance(self.key, bytes):
            return f"cached {describe(self.key)}"
        return (
            f"copy {self.key}" if self.kind == "copy" else f"{self.key}[{self.start}:{self.stop}]"
        )


class PageUse(NamedTuple):
    times_free: int = 1  # On the target's free list.
    owners: tuple[Owner, ...] = ()
    pending: bool = False


class PoolUse(NamedTuple):
    label: str  # As in a violation: "full" or "SWA".
    page_count: int
    free_list_length: int
    pages: dict[int, PageUse]  # All but those that are simply free.

    def has(self, page: int) -> bool:
        return 0 < page <= self.page_count

    def use(self, page: int) -> PageUse:
        return self.pages.get(page, PageUse(times_free=int(self.has(page))))


class Piece(NamedTuple):
    """Positions of a row that lie in one page."""

    start: int
    stop: int
    page: int
    state: str  # "own", "protected", "peerless", "spare" or "freed".


class RowUse(NamedTuple):
    pieces: list[Piece]
    watermarks: dict[str, int]


@dataclass
class Tier:
    geometry: Geometry
    pools: list[PoolUse]
    mapping: NDArray[np.int64]
    cached: Sequence[CachedPage] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)

    def peer_of(self, slot: int) -> int:
        in_range = self.geometry.hybrid and 0 <= slot < len(self.mapping)
        return int(self.mapping[slot]) if in_range else 0

    def pages_of(self, cached: CachedPage) -> list[int]:
        """Its full page. A host may have the peers alone, and then there is none."""
        return [int(slot) // self.geometry.page_size for slot in cached.slots[:1]]


class Moment(NamedTuple):
    tiers: list[Tier]  # The device, then the host if there is one.
    rows: dict[str, RowUse]
    copies: Mapping[str, Copy]
    in_group: bool


Owners = defaultdict[int, list[Owner]]


def read_moment(lockstep: Lockstep) -> Moment:
    if isinstance(lockstep, AllocatorLockstep):
        snapshot, _ = lockstep.engine.snapshot(lockstep.setup.geometry.variant)
        return allocator_moment(lockstep.oracle, snapshot)
    assert isinstance(lockstep, CacheLockstep)
    return cache_moment(lockstep.oracle, lockstep.snapshot())


def allocator_moment(oracle: AllocatorState, snapshot: AllocatorSnapshot) -> Moment:
    """An allocator does not know its callers, so the owners are the oracle's."""
    size, hybrid = oracle.page_size, oracle.geometry.hybrid
    full: Owners = defaultdict(list)
    swa: Owners = defaultdict(list)
    rows = {}
    for name, run in oracle.runs.items():
        pieces = []
        for index, page in enumerate(run.pages):
            start, stop, state = index * size, min((index + 1) * size, run.length), "freed"
            if oracle.holds(run, index):
                state = "peerless" if hybrid and oracle.is_tombstoned(page) else "own"
                full[page].append(owner := Owner("row", name, start, stop))
                for peer_page in oracle.peer_pages(page) if hybrid else ():
                    swa[peer_page].append(owner)
            pieces.append(Piece(start, stop, page, state))
        rows[name] = RowUse(pieces, {"length": run.length})
    return Moment([_tier(oracle, snapshot, full, swa)], rows, {}, oracle.in_group)


def cache_moment(oracle: CacheState, snapshot: CacheSnapshot) -> Moment:
    size, tiers = oracle.page_size, [_cache_tier(oracle, snapshot, snapshot.copies)]
    if oracle.host is not None and snapshot.host is not None:
        tiers.append(_cache_tier(oracle.host, snapshot.host, snapshot.copies))
    rows = {}
    for name, row in snapshot.rows.items():
        allocated, peerless = len(row.slots), oracle.peerless(row)
        watermarks = {"protected": row.protected}
        watermarks |= {"shield": row.shield} if row.shield else {}
        watermarks |= {"floor": row.floor} if oracle.geometry.window else {}
        watermarks |= {"committed": row.committed, "allocated": allocated}
        inside = (mark for mark in watermarks.values() if 0 < mark < allocated)
        starts = sorted({*range(0, allocated, size), *map(int, inside)})
        pieces = []
        for start, stop in zip(starts, [*starts[1:], allocated], strict=False):
            state = "own" if start < row.committed else "spare"
            if start < row.protected:
                state = "protected"
            elif start in peerless:
                state = "freed" if oracle.geometry.variant is Variant.PURE_SWA else "peerless"
            pieces.append(Piece(start, stop, int(row.slots[start]) // size, state))
        rows[name] = RowUse(pieces, {what: int(at) for what, at in watermarks.items()})
    return Moment(tiers, rows, snapshot.copies, oracle.in_group)


def _cache_tier(state: CacheState, snapshot: CacheSnapshot, copies: Mapping[str, Copy]) -> Tier:
    size, mapping = state.page_size, snapshot.allocator.mapping
    full: Owners = defaultdict(list)
    swa: Owners = defaultdict(list)

    def claim(owner: Owner, slots: Sequence[int], live: bool, peers: Sequence[int] | None) -> None:
        for page in {int(slot) // size for slot in slots}:
            full[page].append(owner)
        if peers is None:
            peers = [mapping[slot] for slot in slots[:1] if 0 <= slot < len(mapping)]
        if live and len(peers) and peers[0]:
            swa[int(peers[0]) // size].append(owner)

    for page in snapshot.pages:
        claim(Owner("cache", page.prefix), page.slots, page.live, page.peers)
    for name, row in snapshot.rows.items():
        peerless = state.peerless(row)
        for start in range(max(0, row.protected), len(row.slots), size):
            slots, live = row.slots[start : start + size], start not in peerless
            if live or state.geometry.variant is not Variant.PURE_SWA:
                claim(Owner("row", name, start, start + len(slots)), slots, live, None)
    for name, copy in copies.items():
        if copy.to_host == state.is_host:
            for owners, slots in zip((full, swa), copy.target, strict=True):
                for slot in slots[::size]:
                    claims = owners[int(slot) // size]
                    if state.one_tree and claims and claims[0].kind == "cache":
                        del claims[0]  # As in the oracle, the copy stands in for that prefix.
                    claims.append(Owner("copy", name))
    tier = _tier(state.pools, snapshot.allocator, full, swa)
    tier.cached, tier.sizes = list(snapshot.pages), dict(snapshot.sizes)
    return tier


def _tier(oracle: AllocatorState, snapshot: AllocatorSnapshot, full: Owners, swa: Owners) -> Tier:
    pools = [_pool(oracle.full, snapshot.free, full, oracle.in_group)]
    if oracle.geometry.hybrid:
        pools.append(_pool(oracle.swa, snapshot.swa_free, swa, oracle.in_group))
    return Tier(oracle.geometry, pools, snapshot.mapping.copy())  # The target's memory moves on.


def _pool(pool: Pool, free_list: Sequence[int], owners: Owners, in_group: bool) -> PoolUse:
    listed, states = np.asarray(free_list, np.int64), np.frombuffer(bytes(pool.state), np.uint8)
    in_range = (listed > 0) & (listed < len(states))
    times_free = np.bincount(listed[in_range], minlength=len(states))
    strays = Counter(listed[~in_range].tolist())
    unusual = ((times_free != 1) | (states >= PENDING))[1:].nonzero()[0] + 1
    pages = {}
    for page in sorted({*unusual.tolist(), *owners}.union(strays)):
        claims = tuple(owners.get(page, ()))
        if 0 < page < len(states):
            # After a failure the oracle may not have got as far as noting a release.
            released = in_group and states[page] == HELD and not claims and not times_free[page]
            pending = bool(released or states[page] >= PENDING)
            pages[page] = PageUse(int(times_free[page]), claims, pending)
        else:
            pages[page] = PageUse(strays[page], claims)
    return PoolUse(pool.label, len(states) - 1, len(listed), pages)
