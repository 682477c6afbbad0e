"""What one command obliges or allows a cache to do. Judges read this, and know no command.

Whatever an effect does not mention must stay as it was, except that a cache may always evict what
is unlocked.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from kvoracle.cache.state import Request


class Protected(Enum):
    """Which way a row's protected length may move."""

    STAYS = auto()
    MAY_RISE = auto()
    MAY_MOVE = auto()


class RowChange(NamedTuple):
    committed: int  # The length that the row must have.
    filled: range = range(0)  # The positions that get slots, or data.
    first_query: int | None = None  # Attention runs from here on. Unless given, for the last token.
    protected: Protected = Protected.STAYS
    most_slots: int | None = None
    refills: bool = False  # Write data from the protected length on, and not only in `filled`.


class Insert(NamedTuple):
    """A request whose computed tokens should now be cached."""

    request: Request
    own_from: int  # Its protected length before the insert.


class Eviction(NamedTuple):
    """The tokens to free in each pool of one tier."""

    full: int
    swa: int = 0


@dataclass
class Effect:
    rows: dict[str, RowChange] = field(default_factory=dict)  # By request.
    refused: bool = False
    unlocks: bool = False  # It may drop SWA locks, and so free peers that were locked.
    inserts: list[Insert] = field(default_factory=list)
    eviction: Eviction | None = None
    # The rest are for a host tier.
    host_eviction: Eviction | None = None
    copy: str | None = None  # The one that it may start, or must end.
    copy_is_due: bool = False  # There is need and room to start it.
    demotes: bool = False  # The copy's pages are to leave the device once the host has them.
    keeps_data: bool = False  # Whatever leaves the device must be on the host.
    evicts_nothing: bool = False
