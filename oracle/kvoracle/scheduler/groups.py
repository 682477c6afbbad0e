"""A model's KV cache: groups of layers that attend alike, each kept in a pool of pages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple


class Pool(NamedTuple):
    """Page p has the slots from p * page_size on. To the oracle, page 0 is padding."""

    label: str
    pages: int
    page_size: int

    @property
    def slot_count(self) -> int:
        return self.pages * self.page_size


@dataclass(frozen=True)
class Group:
    kind: ClassVar[str]
    pool: Pool  # Several groups may share one.


@dataclass(frozen=True)
class Attention(Group, ABC):
    # The tokens in one of its pages, where that is fewer than the page has slots.
    block_size: int | None = field(default=None, kw_only=True)

    @property
    def page_tokens(self) -> int:
        return self.block_size or self.pool.page_size

    @abstractmethod
    def first_read(self, position: int) -> int:
        """A query at `position` reads the keys from this one up to its own."""


@dataclass(frozen=True)
class FullAttention(Attention):
    kind = "full attention"

    def first_read(self, position: int) -> int:
        return 0


@dataclass(frozen=True)
class SlidingWindow(Attention):
    kind = "sliding window"
    keys: int  # That a query reads, its own included.

    def first_read(self, position: int) -> int:
        return max(0, position + 1 - self.keys)


@dataclass(frozen=True)
class ChunkedLocal(Attention):
    kind = "chunked-local attention"
    chunk: int

    def first_read(self, position: int) -> int:
        return position - position % self.chunk


@dataclass(frozen=True)
class Recurrent(Group):
    """A slot holds the state after a whole prefix, and a step goes on from there."""

    kind = "recurrent state"


@dataclass(frozen=True)
class DraftLayer(Group):
    """A drafter's own full attention. Its KV at a position depends on the next token too."""

    kind = "draft layer"
