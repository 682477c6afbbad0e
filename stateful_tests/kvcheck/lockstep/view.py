"""A target's state between two steps, in the same terms for every layer.

It is read after a failure too, so nothing in a snapshot is trusted to be in range or distinct.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvoracle import AllocatorSnapshot, Geometry
from kvoracle.cache.snapshot import CachedPage, Copy
from kvoracle.pool import HELD, PENDING, Pool
from kvoracle.state import AllocatorState
from kvoracle.tokens import describe


class Owner(NamedTuple):
    kind: str  # "row" (a run too), "cache", "copy", or "engine" for no one in particular.
    key: str | bytes  # A name, or a cached prefix.
    start: int = 0
    stop: int = 0

    def __str__(self) -> str:
        if isinstance(self.key, bytes):
            return f"cached {describe(self.key)}"
        if self.kind == "cache":  # With no key, where the layer does not read those.
            return "cached"
        if self.kind == "engine":
            return "held"
        return (
            f"copy {self.key}" if self.kind == "copy" else f"{self.key}[{self.start}:{self.stop}]"
        )


class PageUse(NamedTuple):
    times_free: int = 1  # On the target's free list.
    owners: tuple[Owner, ...] = ()
    pending: bool = False


class PoolUse(NamedTuple):
    label: str  # As in a violation, such as "full" or "SWA".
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
    cached: Sequence[CachedPage] | None = None  # None in a layer that caches nothing.
    sizes: Mapping[str, int] = field(default_factory=dict)

    def peer_of(self, slot: int) -> int:
        in_range = self.geometry.hybrid and 0 <= slot < len(self.mapping)
        return int(self.mapping[slot]) if in_range else 0

    def pages_of(self, cached: CachedPage) -> list[int]:
        """Its full page. A host may have the peers alone, and then there is none."""
        return [int(slot) // self.geometry.page_size for slot in cached.slots[:1]]


class StateView(NamedTuple):
    tiers: list[Tier]  # The device, then the host if there is one.
    rows: dict[str, RowUse]
    copies: Mapping[str, Copy]
    in_group: bool


Owners = defaultdict[int, list[Owner]]


def tier_view(
    oracle: AllocatorState, snapshot: AllocatorSnapshot, full: Owners, swa: Owners
) -> Tier:
    pools = [_pool(oracle.full, snapshot.free, full, oracle.in_group)]
    if oracle.geometry.hybrid:
        pools.append(_pool(oracle.swa, snapshot.swa_free, swa, oracle.in_group))
    return Tier(oracle.geometry, pools, snapshot.mapping.copy())  # Later steps change it.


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
