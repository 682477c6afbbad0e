"""What is true of a cache between two commands, and the questions it answers."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from kvoracle.allocator import AllocatorOracle
from kvoracle.cache import commands as c
from kvoracle.cache.snapshot import CachedPage, Copy, Row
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
    turn_start: int = 0  # Where it was last resumed, while that turn can be aborted.
    ending: c.Ending | None = None  # Put off until its steps have retired.

    @property
    def prompt_left(self) -> int:
        return max(0, self.prompt_length - self.row.committed)


class CacheState:
    def __init__(
        self, geometry: Geometry, caches_prefixes: bool = True, is_host: bool = False
    ) -> None:
        self.geometry = geometry
        self.page_size = geometry.page_size
        self.caches_prefixes = caches_prefixes
        self.pools = AllocatorOracle(geometry)
        self.requests: dict[str, Request] = {}
        self.retracted: dict[str, Request] = {}
        self.table: dict[bytes, CachedPage] = {}  # By the tokens up to each page's end.
        self.shift = int(geometry.bigram)  # By how much a page's key is longer than that.
        self.flights: list[dict[str, int]] = []  # Each step's first query, by request.
        self.is_host = is_host
        self.host = CacheState(geometry.host, is_host=True) if geometry.host_pages else None
        self.copies: dict[str, Copy] = {}
        self.one_tree = False
        self.shared: dict[bytes, CachedPage] = {}  # For the host of one tree, the device's table.

    @property
    def in_group(self) -> bool:
        return self.pools.in_group

    def path(self, tokens: bytes, stop: int, start: int = 0) -> list[bytes]:
        """The keys of the whole pages below `stop` that reach past `start`."""
        size = self.page_size
        ends = range(max(0, start) // size * size + size, stop + 1, size)
        return [tokens[: end + self.shift] for end in ends]

    def window_keys(self, tokens: bytes, stop: int) -> list[bytes]:
        """Those whose peers a request of that length reads. With one pool, none."""
        return self.path(tokens, stop, stop - self.geometry.window) if self.geometry.hybrid else []

    def end_of(self, key: bytes) -> int:
        return len(key) - self.shift

    def is_live(self, key: bytes) -> bool:
        return key in self.table and self.table[key].live

    def is_idle_leaf(self, key: bytes) -> bool:
        is_parent = any(other[: -self.page_size] == key for other in self.table)
        return key in self.table and not self.table[key].full_locked and not is_parent

    def holds(self, key: bytes) -> bool:
        """Its full slots."""
        return key in self.shared or (key in self.table and bool(self.table[key].slots))

    def has_peers(self, key: bytes) -> bool:
        return self.is_live(key) or (key in self.shared and self.shared[key].live)

    def peers_of(self, page: CachedPage) -> Sequence[int]:
        return page.peers or self.pools.mapping[list(page.slots)].tolist()

    def first_query_in_flight(self, name: str) -> int | None:
        return next((step[name] for step in self.flights if name in step), None)

    def peerless(self, row: Row) -> range:
        """The request's own positions whose peers are gone. The floor says nothing of the rest."""
        shield = self.geometry.pages_for(row.shield) * self.page_size
        return range(max(row.protected, shield), row.floor)

    def is_valid_match(self, tokens: bytes, length: int) -> bool:
        """All of it is cached, and its last window is live."""
        if length % self.page_size or not all(map(self.holds, self.path(tokens, length))):
            return False
        return all(map(self.has_peers, self.window_keys(tokens, length)))

    def longest_match(self, tokens: bytes, spare: bool = True) -> int:
        """A prompt's last token is always computed, for its logits, and so is to `spare`."""
        lengths = range(0, max(0, self.end_of(tokens) - spare) + 1, self.page_size)
        return next(length for length in reversed(lengths) if self.is_valid_match(tokens, length))

    def has_room_for(self, tokens: bytes, length: int, source: "CacheState") -> bool:
        """For a copy that makes this a valid match, by evicting anything else that is unlocked."""
        path = set(self.path(tokens, length))
        window = self.window_keys(tokens, length)
        copied = filter(source.is_live, path) if window and self.one_tree else window
        absent = sum(key not in self.table or not self.table[key].slots for key in path)
        full, swa = self.evictable(sparing=path)
        return (
            absent <= self.pools.full.free_count() + full
            and sum(not self.is_live(key) for key in copied) <= self.pools.swa.free_count() + swa
        )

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

    def evictable(self, sparing: Container[bytes] = ()) -> tuple[int, int]:
        """Unlocked cached pages, of the full pool and of the SWA pool."""
        pages = [
            p for key, p in self.table.items() if key not in sparing and key not in self.shared
        ]
        return sum(not p.full_locked for p in pages), sum(
            p.live and not p.swa_locked for p in pages
        )

    def stale_pages(self, command: Command) -> int:
        """The batch's own peers that lie well behind their windows, with no step to read them.

        Under overlap a floor lags, and a request could wait for ever on pages that it holds itself.
        """
        size, count = self.page_size, 0
        for name in (
            c.requests_of(command) if self.geometry.overlap and self.geometry.window else ()
        ):
            row = self.requests[name].row
            if self.first_query_in_flight(name) is None:
                needed_from = (
                    row.committed // size - self.geometry.pages_for(self.geometry.window) - 2
                )
                count += max(0, needed_from - max(self.peerless(row).start, row.floor) // size)
        return count

    def fits(self, command: Command) -> bool:
        """With all the eviction that the locks allow."""
        (full, swa), stale = self.evictable(), self.stale_pages(command)
        full_room = self.pools.full.free_count() + full + (0 if self.geometry.hybrid else stale)
        return self.demand(command) <= min(full_room, self.pools.swa.free_count() + swa + stale)


def describe(tokens: bytes) -> str:
    """As a trace spells them."""
    return " ".join(f"{token}*{times}" for token, times in c.stretches(tokens)) or "nothing"
