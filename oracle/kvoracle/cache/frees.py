"""What a cache may ask of its allocator.

- It frees only pages that are held.
- It frees a full page alone only once the peers are gone.
- It frees peers only where there are some. Above page size 1, a set-shaped free passes over those
  that are missing.
"""

from collections.abc import Sequence

import numpy as np

from kvoracle.allocator import AllocatorSnapshot
from kvoracle.commands import AnyFree, Shape, Side
from kvoracle.geometry import Geometry, Variant
from kvoracle.legality import PAGE_HELD, PEER_MAPPED, PEER_RELEASED
from kvoracle.pool import SHORT_FREE_LIST


def judge_free(
    geometry: Geometry,
    kind: type[AnyFree],
    slots: Sequence[int],
    before: AllocatorSnapshot,
) -> list[tuple[str, list[int]]]:
    """The contracts that one of a cache's frees breaks, each with its offending slots."""
    size, mapping = geometry.page_size, before.mapping
    if geometry.variant is Variant.PURE_SWA and kind.side is Side.FULL:
        return []
    # An SWA-only free uses a full slot just to find its peer, so that slot may have gone first.
    named = set() if geometry.hybrid and kind.side is Side.SWA else {s // size for s in slots}
    is_short = len(listed := before.free) <= SHORT_FREE_LIST
    free = named.intersection(listed if is_short else np.asarray(listed)[np.isin(listed, [*named])])
    broken = {
        PAGE_HELD: [s for s in slots if s // size in free or not 0 < s // size <= geometry.pages]
    }
    if geometry.hybrid and not broken[PAGE_HELD]:
        if kind.side is Side.FULL:
            pages = {s: mapping[s // size * size :][:size] for s in slots}
            broken[PEER_RELEASED] = [slot for slot, entries in pages.items() if entries.any()]
        elif kind.shape is not Shape.SET or size == 1:
            broken[PEER_MAPPED] = [slot for slot in slots if mapping[slot] <= 0]
    return [(contract, offenders) for contract, offenders in broken.items() if offenders]
