"""What a target builds for the cache layer: a cache that a scheduler's commands can drive."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from kvcheck.layers.allocator.engine import AllocatorEngine
from kvoracle import AllocatorSnapshot
from kvoracle.cache.snapshot import Answers, CachedPage, Copy, CopyPolicy, Row


class HostActivity(NamedTuple):
    """While it stays the same, so does what the host holds."""

    sizes: Mapping[str, int]
    copies: Mapping[str, Copy]
    awaited: tuple[Copy, ...] = ()


class CacheEngine(ABC):
    """A thin adapter that holds no expectations.

    Its commands are those of `protocol.Cache`, with these differences, since it shows slots where
    the protocol shows pages:

    - Tokens are bytes, and `admit` is also told whether the prompt is shielded.
    - `prefill` and `decode` return the slots to write, or None to refuse.
    - Each command of the host tier is a method too, with the command's fields as its arguments.

    The readers run outside the sync watch, and change nothing.
    """

    allocator: AllocatorEngine
    """The allocator underneath. The checker can wrap its frees, to judge each of the cache's."""

    operations: Mapping[str, str]
    """The commands that it offers, by their verbs, each with the engine's own method."""

    caches_prefixes = True
    """False for a chunk cache, of which no reuse is expected."""

    judges_frees = True
    """False where the allocator does not have SGLang's method names."""

    copy_policy = CopyPolicy()

    def why_not(self, command: str, requests: Sequence[str]) -> str | None:
        """Why this engine's own scheduler never gives that command for those requests now."""
        return None

    def method(self, name: str) -> Callable[..., Any]:
        """The one that carries out a command."""
        method: Callable[..., Any] = getattr(self, name)
        return method

    def answers(self, unnamed: Container[str]) -> Answers:
        """A reader: what it told beside the last result. Nothing need be asked of the `unnamed`."""
        return Answers()

    def pages_along(self, tokens: bytes) -> Sequence[CachedPage] | None:
        """A reader: at least those that are a prefix of the tokens, where that is quicker."""
        return None

    def host_activity(self) -> HostActivity | None:
        """A reader, called once after each command. None with no host tier."""
        return None

    def host_contents(self, whole: bool) -> tuple[AllocatorSnapshot, Sequence[CachedPage]]:
        """A reader. The mapping is judged only if `whole`."""
        raise NotImplementedError

    def free_group_begin(self) -> None:
        self.allocator.allocator.free_group_begin()

    def free_group_end(self) -> None:
        self.allocator.allocator.free_group_end()

    def fingerprint(self) -> Hashable:
        """State that no snapshot shows, such as recency. It names no page."""
        return ()

    @abstractmethod
    def cached_pages(self) -> Sequence[CachedPage]:
        """In any order."""

    @abstractmethod
    def rows(self, known: Mapping[str, Row]) -> Mapping[str, Row]:
        """Of every request that is admitted and not released. A `known` one need not be read."""

    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """As the engine reports them: see `CacheSnapshot.sizes`."""
