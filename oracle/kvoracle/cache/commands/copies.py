"""Copies between the device and the host tier.

- A cache may decline to start a copy. That is waste if there is need and room, and it must then
  have evicted nothing.
- A copy is in flight until it is acknowledged.
- `CopyPolicy` lists the liberties that a cache may declare.
"""

from dataclasses import dataclass
from typing import ClassVar

from kvoracle.cache.commands.base import CacheCommand, require_tokens
from kvoracle.cache.effect import Effect, Eviction
from kvoracle.cache.snapshot import CacheSnapshot
from kvoracle.cache.state import CacheState
from kvoracle.geometry import Feature
from kvoracle.legality import require
from kvoracle.tokens import Tokens, spell


@dataclass(frozen=True)
class OnCopy(CacheCommand):
    feature: ClassVar[Feature | None] = Feature.HOST
    copy: str

    def require(self, state: CacheState) -> None:
        require(self.copy not in state.copies, f"copy {self.copy} is in flight")


@dataclass(frozen=True)
class CopyOfPrefix(OnCopy):
    tokens: tuple[Tokens, ...]

    def is_due(self, state: CacheState, tokens: bytes) -> bool:
        """Whether there is need for it, and room."""
        raise NotImplementedError

    def require(self, state: CacheState) -> None:
        super().require(state)
        require_tokens(self.tokens, state.geometry.row_length)

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        is_declined = self.copy not in after.copies
        return Effect(
            copy=self.copy,
            copy_is_due=self.is_due(state, spell(self.tokens)),
            evicts_nothing=is_declined and not state.copy_policy.evicts_before_declining,
        )


class BackUp(CopyOfPrefix):
    """Start to copy the device's longest match of all these tokens to the host."""

    verb = "back_up"

    def is_due(self, state: CacheState, tokens: bytes) -> bool:
        host, length = state.host_tier, state.longest_match(tokens, spare=False)
        return not host.is_valid_match(tokens, length) and host.has_room_for(tokens, length, state)


class LoadBack(CopyOfPrefix):
    """Start to copy the host's match of this prompt to the device, if it is the longer."""

    verb = "load_back"
    allowed_in_group = False

    def is_due(self, state: CacheState, tokens: bytes) -> bool:
        length = (host := state.host_tier).longest_match(tokens)
        return length > state.longest_match(tokens) and state.has_room_for(tokens, length, host)


class WriteBack(OnCopy):
    """Move unlocked pages of the cache's choice to the host: they go once the host has them."""

    verb = "write_back"

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        host, leaves = state.host_tier, state.idle_leaves(state.table)
        has_room = all(host.has_room_for(key, state.end_of(key), state) for key in leaves)
        is_due = bool(leaves) and has_room  # For whichever leaf it chooses.
        may_drop = state.copy_policy.drops_without_room and not is_due
        return Effect(copy=self.copy, copy_is_due=is_due, demotes=True, keeps_data=not may_drop)


class Acknowledge(OnCopy):
    """The copy has arrived."""

    verb = "acknowledge"

    def require(self, state: CacheState) -> None:
        require(self.copy in state.copies, f"copy {self.copy} is not in flight")

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        has_nothing_to_place = state.copy_policy.caches_at_start
        return Effect(copy=self.copy, keeps_data=True, evicts_nothing=has_nothing_to_place)


@dataclass(frozen=True)
class EvictHost(CacheCommand):
    """As `evict`, on the host."""

    verb, feature = "evict_host", Feature.HOST
    full: int = 0
    swa: int = 0

    def require(self, state: CacheState) -> None:
        require(not self.swa or state.geometry.hybrid, "there is no SWA pool")

    def apply(self, state: CacheState, after: CacheSnapshot) -> Effect:
        return Effect(host_eviction=Eviction(self.full, self.swa))
