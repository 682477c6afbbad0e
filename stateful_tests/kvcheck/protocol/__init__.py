"""What to implement so that kvcheck can drive an engine with an API of its own.

An adapter performs each command and shows the engine's state. It holds no expectations. It speaks
in whole pages, of which each pool has `pages` or `swa_pages`, numbered from `Engine.first_page`.

Commands are given only when they are legal, and run under the sync watch. Readers run outside it,
and must change nothing. A method that is not abstract may be left out, and is reported as not
checked. The scheduler layer's protocol is in `kvcheck.protocol.scheduler`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

from kvcheck.protocol.scheduler import Scheduler
from kvoracle.properties import AllocLayout

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "Allocator",
    "Cache",
    "CachedRun",
    "Engine",
    "Pools",
    "Row",
    "Scheduler",
    "Spec",
    "whole_pages",
]

Numbers: TypeAlias = "Iterable[int] | Tensor"  # A tensor is read only once the watch is off.


@dataclass(frozen=True)
class Spec:
    """The engine to build. Most are tiny, and a new one is built for each sequence."""

    variant: str  # "hybrid" has two pools. "single" has no window, and "pure-swa" nothing else.
    page_size: int
    pages: int
    swa_pages: int  # 0 with one pool.
    window: int  # In tokens. 0 for an allocator, and for the single variant.
    row_count: int  # The most requests at once.
    row_length: int  # The most tokens in one.
    features: frozenset[str]  # Those of the engine's features that are on.
    options: Mapping[str, str]  # With the settings that the sequence has drawn.
    place: Callable[[Sequence[int]], "Tensor"]  # To int64 on the device, unseen by the watch.
    device: str = "cuda"  # Emulated where there is no GPU.


class Pools(NamedTuple):
    free: Numbers  # The free list of the full pool, or of the only one. Keep any duplicates.
    swa_free: Numbers = ()
    peers: Mapping[int, int] = {}  # Each full page that maps to an SWA page, be it free or not.


class Row(NamedTuple):
    """A request from admission to release. Until its first prefill it is just its match."""

    pages: Numbers  # In order of position.
    committed: int  # Tokens that have been computed or matched.
    protected: int  # The cache owns the tokens below this, and the request the rest.
    floor: int = 0  # The peers of the request's own tokens below this are gone.


class CachedRun(NamedTuple):
    """Cached pages that stand alike, such as a node of a tree."""

    tokens: Numbers  # From position 0 to the end of the last page. With bigram keys, one more.
    pages: Numbers
    locked: bool
    swa_locked: bool = False  # These two count only in a hybrid.
    live: bool = True  # False for a tombstone: the cache counts its peers as gone.


class Allocator(ABC):
    """Frees name distinct pages that are held, and in a hybrid all with peers or all without."""

    @abstractmethod
    def pools(self) -> Pools:
        """A reader."""

    @abstractmethod
    def alloc(self, page_count: int) -> "Numbers | None":
        """That many pages, in a hybrid each with a new peer. None refuses, and changes nothing."""

    @abstractmethod
    def free(self, pages: list[int]) -> None:
        """Give them back, with their peers."""

    def free_swa(self, pages: list[int]) -> None:
        """Give back their peers alone."""
        raise NotImplementedError

    def free_full(self, pages: list[int]) -> None:
        """Give back pages that have no peers."""
        raise NotImplementedError

    def alloc_full(self, page_count: int) -> "Numbers | None":
        """As `alloc`, without peers."""
        raise NotImplementedError

    def pair(self, pages: list[int]) -> "Numbers | None":
        """Give new peers to pages that have none. Returns the SWA pages, or None to refuse."""
        raise NotImplementedError

    def move_peers(self, source: list[int], target: list[int]) -> None:
        """Hand the peers of `source` to `target`, which has none."""
        raise NotImplementedError

    def free_group_begin(self) -> None:
        """Until the group ends, what is freed is unmapped at once but not yet free."""
        raise NotImplementedError

    def free_group_end(self) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        """Go back to the initial state, even inside a group."""
        raise NotImplementedError

    def available_pages(self) -> int:
        """The most that `alloc` would grant."""
        raise NotImplementedError


class Cache(ABC):
    """Request rows and cached prefixes. Requests are known by name, and tokens are 0 to 255.

    A command that allocates evicts as it sees fit, and returns False if a pool is still short.
    """

    caches_prefixes = True  # If not, no reuse is expected.

    @abstractmethod
    def pools(self) -> Pools:
        """A reader."""

    @abstractmethod
    def rows(self) -> Mapping[str, Row]:
        """A reader: every request that is admitted and not released."""

    @abstractmethod
    def cached(self) -> Iterable[CachedRun]:
        """A reader: all that is cached, in any order."""

    def sizes(self) -> Mapping[str, int]:
        """A reader: in tokens, any of {full, swa}_{available, evictable, protected}."""
        return {}

    def why_not(self, command: str, requests: Sequence[str]) -> str | None:
        """Why the engine's own scheduler never calls that method for those requests now."""
        return None

    @abstractmethod
    def admit(self, request: str, prompt: list[int]) -> None:
        """Match all but the last token, and lock the match."""

    @abstractmethod
    def prefill(self, batch: Sequence[tuple[str, int]]) -> bool:
        """Allocate for that many more prompt tokens of each request, and commit them."""

    @abstractmethod
    def decode(self, batch: Sequence[tuple[str, int]]) -> bool:
        """Append that token to each request, and commit it."""

    @abstractmethod
    def finish(self, request: str) -> None:
        """Cache what it has committed, and release it."""

    @abstractmethod
    def abort(self, request: str) -> None:
        """Release it, caching or not. It may have been admitted and no more."""

    def checkpoint(self, request: str) -> None:
        """Cache what an unfinished request has committed."""
        raise NotImplementedError

    def retract(self, request: str) -> None:
        """Release it. It may be admitted again, with its output appended to its prompt."""
        raise NotImplementedError

    def evict(self, full_tokens: int, swa_tokens: int) -> None:
        """Free that many cached tokens of each pool, or all that are unlocked."""
        raise NotImplementedError

    def flush(self) -> None:
        """Drop all that is cached. No request is running."""
        raise NotImplementedError

    def free_group_begin(self) -> None:
        """As for an allocator. Nothing is allocated or evicted inside a group."""
        raise NotImplementedError

    def free_group_end(self) -> None:
        raise NotImplementedError

    def preallocate(self, request: str) -> bool:
        """Allocate all of a newly admitted prompt, with peers for its tail only."""
        raise NotImplementedError

    def reserve(self, requests: Sequence[str], token_count: int) -> bool:
        """Allocate at least that far past each committed length, for drafts."""
        raise NotImplementedError

    def commit(self, request: str, tokens: list[int]) -> None:
        """Accept drafted tokens into reserved slots."""
        raise NotImplementedError

    def unlock_swa(self, request: str) -> None:
        """Drop the SWA half of its lock, now that its window has left the cached prefix."""
        raise NotImplementedError

    def retire(self) -> None:
        """With overlap: the oldest prefill, decode or reservation has run."""
        raise NotImplementedError

    def resume(self, request: str, prompt: list[int]) -> None:
        """With streaming: begin another turn in the same row, with that much more to prefill."""
        raise NotImplementedError

    def trim(self, request: str) -> None:
        """With streaming: give back the pages past its committed length."""
        raise NotImplementedError

    def abort_turn(self, request: str) -> None:
        """With streaming: go back to the last `resume`, or else release it as `retract` does."""
        raise NotImplementedError


class Engine:
    """A target: `kvcheck run package.module:Subclass`. It is made once, with no arguments."""

    name: ClassVar[str] = ""  # The same for every release. Unless given, the target as it is typed.
    first_page: ClassVar[int] = 0  # 1 where page 0 is padding.
    page_sizes: ClassVar[Sequence[int]] = (1, 2, 3, 4, 16)  # Searched unless others are asked for.
    features: ClassVar[Sequence[str]] = ()  # Of its cache: "bigram", "overlap", "streaming".
    allocator_options: ClassVar[Mapping[str, Sequence[str]]] = {}  # Each value is searched.
    cache_options: ClassVar[Mapping[str, Sequence[str]]] = {}
    scheduler_options: ClassVar[Mapping[str, Sequence[str]]] = {}
    # Any of "overlap", "priority", "mamba", "speculation", "streaming", "host" and "transfer".
    scheduler_features: ClassVar[Sequence[str]] = ()
    # Half of the sequences leave each out, and the others draw one of its values.
    scheduler_settings: ClassVar[Mapping[str, Sequence[str]]] = {}

    def allocator(self, spec: Spec) -> Allocator | None:
        """A new, empty one. None if there is none of that variant or page size."""
        return None

    def cache(self, spec: Spec) -> Cache | None:
        """Likewise."""
        return None

    def scheduler(self, spec: Spec) -> Scheduler | None:
        """Likewise. Raise `StartUpRefused` for sizes or settings that the engine refuses."""
        return None

    def weight(self, layer: str, spec: Spec) -> float:
        """Its share of the search, from 0.1 to 1, by variant, page size and options alone."""
        return 1.0

    def details(self) -> Mapping[str, str]:
        """For the report: what a reader must know to judge what was really run."""
        return {}


def whole_pages(slots: Sequence[int], page_size: int, first_slot: int = 0) -> list[int]:
    """For a reader of an engine that counts in slots. `first_slot` begins page 0.

    Slots that do not make up whole pages, in order, are a finding.
    """
    pages = [(slot - first_slot) // page_size for slot in slots[::page_size]]
    expected = [first_slot + page * page_size + i for page in pages for i in range(page_size)]
    if list(slots) != expected:
        raise AllocLayout([("slots", f"whole pages of {page_size}", list(slots))])
    return pages
