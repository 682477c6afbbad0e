"""What is true of a cache between two commands, and the questions it answers."""

from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby

from kvoracle.allocator import AllocatorOracle
from kvoracle.cache import commands as c
from kvoracle.cache.snapshot import CachedPage, Row
from kvoracle.commands import Command
from kvoracle.geometry import Geometry


class SwaLock(Enum):
    HELD = auto()
    RELEASED = auto()
    EITHER = auto()  # A preallocation may drop it.


@dataclass
class Request:
    tokens: bytes  # The prompt, then the output.
    prompt_length: int
    shield: int  # It attends to the positions below this, wherever its window is.
    branch: int = 0  # Where its prompt left the cached pages, if its match fell short of that.
    started: bool = False  # It has been given slots of its own.
    drafted: int = 0  # Slots are reserved up to here.
    swa_lock: SwaLock = SwaLock.HELD
    row: Row = field(default=Row((), 0, 0, 0))

    @property
    def prompt_left(self) -> int:
        return max(0, self.prompt_length - self.row.committed)


class CacheState:
    def __init__(self, geometry: Geometry, caches_prefixes: bool = True) -> None:
        self.geometry = geometry
        self.page_size = geometry.page_size
        self.caches_prefixes = caches_prefixes
        self.pools = AllocatorOracle(geometry)
        self.requests: dict[str, Request] = {}
        self.retracted: dict[str, Request] = {}
        self.table: dict[bytes, CachedPage] = {}  # By the tokens up to each page's end.

    @property
    def in_group(self) -> bool:
        return self.pools.in_group

    def path(self, tokens: bytes, stop: int, start: int = 0) -> list[bytes]:
        """The keys of the whole pages below `stop` that reach past `start`."""
        size = self.page_size
        return [tokens[:end] for end in range(max(0, start) // size * size + size, stop + 1, size)]

    def peerless(self, row: Row) -> range:
        """The request's own positions whose peers are gone. The floor says nothing of the rest."""
        shield = self.geometry.pages_for(row.shield) * self.page_size
        return range(max(row.protected, shield), row.floor)

    def is_valid_match(self, tokens: bytes, length: int) -> bool:
        """All of it is cached, and its last window is live."""
        if length % self.page_size or any(k not in self.table for k in self.path(tokens, length)):
            return False
        window = self.path(tokens, length, length - self.geometry.window)
        return not self.geometry.hybrid or all(self.table[key].live for key in window)

    def longest_match(self, tokens: bytes) -> int:
        """The last token is always computed, for its logits."""
        lengths = range(0, len(tokens), self.page_size)
        return next(length for length in reversed(lengths) if self.is_valid_match(tokens, length))

    def lengths_after(self, command: Command) -> dict[str, int]:
        """How far an allocation must take each of its requests."""
        if not isinstance(command, c.Allocation):
            return {}
        requests = {name: self.requests[name] for name in c.requests_of(command)}
        if isinstance(command, c.Prefill):
            more = {name: min(count, requests[name].prompt_left) for name, count in command.batch}
        elif isinstance(command, c.Preallocate):
            more = {name: request.prompt_left for name, request in requests.items()}
        else:
            more = dict.fromkeys(requests, command.drafts if isinstance(command, c.Reserve) else 1)
        return {name: request.row.committed + more[name] for name, request in requests.items()}

    def demand(self, command: Command) -> int:
        """The most new pages that a command can need, of each pool."""
        pages_for, after = self.geometry.pages_for, self.lengths_after(command)
        if isinstance(command, c.Preallocate):  # It may give up its match.
            return pages_for(after[command.request])
        if isinstance(command, c.Reserve):  # It may reserve twice over, for the step after.
            after = {name: length + command.drafts for name, length in after.items()}
        held = {name: len(self.requests[name].row.slots) for name in after}
        return sum(max(0, pages_for(after[name]) - pages_for(held[name])) for name in after)

    def evictable(self) -> tuple[int, int]:
        """Unlocked cached pages, of the full pool and of the SWA pool."""
        pages = self.table.values()
        return sum(not p.full_locked for p in pages), sum(
            p.live and not p.swa_locked for p in pages
        )

    def fits(self, command: Command) -> bool:
        """With all the eviction that the locks allow."""
        full, swa = self.evictable()
        room = min(self.pools.full.free_count() + full, self.pools.swa.free_count() + swa)
        return self.demand(command) <= room


def describe(tokens: bytes) -> str:
    """As a trace spells them."""
    return " ".join(f"{token}*{len(list(same))}" for token, same in groupby(tokens)) or "nothing"
