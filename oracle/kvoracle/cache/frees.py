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
    named = np.asarray(slots, np.int64)
    pages = named // size
    is_not_held = (pages <= 0) | (pages > geometry.pages)
    # An SWA-only free uses a full slot just to find its peer, so that slot may have gone first.
    if not (geometry.hybrid and kind.side is Side.SWA):
        is_free = np.zeros(geometry.pages + 2, bool)
        is_free.put(before.free, True, mode="clip")
        is_not_held |= is_free.take(pages, mode="clip")
    broken = {PAGE_HELD: is_not_held}
    if geometry.hybrid and not is_not_held.any():
        if kind.side is Side.FULL:
            by_page = mapping[: len(mapping) // size * size].reshape(-1, size)
            distinct, index = np.unique(pages, return_inverse=True)
            broken[PEER_RELEASED] = np.count_nonzero(by_page[distinct], axis=1)[index] > 0
        elif kind.shape is not Shape.SET or size == 1:
            broken[PEER_MAPPED] = mapping[named] <= 0
    return [(contract, named[where].tolist()) for contract, where in broken.items() if where.any()]
