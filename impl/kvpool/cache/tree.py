"""The radix tree: its shape, matching and eviction. Every walk is a loop, so depth has no limit."""

from array import array
from collections.abc import Iterator

from torch import Tensor

from kvpool.cache.actions import Actions, Kind
from kvpool.cache.keys import Keys
from kvpool.cache.node import Account, Node
from kvpool.cache.results import CachedRun, PerPool
from kvpool.cache.tokens import Tokens, common_length
from kvpool.pages import join


class Tree:
    """`window` is 0 unless peers have a pool of their own. The SWA account then stays empty.

    In the full pool's queue each node is newer than its descendants, because unlocking goes
    upward. So the oldest is always a leaf.
    """

    def __init__(self, page_size: int, window: int, actions: Actions, no_slots: Tensor) -> None:
        self.page_size = page_size
        self.window = window
        self.actions = actions
        self.root = Node(None, array("q"), no_slots)
        self.full = Account(self.root)
        self.swa = Account(self.root)

    def is_live(self, node: Node) -> bool:
        return node.swa.resident or not self.window

    def follow(self, node: Node, tokens: Tokens, end: int) -> tuple[Node, int] | None:
        """Return the child that goes on with tokens[:end], and the position where they part."""
        if node.end + self.page_size > end:
            return None
        child = node.children.get(self._first_page(tokens, node.end))
        if child is None:
            return None
        return child, node.end + common_length(child.key, tokens, node.end, end, self.page_size)

    def match(self, tokens: Tokens, end: int) -> tuple[Node, int]:
        """Return the longest usable prefix of tokens[:end]: its last node and its length."""
        best = self.root, 0
        node, live_from = self.root, 0
        while step := self.follow(node, tokens, end):
            node, length = step
            if not self.is_live(node):
                live_from = length
            elif self._has_live_window(live_from, length):
                best = step
            if length < node.end:
                break
        return best

    def common(self, tokens: Tokens, end: int) -> tuple[Node, int]:
        """As `match`, with or without peers."""
        node, length = self.root, 0
        while length == node.end and (step := self.follow(node, tokens, end)):
            node, length = step
        return node, length

    def cut(self, node: Node, position: int) -> Node:
        """Return the node that ends at `position`, splitting `node` if that lies inside it."""
        return node if position == node.end else self._split(node, position)

    def isolate(self, last: Node, span: range) -> list[Node]:
        """Return the nodes above `last` that make up `span`, in order, splitting at its ends."""
        nodes = [node for node in reversed(self.path(last, span.start)) if node.start < span.stop]
        nodes[-1] = self.cut(nodes[-1], span.stop)
        if nodes[0].start < span.start:
            self.cut(nodes[0], span.start)
        return nodes

    def add_leaf(self, parent: Node, key: Tokens, slots: Tensor, *, live: bool) -> Node:
        """The caller must lock the path before the next eviction, to restore the queue's order."""
        leaf = Node(parent, key, slots)
        parent.children[self._first_page(key)] = leaf
        self.full.add(leaf.full)
        if live and self.window:
            self.swa.add(leaf.swa)
        return leaf

    def path(self, node: Node, start: int = 0) -> list[Node]:
        """Return `node` and its ancestors that end after `start`, the deepest first."""
        nodes = []
        while node.end > start:
            nodes.append(node)
            node = node.parent
        return nodes

    def keys_to(self, node: Node) -> Tokens:
        keys = array("q")
        for above in reversed(self.path(node)):
            keys += above.key
        return keys

    def slots_in(self, last: Node, span: range) -> Tensor:
        """Return the full slots at those positions of the path to `last`."""
        parts = [
            node.slots[max(0, span.start - node.start) : span.stop - node.start]
            for node in reversed(self.path(last, span.start))
            if node.start < span.stop
        ]
        return join(parts or [self.root.slots])

    def evictable(self) -> PerPool:
        return PerPool(self.full.evictable, self.swa.evictable)

    def protected(self) -> PerPool:
        return PerPool(self.full.protected, self.swa.protected)

    def runs(self, keys: Keys, along: "Tokens | None" = None) -> Iterator[CachedRun]:
        nodes: Iterator[Node] = self.nodes()
        if along is not None:
            last, _ = self.common(wanted := keys.of(along), len(wanted))
            nodes = reversed(self.path(last))
        for node in nodes:
            full_locked = bool(node.full.lock_count)
            swa_locked = bool(node.swa.lock_count) if self.window else full_locked
            tokens, live = keys.tokens_of(node.key, node.start), self.is_live(node)
            yield CachedRun(node.start, tokens, node.slots, live, full_locked, swa_locked)

    def nodes(self) -> Iterator[Node]:
        """Yield every node but the root, each followed by its descendants."""
        stack = list(self.root.children.values())
        while stack:
            node = stack.pop()
            yield node
            stack.extend(node.children.values())

    def evict(self, demand: PerPool) -> PerPool:
        """Release whole nodes until the demand is met or the rest is locked."""
        full, swa = self.full, self.swa
        full_before, swa_before = full.evictable, swa.evictable
        while full.evictable > max(0, full_before - demand.full):
            self._release(full.oldest(), keep_full=False)
        while swa.evictable > max(0, swa_before - demand.swa):
            node = swa.oldest()
            self._release(node, keep_full=bool(node.children or node.full.lock_count))
        return PerPool(full_before - full.evictable, swa_before - swa.evictable)

    def remove_leaf(self, leaf: Node) -> None:
        """It must be unlocked."""
        self._release(leaf, keep_full=False)

    def _release(self, node: Node, *, keep_full: bool) -> None:
        """Make a node a tombstone, or remove a leaf. No other code takes pages out of the tree."""
        self.actions.free(self._release_kind(node, keep_full), node.slots, node.start)
        if node.swa.resident:
            self.swa.remove(node.swa)
        if not keep_full:
            self.full.remove(node.full)
            del node.parent.children[self._first_page(node.key)]
            # Without this cycle, the node's device memory need not wait for the garbage collector.
            del node.full, node.swa

    def _release_kind(self, node: Node, keep_full: bool) -> Kind:
        if keep_full:
            return Kind.SWA_ONLY
        return Kind.BOTH if self.is_live(node) else Kind.FULL_ONLY

    def _has_live_window(self, live_from: int, length: int) -> bool:
        return live_from <= max(0, length - self.window)

    def _split(self, back: Node, position: int) -> Node:
        """Give the front to a new parent. `back` keeps its end, which is what a lock refers to."""
        length = position - back.start
        front = Node(back.parent, back.key[:length], back.slots[:length])
        back.parent.children[self._first_page(front.key)] = front
        back.parent, back.start = front, position
        back.key, back.slots = back.key[length:], back.slots[length:]
        front.children[self._first_page(back.key)] = back
        self.full.split(front.full, back.full, front_is_older=False)
        self.swa.split(front.swa, back.swa, front_is_older=True)
        return front

    def _first_page(self, tokens: Tokens, start: int = 0) -> bytes:
        return tokens[start : start + self.page_size].tobytes()
