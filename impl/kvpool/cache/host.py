"""The host tier: a second tree over pools in host memory, and copies between the two.

A copy is the same in both directions. It locks what it reads and where it will be attached, and
keeps the pages that it writes to itself until it is acknowledged, so nothing can match them early.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvpool.arguments import as_count
from kvpool.base import Allocator
from kvpool.cache.insert import insert
from kvpool.cache.keys import Keys
from kvpool.cache.lock import Lock
from kvpool.cache.node import Node
from kvpool.cache.pools import Pools
from kvpool.cache.request import Stretch
from kvpool.cache.results import CachedRun, PerPool, Sizes
from kvpool.cache.tokens import Tokens, as_tokens
from kvpool.cache.tree import Tree
from kvpool.hybrid import HybridAllocator
from kvpool.pages import join


class Tier(NamedTuple):
    tree: Tree
    pools: Pools
    allocator: Allocator


@dataclass(eq=False)
class Copy:
    """Copy each source slot's K and V to the matching target slot, then acknowledge it.

    Sources are on the device of the tier that is read, and targets on the other's.
    """

    to_host: bool
    tokens: list[int]
    """The prefix that the target tier will have."""
    full_source: Tensor
    full_target: Tensor
    swa_source: Tensor
    swa_target: Tensor
    _keys: Tokens = field(repr=False)
    _peer_spans: list[range] = field(repr=False)
    _source_lock: Lock = field(repr=False)
    _target_lock: Lock = field(repr=False)
    _demotes_from: int | None = field(default=None, repr=False)


class HostTier:
    """`RadixCache.host`. A call that starts a copy returns None if it has no need or no room."""

    def __init__(self, device: Tier, host: Tier, keys: Keys) -> None:
        self.allocator = host.allocator
        self.copies: list[Copy] = []
        self._device, self._host, self._keys = device, host, keys

    def match_length(self, prompt: Iterable[int]) -> int:
        """Return how much of `prompt` the host has. Changes nothing."""
        keys = self._keys_of(prompt)
        return self._host.tree.match(keys, len(keys) - 1)[1]

    def back_up(self, tokens: Iterable[int]) -> Copy | None:
        """Write-through: copy the longest usable prefix of `tokens` that is on the device."""
        keys, tree = self._keys_of(tokens), self._device.tree
        return self._start(keys, tree.cut(*tree.match(keys, len(keys))), to_host=True)

    def write_back(self) -> Copy | None:
        """Move the leaf that would be evicted next. It leaves the device once the host has it."""
        tree = self._device.tree
        if not tree.full.evictable:
            return None
        leaf = tree.full.oldest()
        start, keys = leaf.start, tree.keys_to(leaf)
        if copy := self._start(keys, leaf, to_host=True):
            copy._demotes_from = start
        elif self._host.tree.common(keys, len(keys))[1] == len(keys):
            self._demote(leaf, start)
        return copy

    def load_back(self, prompt: Iterable[int]) -> Copy | None:
        """Bring back the host's match of `prompt`, if that is longer than the device's."""
        keys = self._keys_of(prompt)
        self._device.pools.check_no_group("load_back")
        node, length = self._host.tree.match(keys, len(keys) - 1)
        if length <= self._device.tree.match(keys, len(keys) - 1)[1]:
            return None
        return self._start(keys, self._host.tree.cut(node, length), to_host=False)

    def acknowledge(self, copy: Copy) -> None:
        """The data has arrived: cache it, and drop the copy's locks. Any order will do."""
        if copy not in self.copies:
            raise ValueError("the copy has already been acknowledged, or is not this cache's")
        self.copies.remove(copy)
        target = self._host if copy.to_host else self._device
        anchor, source_node = copy._target_lock.node, copy._source_lock.node
        # Whatever has been cached there meanwhile stays, and our copy of it is freed.
        stretch = Stretch(anchor.end, source_node.end, has_peers=not target.pools.hybrid)
        slots = copy.full_target.int()
        last = insert(target.tree, anchor, copy._keys, slots, [stretch], row_start=anchor.end).last
        _pair(target, last, copy._peer_spans, copy.swa_target)
        target.tree.actions.drain()
        copy._target_lock.move_to(last)
        copy._target_lock.release()
        copy._source_lock.release()
        if copy._demotes_from is not None:
            self._demote(source_node, copy._demotes_from)

    def evict(self, full_tokens: int = 0, swa_tokens: int = 0) -> PerPool:
        """Free at least that much of each host pool, or all that is unlocked."""
        amounts = as_count("full_tokens", full_tokens), as_count("swa_tokens", swa_tokens)
        return _evict(self._host, PerPool(*amounts))

    def sizes(self) -> Sizes:
        tree = self._host.tree
        return Sizes(self._host.pools.available(), tree.evictable(), tree.protected())

    def cached_runs(self) -> Iterator[CachedRun]:
        return self._host.tree.runs(self._keys)

    def _keys_of(self, tokens: Iterable[int]) -> Tokens:
        self._keys.check(checked := as_tokens("tokens", tokens))
        return self._keys.of(checked)

    def _start(self, keys: Tokens, node: Node, *, to_host: bool) -> Copy | None:
        """Copy the full slots up to `node`, and the peers of its window, that the target lacks."""
        source, target = (self._device, self._host) if to_host else (self._host, self._device)
        source_lock, target_lock = Lock(source.tree), Lock(target.tree)
        source_lock.move_to(node)
        target_lock.move_to(anchor := target.tree.cut(*target.tree.common(keys, node.end)))
        spans = _without(source_lock.live_spans(), target_lock.live_spans())
        demand = PerPool(node.end - anchor.end, sum(map(len, spans)))
        if not any(demand) or not target.pools.can_cover(demand, target.tree.evictable()):
            target_lock.release()
            source_lock.release()
            return None

        _evict(target, target.pools.shortfall(demand))
        full_target, swa_target = _allocate_apart(target.allocator, demand)
        full_source = source.tree.slots_in(node, range(anchor.end, node.end)).long()
        swa_source = full_source[:0]
        if spans:
            assert isinstance(source.allocator, HybridAllocator)
            paired = join([source.tree.slots_in(node, span) for span in spans])
            swa_source = source.allocator.translate_loc_from_full_to_swa(paired)
        tokens = self._keys.tokens_of(keys[: node.end], 0)
        slots = full_source, full_target, swa_source, swa_target
        self.copies.append(Copy(to_host, tokens, *slots, keys, spans, source_lock, target_lock))
        return self.copies[-1]

    def _demote(self, node: Node, start: int) -> None:
        """Unless it has found a use since the copy began."""
        tree = self._device.tree
        while node.end > start and not node.children and not node.full.lock_count:
            tree.remove_leaf(node)
            node = node.parent
        tree.actions.drain()


def _evict(tier: Tier, amounts: PerPool) -> PerPool:
    freed = tier.tree.evict(amounts)
    tier.tree.actions.drain()
    return freed


def _allocate_apart(allocator: Allocator, demand: PerPool) -> tuple[Tensor, Tensor]:
    """Room has been made in both pools."""
    if isinstance(allocator, HybridAllocator):
        full = allocator.full_attn_allocator.alloc(demand.full)
        swa = allocator.swa_attn_allocator.alloc(demand.swa)
    else:
        full, swa = allocator.alloc(demand.full), allocator.alloc(0)
    assert full is not None
    assert swa is not None
    return full, swa


def _pair(tier: Tier, last: Node, spans: list[range], peers: Tensor) -> None:
    """Give `peers` to the tombstones in `spans`, and free those that are no longer needed."""
    tree, allocator = tier.tree, tier.allocator
    for span in spans:
        assert isinstance(allocator, HybridAllocator)
        for node in tree.isolate(last, span):
            own, peers = peers[: node.end - node.start], peers[node.end - node.start :]
            if tree.is_live(node):
                allocator.swa_attn_allocator.free_segment(own, start_pos=node.start)
            else:
                allocator.set_full_to_swa_mapping(node.slots, own)
                tree.swa.add(node.swa)


def _without(spans: list[range], holes: list[range]) -> list[range]:
    """Both ascend."""
    for hole in holes:
        parts = (
            part
            for span in spans
            for part in (
                range(span.start, min(span.stop, hole.start)),
                range(max(span.start, hole.stop), span.stop),
            )
        )
        spans = [part for part in parts if part]
    return spans
