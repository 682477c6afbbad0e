"""Allocator work that a walk of the tree or of a row leaves for the next barrier.

An action has its slots and its kind from the moment it is emitted, because by the barrier its node
may have been split, revived or given other slots.
"""

from enum import Enum
from typing import NamedTuple

from torch import Tensor

from kvpool.base import Allocator
from kvpool.hybrid import HybridAllocator
from kvpool.pages import join
from kvpool.pure_swa import PureSWAAllocator


class Kind(Enum):
    BOTH = "both"
    FULL_ONLY = "full only"
    SWA_ONLY = "SWA only"


class Free(NamedTuple):
    kind: Kind
    slots: Tensor
    start: int


class PeerMove(NamedTuple):
    source: Tensor
    target: Tensor


class Actions:
    """Slots may be views of a row, so drain before writing to that row.

    Draining opens no free group and goes only through the allocator's frees, so a caller's open
    group defers all of it.
    """

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._moves: list[PeerMove] = []
        self._frees: list[Free] = []

    def free(self, kind: Kind, slots: Tensor, start: int) -> None:
        """Release the pages of a stretch that starts on a page boundary, at position `start`."""
        self._frees.append(Free(kind, slots, start))

    def move_peers(self, source: Tensor, target: Tensor) -> None:
        """Give the peers of `source` to `target`, which has none."""
        self._moves.append(PeerMove(source, target))

    def drain(self) -> None:
        moves, self._moves = self._moves, []
        frees, self._frees = self._frees, []
        # Moves go first: a source is then freed full-only, which needs its peers gone.
        if moves:
            self._apply_moves(moves)
        if frees:
            self._apply_frees(frees)

    def _apply_moves(self, moves: list[PeerMove]) -> None:
        allocator = self._allocator
        assert isinstance(allocator, HybridAllocator)
        source = join([move.source for move in moves])
        peers = allocator.translate_loc_from_full_to_swa(source)
        allocator.set_full_to_swa_mapping(join([move.target for move in moves]), peers)
        allocator.clear_full_to_swa_mapping(source)

    def _apply_frees(self, frees: list[Free]) -> None:
        allocator = self._allocator
        for free in frees:
            if free.kind is Kind.SWA_ONLY:
                assert isinstance(allocator, HybridAllocator | PureSWAAllocator)
                allocator.free_swa_segment(free.slots, start_pos=free.start)
        if segments := self._segments(frees, Kind.FULL_ONLY):
            allocator.free_full_segments(segments)
        if segments := self._segments(frees, Kind.BOTH):
            allocator.free_segments(segments)

    def _segments(self, frees: list[Free], kind: Kind) -> list[tuple[Tensor, int]]:
        """Line up the frees of one kind for a single call, which wants ascending positions.

        Those of different branches overlap, so they are moved up, by whole pages.
        """
        page_size = self._allocator.page_size
        segments, end = [], 0
        for free in frees:
            if free.kind is kind:
                start = max(free.start, end + -end % page_size)
                segments.append((free.slots, start))
                end = start + free.slots.shape[0]
        return segments
