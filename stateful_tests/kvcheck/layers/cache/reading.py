"""Turns an engine's rows and nodes into the oracle's terms. Most stay as they were last read."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from kvcheck.layers.allocator.engine import on_host
from kvoracle.cache.snapshot import CachedPage


class RowReader:
    """A row mostly just grows, and numpy compares its slots far quicker than it lists them."""

    def __init__(self) -> None:
        self._packed = b""
        self._slots: list[int] = []

    def __call__(self, row: Tensor) -> list[int]:
        entries = on_host(row)
        packed = entries.tobytes()
        kept = self._slots if packed.startswith(self._packed) else []
        self._packed, self._slots = packed, [*kept, *entries[len(kept) :].tolist()]
        return self._slots


class _Packed(bytes):
    """Comparing them is far quicker than hashing them."""

    def __hash__(self) -> int:
        return hash(self[:8])


_recent: dict[tuple[object, ...], Sequence[CachedPage]] = {}
_older = dict(_recent)


def forget_old_nodes() -> None:
    """Those that have not been read since the call before. Call it before each whole reading."""
    global _recent, _older
    _recent, _older = {}, _recent


def pages_of_node(
    prefix: bytes,
    slots: ArrayLike,
    page_size: int,
    *,
    live: bool,
    full_locked: bool,
    swa_locked: bool,
    peers: ArrayLike = (),
) -> Sequence[CachedPage]:
    """`prefix` runs from the root to the node's end. A host may have its peers alone."""
    arrays = [np.ascontiguousarray(each, np.int64) for each in (slots, peers)]
    flags = live, full_locked, swa_locked
    key = *map(_Packed, arrays), _Packed(prefix), page_size, *flags
    if (pages := _recent.get(key) or _older.get(key)) is None:
        own, its_peers = (each.tolist() for each in arrays)
        length = max(len(own), len(its_peers))
        start, firsts = len(prefix) - length, range(0, length, page_size)
        pages = [
            CachedPage(prefix[: start + part.stop], own[part], *flags, its_peers[part] or None)
            for part in (slice(first, first + page_size) for first in firsts)
        ]
    _recent[key] = pages
    return pages
