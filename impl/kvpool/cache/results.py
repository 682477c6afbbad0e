"""What a cache's methods return."""

from typing import NamedTuple

from torch import Tensor


class PerPool(NamedTuple):
    """A number of slots in each pool. On an all-SWA model, both describe the one pool."""

    full: int
    swa: int


class Sizes(NamedTuple):
    """In slots. What these three leave of a pool is the requests' own, or pending in a group."""

    available: PerPool
    evictable: PerPool
    protected: PerPool


class Preallocation(NamedTuple):
    slots: Tensor
    """The full slots of the positions from `start` to the end of the prompt."""
    start: int
    swa_start: int
    """Only the positions from here on have peers to write to. At least `start`."""


class CachedRun(NamedTuple):
    """Whole cached pages in one state. They continue the last run before that ends at `start`."""

    start: int
    tokens: list[int]
    """With bigram keys, those from `start` + 1 on, and in a run that starts at 0 the first too."""
    slots: Tensor
    live: bool
    full_locked: bool
    swa_locked: bool
