"""The host's record of one request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvpool.cache.tokens import Tokens


class Stretch(NamedTuple):
    start: int
    end: int
    has_peers: bool


@dataclass(eq=False, slots=True)
class Request:
    """Made by `Cache.admit`. Callers read it, and only the cache writes it.

    [0, protected)          the tree's, and locked
    [protected, allocated)  its own, with peers except in [hole_start, floor)
    [committed, allocated)  reserved for drafts
    """

    row: int
    tokens: Tokens = field(repr=False)
    """The prompt, then each committed output token."""
    prompt_length: int
    shield: int
    """The prompt length rounded up to a page if the request is shielded, or else 0."""
    matched: int = 0
    """How much of the prompt admission found cached."""
    protected: int = 0
    committed: int = 0
    allocated: int = 0
    floor: int = 0
    swa_unlocked: bool = False
    running: bool = True
    turn_start: int = 0
    """The committed length at the last `resume`, or 0 if there is no turn to abort."""
    queries_in_flight: list[int] = field(default_factory=list, repr=False)
    """The first position that each of its unretired steps computes, the oldest first."""
    inserts_on_leaving: bool = field(default=False, repr=False)

    @property
    def frontier(self) -> int:
        """The lowest position whose window is still to be read."""
        return self.queries_in_flight[0] if self.queries_in_flight else self.committed

    @property
    def prompt_left(self) -> int:
        """How many prompt tokens are still to be prefilled."""
        return max(0, self.prompt_length - self.committed)

    @property
    def hole_start(self) -> int:
        """The lowest position whose peer window eviction may take."""
        return max(self.protected, self.shield)

    def own_stretches(self, end: int) -> list[Stretch]:
        """Cut [protected, end) where the peers stop and start again. No stretch is empty."""
        hole_start, hole_end = min(self.hole_start, end), min(self.floor, end)
        if hole_start < hole_end:
            stretches = [
                Stretch(self.protected, hole_start, True),
                Stretch(hole_start, hole_end, False),
                Stretch(hole_end, end, True),
            ]
        else:
            stretches = [Stretch(self.protected, end, True)]
        return [stretch for stretch in stretches if stretch.start < stretch.end]
